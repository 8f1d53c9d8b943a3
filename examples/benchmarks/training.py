"""Times a training step in qnets, Brevitas and plain PyTorch. All take turns in one run, on data in memory.

"Tuned" means channels-last, fused Adam, bfloat16 where the hardware has it, and `train_model`'s allocator setting.
"""

import argparse
import contextlib
import statistics
import time

import torch
from brevitas import nn as brevitas
from brevitas.quant import (
    SignedBinaryActPerTensorConst,
    SignedBinaryWeightPerTensorConst,
    SignedTernaryWeightPerTensorConst,
)
from tabulate import tabulate
from torch import nn

import qnets
from qnets import QuantConv, QuantDense, models
from qnets.layers import plain_torch
from qnets.training import reusing_memory
from qnets.training.devices import choose_device, has_fast_bfloat16

DEVICE = choose_device()
CASES = {  # builder, input shape, batch size, steps in a turn
    "binarynet": (models.binarynet, (3, 32, 32), 50, 3),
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
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def in_own_loop(model, data, tuned=False):
    """Seconds for a step, leaving out the first."""
    convolutional = tuned and any(parameter.ndim == 4 for parameter in model.parameters())
    model.to(DEVICE, memory_format=torch.channels_last if convolutional else torch.preserve_format)
    optimizer = torch.optim.Adam(model.parameters(), fused=tuned or None)

    def run():
        with reusing_memory() if tuned else contextlib.nullcontext():
            for step, (x, y) in enumerate(data):
                if step == 1:
                    start = now()
                optimizer.zero_grad()
                with torch.autocast(DEVICE.type, torch.bfloat16, convolutional and has_fast_bfloat16(DEVICE)):
                    loss = nn.functional.cross_entropy(model(x), y)
                loss.backward()
                optimizer.step()
            return (now() - start) / (len(data) - 1)

    return run


def in_train_model(model, data):
    """The same through `train_model` with its defaults, timed by when it asks for batches."""
    stamps = []

    class Stamped:
        def __len__(self):
            return len(data) + 2  # `train_model` reads ahead at the end of an epoch

        def __iter__(self):
            for step, batch in enumerate([*data, *data[:2]]):
                if model.training and step in (1, len(data)):
                    stamps.append(now())
                yield batch

    def run():
        stamps.clear()
        qnets.train_model(model, Stamped(), epochs=1, progress=False)
        return (stamps[1] - stamps[0]) / (len(data) - 1)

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


def measure(case, rounds):
    build, shape, batch, steps = CASES[case]
    images = torch.rand(steps + 1, batch, *shape, device=DEVICE)
    data = list(zip(images * (images > 0.5), torch.randint(10, (steps + 1, batch), device=DEVICE), strict=True))
    entries = {
        "qnets, train_model": (build(True), None),
        "qnets, own loop": (build(True), False),
        "Brevitas": (rebuilt(build(True), "brevitas"), False),
        "Brevitas, tuned": (rebuilt(build(True), "brevitas"), True),
        "hand-written STE": (rebuilt(build(True), "torch"), False),
        "float twin, tuned": (PlainTorch(build(False)), True),
    }
    runs = {
        name: in_train_model(model, data) if tuned is None else in_own_loop(model, data, tuned)
        for name, (model, tuned) in entries.items()
    }
    turns = [[run() for run in runs.values()] for _ in range(rounds)]
    return [
        (
            case, name, 1e3 * statistics.median(turn[index] for turn in turns),
            statistics.median(turn[index] / turn[0] for turn in turns), kept_megabytes(entries[name][0], data[0][0]),
        )
        for index, name in enumerate(runs)
    ]  # fmt: skip


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    rows = [row for case in args.cases for row in measure(case, args.rounds)]
    print(f"Device: {DEVICE}, bfloat16: {has_fast_bfloat16(DEVICE)}")
    print(tabulate(rows, ["case", "trainer", "ms a step", "× train_model's time", "MB kept"], floatfmt=".4g"))
