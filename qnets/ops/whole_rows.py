"""Rows as whole numbers times a scale."""

import torch
from torch import Tensor

from qnets.tensors import divided


def row_units(x: Tensor, steps: int) -> Tensor:
    """max|x| / steps for each row of x (N, ...), as (N, 1, ...). It is above zero, and has at least 32 bits."""
    largest = x.detach().abs().amax(tuple(range(1, x.ndim)), keepdim=True)
    largest = largest.to(torch.promote_types(x.dtype, torch.float32))
    return divided(largest, steps).clamp(min=torch.finfo(largest.dtype).tiny)
