"""A whole network as one compiled call over its steps, with no Python between layers."""

from typing import Any

import numpy as np
from numba import from_dtype, types

from qnets.backends.cpu.kernels import levels, maps_and_pools
from qnets.backends.cpu.kernels.depthwise import depthwise
from qnets.backends.cpu.kernels.jit import inlined, kernel, routine
from qnets.backends.cpu.kernels.product import multiply, pack
from qnets.backends.cpu.kernels.steps import STEP, Kind
from qnets.backends.cpu.kernels.thread_pool import PROGRESS_BYTES
from qnets.backends.cpu.kernels.threads import address, aligned, claim, complete, linger, ring, wait_for
from qnets.backends.cpu.kernels.vectors import LANES, equal, ints_at, load_first, splat, store_first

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


@inlined
def _run_step(step: Any, source: int, other: int, target: int, first: int, count: int, scratch: int) -> bool:
    kind = step.kind
    if kind <= Kind.FLOAT_PRODUCT:
        multiply(step, source, other, target, first, count, scratch)
    elif kind <= Kind.DEPTHWISE_ON_BITS:
        depthwise(step, source, other, target, first, count, scratch)
    elif kind == Kind.INPUT:
        return _take_input(source + 4 * first, target + 4 * first, count)
    elif kind == Kind.PACK:
        stride = step.source_stride
        pack(
            step,
            source + first * stride,
            stride,
            count,
            np.int64(0),
            step.channels,
            target + first * step.target_stride,
        )
    elif kind == Kind.LEVELS:
        levels.as_floats(step, source, target, first, count)
    elif kind == Kind.BYTES:
        levels.as_bytes(step, source, target, first, count)
    elif kind <= Kind.MEAN_POOL:
        maps_and_pools.pool(step, source, target, first, count)
    elif kind == Kind.SHUFFLE:
        maps_and_pools.shuffle(step, source, target, first, count)
    elif kind == Kind.CONSTANT:
        maps_and_pools.constant(step, target, first, count)
    elif kind <= Kind.DIVIDE:
        maps_and_pools.combine(step, source, other, target, first, count)
    elif kind <= Kind.HARDSWISH:
        maps_and_pools.map_vectors(step, source, other, target, first, count)
    else:
        maps_and_pools.map_scalars(step, source, target, first, count)
    return True


@inlined
def _run_steps(counter: int, flag: int, steps: Array, images: int, x: int, out: int, arena: int, scratch: int) -> None:
    """Takes chunks of steps as tasks, each waiting for the steps before it. Input that is not finite sets `flag`."""
    task, earlier = claim(counter), 0
    for index in range(len(steps)):
        step = steps[index]
        source = x if index == 0 else arena + step.source
        target = out if index == len(steps) - 1 else arena + step.target
        rows = images * step.positions
        chunks = -(-rows // step.chunk)
        while task < earlier + chunks:
            first = (task - earlier) * step.chunk
            wait_for(counter, earlier)
            if not _run_step(step, source, arena + step.other, target, first, min(step.chunk, rows - first), scratch):
                ints_at(flag)[0] = 1
            task = complete(counter)
        earlier += chunks
    wait_for(counter, earlier)


def _run(
    progress: Array,
    scratch: Array,
    steps: Array,
    x: Array,
    out: Array,
    at_once: int,
    arena_bytes: int,
    shared: Array,
    bell: Array,
    helping: bool,
) -> None:
    """Runs the steps from `x` to `out`, on `at_once` images at a time.

    Given a `shared` arena, all threads work on the same images, which must be no more than that.
    Otherwise each takes images of its own, with counters and an arena of its own in its scratch.
    """
    together, own = len(shared) > 0, aligned(address(scratch))
    counter, flag = address(progress) if together else own, address(progress) + 8 * BAD_INPUT
    arena, spare = aligned(address(shared)) if together else own + PROGRESS_BYTES, own + PROGRESS_BYTES + arena_bytes
    ring(progress, bell, helping)
    start = 0 if together else at_once * claim(address(progress))
    while start < len(x):
        scratch[: 64 + PROGRESS_BYTES] = 0
        source, target = address(x) + start * x.strides[0], address(out) + start * out.strides[0]
        _run_steps(counter, flag, steps, min(at_once, len(x) - start), source, target, arena, spare)
        start = len(x) if together else at_once * complete(address(progress))
    wait_for(address(progress), -(-len(x) // at_once))
    linger(progress, bell, helping)


_int, _ints, _bytes, _floats = types.int64, types.int64[::1], types.uint8[::1], types.float32[:, ::1]
_steps, _input = from_dtype(STEP)[::1], _floats.copy(readonly=True)
run = kernel(_run, (_ints, _bytes, _steps, _input, _floats, _int, _int, _bytes, _ints, types.boolean))
