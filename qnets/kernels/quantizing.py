"""A step quantizer and its straight-through gradient, each in one pass over flat memory."""

import numpy as np

from qnets.kernels.jit import kernel
from qnets.kernels.threads import address, claim, complete, wait_for
from qnets.kernels.vectors import LANES, at_least, load_first, masks_at, splat, store_first, where_above, where_set

Array = np.ndarray
CHUNK = 2**15


@kernel
def step_values(progress: Array, _: Array, source: int, target: int, mask: int, count: int, numbers: Array) -> None:
    """low where x < below, high where x > above, else middle; and, if `mask` is an address, the bits of |x| ≤ width."""
    below, above, low, middle, high, width = numbers
    tasks, task = -(-count // CHUNK), claim(address(progress))
    while task < tasks:
        for at in range(task * CHUNK, min(count, (task + 1) * CHUNK), LANES):
            x = load_first(source + 4 * at, count - at)
            upper = where_above(x, splat(above), splat(high), splat(middle))
            store_first(target + 4 * at, where_above(splat(below), x, splat(low), upper), count - at)
            if mask:
                masks_at(mask + (at >> 3))[0] = at_least(x, splat(-width)) & at_least(splat(width), x)
        task = complete(address(progress))
    wait_for(address(progress), tasks)


@kernel
def masked_values(progress: Array, _: Array, source: int, target: int, mask: int, count: int) -> None:
    """x where its bit of the mask is set, else 0."""
    tasks, task = -(-count // CHUNK), claim(address(progress))
    while task < tasks:
        for at in range(task * CHUNK, min(count, (task + 1) * CHUNK), LANES):
            kept = where_set(masks_at(mask + (at >> 3))[0], load_first(source + 4 * at, count - at), splat(0.0))
            store_first(target + 4 * at, kept, count - at)
        task = complete(address(progress))
    wait_for(address(progress), tasks)
