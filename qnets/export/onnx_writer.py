"""A graph as standard ONNX operators."""

import json
from typing import Any

import numpy as np
from onnx import TensorProto, checker, helper, numpy_helper

from qnets.export.common import ExportError, unknown
from qnets.files import StrPath, replacing
from qnets.graph import (
    Activation,
    Affine,
    Conv,
    Dense,
    Graph,
    Join,
    Node,
    Pool,
    Product,
    Reshape,
    Threshold,
    Value,
    Window,
)
from qnets.levels import is_whole

FLOAT = TensorProto.FLOAT


class OnnxWriter:
    """Each method adds operators and returns the name of their result."""

    opsets: tuple[tuple[str, int], ...] = (("", 13),)

    def __init__(self, graph: Graph, batch: int | str) -> None:
        self.graph, self.batch = graph, batch
        self.operators: list[Any] = []
        self.constants: list[Any] = []
        last = max((index for index, node in enumerate(graph.nodes) if isinstance(node, Threshold)), default=0)
        self.before_a_threshold = set(graph.nodes[:last])

    def save(self, path: StrPath) -> None:
        graph = self.graph
        input_type, first = self.input()
        names = [first]
        for node, readers in zip(graph.nodes, graph.readers()[1:], strict=True):
            value = graph.values[node.inputs[0]]
            name = self.node(node, value, *(names[number] for number in node.inputs))
            may_fuse = any(isinstance(graph.nodes[reader - 1], Affine | Activation | Join) for reader in readers)
            names.append(self.kept_whole(name) if may_fuse and _has_whole_sums(node, value) else name)
        self.operators[-1].output[0] = "output"
        ends = [
            [helper.make_tensor_value_info(name, kind, [self.batch, *value.shape])]
            for name, kind, value in (("input", input_type, graph.values[0]), ("output", FLOAT, graph.values[-1]))
        ]
        if sum(len(constant.raw_data) for constant in self.constants) >= checker.MAXIMUM_PROTOBUF - 2**24:
            raise ExportError("the model is past ONNX's limit of 2 GB for one file")
        body = helper.make_graph(self.operators, "qnets", ends[0], ends[1], self.constants)
        opsets = [helper.make_opsetid(*opset) for opset in self.opsets]
        model = helper.make_model(body, producer_name="qnets", opset_imports=opsets, ir_version=8)
        if graph.classes:
            helper.set_model_props(model, {"classes": json.dumps(graph.classes)})
        with replacing(path) as file:
            file.write(model.SerializeToString())

    def input(self) -> tuple[int, str]:
        return (TensorProto.UINT8, self.op("Cast", "input", to=FLOAT)) if self.graph.pixels else (FLOAT, "input")

    def kept_whole(self, sums: str) -> str:
        """Changes no number, but stops an optimizer from folding a scale, a bias or a shortcut into the product."""
        return self.op("Round", sums)

    def op(self, kind: str, *inputs: str | np.ndarray, **attributes: Any) -> str:
        """Arrays among the inputs become constants."""
        name = f"{kind}_{len(self.operators)}"
        names = [item if isinstance(item, str) else f"{name}_{place}" for place, item in enumerate(inputs)]
        self.constants += [
            numpy_helper.from_array(item, n) for item, n in zip(inputs, names, strict=True) if not isinstance(item, str)
        ]
        self.operators.append(helper.make_node(kind, names, [f"{name}_out"], name, **attributes))
        return f"{name}_out"

    def node(self, node: Node, value: Value, x: str, *others: str) -> str:
        match node:
            case Dense():
                return self.op("MatMul", x, self.weights(node, node.weight.T))
            case Conv():
                x, pads = self.padded(x, node.window, node.pad_value) if node.pad_value else (x, _pads(node.window))
                return self.op(
                    "Conv", x, self.weights(node, node.weight), group=node.groups, pads=pads, **_geometry(node.window)
                )
            case Threshold():
                if node.repeat > 1:
                    x = self.op("Gather", x, np.arange(value.channels).repeat(node.repeat), axis=1)
                return self.threshold(node, value, x)
            case Affine():
                return self.affine(node, value, x)
            case Activation():
                return self.activation(node, x, *(along(row, value) for row in node.parameters))
            case Pool(kind="max" | "mean"):
                # Runtimes refuse a pool's own padding once it is as wide as the kernel.
                x, pads = self.padded(x, node.window, np.finfo(np.float32).min if node.kind == "max" else 0)
                return self.op(
                    "MaxPool" if node.kind == "max" else "AveragePool",
                    x,
                    pads=pads,
                    **_geometry(node.window, node.kind == "max"),
                )
            case Reshape():
                return self.op("Reshape", x, np.array([0 if isinstance(self.batch, str) else self.batch, *node.shape]))
            case Join(kind="add"):
                return self.op("Add", x, *others)
            case Join(kind="concat"):
                return self.op("Concat", x, *others, axis=1)
        raise unknown(node, "ONNX")

    def padded(self, x: str, window: Window, value: Any) -> tuple[str, list[int]]:
        """The padded input, and the padding that is left to do: none."""
        if window.is_padded:
            x = self.op("Pad", x, np.array([0, 0, *window.before, 0, 0, *window.after]), np.array(value, np.float32))
        return x, [0] * len(_pads(window))

    def weights(self, node: Product, weight: np.ndarray) -> str | np.ndarray:
        if not node.levels:
            return weight
        levels = np.array(node.levels, np.float32)
        if np.array_equal(levels, levels.clip(-128, 127).round()):
            return self.op("Cast", levels.astype(np.int8)[weight], to=FLOAT)
        return self.op("Gather", levels, self.op("Cast", weight, to=TensorProto.INT32))

    def threshold(self, node: Threshold, value: Value, x: str) -> str:
        passed = [self.op("GreaterOrEqual", x, along(row, value)) for row in node.thresholds]
        if node.falling.any():
            passed = [self.op("Xor", bits, along(node.falling, value)) for bits in passed]
        if len(passed) == 1:
            return self.op("Where", passed[0], *(np.array(level, np.float32) for level in node.levels[::-1]))
        count = self.op("Sum", *(self.op("Cast", bits, to=FLOAT) for bits in passed))
        return self.op("Gather", np.array(node.levels, np.float32), self.op("Cast", count, to=TensorProto.INT32))

    def affine(self, node: Affine, value: Value, x: str) -> str:
        """Mul and Add round twice where the graph rounds once. Doubles mend that where it could tip a threshold."""
        scale, shift = along(node.scale, value), along(node.shift, value)
        rounds_twice = shift.any() and not np.isin(np.abs(np.frexp(scale)[0]), (0, 0.5)).all()
        if not (rounds_twice and node in self.before_a_threshold):
            return self.op("Add", self.op("Mul", x, scale), shift)
        x = self.op("Mul", self.op("Cast", x, to=TensorProto.DOUBLE), scale.astype(np.float64))
        return self.op("Cast", self.op("Add", x, shift.astype(np.float64)), to=FLOAT)

    def activation(self, node: Activation, x: str, *parameters: np.ndarray) -> str:
        match node.kind:
            case "clip":
                return self.op("Min", self.op("Max", x, parameters[0]), parameters[1])
            case "prelu":
                return self.op("PRelu", x, parameters[0])
            case "divide":
                return self.op("Div", x, parameters[0])
            case "tanh" | "sigmoid":
                return self.op(node.kind.capitalize(), x)
            case "silu":
                return self.op("Mul", x, self.op("Sigmoid", x))
            case "gelu":
                error = self.op("Erf", self.op("Mul", x, np.array(0.5**0.5, np.float32)))
                return self.op(
                    "Mul", self.op("Mul", x, np.array(0.5, np.float32)), self.op("Add", error, np.array(1, np.float32))
                )
            case "softmax" | "log_softmax":
                return self.op("Softmax" if node.kind == "softmax" else "LogSoftmax", x, axis=1)
        raise unknown(node, "ONNX")


def along(numbers: np.ndarray, value: Value) -> np.ndarray:
    """One number a channel, shaped to broadcast over a value."""
    return numbers.reshape(-1, *[1] * (len(value.shape) - 1))


def _has_whole_sums(node: Node, x: Value) -> bool:
    if not isinstance(node, Product) or x.bound is None:
        return False
    return is_whole(node.levels) and not getattr(node, "pad_value", 0) % 1


def _pads(window: Window) -> list[int]:
    return [*window.before, *window.after]


def _geometry(window: Window, dilated: bool = True) -> dict[str, Any]:
    return {"kernel_shape": window.kernel, "strides": window.stride} | (
        {"dilations": window.dilation} if dilated else {}
    )
