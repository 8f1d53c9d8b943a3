"""Sums with whole weights that come out the same in any order of addition, so that a tie is a tie on every path.

Images have plain backgrounds, so many sums lie exactly on a quantizer's threshold, where rounding would decide them.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from qnets.ops.choice import backend_for

# Of k-bit levels, 8-bit pixels, decimal steps and small fractions. Where several fit a row, they give the same sums.
DENOMINATORS = (1, 31, 63, 100, 127, 240, 255)
ROUNDING = 2**-22  # the share by which a number that is right on paper may be off in float32
USUAL_SIZE = 4.0  # normalized pixels are smaller than this
LEAST_FOR_KERNELS = 2**13  # inputs and weights, below which loading Numba does not pay


def exact_sums(multiply: Callable[[Tensor], Tensor], x: Tensor, weight: Tensor) -> Tensor:
    """multiply(x), which applies `weight` (out, ...) to each row of x (N, ...). The gradient is multiply's own.

    A row of whole numbers over a denominator n gives round(multiply(n·x)) / n. In any other row, such as one of
    normalized pixels, a sum that is within its inputs' rounding of zero is zero.
    """
    noise = noise_of(x.detach())
    may_look = x.is_cpu and backend_for(x, weight) and not torch.compiler.is_compiling()
    if may_look and len(x) and x.numel() + weight.numel() >= LEAST_FOR_KERNELS:
        from qnets.backends.cpu import exact_sums as cpu

        return cpu.exact_sums(multiply, x, noise, DENOMINATORS, lambda: gains(weight))
    denominator = denominators(x.detach(), noise)
    is_whole, denominator = denominator > 0, denominator.clamp(min=1)
    sums = multiply(_rounded(x.clone().mul_(denominator), is_whole))
    is_zero = sums.detach().abs() <= noise.masked_fill(is_whole, 0) * gains(weight)
    return _rounded(sums - sums.detach().where(is_zero, 0), is_whole) / denominator


def noise_of(x: Tensor) -> Tensor:
    """For each row, (N, 1, ...), how far rounding may have moved its numbers.

    It is the same for all rows but small ones, so that a frozen model can hold it in its thresholds.
    """
    return (_largest(x.abs()) * (8 * ROUNDING)).clamp(max=USUAL_SIZE * ROUNDING)


def gains(weight: Tensor) -> Tensor:
    """Σ|w| for each output, (out, 1, ...): how far its sum may move if each input moves by 1."""
    return weight.detach().abs().sum(tuple(range(1, weight.ndim)), keepdim=True).squeeze(1)


def denominators(x: Tensor, noise: Tensor) -> Tensor:
    """For each row, (N, 1, ...), the first of `DENOMINATORS` that makes all of it whole, or 0."""
    found = torch.zeros_like(noise)
    for denominator in reversed(DENOMINATORS):
        codes = x * denominator
        found = found.masked_fill(_largest(codes.sub_(codes.round()).abs_()) <= noise * denominator, denominator)
    return found


def whole_if_near(x: Tensor) -> Tensor:
    """Rounds what is whole but for float32's rounding. The gradient is 1."""
    return _rounded(x, (x - x.round()).abs() <= 4 * ROUNDING * x.abs())


def _largest(x: Tensor) -> Tensor:
    return x.amax(tuple(range(1, x.ndim)), keepdim=True)


def _rounded(x: Tensor, where: Tensor) -> Tensor:
    """In place, which keeps the memory order. Both steps are exact, since a number is near its rounding."""
    return x.add_((x.detach().round() - x.detach()).where(where, 0))
