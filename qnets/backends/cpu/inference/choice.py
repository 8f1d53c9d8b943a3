"""Which kernel runs a product."""

import numpy as np

from qnets.graph import Conv, Product, Value

MOST_PASSES = 16  # input planes × weight planes, past which floats are quicker
MOST_BITS = 2**22  # in all passes over a patch: a tile's partial sums reach four times this, and must stay exact


def weight_planes(levels: tuple[float, ...]) -> tuple[int, np.ndarray] | None:
    """A weight is the largest magnitude times the mean of planes of ±1: their number, and how many are +1 by level."""
    shares = (np.array(levels) / np.abs(levels).max() + 1) / 2
    for planes in range(1, MOST_PASSES + 1):
        if np.allclose(shares * planes, np.round(shares * planes), rtol=0, atol=1e-7):
            return planes, np.round(shares * planes)
    return None


def runs_on_bits(node: Product, x: Value) -> bool:
    """Whether both the weights and the inputs have few enough evenly spaced levels."""
    if is_depthwise(node) or not (node.levels and x.levels) or (planes := weight_planes(node.levels)) is None:
        return False
    even = np.allclose(x.levels, np.linspace(x.levels[0], x.levels[-1], len(x.levels)), rtol=1e-7, atol=0)
    passes = planes[0] * (len(x.levels) - 1)
    return even and passes <= MOST_PASSES and passes * node.weight[0].size <= MOST_BITS


def is_depthwise(node: Product) -> bool:
    """Such a layer has no channels to fill a word with, so it runs on vectors of floats."""
    return isinstance(node, Conv) and node.groups > 1 and node.weight.shape[1] == 1
