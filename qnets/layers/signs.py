"""Tensors of −1, 0 and 1 as planes of bits."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from qnets.kernels.rule import NO_RULE, Rule
from qnets.kernels.steps import bit_bytes
from qnets.kernels.training import pack_signs
from qnets.layers.order import channels_last
from qnets.quantizers.launch import recorded, run_kernel


class Signs(NamedTuple):
    """Values as bits (rows, positions, 2, bytes), of which the first len(levels) − 1 planes matter.

    `slope_is_one` tells whether a rule that made them passes every gradient unchanged.
    """

    bits: np.ndarray
    levels: tuple[float, ...]
    slope_is_one: bool = True

    @classmethod
    def of(cls, values: Tensor, rule: Rule | None = None) -> "Signs | None":
        """Packs (rows, channels, ...), or a rule's values for it, unless they are other than −1, 0 and 1."""
        rows, channels = values.shape[:2]
        flat, count = channels_last(values), values.numel() // channels
        spare = np.empty((count + 8, 2, bit_bytes(channels)), np.uint8)  # gathering reads up to 32 bytes too far
        bits, seen = spare[:count], np.zeros(4, bool)
        arguments = flat.data_ptr(), channels, rule or NO_RULE, bool(rule), bits, seen
        run_kernel(pack_signs, values.numel() / 2**14, 0, *arguments, keep=flat)
        minus_one, zero, other, beyond_width = recorded(lambda: _take(seen))
        if other:
            return None
        levels = (-1.0, 1.0) if not zero else (-1.0, 0.0, 1.0) if minus_one else (0.0, 1.0)
        is_flat = not rule or (rule.peak, rule.fall) == (1, 0)
        return cls(bits.reshape(rows, -1, *bits.shape[1:]), levels, is_flat and not beyond_width)


def _take(flags: np.ndarray) -> list[bool]:
    found, flags[:] = flags.tolist(), False
    return found
