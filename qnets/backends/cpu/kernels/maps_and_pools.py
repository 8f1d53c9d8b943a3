"""The steps other than products. Each computes `count` rows of its target, from row `first`."""

import math
from typing import Any

import numpy as np

from qnets.backends.cpu.kernels.jit import routine
from qnets.backends.cpu.kernels.steps import Kind, Tail
from qnets.backends.cpu.kernels.vectors import LANES, floats_at, fma, ints_at, load, splat, store_first, where_above

# Numba has no & for enums.
_AFFINE, _ADD, _PRELU, _CLIP, _DIVIDE = map(int, (Tail.AFFINE, Tail.ADD, Tail.PRELU, Tail.CLIP, Tail.DIVIDE))


@routine
def through_tail(x: Any, tail: int, numbers: int, c: int, other_row: int) -> Any:
    """Sixteen channels, from `c`, through those of an affine map, an addition and an activation that `tail` names."""
    numbers += 16 * c
    if tail & _AFFINE:
        x = fma(x, load(numbers), load(numbers + 4 * LANES))
    if tail & _ADD:
        x = x + load(other_row + 4 * c)
    if tail & _PRELU:
        x = where_above(x, splat(0.0), x, x * load(numbers + 8 * LANES))
    if tail & _CLIP:
        low, high = load(numbers + 8 * LANES), load(numbers + 12 * LANES)
        x = where_above(low, x, low, x)
        x = where_above(x, high, high, x)
    if tail & _DIVIDE:
        x = x / load(numbers + 8 * LANES)
    return x


@routine
def map_vectors(step: Any, source: int, other: int, target: int, first: int, count: int) -> None:
    """The tail alone, which with no flags is a copy."""
    channels, tail, numbers = step.channels, step.tail, step.numbers
    for row in range(first, first + count):
        at, to = row * step.source_stride, target + row * step.target_stride
        for c in range(0, channels, LANES):
            store_first(to + 4 * c, through_tail(load(source + at + 4 * c), tail, numbers, c, other + at), channels - c)


@routine
def map_scalars(step: Any, source: int, target: int, first: int, count: int) -> None:
    """The smooth activations, which are rare in a quantized network."""
    for row in range(first, first + count):
        x, y = floats_at(source + row * step.source_stride), floats_at(target + row * step.target_stride)
        peak, total, c = -np.inf, 0.0, 0
        while step.kind >= Kind.SOFTMAX and c < step.channels:
            higher = max(peak, x[c])
            peak, total, c = higher, total * math.exp(peak - higher) + math.exp(x[c] - higher), c + 1
        for c in range(step.channels):
            value = np.float64(x[c])
            if step.kind == Kind.TANH:
                y[c] = math.tanh(value)
            elif step.kind == Kind.GELU:
                y[c] = value * math.erfc(-value / math.sqrt(2)) / 2
            elif step.kind == Kind.SOFTMAX:
                y[c] = math.exp(value - peak) / total
            elif step.kind == Kind.LOG_SOFTMAX:
                y[c] = value - peak - math.log(total)
            else:
                y[c] = (value if step.kind == Kind.SILU else 1.0) / (1 + math.exp(-value))


@routine
def pool(step: Any, source: int, target: int, first: int, count: int) -> None:
    """Each channel's maximum over a window, or its weighted sum: a mean pool or a depthwise convolution."""
    window, taps, channels, is_max = ints_at(step.window), step.taps, step.channels, step.kind == Kind.MAX_POOL
    stride, weights, padding = step.source_stride, step.weights, step.padding
    image, position = divmod(first, step.positions)
    for row in range(first, first + count):
        rows = source + image * step.source_positions * stride
        for c in range(0, channels, LANES):
            y = splat(-np.inf if is_max else 0.0)
            for tap in range(taps):
                read = window[position * taps + tap]
                x = load((padding if read < 0 else rows + read * stride) + 4 * c)
                if is_max:
                    y = where_above(x, y, x, y)
                else:
                    y = fma(x, load(weights + 4 * (tap * channels + c)), y) if weights else x + y
            store_first(target + row * step.target_stride + 4 * c, y / splat(step.divisor), channels - c)
        image, position = (image + 1, 0) if position + 1 == step.positions else (image, position + 1)


@routine
def shuffle(step: Any, source: int, target: int, first: int, count: int) -> None:
    """Any reordering within an image. A row is one element, and `window` holds the one that it reads."""
    image, start = divmod(first, step.positions)
    while count:
        x, y = floats_at(source + 4 * image * step.source_positions), floats_at(target + 4 * image * step.positions)
        table, stop = ints_at(step.window), min(step.positions, start + count)
        for element in range(start, stop):
            y[element] = x[table[element]]
        image, start, count = image + 1, 0, count - (stop - start)
