"""Running a plan on a batch, with as many threads as it is worth."""

import itertools
import os

import numpy as np

from qnets.backends.cpu.inference.plan import Plan
from qnets.backends.cpu.kernels.inference import BAD_INPUT, run
from qnets.backends.cpu.kernels.thread_pool import PROGRESS_BYTES, helpers, new_progress
from qnets.backends.cpu.kernels.threads import TICKET
from qnets.graph import Graph

MICROSECONDS_A_THREAD = 50  # less work than this does not repay waking one
_NO_ARENA = np.empty(0, np.uint8)
_BELL, _tickets = np.zeros(1, np.int64), itertools.count(1)


class Runner:
    """A graph's plan, and the choice of threads for each call."""

    def __init__(self, graph: Graph) -> None:
        self.plan = Plan(graph)
        self.input_size, self.result, self.takes_nan = graph.values[0].size, graph.values[-1], graph.missing
        self.output_size = self.result.size

    def __call__(self, x: np.ndarray, most_threads: int, first_row: int = 0) -> np.ndarray:
        plan, images = self.plan, len(x)
        rows, out = x.reshape(images, self.input_size), np.empty((images, self.output_size), np.float32)
        threads = min(most_threads, int(images * plan.microseconds) // MICROSECONDS_A_THREAD)
        if threads > images:  # too few to go round, so the threads share each image's rows
            arena = np.empty(plan.arena_bytes, np.uint8)
            finite = all(self._run(rows[i : i + 1], out[i : i + 1], threads, 1, arena) for i in range(images))
        else:  # small tasks even out a helper's late start
            at_once = min(plan.at_once, -(-images // (8 * threads))) if threads > 1 else plan.at_once
            finite = self._run(rows, out, threads, at_once, _NO_ARENA)
        if not finite:
            row = first_row + np.isfinite(rows).all(1).argmin()
            raise ValueError(f"the input holds NaN or an infinity, first in row {row}")
        return out.reshape(images, *self.result.shape)

    def _run(self, x: np.ndarray, out: np.ndarray, threads: int, at_once: int, shared: np.ndarray) -> bool:
        """Tells whether the input was acceptable."""
        plan, progress = self.plan, new_progress()
        own_arena = 0 if len(shared) else plan.arena_bytes

        def work(helping: bool = True) -> None:  # a helper that holds this keeps the plan's memory alive after Ctrl-C
            scratch = np.empty(PROGRESS_BYTES + own_arena + plan.scratch_bytes, np.uint8)
            run(progress, scratch, plan.steps, x, out, at_once, own_arena, shared, _BELL, helping)

        if threads > 1:
            progress[TICKET] = next(_tickets)
            helpers(os.getpid()).submit(work, threads - 1)
        work(helping=False)
        return self.takes_nan or not progress[BAD_INPUT]
