"""How pools, dense layers and convolutions are lowered. Importing this adds them to `LOWERINGS`."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from qnets.freezing.builder import Builder
from qnets.freezing.moving import moved, on_axis
from qnets.freezing.operations import Call, lowers, shifted
from qnets.freezing.products import product
from qnets.freezing.signals import Signal
from qnets.freezing.stages import FreezeError, Function
from qnets.graph import Conv, Dense, Window
from qnets.ops.plain_product import turned, with_zeros


def _window(x: Signal, kernel: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1) -> Window:
    sizes = (
        np.broadcast_to(size, len(x.shape) - 1).tolist()
        for size in (kernel, stride or kernel, dilation, padding, padding)
    )
    return Window(*map(tuple, sizes))


def _reaching(window: Window, x: Signal, result: Tensor) -> Window:
    """With enough padding at the end for this many outputs, as `ceil_mode` and "same" padding need."""
    axes = zip(
        x.shape[1:], result.shape[2:], window.kernel, window.stride, window.dilation, window.margins, strict=True
    )
    after = tuple(max(b, (count - 1) * step + gap * (k - 1) + 1 - n - a) for n, count, k, step, gap, (a, b) in axes)
    return Window(window.kernel, window.stride, window.dilation, window.before, after)


@lowers("max_pool1d max_pool2d max_pool3d")
def _max_pool(
    call: Call, x: Signal, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1, *_: Any, **__: Any
) -> Signal:
    return call.pool(x, "max", _reaching(_window(x, kernel_size, stride, padding, dilation), x, call.result))


@lowers("avg_pool1d avg_pool2d avg_pool3d")
def _average_pool(
    call: Call,
    x: Signal,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Signal:
    window = _window(x, kernel_size, stride, padding)
    plain = _reaching(window, x, call.result) == window and (count_include_pad or not window.is_padded)
    call.require(plain and not divisor_override, "an average pool must divide every window by the kernel's size")
    return call.pool(x, "mean", window)


@lowers(" ".join(f"adaptive_{kind}_pool{dims}d" for kind in ("avg", "max") for dims in (1, 2, 3)))
def _adaptive_pool(call: Call, x: Signal, *_: Any, **__: Any) -> Signal:
    kernel, left = np.divmod(x.shape[1:], call.result.shape[2:])
    call.require(not left.any(), f"its output size must divide its input's, {x.shape[1:]}")
    return call.pool(x, "max" if "max" in call.function else "mean", _window(x, kernel))


@lowers("mean amax")
def _reduce(call: Call, x: Signal, dim: Any = (), keepdim: bool = False) -> Signal:
    axes = {int(axis) % x.example.ndim for axis in np.atleast_1d(dim)}
    call.require(axes and min(axes) and call.result.ndim > 1, f"{call.function} must keep the batch axis, and one more")
    if 1 in axes:  # the channels become a spatial axis
        x, axes = call.builder.settled(Signal(x.value, x.example[:, None], x.stages)), {axis + 1 for axis in axes}
    kernel = [length if axis in axes else 1 for axis, length in enumerate(x.shape[1:], 2)]
    kept = call.result.reshape(len(call.result), x.shape[0], *np.floor_divide(x.shape[1:], kernel))
    pooled = call.pool(x, "max" if call.function == "amax" else "mean", _window(x, kernel), kept)
    return Signal(pooled.value, call.result, pooled.stages)


@lowers("linear")
def _linear(call: Call, x: Signal, weight: Tensor, bias: Tensor | None = None) -> Signal:
    def lower(x: Signal) -> Signal:
        sums = dense(
            call.builder, call.name, x, weight_fields(call.name, weight), lambda y: functional.linear(y, weight)
        )
        return shifted(call.builder, call.name, sums, bias)

    y = on_axis(call.builder, call.name, x, -1, lower)
    return replace(y, example=call.result)  # torch's fused bias rounds its own way


def dense(builder: Builder, name: str, x: Signal, fields: dict[str, Any], multiply: Function) -> Signal:
    """`multiply`, a function of rows, on the channels of (N, C), or at each position of (N, C, L)."""
    if len(x.shape) == 1:
        return product(builder, x, Dense(name=name, **fields), multiply(x.example))
    sums = multiply(x.example.mT.flatten(0, 1)).unflatten(0, (len(x.example), -1)).mT.contiguous()
    node = Conv(name=name, window=_window(x, 1), **fields | {"weight": fields["weight"][..., None]})
    return product(builder, x, node, sums)


@lowers("conv1d conv2d conv3d")
def _convolution(
    call: Call,
    x: Signal,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Signal:
    sums = getattr(functional, call.function)(x.example, weight, None, stride, padding, dilation, groups)
    if isinstance(padding, str):
        padding = np.multiply(dilation, np.subtract(weight.shape[2:], 1)) // 2 if padding == "same" else 0
    window = _reaching(_window(x, weight.shape[2:], stride, padding, dilation), x, sums)
    node = Conv(name=call.name, window=window, groups=groups, **weight_fields(call.name, weight))
    return replace(shifted(call.builder, call.name, product(call.builder, x, node, sums), bias), example=call.result)


@lowers("conv_transpose1d conv_transpose2d conv_transpose3d")
def _transposed(
    call: Call,
    x: Signal,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Signal:
    """An ordinary convolution, of the input with zeros between its positions and around them."""
    call.require(isinstance(weight, Tensor), "its weights depend on the input")
    sums = getattr(functional, call.function)(
        x.example, weight, None, stride, padding, output_padding, groups, dilation
    )
    own, more = _window(x, weight.shape[2:], stride, padding, dilation), _window(x, output_padding).kernel
    starts = np.multiply(own.dilation, np.subtract(own.kernel, 1)) - own.before
    margins = [(int(start), int(start + extra)) for start, extra in zip(starts, more, strict=True)]
    x = moved(call.builder, call.name, x, lambda y: with_zeros(y, own.stride, margins))
    window, fields = _window(x, own.kernel, 1, 0, dilation), weight_fields(call.name, turned(weight, groups))
    y = product(call.builder, x, Conv(name=call.name, window=window, groups=groups, **fields), sums)
    return replace(shifted(call.builder, call.name, y, bias), example=call.result)


def weight_fields(name: str, weight: Any, levels: tuple[float, ...] = ()) -> dict[str, Any]:
    """A product's `weight` and `levels`."""
    if not isinstance(weight, Tensor):
        raise FreezeError(name, "its weights depend on the input")
    if not levels:
        return {"weight": weight.detach().numpy().copy()}
    table = torch.tensor(levels)
    codes = torch.bucketize(weight.contiguous(), table.unfold(0, 2, 1).mean(1), out_int32=True)
    if (table[codes] - weight).abs_().max() > 1e-6 * table.abs().max():
        raise FreezeError(name, f"its weight quantizer returns values that are not among its levels {levels}")
    return {"weight": codes.to(torch.uint8).numpy(), "levels": levels}
