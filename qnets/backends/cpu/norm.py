"""A batchnorm in training, with the step quantizer behind it, on float32 (N, ..., C) in contiguous memory."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from qnets.backends.cpu.kernels.batchnorm import normalize, normalize_gradient
from qnets.backends.cpu.launch import run_kernel
from qnets.backends.cpu.memory_order import channels_last, channels_second, new_norm_numbers, readable_gradient
from qnets.backends.cpu.tape import recorded
from qnets.rule import NO_RULE, Rule

CHUNK_ELEMENTS, LEAST_CHUNK_ROWS, MOST_CHUNKS = 2**14, 128, 64


def forward(x: Tensor, tensors: Any, momentum: float, eps: float, rule: Rule | None) -> tuple[Tensor, Tensor]:
    """rule(norm(x)), and the numbers that `backward` needs. `tensors` are the weight, bias, mean and variance."""
    y, numbers = torch.empty_like(x), new_norm_numbers(tensors[0])
    _run(
        normalize,
        (x, y, *map(Tensor.contiguous, tensors[:2])),
        rule,
        numbers,
        *map(Tensor.numpy, tensors[2:]),
        momentum,
        eps,
    )
    return y, numbers


def backward(x: Tensor, numbers: Tensor, gradient: Tensor, rule: Rule | None) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the input, the weight and the bias."""
    to_x, to_weight, to_bias = torch.empty_like(x), x.new_empty(x.shape[-1]), x.new_empty(x.shape[-1])
    _run(normalize_gradient, (x, gradient, to_x), rule, numbers, to_weight.numpy(), to_bias.numpy())
    return to_x, to_weight, to_bias


class NormThenStep(torch.autograd.Function):
    """The same on (N, C, ...) that is stored channels-last. It keeps little but `x` for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, running: Any, settings: Any) -> Tensor:
        y, ctx.numbers = forward(channels_last(x), (weight, bias, *running[:2]), *settings)
        count = running[2].numpy()
        recorded(lambda: count.fill(count.item() + 1))  # torch's add_ takes as long as a small kernel
        ctx.save_for_backward(x)
        ctx.rule = settings[-1]
        return channels_second(y, False)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, gradient = channels_last(ctx.saved_tensors[0]), channels_last(readable_gradient(gradient))
        to_x, to_weight, to_bias = backward(x, ctx.numbers, gradient, ctx.rule)
        return channels_second(to_x, False), to_weight, to_bias, None, None


def _run(kernel: Any, tensors: tuple[Tensor, ...], rule: Rule | None, numbers: Tensor, *more: Any) -> None:
    """Tensors go by address where they can, since FSDP cannot free one that NumPy has seen."""
    count, channels = tensors[0].numel(), tensors[0].shape[-1]
    chunks = max(1, min(MOST_CHUNKS, count // CHUNK_ELEMENTS, count // channels // LEAST_CHUNK_ROWS))
    addresses, sums = [tensor.data_ptr() for tensor in tensors], np.empty((chunks, channels, 2))
    arguments = *addresses, count // channels, rule or NO_RULE, bool(rule), numbers.numpy(), sums, *more
    run_kernel(kernel, chunks, 8 * numbers.shape[1], *arguments, keep=tensors)
