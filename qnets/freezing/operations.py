"""How each torch function and tensor method is lowered. torch's own modules arrive here as the functions they call."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qnets.freezing.builder import Builder
from qnets.freezing.checking import check_agreement
from qnets.freezing.moving import as_signal, joined, moved, on_axis
from qnets.freezing.signals import Signal
from qnets.freezing.stages import LARGEST, FreezeError, Function, Stage, affine, division
from qnets.graph import Activation, Pool, Window
from qnets.quantizers.base import along

JOINS = {"add": "add", "sub": "add", "mul": "multiply", "div": "divide", "truediv": "divide"}
LOWERINGS: dict[str, Callable[..., Any]] = {}


@dataclass(frozen=True)
class Call:
    """One call in the model: `result` is what it returned, and `apply` makes it again on another tensor."""

    builder: Builder
    name: str
    function: str
    result: Tensor
    apply: Function

    def require(self, condition: Any, reason: str) -> None:
        if not condition:
            raise FreezeError(self.name, reason)

    def checked(self, y: Signal) -> Signal:
        """`y` as this call's result, once it agrees with the real one."""
        check_agreement(self.name, y.example, self.result)
        if not y.stages:
            self.builder.examples[y.value] = self.result.reshape(self.builder.examples[y.value].shape)
        return replace(y, example=self.result)

    def stage(self, x: Signal, kind: str = "", *parameters: Tensor | float, monotone: bool = True) -> Signal:
        return self.builder.then(x, Stage(self.name, self.apply, kind, parameters, monotone=monotone))

    def pool(self, x: Signal, kind: str, window: Window, result: Tensor | None = None) -> Signal:
        result = self.result if result is None else result
        if kind == "max":
            return self.builder.max_pool(x, self.name, window, result)
        return self.builder.emit(
            Pool(name=self.name, inputs=(self.builder.number(x),), kind=kind, window=window), result
        )


def lowers(names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Registers a lowering by function name. It takes the `Call`, then the arguments as torch names them."""

    def register(lowering: Callable[..., Any]) -> Callable[..., Any]:
        LOWERINGS.update(dict.fromkeys(names.split(), lowering))
        return lowering

    return register


@lowers("dropout dropout1d dropout2d dropout3d alpha_dropout contiguous clone detach float to stochastic_depth")
def _nothing(call: Call, x: Signal, *_: Any, **options: Any) -> Signal:
    same = call.result.dtype == x.example.dtype and call.result.allclose(x.example, 0, 0, equal_nan=True)
    call.require(same and not options.get("training"), f"{call.function} changes its input even in evaluation mode")
    return x


@lowers("zero zeros_like empty_like")
def _zeros(call: Call, x: Signal) -> Signal:
    return call.builder.then(x, affine(call.name, torch.zeros_like, 0.0, 0.0))


@lowers("fill ones_like full_like new_zeros new_ones new_full")
def _constant(call: Call, x: Signal, *arguments: Any) -> Signal:
    call.require(not any(isinstance(argument, Signal) for argument in arguments), "it must fill with a constant")
    call.require(call.result.ndim > 1 and len(call.result) == len(x.example), "it must keep the batch axis")
    return as_signal(call.builder, call.name, call.result, call.result.ndim)


@lowers("copy")
def _copy(call: Call, x: Signal, source: Any) -> Signal:
    source = as_signal(call.builder, call.name, source, x.example.ndim)
    return (
        source if source.shape == x.shape else moved(call.builder, call.name, source, lambda y: y.expand_as(x.example))
    )


@lowers("flatten view reshape squeeze unsqueeze unflatten")
def _reshape(call: Call, x: Signal, *_: Any, **__: Any) -> Signal:
    call.require(
        len(call.result) == len(x.example) and call.result.ndim > 1, "it must keep the batch axis, and one more"
    )
    return Signal(x.value, call.result, x.stages)


@lowers("relu relu6 hardtanh clamp clip clamp_min clamp_max")
def _clip(call: Call, x: Signal, *ends: Any, **options: Any) -> Signal:
    call.require(
        not any(isinstance(end, Tensor | Signal) for end in (*ends, *options.values())), "its ends must be numbers"
    )
    return call.stage(x, "clip", *call.apply(torch.tensor([-LARGEST, LARGEST])).tolist())


@lowers("leaky_relu")
def _leaky_relu(call: Call, x: Signal, negative_slope: float = 0.01, inplace: bool = False) -> Signal:
    return call.stage(x, "prelu", negative_slope, monotone=negative_slope >= 0)


@lowers("prelu")
def _prelu(call: Call, x: Signal, weight: Tensor) -> Signal:
    return call.stage(x, "prelu", weight, monotone=bool((weight >= 0).all()))


@lowers("tanh sigmoid hardsigmoid silu gelu hardswish")
def _smooth(call: Call, x: Signal, inplace: bool = False, approximate: str = "none") -> Signal:
    call.require(approximate == "none", "only the exact GELU is supported")
    return call.stage(x, call.function, monotone=call.function in ("tanh", "sigmoid", "hardsigmoid"))


@lowers("elu selu celu softplus softsign")
def _monotone(call: Call, x: Signal, *_: Any, **__: Any) -> Signal:
    return call.stage(x)


@lowers("softmax log_softmax")
def _softmax(call: Call, x: Signal, dim: int | None = None, *_: Any, **__: Any) -> Signal:
    def over_channels(x: Signal) -> Signal:
        none = np.zeros((0, x.shape[0]), np.float32)
        node = Activation(name=call.name, inputs=(call.builder.number(x),), kind=call.function, parameters=none)
        return call.builder.emit(node, getattr(torch, call.function)(x.example, 1))

    axis = 1 if dim is None else dim % call.result.ndim
    call.require(axis, "a softmax must not be over the batch")
    return call.checked(over_channels(x) if axis == 1 else on_axis(call.builder, call.name, x, axis, over_channels))


@lowers("neg")
def _negate(call: Call, x: Signal) -> Signal:
    return call.stage(x, "affine", -1.0, 0.0)


@lowers(" ".join(JOINS))
def _arithmetic(call: Call, first: Any, second: Any, *, alpha: float = 1) -> Signal:
    if alpha != 1 and isinstance(second, Signal):
        second = call.builder.then(second, affine(call.name, lambda y: y * alpha, alpha, 0.0))
    elif alpha != 1:
        second = second * alpha
    x, constant = (first, second) if isinstance(first, Signal) else (second, first)
    divides = JOINS[call.function] == "divide"
    if not _is_by_channel(constant, x) or (divides and x is second):
        first, second = (as_signal(call.builder, call.name, part, call.result.ndim) for part in (first, second))
        if call.function == "sub":
            second = call.builder.then(second, affine(call.name, operator.neg, -1.0, 0.0))
        return call.checked(joined(call.builder, call.name, JOINS[call.function], first, second))

    numbers = torch.as_tensor(constant).float().flatten().clone()  # the model may yet change its own in place
    if divides:
        return call.builder.then(x, division(call.name, numbers))
    forms: dict[str, tuple[Tensor | float, Tensor | float]] = {
        "add": (1.0, numbers),
        "sub": (1.0, -numbers) if x is first else (-1.0, numbers),
        "mul": (numbers, 0.0),
    }
    scale, shift = forms[call.function]
    operation = getattr(torch, call.function)

    def apply(y: Tensor) -> Tensor:  # not `call.apply`, whose constant may have the rank of a later reshape
        return operation(y, along(numbers, y, 1)) if x is first else operation(along(numbers, y, 1), y)

    return call.builder.then(x, affine(call.name, apply, scale, shift))


def _is_by_channel(constant: Any, x: Signal) -> bool:
    """Whether it is one number, or one for each of x's channels."""
    if isinstance(constant, Signal):
        return False
    shape = torch.as_tensor(constant).shape
    first, channels, *others = *[1] * (x.example.ndim - len(shape)), *shape
    return len(shape) <= x.example.ndim and channels in (1, x.shape[0]) and {first, *others} == {1}


def shifted(builder: Builder, name: str, x: Signal, bias: Tensor | None) -> Signal:
    if bias is None:
        return x
    return builder.then(x, affine(name, lambda y: y + along(bias, y, 1), 1.0, bias))
