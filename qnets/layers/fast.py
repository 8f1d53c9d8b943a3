"""The way into the layers' fast path. It is apart from the path itself so that Numba loads only when needed."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from qnets.kernels.steps import MAX_POOLED, pooled_table, window_table
from qnets.levels import is_signs
from qnets.quantizers import Quantizer
from qnets.quantizers.fast import can_be_skipped, kernels_can_read

BATCHNORMS = {0: nn.BatchNorm1d, 1: nn.BatchNorm1d, 2: nn.BatchNorm2d, 3: nn.BatchNorm3d}
# Below these, torch's own kernels are as quick.
LEAST_MACS, LEAST_ROWS, LEAST_CHANNELS = 2**15, 12, 8
LEAST_NORMALIZED, LEAST_STEM_MACS = 2**8, 2**24
MOST_STEM_CHANNELS = 4


class Geometry(NamedTuple):
    """A convolution's settings, with one entry for each axis: none for a dense layer."""

    stride: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    margins: tuple[tuple[int, int], ...] = ()
    pool: tuple[int, ...] = ()
    pad_value: float = 0

    @functools.lru_cache(maxsize=256)  # noqa: B019 (the few geometries that it keeps alive are tiny)
    def window(self, size: tuple[int, ...], kernel: tuple[int, ...]) -> tuple[np.ndarray, tuple[int, ...]]:
        """The table (positions, pooled, taps) of what each output reads, and the output's size."""
        table = pooled_table(window_table(size, kernel, self.stride, self.dilation, self.margins), self.pool)
        return np.ascontiguousarray(table.reshape(-1, *table.shape[-2:])), table.shape[:-2]


def fast_product(x: Tensor, weight: Tensor, quantizer: Quantizer, geometry: Geometry) -> Tensor | None:
    """max_pool(x ⋆ quantizer(weight)) by qnets' kernels, where they apply and pay, else None."""
    if not kernels_can_read(x, weight) or weight.dtype != torch.float32 or x.shape[1] != weight.shape[1]:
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
    if macs >= LEAST_STEM_MACS and math.prod(geometry.pool) > 1 and _is_stem(x, weight):
        from qnets.layers.pooled_stem import PooledStem

        return PooledStem.apply(x, quantizer(weight), geometry)
    if macs < LEAST_MACS or len(x) < LEAST_ROWS or min(weight.shape[:2]) < LEAST_CHANNELS:
        return None
    if geometry.pad_value % 1 or not _begins_with_signs(x) or not (quantizer.levels or _begins_with_signs(weight)):
        return None
    from qnets.layers.on_bits import product_on_bits

    return product_on_bits(x, weight, quantizer, geometry)


def normalize_and_quantize(x: Tensor, norm: Any, activation: nn.Module, quantizer: Quantizer) -> Tensor:
    """quantizer(activation(norm(x))). In training, one kernel does a stock batchnorm's work, and a step rule's too."""
    if not _is_fusable_batchnorm(norm, x):
        return quantizer(activation(norm(x)))
    from qnets.layers.fused_norm import NormThenStep

    rule = quantizer.fusable_rule() if can_be_skipped(activation, nn.Identity.forward) else None
    y = NormThenStep.apply(x, norm.weight, norm.bias, norm, rule)
    return y if rule else quantizer(activation(y))


def _is_fusable_batchnorm(norm: Any, x: Tensor) -> bool:
    if not (norm.training and kernels_can_read(x) and type(norm) is BATCHNORMS.get(x.ndim - 2)):
        return False
    tensors: tuple[Any, ...] = norm.weight, norm.bias, norm.running_mean, norm.running_var
    return (
        x.numel() >= max(LEAST_NORMALIZED, 2 * x.shape[1])
        and (x.movedim(1, -1) if x.ndim > 2 else x).is_contiguous()
        and norm.track_running_stats
        and norm.momentum is not None
        and can_be_skipped(norm, nn.BatchNorm1d.forward)
        and kernels_can_read(*tensors)
        and all(tensor.dtype == x.dtype == torch.float32 and tensor.shape == x.shape[1:2] for tensor in tensors)
    )


def _is_stem(x: Tensor, weight: Tensor) -> bool:
    """With so few inputs, writing the sums before the pool would cost more than computing them."""
    return weight.shape[1] <= MOST_STEM_CHANNELS and not x.requires_grad


def _begins_with_signs(tensor: Tensor) -> bool:
    """A glance that spares float layers the cost of an attempt."""
    return is_signs(tensor.detach().as_strided([min(16, tensor.shape[1])], [tensor.stride(1)]).tolist())


def fusable_pool(pool: Any, dims: int) -> tuple[int, ...] | None:
    """The size of a stock max-pool whose windows tile its input, if it is small enough for the kernel."""
    if type(pool) not in (nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d) or pool.ceil_mode or pool.return_indices:
        return None
    if not can_be_skipped(pool, type(pool).forward):
        return None
    kernel, stride, padding, dilation = (
        tuple(value) if isinstance(value, tuple | list) else (value,) * dims
        for value in (pool.kernel_size, pool.stride, pool.padding, pool.dilation)
    )
    tiles = kernel == stride and not any(padding) and dilation == (1,) * dims
    return kernel if tiles and math.prod(kernel) <= MAX_POOLED else None
