"""Quantized values as floats or as int8. Each routine computes `count` rows of its target, from row `first`."""

from typing import Any

from qnets.backends.cpu.kernels.jit import routine
from qnets.backends.cpu.kernels.vectors import (
    LANES,
    at_least,
    floats_at,
    fma,
    load,
    magnitude,
    masks_at,
    nearest,
    splat,
    store_bytes,
    store_first,
    where_above,
    where_set,
)


@routine
def as_floats(step: Any, source: int, target: int, first: int, count: int) -> None:
    """Finds each level's index by thresholds, or as a `Rounding` does, whose stages are in `numbers` by vector.

    `weights` holds the levels. Where they are `gain` apart, they are not looked up.
    """
    channels, planes, stages, gain = step.channels, step.planes, step.steps, step.gain
    padded, values, zero = (channels + LANES - 1) & -LANES, floats_at(step.weights), splat(0.0)
    top, thresholds, falling = splat(float(planes)), step.thresholds, masks_at(step.falling)
    for row in range(first, first + count):
        at, to = source + row * step.source_stride, target + row * step.target_stride
        for c in range(0, channels, LANES):
            x, index = load(at + 4 * c), zero
            if stages:
                for stage in range(stages):
                    own = step.numbers + 12 * (c * stages + stage * LANES)
                    scale, shift, divisor = load(own), load(own + 4 * LANES), load(own + 8 * LANES)
                    if step.ties >> stage & 1:
                        tie = nearest(x * scale) / divisor
                        x = where_above(magnitude(tie - x), shift, x, tie)
                    else:
                        x = fma(x, scale, shift) / divisor
                x = nearest(x) - splat(step.low)
                index = where_above(x, zero, where_above(x, top, top, x), zero)
            else:
                for plane in range(planes):
                    bits = at_least(x, load(thresholds + 4 * (plane * padded + c))) ^ falling[c // LANES]
                    index = index + where_set(bits, splat(1.0), zero)
            store_first(to + 4 * c, index * splat(gain) + splat(values[0]) if gain else index, channels - c)
        c = 0
        while not gain and c < channels:  # a `for` would be vectorized, which is slow to compile and no quicker
            floats_at(to)[c] = values[int(floats_at(to)[c])]
            c += 1


@routine
def as_bytes(step: Any, source: int, target: int, first: int, count: int) -> None:
    """A row is one element, and chunks begin at whole vectors."""
    zero = splat(step.low)
    for element in range(first, first + count, LANES):
        store_bytes(target + element, load(source + 4 * element) - zero)
