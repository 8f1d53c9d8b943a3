"""Times ternary weights times int8 and floats against ONNX Runtime's 2-bit, int8 and float32 products, on one thread.

Every rival takes float rows and returns floats, so those that round the rows to 8 bits are timed doing so.
"""

import argparse
import itertools
import statistics
from functools import partial

import numpy as np
import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper
from tabulate import tabulate

import qnets
from qnets.backends.cpu.packed_products import multiply, pack_codes
from qnets.timing import take_turns

BLOCKS = 32, 64, 128  # of weights that share a scale in MatMulNBits: the fastest counts


def session(operation, constants, **attributes):
    """One operation of ONNX Runtime, as a function of float rows."""
    node = helper.make_node(operation, ["x", *constants], ["y"], **attributes)
    x, y = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in "xy")
    graph = helper.make_graph([node], "peer", x, y, [numpy_helper.from_array(a, name) for name, a in constants.items()])
    sets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model, options = helper.make_model(graph, opset_imports=sets, ir_version=10), onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    run = onnxruntime.InferenceSession(model.SerializeToString(), options).run
    return lambda rows: run(None, {"x": rows})[0]


def two_bit(weights, block):
    """MatMulNBits at accuracy level 4, which rounds its input to int8. Its code 2 stands for zero."""
    out, inputs = weights.shape
    codes = np.pad(weights + 2, [(0, 0), (0, -inputs % block)]).astype(np.uint8).reshape(out, -1, block // 4, 4)
    constants = {"w": sum(codes[..., k] << 2 * k for k in range(4)), "scales": np.ones(codes.shape[:2], np.float32)}
    sizes = {"K": inputs, "N": out, "bits": 2, "block_size": block}
    return session("MatMulNBits", constants, domain="com.microsoft", accuracy_level=4, **sizes)


def rivals(weights):
    packed = pack_codes((weights + 1).astype(np.uint8), 2)
    ours = partial(multiply, packed=packed, out=len(weights), bits=2, low=-1, step=1)
    return {
        "rounded": partial(ours, absmax=127),
        "floats": ours,
        "int8": session("DynamicQuantizeMatMul", {"w": weights.T, "scale": np.float32([1])}, domain="com.microsoft"),
        "float32": session("MatMul", {"w": weights.T.astype(np.float32)}),
    } | {block: two_bit(weights, block) for block in BLOCKS}


def compare(functions, weights, rows, rounds):
    x = np.random.default_rng(0).standard_normal((rows, weights.shape[1]), np.float32)
    expected = x @ weights.T
    for name, function in functions.items():
        assert np.linalg.norm(function(x) - expected) < 0.03 * np.linalg.norm(expected), f"{name} is wrong"
    times = take_turns({name: partial(function, x) for name, function in functions.items()}, rounds, turn=0.02)
    times["2-bit"] = min((times[block] for block in BLOCKS), key=statistics.median)

    def cells(ours, *peers):
        ratios = [statistics.median(np.divide(times[peer], times[ours])) for peer in peers]
        return [f"{1000 * statistics.median(times[ours]):.3g} ms", *(f"{ratio:.2f}×" for ratio in ratios)]

    return [*cells("rounded", "2-bit", "int8"), *cells("floats", "float32")]


def frozen_convolutions(rounds):
    """Three 3×3 convolutions of 128 channels on 16×16, in the engine, by the weights and the activations."""
    activations = {"Signs": qnets.Sign(), "4 bits": qnets.DoReFa(4), "8 bits": qnets.DoReFa(8), "ReLU": torch.nn.ReLU()}
    weights = {"Binary": qnets.Sign(), "Ternary": qnets.Ternary(), "4 bits": qnets.DoReFaWeights(4), "Float": None}
    x, calls = np.random.default_rng(0).random((1, 128, 16, 16), np.float32), {}
    for row, column in itertools.product(weights, activations):
        options = {"padding": 1, "weight_quantizer": weights[row], "output_quantizer": None}
        layers = [part for _ in range(3) for part in (activations[column], qnets.QuantConv(128, 128, 3, **options))]
        packed = qnets.freeze(torch.nn.Sequential(*layers), x)
        packed.threads, calls[row, column] = 1, partial(packed, x)
    times = take_turns(calls, rounds, turn=0.02)
    table = [[row, *(f"{1000 * statistics.median(times[row, a]):.2f} ms" for a in activations)] for row in weights]
    return tabulate(table, ["Weights", *activations], "github")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="*", default=["4096x4096", "1536x576", "2560x6912", "1000x3000", "3072x768"])
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 16, 256])
    parser.add_argument("--rounds", type=int, default=5)
    options, table = parser.parse_args(), []
    for shape in options.shapes:
        weights = np.random.default_rng(0).integers(-1, 2, tuple(map(int, shape.split("x"))), np.int8)
        functions = rivals(weights)
        table += [[shape, rows, *compare(functions, weights, rows, options.rounds)] for rows in options.rows]
    headers = ["Outputs × inputs", "Rows", "qnets, int8", "2-bit", "int8", "qnets, floats", "float32"]
    print(tabulate(table, headers, "github"), frozen_convolutions(options.rounds), sep="\n\n")


if __name__ == "__main__":
    main()
