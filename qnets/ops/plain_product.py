"""The definition of a layer's product."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from qnets.ops.exact_sums import exact_sums
from qnets.window import Geometry, Shape

_CONVOLUTIONS = {1: functional.conv1d, 2: functional.conv2d, 3: functional.conv3d}
_TRANSPOSED = {1: functional.conv_transpose1d, 2: functional.conv_transpose2d, 3: functional.conv_transpose3d}
_MAX_POOLS = {1: functional.max_pool1d, 2: functional.max_pool2d, 3: functional.max_pool3d}


def plain_product(x: Tensor, weight: Tensor, geometry: Geometry, exact: bool) -> Tensor:
    """max_pool(x ⋆ weight). Float32 weights follow an input of 16 bits, whose sums are never `exact`."""
    window, pad_value, pool = geometry
    padding = window.before
    if pad_value or window.before != window.after:
        x = functional.pad(x, torch_margins(window.margins), value=pad_value)
        padding = (0,) * len(padding)
    weight = _following(weight, x)

    def multiply(x: Tensor) -> Tensor:
        if not window.kernel:
            return functional.linear(x, weight)
        groups = int(x.shape[1]) // int(weight.shape[1])
        sums = _CONVOLUTIONS[len(padding)](x, weight, None, window.stride, padding, window.dilation, groups)
        return _MAX_POOLS[len(pool)](sums, pool) if pool else sums  # which leaves fewer sums to make exact

    return _sums(multiply, x, weight, exact)


def transposed_product(x: Tensor, weight: Tensor, stride: Shape, dilation: Shape, exact: bool) -> Tensor:
    """x ⋆ weight (out, in, *kernel), with stride − 1 zeros between x's positions, wherever the two overlap."""
    weight, groups = _following(weight, x), int(x.shape[1]) // int(weight.shape[1])
    own = turned(weight, groups)
    return _sums(lambda x: _TRANSPOSED[len(stride)](x, own, None, stride, 0, 0, groups, dilation), x, weight, exact)


def with_zeros(x: Tensor, stride: Shape, margins: list[tuple[int, int]]) -> Tensor:
    """x with stride − 1 zeros between its positions, and then padded, or cropped where a margin is negative."""
    size = [(length - 1) * step + 1 for length, step in zip(x.shape[2:], stride, strict=True)]
    wide = x.new_zeros(*x.shape[:2], *size)
    wide[tuple(slice(None, None, step) for step in (1, 1, *stride))] = x
    return functional.pad(wide, torch_margins(margins))


def turned(weight: Tensor, groups: int) -> Tensor:
    """From a transposed convolution's weight (in, out / groups, *kernel) to the equal ordinary one, or back."""
    return weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(list(range(2, weight.ndim)))


def torch_margins(margins: list[tuple[int, int]]) -> list[int]:
    """(before, after) for each axis, as `functional.pad` takes them."""
    return [side for margin in margins[::-1] for side in margin]


def _following(weight: Tensor, x: Tensor) -> Tensor:
    return weight.to(x.dtype) if x.dtype in (torch.bfloat16, torch.float16) else weight


def _sums(multiply: Callable[[Tensor], Tensor], x: Tensor, weight: Tensor, exact: bool) -> Tensor:
    is_float32 = x.dtype == torch.float32 and not (x.is_meta or torch.is_autocast_enabled(x.device.type))
    return exact_sums(multiply, x, weight) if exact and is_float32 else multiply(x)
