"""Building a graph node by node, and checking each node against what the real model computed."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from qnets.freezing.stages import FreezeError, Stage, affine, chained
from qnets.freezing.thresholds import evaluate, falling_channels, fold
from qnets.graph import Conv, Node, Pool, Product, Reshape, Value, Window, reference
from qnets.graph.network import input_value
from qnets.quantizers.base import along


@dataclass(frozen=True, eq=False)
class Signal:
    """A tensor of the model: a value of the graph, then stages that are not yet nodes, then perhaps a new shape.

    `example` is the tensor itself, as the model computed it for the example.
    """

    value: int
    example: Tensor
    stages: tuple[Stage, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.example.shape[1:])


class Builder:
    def __init__(self, example: Tensor, pixels: bool) -> None:
        self.nodes: list[Node] = []
        self.values: list[Value] = [input_value(tuple(example.shape[1:]), pixels)]
        self.examples: list[Tensor] = [example]
        self._made: dict[Signal, int] = {}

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
        return Signal(self.number(signal, name), signal.example)

    def number(self, signal: Signal, name: str = "") -> int:
        """Turns all that is waiting into nodes, and returns the value that is this signal."""
        if signal not in self._made:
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
            self._made[signal] = number
        return self._made[signal]

    def _add_stages(self, number: int, stages: tuple[Stage, ...]) -> int:
        """A closing quantizer takes the monotone stages before it into its thresholds. The rest stay float."""
        floats = len(stages)
        while stages[-1].levels and floats and stages[floats - 1].monotone:
            floats -= 1
        for stage in stages[:floats]:
            number = self.add(
                stage.node(number, self.values[number].channels), stage.apply(self.examples[number].clone())
            )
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

    def product(self, signal: Signal, node: Product, expected: Tensor) -> Signal:
        """Adds a dense layer or a convolution that reads `signal`."""
        on_pixels = signal.value == 0 and self.values[0].bound is not None and node.levels
        folds = on_pixels and all(stage.kind == "affine" and stage.is_uniform for stage in signal.stages)
        if folds and (made := self._product_on_pixels(signal, node, expected)):
            return made
        return self.emit(replace(node, inputs=(self.number(signal),)), expected)

    def _product_on_pixels(self, signal: Signal, node: Product, expected: Tensor) -> Signal | None:
        """Σ w·(a·pixel + b) = a·Σ w·pixel + b·Σ w, which keeps the sums whole. Padding must be a whole pixel value."""
        ends = torch.tensor([[0.0], [255.0]]).repeat(1, self.values[0].channels)
        black, white = evaluate(chained(signal.stages), ends, self.values[0])[:, 0].tolist()
        slope = (white - black) / 255
        if isinstance(node, Conv) and node.window.is_padded:
            pad = (node.pad_value - black) / slope if slope else 0.5
            if abs(pad - round(pad)) > 1e-4:
                return None
            node = replace(node, pad_value=float(round(pad)))
        pixels = Signal(0, self.examples[0].reshape(signal.example.shape))
        sums = self.add(replace(node, inputs=(self.number(pixels),)))
        shift = black * torch.from_numpy(node.weight_values).flatten(1).sum(1)
        rescale = affine(node.name, lambda y: (y.double() * slope + along(shift, y, 1)).float(), slope, shift)
        check_agreement(node.name, rescale.apply(self.examples[sums]), expected)
        return Signal(sums, expected, (rescale,))


def check_agreement(name: str, found: Tensor, expected: Tensor, strays: float = 0) -> None:
    """The net under all lowering: a layer that does something unforeseen gives an error, and never another result.

    `strays` is the share of elements that may differ outright, where rounding can tip a quantizer.
    """
    if found.shape == expected.shape:
        tolerance = 1e-4 * float(expected.nan_to_num().abs().max()) + 1e-5
        if 1 - np.isclose(found, expected, rtol=0, atol=tolerance, equal_nan=True).mean() <= strays:
            return
    raise FreezeError(
        name, "its frozen form does not give its output for the example; it may have a hook or a custom forward"
    )
