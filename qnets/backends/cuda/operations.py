"""Every kind of node as torch operations, on float32 values that are stored channels-last: (N, *size, C).

Windows are gathered and then multiplied, since cuDNN may choose Winograd or FFT, whose sums are not whole.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from qnets.graph import (
    Activation,
    Affine,
    Constant,
    Conv,
    Dense,
    Join,
    Node,
    Pool,
    Remap,
    Reshape,
    Rounding,
    Threshold,
    Value,
    Window,
)

Operation = Callable[..., Tensor]


def operation(node: Node, x: Value, device: torch.device) -> Operation:
    """The node as a function of its inputs, the first of which is like `x`. It never waits for the device."""
    if type(node) not in _MAKERS:
        raise TypeError(f"a GPU cannot run a {type(node).__name__} node")
    return _MAKERS[type(node)](node, x, device)


def upload(array: Any, device: torch.device, dtype: Any = np.float32) -> Tensor:
    """A contiguous copy on the device. It is complete on return, so any stream may read it."""
    return torch.from_numpy(np.array(array, dtype, order="C")).to(device)


def _windows(window: Window, x: Value, fill: float, device: torch.device) -> Operation:
    """Gives (N, *output size, taps, C)."""
    table = upload(window.table(x.shape[1:]), device, np.int64)  # −1 reads the row of padding, which is the last
    return lambda values: functional.pad(values.flatten(1, -2), (0, 0, 0, 1), value=fill)[:, table]


def _dense(node: Dense, x: Value, device: torch.device) -> Operation:
    return partial(functional.linear, weight=upload(node.weight_values, device))


def _conv(node: Conv, x: Value, device: torch.device) -> Operation:
    windows, groups = _windows(node.window, x, node.pad_value, device), node.groups
    weights = upload(node.weight_values.reshape(groups, len(node.weight) // groups, x.channels // groups, -1), device)
    return lambda values: torch.einsum(
        "...tgi,goit->...go", windows(values).unflatten(-1, (groups, -1)), weights
    ).flatten(-2)


def _threshold(node: Threshold, x: Value, device: torch.device) -> Operation:
    thresholds, levels = upload(node.thresholds, device), upload(node.levels, device)
    falling = upload(node.falling, device, bool)

    def quantize(values: Tensor) -> Tensor:
        values = values[..., None].expand(*values.shape, node.repeat).flatten(-2)
        passed = torch.zeros_like(values, dtype=torch.int32)
        for row in thresholds:
            passed += (values >= row) ^ falling
        return levels[passed]

    return quantize


def _affine(node: Affine, x: Value, device: torch.device) -> Operation:
    scale, shift = upload(node.scale, device, np.float64), upload(node.shift, device, np.float64)
    return lambda values: torch.addcmul(shift, values, scale).float()  # in float64 the product is exact


def _activation(node: Activation, x: Value, device: torch.device) -> Operation:
    function, parameters = _ACTIVATIONS[node.kind], tuple(upload(node.parameters, device))
    return lambda values: function(values, *parameters)


def _pool(node: Pool, x: Value, device: torch.device) -> Operation:
    fill, reduce = _POOLS[node.kind]
    windows = _windows(node.window, x, fill, device)
    return lambda values: reduce(windows(values))


def _reshape(node: Reshape, x: Value, device: torch.device) -> Operation:
    return lambda values: values.movedim(-1, 1).reshape(len(values), *node.shape).movedim(1, -1)


def _remap(node: Remap, x: Value, device: torch.device) -> Operation:
    table = upload(np.moveaxis(node.table, 0, -1), device, np.int64)  # −1 reads the fill, which is last
    return lambda values: functional.pad(values.movedim(-1, 1).flatten(1), (0, 1), value=node.fill)[:, table]


def _constant(node: Constant, x: Value, device: torch.device) -> Operation:
    numbers = upload(np.moveaxis(node.numbers, 0, -1), device)
    return lambda values: numbers.repeat(len(values), *[1] * numbers.ndim)


def _join(node: Join, x: Value, device: torch.device) -> Operation:
    return _JOINS[node.kind]


_ACTIVATIONS: dict[str, Operation] = {
    "clip": torch.clamp,
    "prelu": lambda values, slopes: torch.where(values > 0, values, slopes * values),
    "divide": torch.div,
    "hardsigmoid": functional.hardsigmoid,
    "hardswish": functional.hardswish,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "softmax": partial(torch.softmax, dim=-1),
    "log_softmax": partial(torch.log_softmax, dim=-1),
}
_POOLS: dict[str, tuple[float, Operation]] = {
    "max": (-math.inf, lambda windows: windows.amax(-2)),
    "mean": (0.0, lambda windows: windows.mean(-2, dtype=torch.float64).float()),  # CUDA multiplies by 1 / count
}
_JOINS: dict[str, Operation] = {
    "add": torch.add,
    "multiply": torch.mul,
    "divide": torch.div,
    "concat": lambda *parts: torch.cat(parts, -1),
}
_MAKERS: dict[type, Callable[[Any, Value, torch.device], Operation]] = {
    Activation: _activation,
    Affine: _affine,
    Constant: _constant,
    Conv: _conv,
    Dense: _dense,
    Join: _join,
    Pool: _pool,
    Remap: _remap,
    Reshape: _reshape,
    Rounding: _threshold,
    Threshold: _threshold,
}
