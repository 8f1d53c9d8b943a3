"""A batchnorm in training, with the step quantizer behind it, as one operation on the CPU."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from qnets.backends.cpu.kernels.batchnorm import NUMBERS, normalize, normalize_gradient
from qnets.backends.cpu.kernels.steps import round_up
from qnets.backends.cpu.kernels.vectors import LANES
from qnets.backends.cpu.launch import run_kernel
from qnets.backends.cpu.memory_order import ordered_like, readable_gradient
from qnets.backends.cpu.tape import recorded
from qnets.rule import NO_RULE, Rule

CHUNK_ELEMENTS, LEAST_CHUNK_ROWS, MOST_CHUNKS = 2**14, 128, 64


class NormThenStep(torch.autograd.Function):
    """rule(norm(x)) for float32 (N, C, ...) that is stored channels-last. It keeps only `x` for the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, running: tuple[Any, ...], rule: Rule | None
    ) -> Tensor:
        y, numbers = torch.empty_like(x), np.zeros((NUMBERS, round_up(x.shape[1], LANES)), np.float32)
        mean, variance, count = (tensor.numpy() for tensor in running[:3])
        _run(normalize, (x, y), rule, numbers, weight.numpy(), bias.numpy(), mean, variance, *running[3:])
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
    addresses, sums = [matrix.data_ptr() for matrix in matrices], np.empty((chunks, channels, 2))
    arguments = *addresses, count // channels, rule or NO_RULE, bool(rule), numbers, sums, *more
    run_kernel(kernel, chunks, 2 * numbers.strides[0], *arguments, keep=matrices)
