"""The product of a dense layer or a convolution, with the pool behind it."""

from typing import Any

import torch
from torch import Tensor, nn

from qnets.ops import compiled
from qnets.ops.choice import backend_for, may_pass_over, rule_of
from qnets.ops.plain_product import plain_product
from qnets.window import Geometry, Shape, Window

MAX_POOLS = {1: nn.MaxPool1d, 2: nn.MaxPool2d, 3: nn.MaxPool3d}


def product(
    x: Tensor, weight: Tensor, quantizer: Any, window: Window, pad_value: float, pool: nn.Module, exact: bool
) -> Tensor:
    """pool(x ⋆ quantizer(weight)), from x (N, groups·in, *size) and weight (out, in, *kernel) to (N, out, *new size).

    A dense layer has a window of no axes. With `exact` the quantized weights are whole, and `exact_sums` applies.
    As one operation it never has to hold the quantized weights, or the sums that the pool drops, as floats.
    """
    backend, geometry = backend_for(x, weight), Geometry(window, pad_value, _tiling(pool, x.ndim - 2))
    may_reorder = pool.training and not exact  # in evaluation, float sums always come from torch's own product
    is_taken = backend and backend.takes_product(x, weight, geometry, may_reorder)
    rule = rule_of(quantizer) if is_taken else None
    values, sums = weight if rule else quantizer(weight), None
    if is_taken and not torch.compiler.is_compiling():
        sums = backend.product(x, values, rule, geometry)
    elif is_taken and (exact or quantizer.levels or backend.is_stem(x, geometry)):
        sums = compiled.product(x, values, rule, geometry, exact)
    if sums is None:
        sums = plain_product(x, quantizer(weight) if rule else values, geometry, exact)
    return sums if geometry.pool else pool(sums)


def _tiling(pool: Any, dims: int) -> Shape:
    """The size of a stock max-pool whose windows tile its input, or else ()."""
    if type(pool) is not MAX_POOLS.get(dims) or not may_pass_over(pool, type(pool)):
        return ()
    settings = pool.kernel_size, pool.stride, pool.padding, pool.dilation
    kernel, stride, padding, dilation = [tuple(n) if isinstance(n, tuple | list) else (n,) * dims for n in settings]
    is_plain = not (pool.ceil_mode or pool.return_indices or any(padding)) and dilation == (1,) * dims
    return kernel if is_plain and kernel == stride and len(kernel) == dims else ()
