"""The product of a dense layer or a convolution, with the pool behind it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qnets.levels import is_signs
from qnets.ops import compiled
from qnets.ops.choice import backend_for, may_pass_over, rule_of
from qnets.ops.plain_product import plain_product
from qnets.window import Geometry, Shape, Window

MAX_POOLS = {1: nn.MaxPool1d, 2: nn.MaxPool2d, 3: nn.MaxPool3d}


class Weights(NamedTuple):
    """The weights quantizer(latent).

    Attributes:
        levels: Those that they declare; none for floats.
        are_exact: Whether they are whole, and their sums are to be `exact_sums`.
    """

    latent: Tensor
    quantizer: Any
    levels: tuple[float, ...]
    are_exact: bool


def product(x: Tensor, weights: Weights, window: Window, pad_value: float, pool: nn.Module) -> Tensor:
    """pool(x ⋆ weights), from x (N, groups·in, *size) and weights (out, in, *kernel) to (N, out, *new size).

    A dense layer has a window of no axes. As one operation it never has to hold the quantized weights, or the sums
    that the pool drops, as floats.
    """
    latent, quantizer, levels, exact = weights
    backend, geometry = backend_for(x, latent), Geometry(window, pad_value, _tiling(pool, x.ndim - 2))
    may_reorder = pool.training and not exact  # in evaluation, float sums always come from torch's own product
    is_taken = backend and backend.takes_product(x, latent, geometry, is_signs(levels), may_reorder)
    rule = rule_of(quantizer) if is_taken else None
    values, sums = latent if rule else quantizer(latent), None
    if is_taken and torch.compiler.is_compiling():
        sums = compiled.product(x, values, rule, geometry, exact)
    elif is_taken:
        sums = backend.product(x, values, rule, geometry)
    if sums is None:
        sums = plain_product(x, quantizer(latent) if rule else values, geometry, exact)
    return sums if geometry.pool else pool(sums)


def _tiling(pool: Any, dims: int) -> Shape:
    """The size of a stock max-pool whose windows tile its input, or else ()."""
    if type(pool) is not MAX_POOLS.get(dims) or not may_pass_over(pool, type(pool)):
        return ()
    settings = pool.kernel_size, pool.stride, pool.padding, pool.dilation
    kernel, stride, padding, dilation = [tuple(n) if isinstance(n, (tuple, list)) else (n,) * dims for n in settings]
    is_plain = not (pool.ceil_mode or pool.return_indices or any(padding)) and dilation == (1,) * dims
    return kernel if is_plain and kernel == stride and len(kernel) == dims else ()
