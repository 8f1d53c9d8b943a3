"""The arithmetic that turns counts of mismatched bits into weighted sums.

An input with evenly spaced levels is low + spacing·(the number of its bits that are set), one bit a plane.
A weight is unit·(the mean of its planes), each plane ±1: binary has one plane and ternary two.
Flipping one input bit on changes the mismatches by −Σ planes, so the sum is linear in the count of mismatches.
"""

from typing import Any

import numpy as np
from numba import types

from qnets.kernels.jit import kernel
from qnets.kernels.product import WEIGHT_STEP, border_fields, product_fields
from qnets.kernels.steps import Kind
from qnets.kernels.threads import address
from qnets.kernels.tiles import BIT_BLOCK, BY_TABLE, STEP_BITS
from qnets.kernels.vectors import bytes_at

Array = np.ndarray


def bit_product_fields(
    planes: np.ndarray, unit: float, in_channels: int, window: np.ndarray, levels: tuple[float, ...], pad_value: float
) -> dict[str, Any]:
    """A step's fields for weights times inputs from `levels`.

    Args:
        planes: Packed weight bits (plane, channel, tap, bytes), set for +1, each plane a subset of the one before.
        unit: The largest weight's magnitude.
        in_channels: The bits in use at each tap.
        window: The table (positions, pooled, taps).
        levels: The input's, evenly spaced.
        pad_value: What the padding holds.
    """
    count, channels, taps, plane_bytes = planes.shape
    low, spacing, input_planes = levels[0], (levels[-1] - levels[0]) / (len(levels) - 1), len(levels) - 1
    tap_bytes, masked = input_planes * plane_bytes, count == 2 and not BY_TABLE
    steps = -(-8 * taps * tap_bytes // STEP_BITS)
    weights = np.zeros((-(-channels // BIT_BLOCK), count, steps * WEIGHT_STEP), np.uint8)
    ones, fixed = np.zeros((channels, taps), np.int32), np.zeros(channels, np.int32)
    _arrange(planes, in_channels, input_planes, masked, weights, ones, fixed)

    tap_sums = ones * (2 * unit / count) - unit * in_channels
    gain = -spacing * unit / (1 if masked else count)
    return (
        product_fields(Kind.MASKED_PRODUCT if masked else Kind.BIT_PRODUCT, window, tap_bytes, weights)
        | border_fields(window, low * tap_sums.sum(1) - gain * fixed, (pad_value - low) * tap_sums.T)
        | {"gain": gain, "channels": channels, "padding": np.zeros(tap_bytes, np.uint8)}
    )


def _arrange_and_count(
    planes: Array, in_channels: int, input_planes: int, masked: bool, out: Array, ones: Array, fixed: Array
) -> None:
    """Lays the bits out as the tile reads them, once for each input plane, in `out` (block, plane, bytes).

    It counts the bits set at each (channel, tap) in `ones`, and the tile's total when no input bit is set in `fixed`.
    """
    count, channels, taps, plane_bytes = planes.shape
    for channel in range(channels):
        block, lane = divmod(channel, BIT_BLOCK)
        if BY_TABLE:  # byte b of 32-bit lane i is channel 8b + i, so that widening leaves the channels in order
            lane = lane & -32 | (lane & 7) << 2 | lane >> 3 & 3
        for plane in range(count):
            # Masked, a weight is its sign and whether it is non-zero, side by side: one pass in place of two.
            start = address(out) + block * out.strides[0] + plane * (WEIGHT_STEP if masked else out.strides[1])
            to, at, total = bytes_at(start), 0, 0
            for tap in range(taps):
                set_bits = 0
                for _ in range(input_planes):
                    for index in range(plane_bytes):
                        byte = np.int64(planes[plane, channel, tap, index])
                        set_bits += _ONES[byte]
                        if BY_TABLE:
                            to[2 * at * BIT_BLOCK + lane], to[(2 * at + 1) * BIT_BLOCK + lane] = byte & 15, byte >> 4
                        else:
                            if masked:
                                positive, used = (
                                    np.int64(planes[1, channel, tap, index]),
                                    (1 << min(8, max(0, in_channels - 8 * index))) - 1,
                                )
                                byte = ~(planes[0, channel, tap, index] ^ positive) & used if plane else positive
                            to[((at >> 2) * WEIGHT_STEP << masked) + 4 * lane + (at & 3)] = byte
                        total += 0 if masked and plane else _AGAINST_ZERO[byte]
                        at += 1
                ones[channel, tap] += set_bits // input_planes
            fixed[channel] += total


_ONES = np.bitwise_count(np.arange(256)).astype(np.int64)
# The table tile rounds each nibble's count up to an even number.
_AGAINST_ZERO = _ONES + BY_TABLE * (_ONES[np.arange(256) & 15] % 2 + _ONES[np.arange(256) >> 4] % 2)
_int, _bytes = types.int64, types.uint8
_arrange = kernel(
    _arrange_and_count,
    (_bytes[:, :, :, :], _int, _int, types.boolean, _bytes[:, :, ::1], types.int32[:, ::1], types.int32[::1]),
)
