"""Other engines, each given a network of the same shape as a frozen graph, in the form that suits it best."""

import logging
from dataclasses import replace

import numpy as np
import onnxruntime
import openvino
from onnxruntime import quantization
from openvino import opset13 as ops

from qnets.export.onnx_writer import OnnxWriter
from qnets.graph import Activation, Affine, Conv, Dense, Join, Pool, Reshape, Threshold

logging.disable(logging.WARNING)


class FloatTwin(OnnxWriter):
    """Float weights, and a ReLU for each quantizer, which the engines fuse into the layer before it."""

    def weights(self, node, weight):
        values = replace(node, weight=weight).weight_values
        return values / np.float32(np.sqrt(node.weight[0].size))

    def threshold(self, node, value, x):
        return self.op("Relu", x)

    def affine(self, node, value, x):
        ones = np.ones_like(node.scale)
        return self.op("BatchNormalization", x, node.scale, node.shift, 0 * ones, ones)


def write_onnx(graph, x, folder):
    """The paths of the float32 twin and of its statically quantized int8 form."""
    paths = folder / "float.onnx", folder / "int8.onnx"
    FloatTwin(graph, len(x)).save(paths[0])
    feeds = iter([{"input": x}])
    reader = type("Reader", (), {"get_next": lambda self: next(feeds, None)})()
    quantization.quantize_static(*paths, reader, activation_type=quantization.QuantType.QUInt8)
    return paths


def in_onnxruntime(path, x, threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session, feed = onnxruntime.InferenceSession(path, options), {"input": x}
    return lambda: session.run(None, feed)[0]


def in_openvino(model, x, threads):
    settings = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
    request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer([x], share_inputs=True, share_outputs=True)[0]


def binary_openvino(graph, batch):
    """The graph with `BinaryConvolution` behind two-level `FakeQuantize`, or None if it has ternary weights.

    Dense layers are 1×1 convolutions. No channel may fall, as none does in a network that is fresh from its builder.
    """
    if any(len(getattr(node, "levels", ())) > 2 for node in graph.nodes):
        return None
    made = [ops.parameter([batch, *graph.input_shape], np.float32)]
    for node, y in zip(graph.nodes, graph.values[1:], strict=True):
        x, *others = (made[index] for index in node.inputs)
        made.append(_binary_node(node, graph.values[node.inputs[0]], y, batch, x, *others))
    return openvino.Model([made[-1]], [made[0]])


def _binary_node(node, value, y, batch, x, *others):
    def by_channel(numbers):
        return numbers.reshape(1, -1, 1, 1) if len(x.output(0).shape) == 4 else numbers[None]

    match node:
        case Conv() | Dense() if node.levels and value.levels:
            weight = node.weight if isinstance(node, Conv) else node.weight[:, :, None, None]
            bits = openvino.Tensor(openvino.Type.u1, list(weight.shape))
            bits.data[:] = np.packbits(weight, bitorder="little").view(bits.data.dtype)
            window = getattr(node, "window", None)
            geometry = (
                (window.stride, window.before, window.after, window.dilation)
                if window
                else ([1, 1], [0, 0], [0, 0], [1, 1])
            )
            return ops.binary_convolution(x, openvino.op.Constant(bits), *map(list, geometry), "xnor-popcount", 0.0)
        case Conv():
            window = node.window
            return ops.convolution(
                x, node.weight_values, *map(list, (window.stride, window.before, window.after, window.dilation))
            )
        case Dense():
            return ops.matmul(ops.reshape(x, [batch, -1], False), node.weight_values, False, True)
        case Threshold():
            cut = by_channel(
                np.nextafter(node.thresholds[0], np.float32(-np.inf)) - np.float32(0.5 if value.bound else 0)
            )
            return ops.fake_quantize(x, cut, cut, np.zeros_like(cut), np.ones_like(cut), 2)
        case Affine():
            return ops.add(ops.multiply(x, by_channel(node.scale)), by_channel(node.shift))
        case Activation(kind="prelu"):
            return ops.prelu(x, node.parameters[0])
        case Pool(kind="max"):
            return openvino.opset1.max_pool(x, list(node.window.stride), [0, 0], [0, 0], list(node.window.kernel))
        case Pool():
            return ops.avg_pool(x, list(node.window.stride), [0, 0], [0, 0], list(node.window.kernel), True)
        case Reshape():
            return ops.reshape(x, [batch, y.size, 1, 1], False)
        case Join():
            return ops.add(x, *others) if node.kind == "add" else ops.concat([x, *others], 1)
    raise NotImplementedError(node)
