"""Building a graph node by node, and checking each node against what the real model computed."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qnets.freezing.checking import check_agreement
from qnets.freezing.signals import Signal
from qnets.freezing.stages import TIES, FreezeError, Stage, affine, chained
from qnets.freezing.thresholds import falling_channels, fold
from qnets.graph import Node, Pool, Remap, Reshape, Value, Window, reference
from qnets.graph.network import input_value
from qnets.quantizers.base import along

AT_ONCE = 2**22  # elements that go through the reference together, since it works in float64


class Builder:
    def __init__(self, example: Tensor, pixels: bool) -> None:
        self.nodes: list[Node] = []
        self.values: list[Value] = [input_value(tuple(example.shape[1:]), pixels)]
        self.examples: list[Tensor] = [example]
        self.made: dict[Any, int] = {}  # values by what they were made from, so that none is made twice
        self.fits_other_sizes = True  # unless an operation would act otherwise at some far larger size
        self.numbers: list[float] = []  # those that the model computes with, which must not vary with the input's size

    def maker(self, number: int) -> Node | None:
        return self.nodes[number - 1] if number else None

    def is_input(self, number: int) -> bool:
        """Whether this value holds only the input's own elements, wherever they have been moved."""
        node = self.maker(number)
        only_moves = isinstance(node, Reshape) or (isinstance(node, Remap) and not node.is_filled)
        return node is None or (only_moves and self.is_input(node.inputs[0]))

    def must_wait(self, signal: Signal) -> bool:
        """Floats would lose the ties' stage, which only thresholds can keep, and hide that the input is pixels."""
        is_lossy = self.is_input(signal.value) or any(stage.kind == TIES for stage in signal.stages)
        return is_lossy and not any(stage.levels for stage in signal.stages)

    def add(self, node: Node, expected: Tensor | None = None) -> int:
        """Appends a node and returns its value's number. It must give `expected` from its inputs' examples."""
        try:
            value = node.output(*(self.values[index] for index in node.inputs))
        except ValueError as error:
            raise FreezeError(node.name, str(error)) from error
        inputs = [self.examples[index] for index in node.inputs]
        pieces = zip(*(x.split(max(1, AT_ONCE // inputs[0][0].numel())) for x in inputs), strict=True)
        found = torch.cat([torch.from_numpy(reference.apply(node, *(x.numpy() for x in piece))) for piece in pieces])
        if expected is not None:
            check_agreement(node.name, found, expected)
        self.nodes.append(node)
        self.values.append(value)
        self.examples.append((found if expected is None else expected).contiguous())
        return len(self.nodes)

    def emit(self, node: Node, expected: Tensor) -> Signal:
        return Signal(self.add(node, expected), expected)

    def then(self, signal: Signal, stage: Stage) -> Signal:
        """Queues a stage. Only one that treats all elements alike can go ahead of a waiting reshape."""
        if self._is_reshaped(signal) and not stage.is_uniform:
            signal = self.settled(signal)
        return Signal(signal.value, stage.apply(signal.example.clone()), (*signal.stages, stage))

    def settled(self, signal: Signal, name: str = "") -> Signal:
        return replace(signal, value=self.number(signal, name), stages=())

    def number(self, signal: Signal, name: str = "") -> int:
        """Turns all that is waiting into nodes, and returns the value that is this signal."""
        if (key := (signal.value, signal.stages, signal.shape)) not in self.made:
            number, stages = signal.value, signal.stages
            if self._is_reshaped(signal) and number == 0 and all(stage.is_uniform for stage in stages):
                # Reshaping the input is free, whereas a few channels would make poor bits.
                number = self.add(Reshape(name=name, inputs=(0,), shape=signal.shape))
            while stages:
                count = next((index for index, stage in enumerate(stages, 1) if stage.levels), len(stages))
                number, stages = self._add_stages(number, stages[:count]), stages[count:]
            number = self._reshape(name, number, signal.shape)
            if signal.stages:
                check_agreement(signal.stages[-1].name, self.examples[number], signal.example, strays=0.01)
            self.examples[number] = signal.example.contiguous()
            self.made[key] = number
        return self.made[key]

    def _reshape(self, name: str, number: int, shape: tuple[int, ...]) -> int:
        if self.values[number].shape == shape:
            return number
        node, both = self.maker(number), None
        if isinstance(node, Remap) and len(shape) > 1:  # a flat one would list every element
            both = Remap.of(node.table.reshape(shape), name=node.name, inputs=node.inputs, fill=node.fill)
        return self.add(both or Reshape(name=name, inputs=(number,), shape=shape))

    def remap(self, name: str, number: int, table: np.ndarray, fill: float) -> int:
        """The value that holds these flat elements of another, with `fill` for −1. Two maps in a row become one."""
        while isinstance(node := self.maker(number), Reshape):
            number = node.inputs[0]
        ways = [(number, table, fill)]
        if isinstance(node, Remap) and (table.min() >= 0 or not node.is_filled or node.fill == fill):
            ways.insert(0, (node.inputs[0], np.append(node.table, -1)[table], node.fill if node.is_filled else fill))
        for source, reads, filler in ways:
            if np.array_equal(reads.ravel(), np.arange(self.values[source].size)):
                return self._reshape(name, source, table.shape)
            if made := Remap.of(reads, name=name, inputs=(source,), fill=filler):
                return self.add(made)
        flat = Remap(
            name=name, inputs=(number,), shape=(table.size,), offsets=table.astype(np.int32).ravel(), fill=fill
        )
        return self._reshape(name, self.add(flat), table.shape)

    def _add_stages(self, number: int, stages: tuple[Stage, ...]) -> int:
        """A closing quantizer takes the monotone stages before it into its thresholds. The rest stay float."""
        floats = len(stages)
        while stages[-1].levels and floats and stages[floats - 1].monotone:
            floats -= 1
        for stage in stages[:floats]:
            if stage.kind != TIES:
                node = stage.node(number, self.values[number].channels)
                number = self.add(node, stage.apply(self.examples[number].clone()))
        if folded := stages[floats:]:
            example = self.examples[number]
            number = self.add(fold(folded, number, self.values[number], example), chained(folded)(example))
        return number

    def _is_reshaped(self, signal: Signal) -> bool:
        return signal.shape != self.values[signal.value].shape

    def max_pool(self, signal: Signal, name: str, window: Window, expected: Tensor) -> Signal:
        """Pools ahead of the waiting stages, so that they still fold. Where they fall, it takes the minimum."""
        if self._is_reshaped(signal) or not all(stage.monotone for stage in signal.stages):
            signal = self.settled(signal)
        number, stages, x = signal.value, signal.stages, self.values[signal.value]
        if (falling := falling_channels(chained(stages), x)).any():
            signs = 1 - 2 * falling.float()
            flip = affine(name, lambda y: y * along(signs, y, 1), signs, 0.0)
            number, stages = self._add_stages(number, (flip,)), (flip, *stages)
        pooled = self.add(Pool(name=name, inputs=(number,), kind="max", window=window))
        check_agreement(name, chained(stages)(self.examples[pooled]), expected, strays=0.01)
        return Signal(pooled, expected, stages)
