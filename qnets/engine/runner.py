"""Running a plan on a batch, with as many threads as it is worth."""

import itertools
import os

import numpy as np

from qnets.engine.plan import Plan
from qnets.graph import Graph
from qnets.kernels.inference import BAD_INPUT, run
from qnets.kernels.threads import TICKET, helpers, new_progress

MICROSECONDS_A_THREAD = 50  # less work than this does not repay waking one
_NO_ARENA = np.empty(0, np.uint8)
_BELL, _tickets = np.zeros(1, np.int64), itertools.count(1)


class Runner:
    def __init__(self, graph: Graph) -> None:
        self.plan = Plan(graph)
        self.input_size, self.result, self.takes_nan = graph.values[0].size, graph.values[-1], graph.missing
        self.output_size = self.result.size

    def __call__(self, x: np.ndarray, most_threads: int) -> np.ndarray:
        plan, images = self.plan, len(x)
        rows, out = x.reshape(images, self.input_size), np.empty((images, self.output_size), np.float32)
        at_once, arena, scratch, progress = plan.at_once, _NO_ARENA, plan.arena_bytes + plan.scratch_bytes, new_progress()
        threads = min(most_threads, int(images * plan.microseconds) // MICROSECONDS_A_THREAD)
        if threads > images:  # too few to go round, so the threads share each image's rows
            arena, scratch = np.empty(plan.arena_bytes, np.uint8), plan.scratch_bytes
        elif threads > 1:
            at_once = min(at_once, -(-images // (8 * threads)))  # small tasks even out a helper's late start

        def work(helping: bool = True) -> None:  # a helper that holds this keeps the plan's memory alive, even after Ctrl-C
            run(progress, np.empty(scratch, np.uint8), plan.steps, rows, out, at_once, plan.arena_bytes, arena, _BELL, helping)

        if threads > 1:
            progress[TICKET] = next(_tickets)
            helpers(os.getpid()).submit(work, threads - 1)
        work(helping=False)
        if progress[BAD_INPUT] and not self.takes_nan:
            raise ValueError(f"the input holds NaN or an infinity, first in row {np.isfinite(rows).all(1).argmin()}")
        return out.reshape(images, *self.result.shape)
