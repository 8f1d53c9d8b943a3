"""Training a batchnorm so that no position of a sequence sees another: not its future, and not its padding."""

from typing import Any

import torch
from torch import Tensor

from qnets.quantizers.base import along


def running_norm(x: Tensor, norm: Any) -> Tensor:
    """weight·(x − mean[c]) / std[c] + bias on (N, C, ...), with a batchnorm's statistics of earlier batches.

    Each backward pass updates them. Until the first, each position uses its own, across its channels.
    """
    dtype, x = x.dtype, x.to(norm.weight.dtype)
    mean, var = along(norm.running_mean, x, 1), along(norm.running_var, x, 1)
    is_new = norm.num_batches_tracked == 0
    if torch.compiler.is_compiling() or not x.is_cpu or is_new:  # only on the CPU is it free to look
        own_var, own_mean = torch.var_mean(x.detach(), 1, correction=0, keepdim=True)
        mean, var = own_mean.where(is_new, mean), own_var.where(is_new, var)
    scale = along(norm.weight, x, 1) * (var + norm.eps).rsqrt()
    y = torch.addcmul(along(norm.bias, x, 1), x - mean, scale)
    if x.numel() > x.shape[1]:  # one value has no variance
        batch = torch.var_mean(x.detach(), [0, *range(2, x.ndim)])
        running = norm.running_var, norm.running_mean, norm.num_batches_tracked
        y = _Remember.apply(y, norm.momentum or 0.0, *batch, *running)
    return y.to(dtype)


class _Remember(torch.autograd.Function):
    """Passes y on, and takes a batch into the running statistics when its gradient comes back."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, momentum: float, *statistics: Tensor) -> Tensor:
        ctx.momentum, ctx.statistics = momentum, statistics
        return y.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        var, mean, running_var, running_mean, count = ctx.statistics
        share = (1 / count.add_(1)).clamp(min=ctx.momentum).to(running_var.dtype)
        running_var.lerp_(var.to(share.dtype), share)
        running_mean.lerp_(mean.to(share.dtype), share)
        return gradient, *[None] * 6
