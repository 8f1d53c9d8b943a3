"""A C function for each node, which computes all of its channels at one position."""

import math

import numpy as np

from qnets.export.c.memory import Memory, bit_planes, element_type, plane_bytes
from qnets.export.c.products import over_window, product
from qnets.export.c.text import array, block, comment, lines, loop, number
from qnets.export.common import unknown, whole_thresholds
from qnets.graph import Activation, Affine, Constant, Graph, Join, Node, Pool, Product, Remap, Reshape, Threshold, Value
from qnets.levels import is_signs

FORMULAS = {
    "clip": "x[c] < first[c] ? first[c] : x[c] > second[c] ? second[c] : x[c]",
    "prelu": "x[c] > 0 ? x[c] : x[c] * first[c]",
    "divide": "x[c] / first[c]",
    "hardsigmoid": "x[c] < -3 ? 0 : x[c] > 3 ? 1 : (x[c] + 3.0f) / 6",
    "hardswish": "x[c] < -3 ? 0 : x[c] > 3 ? x[c] : x[c] * (x[c] + 3.0f) / 6",
    "tanh": "tanh(x[c])",
    "sigmoid": "1 / (1 + exp(-x[c]))",
    "silu": "x[c] / (1 + exp(-x[c]))",
    "gelu": "x[c] * erfc(-x[c] / sqrt(2)) / 2",
    "softmax": "exp(x[c] - peak) / total",
    "log_softmax": "x[c] - peak - log(total)",
}


class Rows:
    """Writes `row_N(input, s, p, y)` for value N. It calls those of its inputs that are not stored."""

    def __init__(self, graph: Graph, memory: Memory, parameters: str) -> None:
        self.graph, self.memory, self.parameters = graph, memory, parameters
        self.functions: list[str] = []

    def stored(self, number: int) -> str:
        """Statements that compute all of a value and store it."""
        value, memory = self.graph.values[number], self.memory
        memory.step += 1
        if not is_signs(value.levels):
            return loop(
                "p", value.positions, self._call(number, "p", f"{memory.address(number)} + p * {value.channels}")
            )
        size = plane_bytes(value)
        row = f"{element_type(value)} *y = {memory.temporary(element_type(value), value.channels)};"
        tests = ("y[c] > 0", "y[c] != 0")[: bit_planes(value)]
        return loop(
            "p",
            value.positions,
            row,
            self._call(number, "p", "y"),
            f"uint8_t *bits = {memory.address(number)} + p * {len(tests) * size};",
            f"memset(bits, 0, {len(tests) * size});",
            loop(
                "c",
                value.channels,
                *(
                    f"bits[{plane * size} + (c >> 3)] |= (uint8_t)(({test}) << (c & 7));"
                    for plane, test in enumerate(tests)
                ),
            ),
        )

    def _call(self, number: int, position: str, target: str) -> str:
        node, y = self.graph.nodes[number - 1], self.graph.values[number]
        body = self._body(node, self.graph.values[node.inputs[0]], y)
        head = f"static void row_{number}({self.parameters}, int32_t p, {element_type(y)} *restrict y)"
        title = comment(f"{node.name}: {type(node).__name__} to {y.shape}")
        self.functions.append(lines(title, block(head, "(void)input; (void)s; (void)p;", body)))
        return f"row_{number}(input, s, {position}, {target});"

    def _read(self, number: int, name: str = "x", position: str = "p") -> str:
        """Statements that leave a row of a value in the array `name`."""
        value = self.graph.values[number]
        row = f"{element_type(value)} *{name} = {self.memory.temporary(element_type(value), value.channels)};"
        if number and not self.memory.is_stored[number]:
            return lines(row, self._call(number, position, name))
        return lines(row, loop("c", value.channels, f"{name}[c] = {self.memory.element(number, 'c', position)};"))

    def _body(self, node: Node, x: Value, y: Value) -> str:
        source, whole = node.inputs[0], y.bound is not None

        def each(formula: str) -> str:
            return loop("c", y.channels, f"y[c] = ({element_type(y)})({formula});")

        match node:
            case Product():
                return product(node, x, y, self.memory)
            case Threshold():
                return lines(self._read(source), _threshold(node, x, y))
            case Affine():
                scale, shift = (
                    numbers.astype(np.int32 if whole else np.float32) for numbers in (node.scale, node.shift)
                )
                formula = f"{'' if whole else '(double)'}x[c] * scale[c] + shift[c]"  # a double, so as to round once
                return lines(array("scale", scale), array("shift", shift), self._read(source), each(formula))
            case Activation() if node.kind in FORMULAS:
                tables = (array(name, row) for name, row in zip(("first", "second"), node.parameters, strict=False))
                totals = lines(
                    "double peak = x[0], total = 0;",
                    loop("c", y.channels, "if (x[c] > peak) peak = x[c];"),
                    loop("c", y.channels, "total += exp(x[c] - peak);"),
                )
                return lines(
                    *tables, self._read(source), totals if "softmax" in node.kind else "", each(FORMULAS[node.kind])
                )
            case Pool(kind="max" | "mean"):
                is_max = node.kind == "max"
                start = number(-(2**30) if whole else -np.inf, whole) if is_max else "0"
                taps = over_window(
                    node.window,
                    x,
                    y,
                    "if (q < 0) continue;",
                    self._read(source, "x", "q"),
                    each("x[c] > y[c] ? x[c] : y[c]" if is_max else "y[c] + x[c]"),
                )
                return lines(each(start), taps, "" if is_max else each(f"y[c] / {math.prod(node.window.kernel)}"))
            case Reshape():
                flat = f"(c * {y.positions} + p)"
                return each(self.memory.element(source, f"{flat} / {x.positions}", f"{flat} % {x.positions}"))
            case Remap():
                return self._remap(node, x, y)
            case Constant():
                numbers = np.moveaxis(node.numbers, 0, -1).astype(np.int32 if whole else np.float32)
                return lines(array("numbers", numbers), each(f"numbers[p * {y.channels} + c]"))
            case Join(kind="multiply" | "divide"):
                shape = self.graph.values[node.inputs[1]].shape
                channel, *indices = (i if n > 1 else "0" for i, n in zip(_indices(y), shape, strict=True))
                position = " + ".join(f"({i}) * {math.prod(shape[axis:])}" for axis, i in enumerate(indices, 2))
                other = self.memory.element(node.inputs[1], channel, position or "0")
                sign = "*" if node.kind == "multiply" else "/"
                return lines(self._read(source), each(f"({element_type(y)})x[c] {sign} {other}"))
            case Join(kind="add"):
                return lines(self._read(source), self._read(node.inputs[1], "other"), each("x[c] + other[c]"))
            case Join(kind="concat"):
                return self._concatenation(node)
        raise unknown(node, "C")

    def _remap(self, node: Remap, x: Value, y: Value) -> str:
        tables = (array(f"axis{axis}", line) for axis, line in enumerate(node.lines))
        flat = " + ".join(f"axis{axis}[{index}]" for axis, index in enumerate(_indices(y)))
        read = self.memory.element(node.inputs[0], f"k / {x.positions}", f"k % {x.positions}")
        fill = f"k < 0 ? {number(node.fill, y.bound is not None)} : " if node.is_filled else ""
        return lines(
            *tables, loop("c", y.channels, f"const int32_t k = {flat};", f"y[c] = {fill}({element_type(y)}){read};")
        )

    def _concatenation(self, node: Join) -> str:
        parts, start_channel = [], 0
        for index, part in enumerate(node.inputs):
            channels = self.graph.values[part].channels
            parts += [self._read(part, f"x{index}"), loop("c", channels, f"y[{start_channel} + c] = x{index}[c];")]
            start_channel += channels
        return lines(*parts)


def _indices(y: Value) -> list[str]:
    """For each axis, the index of channel `c` at position `p`."""
    return ["c", *(f"p / {math.prod(y.shape[axis:])} % {length}" for axis, length in enumerate(y.shape[1:], 2))]


def _threshold(node: Threshold, x: Value, y: Value) -> str:
    thresholds = node.thresholds
    if x.bound is not None:
        thresholds = whole_thresholds(node, x.bound).astype(np.int16 if x.bound < 2**15 - 1 else np.int32)
    passes = f"passed += (x[c / {node.repeat}] >= thresholds[k * {y.channels} + c]) ^ falling[c];"
    return lines(
        array("thresholds", thresholds),
        array("falling", node.falling.astype(np.uint8)),
        array("levels", np.array(node.levels, np.float32 if y.bound is None else np.int32)),
        loop("c", y.channels, "int32_t passed = 0;", loop("k", len(thresholds), passes), "y[c] = levels[passed];"),
    )
