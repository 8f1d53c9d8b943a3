"""The definition of a layer's product."""

import torch
from torch import Tensor
from torch.nn import functional

from qnets.ops.exact_sums import exact_sums
from qnets.window import Geometry

_CONVOLUTIONS = {1: functional.conv1d, 2: functional.conv2d, 3: functional.conv3d}
_MAX_POOLS = {1: functional.max_pool1d, 2: functional.max_pool2d, 3: functional.max_pool3d}


def plain_product(x: Tensor, weight: Tensor, geometry: Geometry, exact: bool) -> Tensor:
    """max_pool(x ⋆ weight). Float32 weights follow an input of 16 bits, whose sums are never `exact`."""
    window, pad_value, pool = geometry
    padding = window.before
    if pad_value or window.before != window.after:
        x = functional.pad(x, [side for margin in window.margins[::-1] for side in margin], value=pad_value)
        padding = (0,) * len(padding)
    if x.dtype in (torch.bfloat16, torch.float16):
        weight = weight.to(x.dtype)

    def multiply(x: Tensor) -> Tensor:
        if not window.kernel:
            return functional.linear(x, weight)
        groups = int(x.shape[1]) // int(weight.shape[1])
        sums = _CONVOLUTIONS[len(padding)](x, weight, None, window.stride, padding, window.dilation, groups)
        return _MAX_POOLS[len(pool)](sums, pool) if pool else sums  # which leaves fewer sums to make exact

    is_float32 = x.dtype == torch.float32 and not (x.is_meta or torch.is_autocast_enabled(x.device.type))
    return exact_sums(multiply, x, weight) if exact and is_float32 else multiply(x)
