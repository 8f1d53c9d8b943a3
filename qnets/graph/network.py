"""A whole frozen network."""

import itertools
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from qnets.checks import TASKS, Feature
from qnets.graph.nodes import Activation, Conv, Node, Pool, Product, Shape, Value, are_whole, require
from qnets.graph.structure import Join, Remap, Reshape

MAX_NODES = 4096
MAX_TOTAL = 2**29  # of weights; and of the elements in all values and windows, which bounds an engine's memory


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in an order in which they can run. The last one's output is the result. It is checked when made.

    Attributes:
        input_shape: That of one example.
        nodes: The operations.
        pixels: Whether the input is 8-bit pixels, from 0 to 255.
        missing: Whether the input may hold NaN, for a missing feature.
        classes: The names of the outputs, if known.
        features: The names of the input's elements, in order, if known. A pair is a column's and a category's.
        example_range: The least and greatest number in the example, if known. It tells how to scale images.
        input_parts: The shapes of several inputs, which lie flat and end to end in the one.
        pixel_parts: For each of those, whether it is 8-bit pixels. `pixels` tells that all are.
        output_parts: The shapes of several outputs, which lie likewise in the one.
        output_names: Their keys, if the model returns a dict.
        size_step: For each spatial axis, by how much the input may grow or shrink, any number of times; if it may.
        task: What the outputs mean, by a name in `TASKS`, if known.
        values: The input, then each node's output.
    """

    input_shape: Shape
    nodes: tuple[Node, ...]
    pixels: bool = False
    missing: bool = False
    classes: tuple[str, ...] = ()
    features: tuple[Feature, ...] = ()
    example_range: tuple[float, ...] = ()
    input_parts: tuple[Shape, ...] = ()
    pixel_parts: tuple[bool, ...] = ()
    output_parts: tuple[Shape, ...] = ()
    output_names: tuple[str, ...] = ()
    size_step: Shape = ()
    task: str = ""
    values: tuple[Value, ...] = field(init=False)

    def __post_init__(self) -> None:
        require(1 <= len(self.nodes) <= MAX_NODES, f"a graph has 1 to {MAX_NODES} nodes, not {len(self.nodes)}")
        require(type(self.pixels) is type(self.missing) is bool, "the input's kind is not valid")
        is_range = len(self.example_range) in (0, 2) and all(type(end) is float for end in self.example_range)
        require(is_range, "the example's range is not valid")
        values = [input_value(self.input_shape, self.pixels)]
        elements = weights = 0
        for node in self.nodes:
            try:
                known = all(type(index) is int and 0 <= index < len(values) for index in node.inputs)
                require(known and isinstance(node.name, str), "it reads a value that does not come before it")
                values.append(node.output(*(values[index] for index in node.inputs)))
            except (ValueError, TypeError) as error:
                raise ValueError(f"layer {node.name!r}: {error}") from error
            taps = math.prod(node.window.kernel) if isinstance(node, Conv | Pool) else 0
            elements += values[-1].size + taps * values[-1].positions
            weights += node.weight.size if isinstance(node, Product) else 0
            require(
                max(elements, weights) <= MAX_TOTAL, f"the network is past the limit of {MAX_TOTAL} weights or elements"
            )
        _check_names(self.classes, 2 if values[-1].size == 1 else values[-1].channels, "class")  # one logit is two
        _check_names(tuple(map(_joined, self.features)), values[0].size, "feature")
        require(isinstance(self.features, tuple) and self.task in ("", *TASKS), "its features or task are not valid")
        _check_parts(self.input_parts, values[0])
        _check_parts(self.output_parts, values[-1])
        _check_names(self.output_names, len(self.output_parts), "output")
        has_kinds = tuple(map(type, self.pixel_parts)) == (bool,) * len(self.input_parts)
        require(has_kinds and (all(self.pixel_parts) or not self.pixels), "the inputs' kinds are not valid")
        is_step = are_whole(self.size_step, 1) and len(self.size_step) in (0, len(self.input_shape) - 1)
        require(is_step, "the step between its sizes is not valid")
        object.__setattr__(self, "values", tuple(values))

    @property
    def decision_boundary(self) -> float:
        """A lone output means class 1 where it is above this: 0.5 for a sigmoid's probability, and 0 for a logit."""
        return 0.5 if self.ends_in_a_sigmoid() else 0.0

    def ends_in_a_sigmoid(self, output: int | str = 0) -> bool:
        """Of one output, by its place or its name."""
        place = self.output_names.index(output) if isinstance(output, str) else output
        start, number = sum(map(math.prod, self.output_parts[:place])), len(self.nodes)
        while number:
            node = self.nodes[number - 1]
            is_clip = isinstance(node, Activation) and node.kind == "clip"
            if is_clip or isinstance(node, Reshape | Remap | Pool):  # these leave a probability one
                number = node.inputs[0]
            elif self.output_parts and isinstance(node, Join) and node.kind == "concat":
                parts = zip(node.inputs, spans(tuple(self.values[index].shape for index in node.inputs)), strict=True)
                number, start = next((index, start - span.start) for index, span in parts if start < span.stop)
            else:
                return isinstance(node, Activation) and node.kind == "sigmoid"
        return False

    def readers(self) -> list[list[int]]:
        """For each value, the numbers of the values that are made from it."""
        found: list[list[int]] = [[] for _ in self.values]
        for number, node in enumerate(self.nodes, 1):
            for index in node.inputs:
                found[index].append(number)
        return found


def _check_names(names: tuple[str, ...], count: int, kind: str) -> None:
    named = isinstance(names, tuple) and all(isinstance(name, str) for name in names)
    require(named and len(names) in (0, count), f"expected {count} {kind} names")


def _joined(feature: Any) -> Any:
    is_pair = isinstance(feature, tuple) and tuple(map(type, feature)) == (str, str)
    return "=".join(feature) if is_pair else feature


def _check_parts(parts: tuple[Shape, ...], whole: Value) -> None:
    fits = parts == () or (isinstance(parts, tuple) and (sum(Value(shape).size for shape in parts),) == whole.shape)
    require(fits, f"its inputs or outputs do not make up the shape {whole.shape}")


def spans(parts: tuple[Shape, ...]) -> list[slice]:
    """Where each of several inputs or outputs lies in the flat one."""
    ends = itertools.accumulate(map(math.prod, parts), initial=0)
    return [slice(start, stop) for start, stop in itertools.pairwise(ends)]


def input_value(shape: Shape, pixels: bool) -> Value:
    return Value(shape, bound=255 if pixels else None)


def stored_bytes(node: Node) -> int:
    """The size of a node's weights, thresholds and other numbers in a file."""
    if isinstance(node, Product):
        return math.ceil(node.weight.size / 8) * node.weight_bits
    arrays = [value for value in node.stored.values() if isinstance(value, np.ndarray)]
    return sum(math.ceil(array.size / 8) if array.dtype == bool else array.nbytes for array in arrays)
