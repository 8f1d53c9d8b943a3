"""From a model and a few rows of its inputs to a graph."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qnets.freezing.builder import Builder
from qnets.freezing.checking import probes
from qnets.freezing.modules import Lowering
from qnets.freezing.moving import concatenated, remapped
from qnets.freezing.signals import Signal
from qnets.freezing.stages import FreezeError, division
from qnets.graph import Graph, Node, Reshape, Threshold
from qnets.graph.network import spans


def lowered(model: nn.Module, examples: Sequence[Tensor]) -> tuple[Graph, list[float] | None]:
    """The graph, and the numbers that the model computed with; or None if it may act otherwise at another size."""
    rows, pixels = [probes(x, seed) for seed, x in enumerate(examples)], tuple(x.dtype == torch.uint8 for x in examples)
    header: dict[str, Any] = {"pixels": all(pixels)}
    if len(rows) == 1:
        builder, inputs = Builder(rows[0], all(pixels)), [Signal(0, rows[0])]
    else:
        header.update(input_parts=tuple(tuple(x.shape[1:]) for x in rows), pixel_parts=pixels)
        builder = Builder(torch.cat([x.flatten(1) for x in rows], 1), all(pixels))
        inputs = _split(builder, header["input_parts"])
    inputs = [
        builder.then(x, division("pixels", 255)) if scaled else x for x, scaled in zip(inputs, pixels, strict=True)
    ]
    lowering = Lowering(builder)
    result = lowering.module(model, "", *inputs)
    if not isinstance(result, Signal):
        outputs = _outputs(result)
        header.update(output_parts=tuple(y.shape for y in outputs))
        header.update(output_names=tuple(result) if isinstance(result, dict) else ())
        result = concatenated(builder, "", [Signal(y.value, y.example.flatten(1), y.stages) for y in outputs])
    nodes = _needed(builder.nodes, builder.number(result) or builder.add(Reshape(inputs=(0,), shape=result.shape)))
    missing = lowering.takes_missing and all(isinstance(node, Threshold) for node in nodes if 0 in node.inputs)
    graph = Graph(builder.values[0].shape, nodes, missing=missing, **header)
    return graph, builder.numbers if builder.fits_other_sizes else None


def _split(builder: Builder, shapes: tuple[tuple[int, ...], ...]) -> list[Signal]:
    whole, parts = Signal(0, builder.examples[0]), zip(spans(shapes), shapes, strict=True)
    return [remapped(builder, "input", whole, np.arange(span.start, span.stop).reshape(shape)) for span, shape in parts]


def _outputs(result: Any) -> list[Signal]:
    is_named = isinstance(result, dict) and all(isinstance(key, str) for key in result)
    outputs = list(result.values()) if is_named else list(result) if isinstance(result, tuple | list) else []
    if not outputs or not all(isinstance(y, Signal) for y in outputs):
        raise FreezeError("", "it must return a tensor that depends on its input, or a tuple, list or dict of such")
    return outputs


def _needed(nodes: list[Node], last: int) -> tuple[Node, ...]:
    """The nodes on which value `last` depends, numbered anew."""
    needed = {0, last}
    for number in range(last, 0, -1):
        if number in needed:
            needed.update(nodes[number - 1].inputs)
    new = {number: index for index, number in enumerate(sorted(needed))}
    return tuple(replace(nodes[n - 1], inputs=tuple(new[i] for i in nodes[n - 1].inputs)) for n in new if n)
