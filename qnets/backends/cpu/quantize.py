"""Step quantizers on the CPU in one pass each way, keeping one bit an element for the backward pass."""

import math
from typing import Any

import torch
from torch import Tensor

from qnets.backends.cpu.kernels.quantizing import masked_values, step_values
from qnets.backends.cpu.launch import run_kernel
from qnets.backends.cpu.memory_order import ordered_like, readable_gradient
from qnets.rule import Rule


def step(x: Tensor, rule: Rule, mask: Tensor | None = None) -> Tensor:
    """The rule applied to `x`, in its memory order. A `mask` receives the bits of |x| ≤ width."""
    y = torch.empty_like(x)
    _run(step_values, ordered_like(x, y.stride()), y, mask, rule)
    return y


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rule: Rule) -> Tensor:
        mask = x.new_empty(math.ceil(x.numel() / 16), dtype=torch.int16)
        y = step(x, rule, mask)
        ctx.save_for_backward(mask)
        ctx.strides = y.stride()
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        gradient = readable_gradient(gradient)
        passed = gradient.new_empty_strided(gradient.shape, ctx.strides)
        _run(masked_values, ordered_like(gradient, ctx.strides), passed, *ctx.saved_tensors)
        return passed, None


def _run(kernel: Any, source: Tensor, target: Tensor, mask: Tensor | None, *more: Rule) -> None:
    addresses = source.data_ptr(), target.data_ptr(), 0 if mask is None else mask.data_ptr()
    run_kernel(kernel, target.numel() / 2**14, 0, *addresses, target.numel(), *more, keep=(source, target, mask))
