"""From what users pass to tensors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def as_tensor(values: Any) -> Tensor:
    """A tensor, an array or nested lists as a tensor. NumPy's float64 becomes the float32 that models have."""
    if not isinstance(values, Tensor):
        is_array = hasattr(values, "__array__") or isinstance(values, list | tuple | range | int | float)
        array = np.asarray(values if is_array else None)  # NumPy would try to index a model or a data set
        if array.dtype.kind not in "biuf":
            raise TypeError(f"expected numbers in a tensor, an array or a list, got {type(values).__name__}")
        # torch cannot share an array that is read-only or has negative strides.
        values = torch.from_numpy(np.require(array, requirements=["C", "W"]))
    return values.float() if values.dtype == torch.float64 else values


def as_input(values: Any) -> Tensor:
    """The same for a model's input, where uint8 stands for pixels / 255."""
    tensor = as_tensor(values)
    return divided(tensor, 255) if tensor.dtype == torch.uint8 else tensor


def divided(x: Tensor, number: float) -> Tensor:
    """x / number, rounded alike on every device. Given a Python number, CUDA would multiply by its reciprocal."""
    return x / x.new_full((), number, dtype=x.dtype if x.is_floating_point() else torch.float32)
