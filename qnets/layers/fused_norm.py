"""A batchnorm in training, with the step quantizer behind it, as one operation on the CPU."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from qnets.kernels.batchnorm import NUMBERS, normalize, normalize_gradient
from qnets.kernels.rule import NO_RULE, Rule
from qnets.kernels.steps import round_up
from qnets.kernels.vectors import LANES
from qnets.quantizers.fast import ordered_like, readable_gradient
from qnets.quantizers.launch import recorded, run_kernel

CHUNK_ELEMENTS, LEAST_CHUNK_ROWS, MOST_CHUNKS = 2**14, 128, 64


class NormThenStep(torch.autograd.Function):
    """rule(norm(x)) for float32 (N, C, ...) that is stored channels-last. It keeps only `x` for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, norm: Any, rule: Rule | None) -> Tensor:
        y, numbers = torch.empty_like(x), np.zeros((NUMBERS, round_up(x.shape[1], LANES)), np.float32)
        statistics = norm.running_mean.numpy(), norm.running_var.numpy(), float(norm.momentum), float(norm.eps)
        _run(normalize, (x, y), rule, numbers, weight.numpy(), bias.numpy(), *statistics)
        count = norm.num_batches_tracked.numpy()
        recorded(lambda: count.fill(count.item() + 1))  # torch's add_ takes as long as a small kernel
        ctx.save_for_backward(x)
        ctx.rule, ctx.numbers, ctx.strides = rule, numbers, y.stride()
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gradient = readable_gradient(gradient)
        x, gradient = ordered_like(ctx.saved_tensors[0], ctx.strides), ordered_like(gradient, ctx.strides)
        to_x, to_weight, to_bias = torch.empty_like(x), x.new_empty(x.shape[1]), x.new_empty(x.shape[1])
        _run(normalize_gradient, (x, gradient, to_x), ctx.rule, ctx.numbers, to_weight.numpy(), to_bias.numpy())
        return to_x, to_weight, to_bias, None, None


def _run(kernel: Any, matrices: tuple[Tensor, ...], rule: Rule | None, numbers: np.ndarray, *more: Any) -> None:
    count, channels = matrices[0].numel(), matrices[0].shape[1]
    chunks = max(1, min(MOST_CHUNKS, count // CHUNK_ELEMENTS, count // channels // LEAST_CHUNK_ROWS))
    run_kernel(
        kernel, chunks, 2 * numbers.strides[0], *(matrix.data_ptr() for matrix in matrices), count // channels,
        rule or NO_RULE, bool(rule), numbers, np.empty((chunks, channels, 2)), *more, keep=matrices,
    )  # fmt: skip
