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
    Constant,
    Conv,
    Dense,
    Graph,
    Join,
    Node,
    Pool,
    Product,
    Remap,
    Reshape,
    Threshold,
    Value,
    Window,
)
from qnets.graph.network import spans
from qnets.levels import is_whole

FLOAT = TensorProto.FLOAT
JOINS = {"add": "Add", "multiply": "Mul", "divide": "Div"}


class OnnxWriter:
    """Each method adds operators and returns the name of their result."""

    opsets: tuple[tuple[str, int], ...] = (("", 13),)
    takes_bytes = True

    def __init__(self, graph: Graph, batch: int | str) -> None:
        self.graph, self.batch = graph, batch
        self.operators: list[Any] = []
        self.constants: list[Any] = []
        self.inputs: list[Any] = []
        self.outputs: list[Any] = []
        last = max((index for index, node in enumerate(graph.nodes) if isinstance(node, Threshold)), default=0)
        self.before_a_threshold = set(graph.nodes[:last])

    def save(self, path: StrPath) -> None:
        graph = self.graph
        names = [self.joined_inputs()]
        for node, readers in zip(graph.nodes, graph.readers()[1:], strict=True):
            value = graph.values[node.inputs[0]]
            name = self.node(node, value, *(names[number] for number in node.inputs))
            may_fuse = any(isinstance(graph.nodes[reader - 1], Affine | Activation | Join) for reader in readers)
            names.append(self.kept_whole(name) if may_fuse and _has_whole_sums(node, value) else name)
        self.split_outputs(names[-1])
        if sum(len(constant.raw_data) for constant in self.constants) >= checker.MAXIMUM_PROTOBUF - 2**24:
            raise ExportError("the model is past ONNX's limit of 2 GB for one file")
        body = helper.make_graph(self.operators, "qnets", self.inputs, self.outputs, self.constants)
        opsets = [helper.make_opsetid(*opset) for opset in self.opsets]
        model = helper.make_model(body, producer_name="qnets", opset_imports=opsets, ir_version=8)
        if graph.classes:
            helper.set_model_props(model, {"classes": json.dumps(graph.classes)})
        with replacing(path) as file:
            file.write(model.SerializeToString())

    def joined_inputs(self) -> str:
        graph = self.graph
        if not graph.input_parts:
            return self.input("input", graph.input_shape, graph.pixels)
        parts = enumerate(zip(graph.input_parts, graph.pixel_parts, strict=True))
        flat = [self.op("Flatten", self.input(f"input{index}", *part)) for index, part in parts]
        return self.op("Concat", *flat, axis=1)

    def input(self, name: str, shape: tuple[int, ...], is_pixels: bool) -> str:
        kind = TensorProto.UINT8 if is_pixels and self.takes_bytes else FLOAT
        self.inputs.append(helper.make_tensor_value_info(name, kind, [self.batch, *shape]))
        return name if kind == FLOAT else self.op("Cast", name, to=FLOAT)

    def split_outputs(self, y: str) -> None:
        parts, keys = self.graph.output_parts, self.graph.output_names
        if not parts:
            self.output("output", self.graph.values[-1].shape)
        for index, (shape, span) in enumerate(zip(parts, spans(parts), strict=True)):
            self.reshaped(self.op("Slice", y, *np.array([[span.start], [span.stop], [1]])), shape)
            self.output(f"output_{keys[index]}" if keys else f"output{index}", shape)

    def output(self, name: str, shape: tuple[int, ...]) -> None:
        """Names the last operator's result."""
        self.operators[-1].output[0] = name
        self.outputs.append(helper.make_tensor_value_info(name, FLOAT, [self.batch, *shape]))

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
                return self.reshaped(x, node.shape)
            case Remap():
                return self.remap(node, value, x)
            case Constant():
                return self.op("Expand", node.numbers[None], self.batch_of(x, node.numbers))
            case Join() if node.kind in JOINS:
                return self.op(JOINS[node.kind], x, *others)
            case Join(kind="concat"):
                return self.op("Concat", x, *others, axis=1)
        raise unknown(node, "ONNX")

    def reshaped(self, x: str, shape: tuple[int, ...]) -> str:
        return self.op("Reshape", x, np.array([0 if isinstance(self.batch, str) else self.batch, *shape]))

    def batch_of(self, x: str, numbers: np.ndarray) -> str | np.ndarray:
        """The shape of a batch of these numbers that is as long as x."""
        if isinstance(self.batch, int):
            return np.array([self.batch, *numbers.shape])
        return self.op("Concat", self.op("Gather", self.op("Shape", x), np.array([0])), np.array(numbers.shape), axis=0)

    def remap(self, node: Remap, value: Value, x: str) -> str:
        """A Gather. The file holds each axis's offsets, and a runtime adds them up once, as it loads."""
        first, *others = np.ix_(*node.lines)
        table: Any = first.astype(np.int64)
        for line in others:
            table = self.op("Add", table, line.astype(np.int64))
        x = self.reshaped(x, (value.size,))
        if node.is_filled:
            x = self.op("Pad", x, np.array([0, 0, 0, 1]), np.array(node.fill, np.float32))
            table = self.op("Max", table, np.array([-1]))
        return self.op("Gather", x, table, axis=1)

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
            case "hardsigmoid":
                return self.op("HardSigmoid", x, alpha=1 / 6)
            case "hardswish":
                return self.op("Mul", x, self.op("HardSigmoid", x, alpha=1 / 6))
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
