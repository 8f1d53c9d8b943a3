"""A step quantizer and its straight-through gradient, each in one pass over flat memory."""

from typing import Any

from qnets.backends.cpu.kernels.jit import routine
from qnets.backends.cpu.kernels.openmp import shared
from qnets.backends.cpu.kernels.threads import claim, complete, wait_for
from qnets.backends.cpu.kernels.vectors import (
    LANES,
    at_least,
    load_first,
    magnitude,
    masks_at,
    splat,
    store_first,
    where_above,
    where_set,
)
from qnets.rule import Rule

CHUNK = 2**14


@routine
def stepped(x: Any, rule: Rule) -> Any:
    upper = where_above(x, splat(rule.above), splat(rule.high), splat(rule.middle))
    return where_above(splat(rule.below), x, splat(rule.low), upper)


@routine
def within_width(x: Any, rule: Rule) -> int:
    """A bit for each lane."""
    return at_least(splat(rule.width), magnitude(x))


@routine
def slope_at(x: Any, rule: Rule) -> Any:
    size = magnitude(x)
    return where_above(size, splat(rule.width), splat(0.0), splat(rule.peak) - splat(rule.fall) * size)


@shared
def step_values(progress: int, _: int, source: int, target: int, mask: int, count: int, rule: Rule) -> None:
    """The rule's values; and, if `mask` is an address, the bits of |x| ≤ width."""
    tasks, task = -(-count // CHUNK), claim(progress)
    while task < tasks:
        for at in range(task * CHUNK, min(count, (task + 1) * CHUNK), LANES):
            x = load_first(source + 4 * at, count - at)
            store_first(target + 4 * at, stepped(x, rule), count - at)
            if mask:
                masks_at(mask + (at >> 3))[0] = within_width(x, rule)
        task = complete(progress)
    wait_for(progress, tasks)


@shared
def masked_values(progress: int, _: int, source: int, target: int, mask: int, count: int) -> None:
    """x where its bit of the mask is set, else 0."""
    tasks, task = -(-count // CHUNK), claim(progress)
    while task < tasks:
        for at in range(task * CHUNK, min(count, (task + 1) * CHUNK), LANES):
            kept = where_set(masks_at(mask + (at >> 3))[0], load_first(source + 4 * at, count - at), splat(0.0))
            store_first(target + 4 * at, kept, count - at)
        task = complete(progress)
    wait_for(progress, tasks)
