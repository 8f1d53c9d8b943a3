"""Running a plan on a batch, with as many threads as it is worth."""

import numpy as np

from qnets.engine.plan import Plan
from qnets.graph import Graph
from qnets.kernels.inference import BAD_INPUT, run
from qnets.kernels.threads import share

MICROSECONDS_A_THREAD = 50  # less work than this does not repay waking one
_NO_ARENA = np.empty(0, np.uint8)


class Runner:
    def __init__(self, graph: Graph) -> None:
        self.plan = Plan(graph)
        self.input_size, self.result, self.takes_nan = graph.values[0].size, graph.values[-1], graph.missing
        self.output_size = self.result.size

    def __call__(self, x: np.ndarray, threads: int) -> np.ndarray:
        plan, images = self.plan, len(x)
        out = np.empty((images, self.output_size), np.float32)
        at_once, arena, scratch = plan.at_once, _NO_ARENA, plan.arena_bytes + plan.scratch_bytes
        threads = min(threads, int(images * plan.microseconds) // MICROSECONDS_A_THREAD)
        if threads > images:  # too few to go round, so the threads share each image's rows
            arena, scratch = np.empty(plan.arena_bytes, np.uint8), plan.scratch_bytes
        elif threads > 1:
            at_once = min(at_once, -(-images // (4 * threads)))  # small tasks even out a helper's late start
        rows = x.reshape(images, self.input_size)
        progress = share(run, threads, scratch, plan.steps, rows, out, at_once, plan.arena_bytes, arena, keep=plan)
        if progress[BAD_INPUT] and not self.takes_nan:
            raise ValueError(f"the input holds NaN or an infinity, first in row {np.isfinite(rows).all(1).argmin()}")
        return out.reshape(images, *self.result.shape)
