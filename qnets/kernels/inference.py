"""A whole network as one compiled call over its steps, with no Python between layers."""

from typing import Any

import numpy as np
from numba import from_dtype, types

from qnets.kernels import pointwise
from qnets.kernels.jit import kernel, routine
from qnets.kernels.product import multiply, pack
from qnets.kernels.steps import STEP, Kind
from qnets.kernels.threads import address, aligned, claim, complete, linger, ring, wait_for
from qnets.kernels.vectors import LANES, equal, load_first, splat, store_first

Array = np.ndarray
BAD_INPUT = 1  # the entry of the progress array that is set on meeting NaN or an infinity


@routine
def _take_input(source: int, target: int, count: int) -> bool:
    """Copies floats into the arena, where vectors may overrun, and tells whether all were finite."""
    poison = splat(0.0)
    for at in range(0, count, LANES):
        x = load_first(source + 4 * at, count - at)
        poison = poison + (x - x)
        store_first(target + 4 * at, x, count - at)
    return equal(poison, poison) == 0xFFFF


@routine
def _run_step(step: Any, source: int, other: int, target: int, first: int, count: int, scratch: int) -> bool:
    kind = step.kind
    if kind <= Kind.FLOAT_PRODUCT:
        multiply(step, source, other, target, first, count, scratch)
    elif kind == Kind.INPUT:
        return _take_input(source + 4 * first, target + 4 * first, count)
    elif kind == Kind.PACK:
        stride = step.source_stride
        pack(step, source + first * stride, stride, count, np.int64(0), step.channels, target + first * step.target_stride)
    elif kind == Kind.LEVELS:
        pointwise.levels(step, source, target, first, count)
    elif kind <= Kind.WEIGHTED_POOL:
        pointwise.pool(step, source, target, first, count)
    elif kind == Kind.SHUFFLE:
        pointwise.shuffle(step, source, target, first, count)
    elif kind == Kind.MAP:
        pointwise.map_vectors(step, source, other, target, first, count)
    else:
        pointwise.map_scalars(step, source, target, first, count)
    return True


def _run(progress: Array, scratch: Array, steps: Array, x: Array, out: Array, at_once: int, arena_bytes: int, shared: Array, bell: Array, helping: bool) -> None:
    """Runs the steps on `at_once` images at a time. The first step reads `x`, and the last writes `out`.

    Without a `shared` arena, a task is some images, and each thread has an arena at the start of its scratch.
    With one, a task is a chunk of a step's rows, and it waits for the steps before it.
    """
    together, counter = len(shared) > 0, address(progress)
    arena = aligned(address(shared if together else scratch))
    spare = aligned(address(scratch)) + (0 if together else arena_bytes)
    ring(progress, bell, helping)
    task, earlier = claim(counter), 0
    for start in range(0, len(x), at_once):
        if together or task == earlier:
            for index in range(len(steps)):
                step, before = steps[index], earlier
                source = address(x) + start * x.strides[0] if index == 0 else arena + step.source
                target = address(out) + start * out.strides[0] if index == len(steps) - 1 else arena + step.target
                rows = min(at_once, len(x) - start) * step.positions
                for first in range(0, rows, step.chunk):
                    mine = together and task == earlier
                    if mine:
                        wait_for(counter, before)
                    if mine or not together:
                        if not _run_step(step, source, arena + step.other, target, first, min(step.chunk, rows - first), spare):
                            progress[BAD_INPUT] = 1
                    if mine:
                        task = complete(counter)
                    earlier += together
            if not together:
                task = complete(counter)
        earlier += not together
    wait_for(counter, earlier)
    linger(progress, bell, helping)


# One signature, so that a read-only input does not compile it all again.
_bytes, _floats = types.uint8[::1], types.float32[:, ::1]
run = kernel(_run)
run.compile((types.int64[::1], _bytes, from_dtype(STEP)[::1], _floats.copy(readonly=True), _floats, types.int64, types.int64, _bytes, types.int64[::1], types.boolean))
run.disable_compile()
