"""How each torch function and tensor method is lowered. torch's own modules arrive here as the functions they call."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qnets.freezing.builder import Builder
from qnets.freezing.signals import Signal
from qnets.freezing.stages import LARGEST, FreezeError, Function, Stage, affine, division
from qnets.graph import Activation, Join, Pool, Window
from qnets.quantizers.base import along

ARITHMETIC = "add sub mul div truediv"
LOWERINGS: dict[str, Callable[..., Signal]] = {}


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

    def stage(self, x: Signal, kind: str = "", *parameters: Tensor | float, monotone: bool = True) -> Signal:
        return self.builder.then(x, Stage(self.name, self.apply, kind, parameters, monotone=monotone))

    def pool(self, x: Signal, kind: str, window: Window, result: Tensor | None = None) -> Signal:
        result = self.result if result is None else result
        if kind == "max":
            return self.builder.max_pool(x, self.name, window, result)
        return self.builder.emit(
            Pool(name=self.name, inputs=(self.builder.number(x),), kind=kind, window=window), result
        )


def lowers(names: str) -> Callable[[Callable[..., Signal]], Callable[..., Signal]]:
    """Registers a lowering by function name. It takes the `Call`, then the arguments as torch names them."""

    def register(lowering: Callable[..., Signal]) -> Callable[..., Signal]:
        LOWERINGS.update(dict.fromkeys(names.split(), lowering))
        return lowering

    return register


@lowers("dropout dropout1d dropout2d dropout3d alpha_dropout contiguous clone detach float to")
def _nothing(call: Call, x: Signal, *_: Any, **options: Any) -> Signal:
    same = call.result.dtype == x.example.dtype and call.result.allclose(x.example, 0, 0, equal_nan=True)
    call.require(same and not options.get("training"), f"{call.function} changes its input even in evaluation mode")
    return x


@lowers("zero zeros_like empty_like")
def _zeros(call: Call, x: Signal) -> Signal:
    return call.builder.then(x, affine(call.name, torch.zeros_like, 0.0, 0.0))


@lowers("copy")
def _copy(call: Call, x: Signal, source: Any) -> Signal:
    call.require(isinstance(source, Signal) and source.shape == x.shape, "it must copy a computed tensor of its shape")
    return source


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


@lowers("tanh sigmoid silu gelu")
def _smooth(call: Call, x: Signal, inplace: bool = False, approximate: str = "none") -> Signal:
    call.require(approximate == "none", "only the exact GELU is supported")
    return call.stage(x, call.function, monotone=call.function in ("tanh", "sigmoid"))


@lowers("elu selu celu softplus softsign hardsigmoid")
def _monotone(call: Call, x: Signal, *_: Any, **__: Any) -> Signal:
    return call.stage(x)


@lowers("softmax log_softmax")
def _softmax(call: Call, x: Signal, dim: int | None = None, *_: Any, **__: Any) -> Signal:
    call.require(dim is None or dim % call.result.ndim == 1, "a softmax must be over the channels")
    none = np.zeros((0, x.shape[0]), np.float32)
    node = Activation(name=call.name, inputs=(call.builder.number(x),), kind=call.function, parameters=none)
    return call.builder.emit(node, call.result)


@lowers("neg")
def _negate(call: Call, x: Signal) -> Signal:
    return call.stage(x, "affine", -1.0, 0.0)


@lowers(ARITHMETIC)
def _arithmetic(call: Call, first: Any, second: Any, *, alpha: float = 1) -> Signal:
    if alpha != 1 and isinstance(second, Signal):
        second = call.builder.then(second, affine(call.name, lambda y: y * alpha, alpha, 0.0))
    elif alpha != 1:
        second = second * alpha
    if isinstance(first, Signal) and isinstance(second, Signal):
        call.require(call.function in ("add", "sub"), f"{call.function} of two computed tensors is not supported")
        if call.function == "sub":
            second = call.builder.then(second, affine(call.name, operator.neg, -1.0, 0.0))
        inputs = call.builder.number(first), call.builder.number(second)
        return call.builder.emit(Join(name=call.name, inputs=inputs, kind="add"), call.result)

    x, constant = (first, second) if isinstance(first, Signal) else (second, first)
    constant = torch.as_tensor(constant).float()
    shape = [1] * (call.result.ndim - constant.ndim) + list(constant.shape)
    by_channel = call.result.shape == x.example.shape and shape[0] == 1 and constant.numel() == shape[1]
    call.require(
        by_channel, f"its constant of shape {tuple(constant.shape)} must be one number, or one for each channel"
    )
    numbers = constant.flatten().clone()  # the model may yet change its own in place
    if call.function in ("div", "truediv"):
        call.require(x is first, "dividing by a computed tensor is not supported")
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


@lowers("cat concat concatenate")
def _concatenate(call: Call, tensors: Sequence[Any], dim: int = 0) -> Signal:
    computed = all(isinstance(part, Signal) for part in tensors)
    call.require(computed and dim % call.result.ndim == 1, "only computed tensors can be joined, along the channels")
    return call.builder.emit(
        Join(name=call.name, inputs=tuple(map(call.builder.number, tensors)), kind="concat"), call.result
    )


def shifted(builder: Builder, name: str, x: Signal, bias: Tensor | None) -> Signal:
    if bias is None:
        return x
    return builder.then(x, affine(name, lambda y: y + along(bias, y, 1), 1.0, bias))
