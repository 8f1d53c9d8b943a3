"""Sums with whole weights that come out the same in any order of addition, so that a tie is a tie on every path.

Images have plain backgrounds, so many sums lie exactly on a quantizer's threshold, where rounding would decide them.
"""

from collections.abc import Callable

import torch
from torch import Tensor

# Of k-bit levels, 8-bit pixels and decimal steps. Where several fit a row, they give the same sums.
DENOMINATORS = (255, 127, 100, 63, 31, 1)
ROUNDING = 2**-22  # the share by which a number that is right on paper may be off in float32
USUAL_SIZE = 4.0  # normalized pixels are smaller than this


def exact_sums(multiply: Callable[[Tensor], Tensor], x: Tensor, weight: Tensor) -> Tensor:
    """multiply(x), which applies `weight` (out, ...) to each row of x (N, ...). The gradient is multiply's own.

    A row of whole numbers over a denominator n gives round(multiply(n·x)) / n. In any other row, such as one of
    normalized pixels, a sum that is within its inputs' rounding of zero is zero.
    """
    denominator = denominators(x.detach())
    is_whole, denominator = denominator > 0, denominator.clamp(min=1)
    sums = _rounded(multiply(_rounded(x.clone().mul_(denominator), is_whole)), is_whole) / denominator
    size = _largest(x.detach().abs()).clamp(max=USUAL_SIZE)
    noise = ROUNDING * size * weight.detach().abs().flatten(1).sum(1).view(-1, *[1] * (x.ndim - 2))
    return sums - sums.detach().where(~is_whole & (sums.abs() <= noise), 0)


def denominators(x: Tensor) -> Tensor:
    """For each row, (N, 1, ...), one of `DENOMINATORS` that makes all of it whole, or 0."""
    found = torch.zeros_like(_largest(x))
    for denominator in DENOMINATORS:
        codes = x * denominator
        fits = _largest((codes - codes.round()).abs() - ROUNDING * codes.abs()) <= 0
        found = found.masked_fill(fits, denominator)
    return found


def whole_if_near(x: Tensor) -> Tensor:
    """Rounds what is whole but for float32's rounding. The gradient is 1."""
    return _rounded(x, (x - x.round()).abs() <= 4 * ROUNDING * x.abs())


def _largest(x: Tensor) -> Tensor:
    return x.amax(tuple(range(1, x.ndim)), keepdim=True)


def _rounded(x: Tensor, where: Tensor) -> Tensor:
    """In place, which keeps the memory order. Both steps are exact, since a number is near its rounding."""
    return x.add_((x.detach().round() - x.detach()).where(where, 0))
