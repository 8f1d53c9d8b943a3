"""Depthwise convolutions, on floats or on planes of bits. Lanes are channels, and four vectors share each tap."""

from typing import Any

import numpy as np

from qnets.backends.cpu.kernels.jit import routine
from qnets.backends.cpu.kernels.product import CHUNK, pack, write_floats
from qnets.backends.cpu.kernels.steps import Kind
from qnets.backends.cpu.kernels.tiles import SUMS_STRIDE, padded
from qnets.backends.cpu.kernels.vectors import LANES, fma, ints_at, load, masks_at, splat, store, where_set

BLOCK = 4 * LANES


def depthwise_fields(weights: np.ndarray, window: np.ndarray, pad: float, levels: tuple[float, ...]) -> dict[str, Any]:
    """For float32 weights (channel, tap). An input with `levels` is in bits, which each add one step to the lowest."""
    low, step = (levels[0], levels[1] - levels[0]) if levels else (0, 1)
    by_block = padded(weights.T * np.float32(step), 1, BLOCK).reshape(len(weights.T), -1, BLOCK).swapaxes(0, 1)
    fields: dict[str, Any] = {
        "kind": Kind.DEPTHWISE_ON_BITS if levels else Kind.DEPTHWISE,
        "weights": by_block,
        "window": window,
    }
    fields |= {"offsets": padded(np.float32(low) * weights.sum(1)[None], 1, BLOCK), "gain": (pad - low) / step}
    fields |= {"pooled": window.shape[1], "taps": window.shape[2], "chunk": CHUNK // window.shape[1]}
    return fields | {"weight_planes": max(1, len(levels) - 1), "channels": len(weights)}


@routine
def _load(at: int) -> Any:
    return load(at), load(at + 64), load(at + 128), load(at + 192)


@routine
def _add_products(x: Any, w: Any, y: Any) -> Any:
    return fma(x[0], w[0], y[0]), fma(x[1], w[1], y[1]), fma(x[2], w[2], y[2]), fma(x[3], w[3], y[3])


@routine
def _add_where_set(at: int, w: Any, y: Any) -> Any:
    bits = masks_at(at)
    return (
        where_set(bits[0], y[0] + w[0], y[0]),
        where_set(bits[1], y[1] + w[1], y[1]),
        where_set(bits[2], y[2] + w[2], y[2]),
        where_set(bits[3], y[3] + w[3], y[3]),
    )


@routine
def _sum_block(step: Any, source: int, first: int, count: int, channel: int, sums: int) -> None:
    """The sums of a block of channels, for `count` windows. `gain` is what the padding holds."""
    window, taps, stride, planes = ints_at(step.window), step.taps, step.source_stride, step.weight_planes
    on_bits, windows, pad = step.kind == Kind.DEPTHWISE_ON_BITS, step.positions * step.pooled, splat(step.gain)
    weights, start, plane_bytes = step.weights + 4 * channel * taps, _load(step.offsets + 4 * channel), stride // planes
    image, position = divmod(first, windows)
    rows = source + image * step.source_positions * stride + (channel // 8 if on_bits else 4 * channel)
    for into in range(sums, sums + count * SUMS_STRIDE, SUMS_STRIDE):
        y = start
        for tap in range(taps):
            read, w = window[position * taps + tap], _load(weights + 4 * BLOCK * tap)
            if read < 0:
                y = _add_products((pad, pad, pad, pad), w, y)
            elif on_bits:
                y = _add_where_set(rows + read * stride, w, y)
                if planes > 1:
                    y = _add_where_set(rows + read * stride + plane_bytes, w, y)
            else:
                y = _add_products(_load(rows + read * stride), w, y)
        for index, vector in enumerate(y):
            store(into + 4 * LANES * index, vector)
        position += 1
        if position == windows:
            rows, position = rows + step.source_positions * stride, 0


@routine
def depthwise(step: Any, source: int, other: int, target: int, first: int, count: int, sums: int) -> None:
    """Computes `count` rows of the target, at most a chunk, from row `first`."""
    for channel in range(0, step.channels, BLOCK):
        stop = min(step.channels, channel + BLOCK)
        _sum_block(step, source, first * step.pooled, count * step.pooled, channel, sums)
        if step.planes:
            pack(step, sums, SUMS_STRIDE, count, channel, stop, target + first * step.target_stride)
        else:
            write_floats(step, sums, first, count, channel, stop, target, other)
