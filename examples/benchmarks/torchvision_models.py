"""Converts, freezes, reloads and exports torchvision's classifiers, and times each against its float original.

The weights are random, with the batchnorms' statistics of a few images. The original runs in ONNX Runtime.
"""

import argparse
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import torchvision
from tabulate import tabulate
from torch import nn

import qnets
from qnets.timing import take_turns

INCEPTION = {"aux_logits": False, "init_weights": True}
MODELS = {  # one of each family
    "alexnet": {},
    "vgg11_bn": {},
    "googlenet": INCEPTION,
    "inception_v3": INCEPTION,
    "resnet18": {},
    "resnet50": {},
    "resnext50_32x4d": {},
    "densenet121": {},
    "squeezenet1_1": {},
    "mobilenet_v2": {},
    "mobilenet_v3_large": {},
    "mnasnet1_0": {},
    "shufflenet_v2_x1_0": {},
    "efficientnet_b0": {},
    "efficientnet_v2_s": {},
    "regnet_y_400mf": {},
}
IMAGES = 4


@torch.no_grad()
def calibrated(model, x):
    for module in model.eval().modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            module.train().momentum = 1.0
    model(x)
    return model.eval()


def in_onnxruntime(path, x):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    return lambda: session.run(None, {"input": x})[0]


def agreeing(found, expected):
    """How many images have the same outputs, to rounding."""
    return int((np.abs(found - expected).max(1) <= 1e-3 * np.abs(expected).max()).sum())


def prepare(name, folder):
    """Writes the packed model and the original. Returns freeze's seconds, and how many images agree in each form."""
    torch.manual_seed(0)
    size = 299 if name == "inception_v3" else 224
    x = torch.rand(IMAGES, 3, size, size)
    original = calibrated(torchvision.models.get_model(name, **MODELS[name]), x)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(original, (x[:1],), folder / f"{name}.onnx", input_names=["input"], dynamo=False)
    model, start = calibrated(qnets.quantize(original), x), time.perf_counter()
    qnets.freeze(model, x[:1]).save(folder / f"{name}.qnet")
    seconds, packed = time.perf_counter() - start, qnets.load(folder / f"{name}.qnet")
    qnets.export.to_onnx(packed, folder / "export.onnx")
    with torch.no_grad():
        expected = model(x).numpy()
    exported = in_onnxruntime(folder / "export.onnx", x.numpy())()
    return seconds, agreeing(packed(x.numpy()), expected), agreeing(exported, expected)


def measure(name, folder, rounds):
    """Milliseconds for one image on one thread, packed and original, and their median ratio."""
    packed = qnets.load(folder / f"{name}.qnet")
    packed.threads, x = 1, np.random.default_rng(0).random((1, *packed.graph.input_shape), np.float32)
    calls = {"packed": lambda: packed(x), "original": in_onnxruntime(folder / f"{name}.onnx", x)}
    ours, theirs = take_turns(calls, rounds).values()
    return 1e3 * statistics.median(ours), 1e3 * statistics.median(theirs), statistics.median(np.divide(theirs, ours))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        rows = [(name, *prepare(name, folder), *measure(name, folder, args.rounds)) for name in args.models]
    same = f"same of {IMAGES}"
    headers = ["model", "freeze, s", f"{same},\npacked", f"{same},\nONNX", "packed, ms", "original, ms", "ratio"]
    print(tabulate(rows, headers, floatfmt=".3g"))
