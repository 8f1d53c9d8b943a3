"""A graph as QONNX: ONNX with quantization operators, as FINN and hls4ml read it."""

import math

import numpy as np

from qnets.export.common import refusal, spacing, whole_thresholds
from qnets.export.onnx_writer import OnnxWriter, along
from qnets.graph import Product, Threshold, Value

DOMAIN = "qonnx.custom_op.general"


def _floats(numbers: object) -> np.ndarray:
    return np.array(numbers, np.float32)


class QonnxWriter(OnnxWriter):
    opsets = (("", 13), (DOMAIN, 1))
    takes_bytes = False

    def kept_whole(self, sums: str) -> str:
        return sums  # these tools run each operator as it is written, and hls4ml has no Round

    def quantized(self, x: str | np.ndarray, levels: tuple[float, ...]) -> str:
        """Rounds to whole levels, which also tells the tools how many bits they take."""
        if levels == (-1, 1):
            return self.op("BipolarQuant", x, _floats(1), domain=DOMAIN)
        signed = int(levels[0] < 0)
        bits = signed + math.ceil(math.log2(max(map(abs, levels)) + 1))
        return self.op(
            "Quant", x, *map(_floats, (1, 0, bits)), domain=DOMAIN, signed=signed, narrow=signed, rounding_mode="ROUND"
        )

    def weights(self, node: Product, weight: np.ndarray) -> str | np.ndarray:
        if not node.levels:
            return weight
        if any(level % 1 for level in node.levels):
            raise refusal(node, "QONNX", f"its weight levels {node.levels} are not whole numbers")
        return self.quantized(_floats(node.levels)[weight], node.levels)

    def threshold(self, node: Threshold, value: Value, x: str) -> str:
        if (step := spacing(node.levels)) is None:
            raise refusal(node, "QONNX", f"its levels {node.levels} are not evenly spaced")
        if self.graph.missing and node.inputs == (0,) and node.falling.any():
            raise refusal(node, "QONNX", "hardware has no NaN for a missing-value indicator to detect")
        direction = 1 - 2.0 * node.falling
        if value.bound is not None:
            cuts = np.sort(whole_thresholds(node, value.bound), 0) - 0.5
            if node.levels == (-1, 0, 1):  # stretch so that the cuts fall at ±0.5, where Quant has its own
                stretch = direction / np.maximum(cuts[1] - cuts[0], 0.5)
                return self.quantized(self.centred(x, value, cuts.mean(0), stretch), node.levels)
        else:  # a falling channel wants x < t, which is x ≤ the float before t
            cuts = np.where(node.falling, np.nextafter(node.thresholds, np.float32(-np.inf)), node.thresholds)
            cuts = cuts.clip(-(2.0**100), 2.0**100)
        signs = [self.quantized(self.centred(x, value, row, direction), (-1, 1)) for row in cuts]
        if node.levels == (-1, 1):
            return signs[0]
        total = signs[0]
        for sign in signs[1:]:
            total = self.op("Add", total, sign)
        y = self.op("Add", self.op("Mul", total, _floats(step / 2)), _floats((node.levels[0] + node.levels[-1]) / 2))
        return y if any(level % 1 for level in node.levels) else self.quantized(y, node.levels)

    def centred(self, x: str, value: Value, centre: np.ndarray, scale: np.ndarray) -> str:
        """(x − centre)·scale, in this order, so that its sign is exact."""
        x = self.op("Add", x, along(_floats(-centre), value))
        return x if (scale == 1).all() else self.op("Mul", x, along(_floats(scale), value))
