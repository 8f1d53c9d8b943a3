"""The way into the layers' fast path. It is apart from the path itself so that Numba loads only when needed."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qnets.quantizers.fast import kernels_can_read

# Below these, torch's own kernels are as quick.
LEAST_MACS, LEAST_ROWS, LEAST_CHANNELS = 2**24, 12, 12


class Geometry(NamedTuple):
    """A convolution's settings, with one entry for each axis: none for a dense layer."""

    stride: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    margins: tuple[tuple[int, int], ...] = ()
    pool: tuple[int, ...] = ()
    pad_value: float = 0


def fast_product(x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor | None:
    """max_pool(x ⋆ weight) by way of bits, where that applies and pays, else None. The sums are the same."""
    if not kernels_can_read(x, weight) or weight.dtype != torch.float32:
        return None
    if x.dtype != torch.float32 and not (x.dtype == torch.bfloat16 and torch.is_autocast_enabled("cpu")):
        return None
    axes = zip(
        x.shape[2:], weight.shape[2:], geometry.stride, geometry.dilation, geometry.margins, geometry.pool, strict=True
    )
    size = [
        ((n + sum(margin) - gap * (k - 1) - 1) // step + 1) // pool * pool for n, k, step, gap, margin, pool in axes
    ]
    macs = len(x) * math.prod(max(0, length) for length in size) * weight.numel()
    if macs < LEAST_MACS or len(x) < LEAST_ROWS or min(weight.shape[:2]) < LEAST_CHANNELS:
        return None
    if not all(_begins_with_signs(tensor) for tensor in (x, weight)) or geometry.pad_value % 1:
        return None
    from qnets.layers.on_bits import product_on_bits

    return product_on_bits(x, weight, geometry)


def _begins_with_signs(tensor: Tensor) -> bool:
    """A glance that spares float layers the cost of an attempt."""
    return set(tensor.detach().as_strided([min(16, tensor.shape[1])], [tensor.stride(1)]).tolist()) <= {-1, 0, 1}


def fusable_pool(pool: Any, dims: int) -> tuple[int, ...] | None:
    """The size of a stock max-pool whose windows tile its input, if it is small enough for the kernel."""
    if type(pool) not in (nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d) or pool.ceil_mode or pool.return_indices:
        return None
    kernel, stride, padding, dilation = (
        tuple(value) if isinstance(value, tuple | list) else (value,) * dims
        for value in (pool.kernel_size, pool.stride, pool.padding, pool.dilation)
    )
    tiles = kernel == stride and not any(padding) and dilation == (1,) * dims
    return kernel if tiles and math.prod(kernel) <= 16 else None
