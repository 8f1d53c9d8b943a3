"""Step quantizers on the CPU in one pass each way, keeping one bit an element for the backward pass."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qnets.kernels.quantizing import masked_values, step_values
from qnets.quantizers.fast import Steps, refuse_second_derivative, run_kernel


def step(x: Tensor, steps: Steps, width: float = 0, mask: Tensor | None = None) -> Tensor:
    """The rule applied to `x`, in its memory order. A `mask` receives the bits of |x| ≤ width."""
    y = torch.empty_like(x)
    numbers = np.array([*steps, width], np.float32)
    _run(step_values, _ordered_like(x, y.stride()), y, mask, numbers)
    return y


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, steps: Steps, width: float) -> Tensor:
        mask = x.new_empty(math.ceil(x.numel() / 16), dtype=torch.int16)
        y = step(x, steps, width, mask)
        ctx.save_for_backward(mask)
        ctx.strides = y.stride()
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        refuse_second_derivative()
        passed = gradient.new_empty_strided(gradient.shape, ctx.strides)
        _run(masked_values, _ordered_like(gradient, ctx.strides), passed, *ctx.saved_tensors)
        return passed, None, None


def _ordered_like(x: Tensor, strides: tuple[int, ...]) -> Tensor:
    return x if x.stride() == strides else x.new_empty_strided(x.shape, strides).copy_(x)


def _run(kernel: Any, source: Tensor, target: Tensor, mask: Tensor | None, *more: np.ndarray) -> None:
    addresses = source.data_ptr(), target.data_ptr(), 0 if mask is None else mask.data_ptr()
    run_kernel(kernel, target.numel() / 2**17, 0, *addresses, target.numel(), *more, keep=(source, target, mask))
