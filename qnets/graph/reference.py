"""What a graph means, in plain NumPy. Every engine and exporter is tested against this."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from qnets.graph.network import Graph
from qnets.graph.nodes import Activation, Affine, Conv, Dense, Node, Pool, Threshold, Window
from qnets.graph.structure import Constant, Join, Remap, Reshape


def run(graph: Graph, x: np.ndarray) -> list[np.ndarray]:
    """Every value of the graph for a batch: the input first and the result last."""
    values = [np.asarray(x, np.float32)]
    for node in graph.nodes:
        values.append(apply(node, *(values[index] for index in node.inputs)))
    return values


def apply(node: Node, *inputs: np.ndarray) -> np.ndarray:
    """One node on a batch, computed in float64 and rounded to float32."""
    return _apply(node, *(x.astype(np.float64) for x in inputs)).astype(np.float32)


def _apply(node: Node, x: np.ndarray, *others: np.ndarray) -> np.ndarray:
    match node:
        case Dense():
            return x @ node.weight_values.T
        case Conv():
            windows, spatial = _windows(x, node.window, node.pad_value), x.ndim - 2
            summed = [1, *range(-spatial, 0)]
            groups = zip(np.split(windows, node.groups, 1), np.split(node.weight_values, node.groups), strict=True)
            return np.moveaxis(np.concatenate([np.tensordot(a, w, (summed, summed)) for a, w in groups], -1), -1, 1)
        case Threshold():
            x = x.repeat(node.repeat, 1)
            passed = sum((x >= _along(row, x)) ^ _along(node.falling, x) for row in node.thresholds)
            return np.array(node.levels)[passed]
        case Affine():
            return x * _along(node.scale, x) + _along(node.shift, x)
        case Activation():
            return _activate(node.kind, x, *(_along(row, x) for row in node.parameters))
        case Pool(kind="max"):
            return _windows(x, node.window, -np.inf).max(tuple(range(2 - x.ndim, 0)))
        case Pool(kind="mean"):
            return _windows(x, node.window, 0).mean(tuple(range(2 - x.ndim, 0)))
        case Reshape():
            return x.reshape(len(x), *node.shape)
        case Remap():
            return np.pad(x.reshape(len(x), math.prod(x.shape[1:])), [(0, 0), (0, 1)], constant_values=node.fill)[
                :, node.table
            ]
        case Constant():
            return np.broadcast_to(node.numbers, (len(x), *node.numbers.shape))
        case Join(kind="multiply"):
            return x * others[0]
        case Join(kind="divide"):
            with np.errstate(divide="ignore", invalid="ignore"):
                return x / others[0]
        case Join(kind="add"):
            return x + others[0]
        case Join(kind="concat"):
            return np.concatenate([x, *others], 1)
    raise ValueError(f"the reference does not know {node.operation}")


def _along(values: np.ndarray, x: np.ndarray) -> np.ndarray:
    return values.reshape(-1, *[1] * (x.ndim - 2))


def _windows(x: np.ndarray, window: Window, fill: float) -> np.ndarray:
    """(N, C, *output size, *kernel)"""
    padded = np.pad(x, [(0, 0), (0, 0), *window.margins], constant_values=fill)
    spans = [gap * (k - 1) + 1 for k, gap in zip(window.kernel, window.dilation, strict=True)]
    views = sliding_window_view(padded, tuple(spans), tuple(range(2, x.ndim)))
    return views[tuple(slice(None, None, step) for step in (1, 1, *window.stride, *window.dilation))]


def _activate(kind: str, x: np.ndarray, *parameters: np.ndarray) -> np.ndarray:
    match kind:
        case "clip":
            return np.clip(x, parameters[0], parameters[1])
        case "prelu":
            return np.where(x > 0, x, parameters[0] * x)
        case "divide":
            return x / parameters[0]
        case "hardsigmoid":
            return np.clip(x + 3, 0, 6) / 6
        case "hardswish":
            return x * _activate("hardsigmoid", x)
        case "tanh":
            return np.tanh(x)
        case "sigmoid":
            return np.exp(-np.logaddexp(0, -x))
        case "silu":
            return x * _activate("sigmoid", x)
        case "gelu":
            return x * np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2)) / 2
        case "softmax":
            return np.exp(_activate("log_softmax", x))
        case "log_softmax":
            return x - np.logaddexp.reduce(x, 1, keepdims=True)
    raise ValueError(f"the reference does not know the activation {kind}")
