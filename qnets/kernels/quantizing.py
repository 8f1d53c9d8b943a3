"""A step quantizer and its straight-through gradient, each in one pass over flat memory.

A rule is (below, above, low, middle, high, width, peak, fall). Its value is `low` where x < below, `high` where
x > above, and `middle` elsewhere. Its slope is peak − fall·|x| where |x| ≤ width, and 0 elsewhere.
"""

from typing import Any

from qnets.kernels.jit import routine
from qnets.kernels.team import shared
from qnets.kernels.threads import claim, complete, wait_for
from qnets.kernels.vectors import (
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

Rule = tuple[float, ...]
CHUNK = 2**14


@routine
def stepped(x: Any, rule: Rule) -> Any:
    below, above, low, middle, high = rule[:5]
    return where_above(splat(below), x, splat(low), where_above(x, splat(above), splat(high), splat(middle)))


@routine
def within_width(x: Any, rule: Rule) -> int:
    """A bit for each lane."""
    return at_least(splat(rule[5]), magnitude(x))


@routine
def slope_at(x: Any, rule: Rule) -> Any:
    width, peak, fall = rule[5:]
    return where_above(magnitude(x), splat(width), splat(0.0), splat(peak) - splat(fall) * magnitude(x))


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
