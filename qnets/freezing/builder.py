"""Building a graph node by node, and checking each node against what the real model computed."""

from typing import Any

import torch
from torch import Tensor

from qnets.freezing.checking import check_agreement
from qnets.freezing.signals import Signal
from qnets.freezing.stages import TIES, FreezeError, Stage, affine, chained
from qnets.freezing.thresholds import falling_channels, fold
from qnets.graph import Node, Pool, Reshape, Value, Window, reference
from qnets.graph.network import input_value
from qnets.quantizers.base import along


class Builder:
    def __init__(self, example: Tensor, pixels: bool) -> None:
        self.nodes: list[Node] = []
        self.values: list[Value] = [input_value(tuple(example.shape[1:]), pixels)]
        self.examples: list[Tensor] = [example]
        self.made: dict[Any, int] = {}  # values by what they were made from, so that none is made twice

    def add(self, node: Node, expected: Tensor | None = None) -> int:
        """Appends a node and returns its value's number. It must give `expected` from its inputs' examples."""
        try:
            value = node.output(*(self.values[index] for index in node.inputs))
        except ValueError as error:
            raise FreezeError(node.name, str(error)) from error
        found = torch.from_numpy(reference.apply(node, *(self.examples[index].numpy() for index in node.inputs)))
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
        return Signal(self.number(signal, name), signal.example, memory=signal.memory)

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
            if self.values[number].shape != signal.shape:
                number = self.add(Reshape(name=name, inputs=(number,), shape=signal.shape))
            if signal.stages:
                check_agreement(signal.stages[-1].name, self.examples[number], signal.example, strays=0.01)
            self.examples[number] = signal.example.contiguous()
            self.made[key] = number
        return self.made[key]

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
