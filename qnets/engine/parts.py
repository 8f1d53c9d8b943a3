"""Several inputs and outputs, which a graph holds flat and end to end. Arrays and tensors are treated alike."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from qnets.graph import Graph
from qnets.graph.network import spans


def is_tensor(x: Any) -> bool:
    return "torch" in sys.modules and isinstance(x, sys.modules["torch"].Tensor)


def joined(graph: Graph, inputs: Sequence[Any]) -> Any:
    """The graph's one input. It is a tensor if all of these are."""
    if len(inputs) != len(graph.input_parts):
        raise TypeError(f"this model takes {len(graph.input_parts) or 1} inputs, got {len(inputs)}")
    are_tensors = all(map(is_tensor, inputs))
    inputs = inputs if are_tensors else [np.asarray(x) for x in inputs]
    for index, (x, shape, is_pixels) in enumerate(zip(inputs, graph.input_parts, graph.pixel_parts, strict=True)):
        if x.shape[1:] != shape or len(x) != len(inputs[0]):
            raise ValueError(f"expected input {index} shaped {(len(inputs[0]), *shape)}, got {tuple(x.shape)}")
        if (kind := "uint8" if is_pixels else "float") not in str(x.dtype):
            raise TypeError(f"expected input {index} to be {kind}, got {x.dtype}")
    rows = [x.reshape(len(x), math.prod(x.shape[1:])) for x in inputs]
    return sys.modules["torch"].cat(rows, 1) if are_tensors else np.concatenate(rows, 1)


def split(graph: Graph, y: Any) -> tuple[Any, ...] | dict[str, Any]:
    """The model's outputs, as views of the graph's one."""
    parts = zip(spans(graph.output_parts), graph.output_parts, strict=True)
    outputs = tuple(y[:, span].reshape(len(y), *shape) for span, shape in parts)
    return dict(zip(graph.output_names, outputs, strict=True)) if graph.output_names else outputs
