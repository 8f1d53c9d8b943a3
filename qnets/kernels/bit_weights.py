"""The arithmetic that turns counts of mismatched bits into weighted sums.

An input with evenly spaced levels is low + spacing·(the number of its bits that are set), one bit a plane.
A weight is unit·(the mean of its planes), each plane ±1: binary has one plane and ternary two.
Flipping one input bit on changes the mismatches by −Σ planes, so the sum is linear in the count of mismatches.
"""

from typing import Any

import numpy as np

from qnets.kernels.product import border_fields, product_fields
from qnets.kernels.steps import Kind
from qnets.kernels.tiles import BY_TABLE, arrange_bits, missed_by_tile


def bit_product_fields(
    planes: np.ndarray,
    unit: float,
    in_channels: int,
    window: np.ndarray,
    levels: tuple[float, ...],
    pad_value: float,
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
    count, channels, _, plane_bytes = planes.shape
    low, spacing, input_planes = levels[0], (levels[-1] - levels[0]) / (len(levels) - 1), len(levels) - 1
    ones = np.einsum("pctb->pct", np.bitwise_count(planes.view(np.uint16)), dtype=np.int32)
    tap_sums = unit * (2 * ones.sum(0) / count - in_channels)

    masked = count == 2 and not BY_TABLE
    if masked:  # a ternary weight is its sign and whether it is non-zero: one pass in place of two
        used = np.packbits(np.arange(8 * plane_bytes) < in_channels, bitorder="little")
        planes, ones = np.stack([planes[1], ~(planes[0] ^ planes[1]) & used]), ones[1:]
    gain = -spacing * unit / len(ones)
    at_low = input_planes * ones.sum((0, 2))  # the mismatches when no input bit is set

    repeated = np.tile(planes, input_planes) if input_planes > 1 else planes
    rows = np.ascontiguousarray(repeated).reshape(len(planes), channels, -1)
    weights, base = arrange_bits(rows, masked), low * tap_sums.sum(1) + gain * (missed_by_tile(rows) - at_low)
    kind, tap_bytes = Kind.MASKED_PRODUCT if masked else Kind.BIT_PRODUCT, input_planes * plane_bytes
    return (
        product_fields(kind, window, tap_bytes, weights)
        | border_fields(window, base, (pad_value - low) * tap_sums.T)
        | {"gain": gain, "channels": channels, "padding": np.zeros(tap_bytes, np.uint8)}
    )
