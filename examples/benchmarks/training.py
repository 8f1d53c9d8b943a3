"""Times a training step in qnets, Brevitas and plain PyTorch. All take turns in one run, on data in memory.

"Tuned" means channels-last, fused Adam, bfloat16 where the hardware has it, and `train_model`'s allocator setting.
"Compiled" adds torch.compile, with CUDA graphs on a GPU.
"""

import argparse
import contextlib
import time
from unittest import mock

import numpy as np
import torch
from brevitas import nn as brevitas
from brevitas.quant import (
    SignedBinaryActPerTensorConst,
    SignedBinaryWeightPerTensorConst,
    SignedTernaryWeightPerTensorConst,
)
from tabulate import tabulate
from torch import nn
from tqdm.auto import tqdm

import qnets
from qnets import QuantConv, QuantDense, models
from qnets.layers import plain_torch
from qnets.layers.base import quantized_layers
from qnets.training import reusing_memory
from qnets.training.devices import choose_device, has_fast_bfloat16

DEVICE = choose_device()
ON_GPU = DEVICE.type == "cuda"
WARM_UP = 5 if ON_GPU else 2  # steps of each turn that are not timed, in which they are loaded and recorded
CASES = {  # builder, input shape, batch size, steps in a turn
    "binarynet": (models.binarynet, (3, 32, 32), 50, 3),
    "binarynet-512": (models.binarynet, (3, 32, 32), 512, 2),
    "binarynet-other": (lambda quantized: models.binarynet(quantized, width=72), (3, 32, 32), 96, 3),
    "mlp": (models.mlp, (1, 28, 28), 256, 100),
    "mlp-other": (lambda quantized: models.mlp(quantized, hidden=600), (1, 28, 28), 400, 60),
    "mlp-small": (lambda quantized: models.mlp(quantized, hidden=100), (1, 28, 28), 48, 200),
    "mlp-large": (lambda quantized: models.mlp(quantized, hidden=2000), (1, 28, 28), 1000, 10),
}


class HandwrittenSign(nn.Module):
    """The straight-through estimator as it is usually written, with a ternary rule if there is a threshold."""

    def __init__(self, threshold=0.0):
        super().__init__()
        self.threshold = threshold

    def forward(self, x):
        clipped = nn.functional.hardtanh(x)
        rounded = x.detach().sign()
        return clipped + ((rounded * (x.abs() > self.threshold) if self.threshold else rounded) - clipped).detach()


class PlainTorch(nn.Sequential):
    """Keeps qnets' kernels out of a rival that is built from qnets' layers."""

    def forward(self, x):
        with plain_torch():
            return super().forward(x)


def rebuilt(model, library):
    """The same architecture from Brevitas' layers, or from torch's with the hand-written estimator."""
    layers = []
    for layer in model:
        if not isinstance(layer, QuantDense | QuantConv):
            layers.append(layer)
            continue
        is_conv, is_ternary = isinstance(layer, QuantConv), len(layer.weight_quantizer.levels) == 3
        sizes = layer.weight.shape[1], len(layer.weight)
        options = {"bias": False} | ({"kernel_size": 3, "padding": layer.padding} if is_conv else {})
        if library == "brevitas":
            weights = SignedTernaryWeightPerTensorConst if is_ternary else SignedBinaryWeightPerTensorConst
            product = (brevitas.QuantConv2d if is_conv else brevitas.QuantLinear)(
                *sizes, weight_quant=weights, **options
            )
            sign = brevitas.QuantIdentity(SignedBinaryActPerTensorConst)
        else:
            product, sign = (nn.Conv2d if is_conv else nn.Linear)(*sizes, **options), HandwrittenSign()
            nn.utils.parametrize.register_parametrization(product, "weight", HandwrittenSign(0.05 * is_ternary))
        layers += [product, layer.pool, layer.norm, *([sign] if layer.output_quantizer.levels else [])]
    return nn.Sequential(*layers)


def now():
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def in_own_loop(model, data, tuned=False, compiled=False):
    """Seconds for a step, after the first few."""
    convolutional = tuned and any(parameter.ndim == 4 for parameter in model.parameters())
    model.to(DEVICE, memory_format=torch.channels_last if convolutional else torch.preserve_format)
    optimizer = torch.optim.Adam(model.parameters(), fused=tuned or None)
    bfloat16 = convolutional and has_fast_bfloat16(DEVICE) and (ON_GPU or not quantized_layers(model))
    forward = torch.compile(model, dynamic=False, mode="reduce-overhead" if ON_GPU else None) if compiled else model

    def run():
        with reusing_memory() if tuned else contextlib.nullcontext():
            for step, (x, y) in enumerate(
                zip(data.x.split(data.batch_size), data.y.split(data.batch_size), strict=True)
            ):
                if step == WARM_UP:
                    start = now()
                optimizer.zero_grad()
                with torch.autocast(DEVICE.type, torch.bfloat16, bool(bfloat16)):
                    loss = nn.functional.cross_entropy(forward(x), y)
                loss.backward()
                optimizer.step()
            return (now() - start) / (len(data) - WARM_UP)

    return run


def in_train_model(model, data):
    """The same through `train_model`, timed by its progress bar. On a GPU it compiles, as it does in a long run."""
    stamps = []

    def update(bar, count=1):
        stamps.append(now() if len(stamps) + 1 in (WARM_UP, len(data)) else None)

    def run():
        stamps.clear()
        with mock.patch.object(tqdm, "update", update):
            qnets.train_model(model, data, epochs=1, compile=ON_GPU, settle=False, train_rows=2, progress=False)
        return (stamps[-1] - stamps[WARM_UP - 1]) / (len(data) - WARM_UP)

    return run


def kept_megabytes(model, x):
    """What a forward pass saves for the backward one, parameters apart."""
    storages = {}
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: storages.setdefault(t.untyped_storage().data_ptr(), t), lambda t: t
    ):
        model.train()(x.clone())
    for parameter in model.parameters():
        storages.pop(parameter.data_ptr(), None)
    return sum(tensor.untyped_storage().nbytes() for tensor in storages.values()) / 1e6


TRAINERS = {  # how each gets its model from a builder, and its options for `in_own_loop`
    "qnets, train_model": (lambda build: build(True), None),
    "qnets, own loop": (lambda build: build(True), {}),
    "qnets, own loop, tuned": (lambda build: build(True), {"tuned": True}),
    "qnets, own loop, compiled": (lambda build: build(True), {"tuned": True, "compiled": True}),
    "Brevitas": (lambda build: rebuilt(build(True), "brevitas"), {}),
    "Brevitas, tuned": (lambda build: rebuilt(build(True), "brevitas"), {"tuned": True}),
    "hand-written STE": (lambda build: rebuilt(build(True), "torch"), {}),
    "hand-written STE, compiled": (lambda build: rebuilt(build(True), "torch"), {"tuned": True, "compiled": True}),
    "float twin, tuned": (lambda build: PlainTorch(build(False)), {"tuned": True}),
    "float twin, train_model": (lambda build: build(False), None),
}


def measure(case, trainers, rounds):
    build, shape, batch, steps = CASES[case]
    rows = batch * (WARM_UP + (100 if ON_GPU else steps))
    images = torch.rand(rows, *shape, device=DEVICE)
    data = qnets.data.Batches(images * (images > 0.5), torch.randint(10, (rows,), device=DEVICE), batch)
    torch.compiler.reset()  # or the cases together would pass its limit on compilations
    runs, kept = {}, {}
    for name in trainers:
        make, options = TRAINERS[name]
        model = make(build).to(DEVICE)
        kept[name] = None if "compiled" in name else kept_megabytes(model, data.x[:batch])
        runs[name] = in_train_model(model, data) if options is None else in_own_loop(model, data, **options)
    turns = np.array([[run() for run in runs.values()] for _ in range(rounds)])
    times, ratios = 1e3 * np.median(turns, 0), np.median(turns / turns[:, :1], 0)
    return [(case, *row) for row in zip(runs, times, ratios, kept.values(), strict=True)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--trainers", nargs="+", choices=TRAINERS, default=list(TRAINERS))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    rows = [row for case in args.cases for row in measure(case, args.trainers, args.rounds)]
    print(f"Device: {DEVICE}, bfloat16: {has_fast_bfloat16(DEVICE)}")
    print(tabulate(rows, ["case", "trainer", "ms a step", "× the first's time", "MB kept"], floatfmt=".4g"))
