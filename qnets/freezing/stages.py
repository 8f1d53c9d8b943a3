"""Stages: operations on each element alone, which wait to be folded into thresholds."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from qnets.graph import Activation, Affine, Node
from qnets.quantizers.base import along

Function = Callable[[Tensor], Tensor]
TIES = "ties"  # a kind of stage that only undoes rounding, and so is left out where no quantizer follows
LARGEST = float(np.finfo(np.float32).max)


class FreezeError(ValueError):
    """The model has something that cannot be frozen. The message names the layer."""

    def __init__(self, layer: str, reason: str) -> None:
        super().__init__(layer, reason)

    def __str__(self) -> str:
        layer, reason = self.args
        return f"cannot freeze {f'layer {layer!r}' if layer else 'the model'}: {reason}"


@dataclass(frozen=True, eq=False)
class Stage:
    """One such operation.

    Attributes:
        name: Its layer's.
        apply: The real module or function, on (N, C, ...).
        kind: The "affine" or the activation that computes it in float, if there is one.
        parameters: That node's numbers, each one for all channels or one for each.
        levels: A quantizer's.
        monotone: Whether each channel only rises or only falls.
        by_channel: Whether `apply` holds numbers for each channel, though `parameters` does not show them.
    """

    name: str
    apply: Function
    kind: str = ""
    parameters: tuple[Tensor | float, ...] = ()
    levels: tuple[float, ...] = ()
    monotone: bool = True
    by_channel: bool = False

    @property
    def is_uniform(self) -> bool:
        """Whether it treats all elements alike, whatever their shape."""
        return not self.by_channel and all(torch.as_tensor(values).numel() == 1 for values in self.parameters)

    @property
    def is_linear(self) -> bool:
        return self.kind in ("affine", "divide")

    def node(self, source: int, channels: int) -> Node:
        if not self.kind:
            raise FreezeError(self.name, "this activation freezes only when a quantizer follows it")
        rows = [torch.as_tensor(values).detach().flatten().expand(channels).numpy() for values in self.parameters]
        table = np.array(rows, np.float32).reshape(len(rows), channels)
        if self.kind == "affine":
            return Affine(name=self.name, inputs=(source,), scale=table[0], shift=table[1])
        return Activation(name=self.name, inputs=(source,), kind=self.kind, parameters=table)


def affine(name: str, apply: Function, scale: Tensor | float, shift: Tensor | float) -> Stage:
    return Stage(name, apply, "affine", (scale, shift))


def division(name: str, divisor: Tensor | float) -> Stage:
    """By one number or one for each channel. Only a power of two has a reciprocal that gives the same quotients."""
    divisors = torch.as_tensor(divisor, dtype=torch.float32).flatten()

    def apply(x: Tensor) -> Tensor:
        return x / along(divisors, x, 1)

    if (divisors.frexp()[0].abs() == 0.5).all():
        return affine(name, apply, 1 / divisors, 0.0)
    return Stage(name, apply, "divide", (divisors,))


def chained(stages: tuple[Stage, ...]) -> Function:
    """The stages one after another. Each gets a copy, since some work in place."""

    def apply(x: Tensor) -> Tensor:
        for stage in stages:
            x = stage.apply(x.clone())
        return x

    return apply
