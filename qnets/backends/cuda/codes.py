"""Whole numbers as int8 codes, which the matrix units multiply. A value's code is the value less its zero."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from qnets.graph import Graph, Join, Pool, Product, Remap, Reshape, Threshold

ALIGNMENT = 32  # the depth of one int8 matrix instruction


def zeros_of(graph: Graph) -> list[int | None]:
    """For each value: 0 if it fits in a signed byte, 128 if in an unsigned one, and None if it has no codes."""
    is_unsigned = [graph.pixels]
    for node, y in zip(graph.nodes, graph.values[1:], strict=True):
        passes_on = isinstance(node, Reshape | Pool | Join) or (isinstance(node, Remap) and node.fill >= 0)
        keeps_signs = passes_on and all(is_unsigned[index] for index in node.inputs)
        is_unsigned.append(y.levels[0] >= 0 if y.levels else keeps_signs)
    return [_zero(value.bound, unsigned) for value, unsigned in zip(graph.values, is_unsigned, strict=True)]


def _zero(bound: int | None, is_unsigned: bool) -> int | None:
    if bound is None or bound > (255 if is_unsigned else 127):
        return None
    return 128 if bound > 127 else 0


def multiplies_codes(node: Product, zero: int | None, bound: int | None) -> bool:
    """Whether its sums have a `bound`, and its inputs, weights and padding all fit in a byte."""
    if zero is None or bound is None:
        return False
    return all(-128 <= number <= 127 for number in (*node.levels, getattr(node, "pad_value", 0) - zero))


def counts_codes(node: Threshold, zero: int | None) -> bool:
    """Whether each threshold that is passed moves the code by the same amount."""
    return zero is not None and node.repeat == 1 and len(set(np.diff(node.levels))) == 1


def pitch_of(channels: int) -> int:
    """The bytes of one position. Spare ones make loads whole vectors; they hold anything, and meet weights of 0."""
    return channels + -channels % ALIGNMENT if channels > ALIGNMENT // 2 else channels


def to_codes(values: Tensor, zero: int) -> Tensor:
    is_pixels = values.dtype == torch.uint8
    codes = (values ^ zero).view(torch.int8) if is_pixels else (values - zero).to(torch.int8)
    spare = pitch_of(values.shape[-1]) - values.shape[-1]
    return functional.pad(codes, (0, spare)) if spare else codes


def to_floats(codes: Tensor, zero: int, channels: int) -> Tensor:
    return codes[..., :channels].float() + zero
