"""Between torch's axes, with channels second, and the kernels' memory, with channels last."""

import math

import torch
from torch import Tensor

from qnets.backends.cpu.kernels.steps import NORM_NUMBERS, round_up
from qnets.torch_internals import with_storage
from qnets.window import Geometry


def channels_last(values: Tensor) -> Tensor:
    """(N, C, ...) as contiguous float32 (N, ..., C)."""
    return (values.movedim(1, -1) if values.ndim > 2 else values).float().contiguous()


def is_usual_order(x: Tensor) -> bool:
    """Whether torch's convolution of `x` would be contiguous, and not channels-last."""
    return x.stride(1) != 1 or x.ndim == 3


def channels_second(values: Tensor, usual_order: bool) -> Tensor:
    """(N, ..., C) as (N, C, ...). It is not a view, so that it may be changed in place."""
    if values.ndim == 2:
        return values
    return (values.movedim(-1, 1).contiguous() if usual_order else values.movedim(-1, 1)).detach()


def ordered_like(x: Tensor, strides: tuple[int, ...]) -> Tensor:
    """The same values in this memory order."""
    return x if x.stride() == strides else x.new_empty_strided(x.shape, strides).copy_(x)


def new_choices(sums: Tensor, geometry: Geometry) -> Tensor:
    """Room for which window each pool chose, for sums (N, *size, out). It is empty if there is no pool."""
    rows = sums.numel() // sums.shape[-1] if math.prod(geometry.pool) > 1 else 0
    return sums.new_empty(rows, round_up(sums.shape[-1], 16), dtype=torch.uint8)


def new_norm_numbers(weight: Tensor) -> Tensor:
    """Room for what a batchnorm's kernels work out for each channel."""
    return weight.new_empty(NORM_NUMBERS, round_up(weight.shape[0], 16))


def readable_gradient(gradient: Tensor) -> Tensor:
    """A gradient in memory of its own, for the kernels' backward passes, which autograd cannot see into."""
    if torch.is_grad_enabled() or (stored := with_storage(gradient)) is None:
        raise RuntimeError("for second or batched derivatives, run all passes under `with qnets.layers.plain_torch():`")
    return stored
