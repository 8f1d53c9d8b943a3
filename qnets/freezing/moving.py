"""Signals whose elements are moved, and signals that are joined. A move is found by running it on indices."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from qnets.freezing.builder import Builder
from qnets.freezing.signals import Signal
from qnets.freezing.stages import FreezeError, Function
from qnets.graph import Constant, Join

FIRST_INDEX = 2.0**40  # so that no padding is taken for an index


def indices_like(x: Signal) -> Tensor:
    return torch.arange(x.example.numel(), dtype=torch.float64).add_(FIRST_INDEX).view(x.example.shape)


def moved(builder: Builder, name: str, x: Signal, function: Function) -> Signal:
    """function(x), where that only picks elements and pads."""
    indices = indices_like(x)
    return x if (found := function(indices)) is indices else picked(builder, name, x, found)


def picked(builder: Builder, name: str, x: Signal, found: Tensor) -> Signal:
    """The elements of x that are `found` among `indices_like(x)`. Any other number there is padding."""
    rows, size = len(x.example), math.prod(x.shape)
    if found.ndim < 2 or len(found) != rows or not found.numel():
        raise FreezeError(name, "it must keep the batch axis, and one more that is not empty")
    is_read = (found >= FIRST_INDEX) & (found < FIRST_INDEX + rows * size)
    starts = FIRST_INDEX + size * torch.arange(rows, dtype=torch.float64).view(-1, *[1] * (found.ndim - 1))
    tables = (found - starts).where(is_read, -1)
    if not (tables == tables[0]).all():
        raise FreezeError(name, "it moves elements from one row of the batch to another")
    fill = 0.0 if is_read.all() else float(found[~is_read][0].float())
    return remapped(builder, name, x, tables[0].long().numpy(), fill)


def remapped(builder: Builder, name: str, x: Signal, table: np.ndarray, fill: float = 0.0) -> Signal:
    """These flat elements of each row of x, with `fill` for −1."""
    if np.array_equal(table.ravel(), np.arange(math.prod(x.shape))):
        return Signal(x.value, x.example.reshape(-1, *table.shape), x.stages)
    example = functional.pad(x.example.flatten(1), (0, 1), value=fill)[:, table.copy()].contiguous()
    x = x if _goes_ahead(builder, x, table) else builder.settled(x, name)
    return Signal(builder.remap(name, x.value, table, fill), example, x.stages)


def _goes_ahead(builder: Builder, x: Signal, table: np.ndarray) -> bool:
    """Whether the move can come before the waiting stages, and gains by it."""
    value = builder.values[x.value]
    if table.min() < 0:
        return False
    if all(stage.is_uniform for stage in x.stages):
        return table.size <= value.size or builder.must_wait(x)
    channels = table.reshape(len(table), -1) // value.positions
    keeps_channels = len(table) == value.channels and (channels == np.arange(len(table))[:, None]).all()
    return bool(keeps_channels) and builder.must_wait(x)


def on_axis(builder: Builder, name: str, x: Signal, axis: int, lower: Callable[[Signal], Signal]) -> Signal:
    """Lowers an operation on the channels of (N, C) or (N, C, L), for another axis or more of them."""
    if len(x.shape) == 1:
        return lower(x)
    others = x.example.movedim(axis, 1).shape[2:]
    y = lower(moved(builder, name, x, lambda y: y.movedim(axis, 1).flatten(2)))
    return moved(builder, name, y, lambda y: y.unflatten(2, others).movedim(1, axis))


def as_signal(builder: Builder, name: str, x: Signal | Tensor | float, rank: int) -> Signal:
    """A constant becomes a signal with this many axes, the batch's included."""
    if isinstance(x, Signal):
        if x.example.ndim != rank:
            raise FreezeError(name, "it broadcasts the batch axis against another")
        return x
    numbers = torch.as_tensor(x).float()
    numbers = numbers.reshape(*[1] * (rank - numbers.ndim), *numbers.shape)
    if not (numbers == numbers[0]).all():
        raise FreezeError(name, "its constant must be the same for each row of the batch")
    number = builder.add(Constant(name=name, inputs=(0,), numbers=numbers[0].numpy().copy()))
    return Signal(number, builder.examples[number])


def joined(builder: Builder, name: str, kind: str, first: Signal, second: Signal) -> Signal:
    """Their sum, product or quotient, with broadcasting."""
    shape = torch.broadcast_shapes(first.example.shape, second.example.shape)

    def expanded(x: Signal) -> Signal:
        return x if x.example.shape == shape else moved(builder, name, x, lambda y: y.expand(shape))

    if kind == "multiply" and second.example.shape == shape != first.example.shape:
        first, second = second, first
    return _join(builder, name, kind, [expanded(first), expanded(second) if kind == "add" else second])


def concatenated(builder: Builder, name: str, parts: Sequence[Signal], axis: int = 1) -> Signal:
    if axis == 1:
        return _join(builder, name, "concat", parts)
    turned = [moved(builder, name, part, lambda y: y.movedim(axis, 1)) for part in parts]
    return moved(builder, name, concatenated(builder, name, turned), lambda y: y.movedim(1, axis))


def _join(builder: Builder, name: str, kind: str, parts: Sequence[Signal]) -> Signal:
    number = builder.add(Join(name=name, inputs=tuple(builder.number(part, name) for part in parts), kind=kind))
    return Signal(number, builder.examples[number])
