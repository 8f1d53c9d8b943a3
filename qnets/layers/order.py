"""Between torch's axes, with channels second, and the kernels' memory, with channels last."""

from torch import Tensor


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
