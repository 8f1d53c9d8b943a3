"""Graphs for the GPU's back end, whether it is interpreted, compiled ahead of time or run on a card."""

from functools import partial

import numpy as np
import torch
from random_networks import digit_network, float_network, random_network, with_awkward_statistics

import qnets
from qnets import models
from qnets.graph import Activation, Affine, Conv, Dense, Graph, Join, Pool, Reshape, Threshold, Window, reference

SIGNS = (-1.0, 1.0)


def pixels(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def check(y, graph, x, is_exact):
    expected = torch.from_numpy(reference.run(graph, x.numpy())[-1])
    tolerance = 0 if is_exact else 1e-4
    torch.testing.assert_close(y.cpu(), expected, rtol=tolerance, atol=tolerance * expected.abs().max())


def frozen(build, seed, is_exact):
    model, x = build(seed)
    return qnets.freeze(model, x).graph, x[:3], is_exact


def ready_made(build, shape):
    torch.manual_seed(0)
    x = pixels(3, *shape)
    return qnets.freeze(with_awkward_statistics(build(), x / 255), x).graph, x[:1], False


def on_digits(seed):
    model = digit_network(seed)
    x = pixels(2, 1, 28, 28)
    return qnets.freeze(model, x).graph, x, True


def window(kernel, stride=1, padding=0):
    return Window(*[(number, number) for number in (kernel, stride, 1, padding, padding)])


def conv(source, inputs, outputs, levels=SIGNS, **options):
    weight = np.random.randint(len(levels), size=(outputs, inputs, 3, 3), dtype=np.uint8)
    return Conv(inputs=(source,), weight=weight, levels=levels, window=window(3, padding=1), **options)


def threshold(source, channels, levels=SIGNS, spread=1.0, repeat=1):
    thresholds = np.sort(np.random.normal(0, spread, (len(levels) - 1, channels)).round(1), 0).astype(np.float32)
    falling = np.random.rand(channels) < 0.3
    return Threshold(inputs=(source,), thresholds=thresholds, falling=falling, levels=levels, repeat=repeat)


def levels_into_a_product(levels, weights=SIGNS, pad_value=0.0, channels=40, pool=2):
    """Levels feed a pooled convolution, and are also flattened for a dense layer."""
    np.random.seed(0)
    torch.manual_seed(0)
    weight = np.random.randint(len(weights), size=(7, channels * 36), dtype=np.uint8)
    nodes = (
        threshold(0, channels, tuple(map(float, levels))),
        conv(1, channels, 33, weights, pad_value=pad_value),
        Pool(inputs=(2,), kind="max", window=window(pool, pool)),
        Reshape(inputs=(3,), shape=(33 * (6 // pool) ** 2,)),
        Reshape(inputs=(1,), shape=(channels * 36,)),
        Dense(inputs=(5,), weight=weight, levels=weights),
        Join(inputs=(4, 6), kind="concat"),
    )
    return Graph((channels, 6, 6), nodes), torch.randn(3, channels, 6, 6), True


def pixels_into_a_product(channels, pad_value):
    np.random.seed(0)
    torch.manual_seed(0)
    nodes = (
        Pool(inputs=(0,), kind="max", window=window(2)),
        conv(1, channels, 8),
        conv(0, channels, 8, pad_value=pad_value),
        Pool(inputs=(3,), kind="max", window=window(2)),
        Join(inputs=(2, 4), kind="add"),
    )
    graph = Graph((channels, 5, 6), nodes, pixels=True)
    return graph, pixels(3, channels, 5, 6), True


def residual(channels=32, size=6, levels=SIGNS, pad_value=0.0):
    """A shortcut whose sum is read as floats, and by two thresholds."""
    np.random.seed(0)
    torch.manual_seed(0)
    scale, shift, slope = np.random.randn(3, channels).astype(np.float32)
    nodes = (
        threshold(0, channels),
        conv(1, channels, channels, pad_value=pad_value),
        Affine(inputs=(2,), scale=scale / 8, shift=shift),
        Join(inputs=(0, 3), kind="add"),
        Activation(inputs=(4,), kind="prelu", parameters=slope[None]),
        threshold(5, channels, levels),
        threshold(5, channels),
        Join(inputs=(5, 5), kind="add"),
        Activation(inputs=(8,), kind="clip", parameters=np.float32([[-1] * channels, [2] * channels])),
        Join(inputs=(6, 7, 9), kind="concat"),
    )
    return Graph((channels, size, size), nodes), torch.randn(3, channels, size, size), True


def missing_features():
    np.random.seed(0)
    x = torch.tensor([[0.3, torch.nan, -1], [torch.nan, 2, 0]])
    nodes = threshold(0, 3), threshold(0, 6, repeat=2), Join(inputs=(1, 2), kind="concat")
    return Graph((3,), nodes, missing=True), x, True


def cases(seeds):
    """By name, functions that give a graph, a batch, and whether its outputs must be the reference's bits."""
    return {
        "floats": partial(frozen, float_network, 0, False),
        "gates": partial(frozen, float_network, 1, False),
        "binarynet": partial(ready_made, partial(models.binarynet, width=8), (3, 32, 32)),
        "resnet": partial(ready_made, partial(models.resnet, widths=(32, 64), depth=1), (3, 16, 16)),
        "mlp": partial(ready_made, models.mlp, (1, 28, 28)),
        "bytes": partial(levels_into_a_product, range(0, 256, 15)),
        "bytes, padded with -1": partial(levels_into_a_product, range(0, 256, 85), pad_value=-1.0),
        "wide weights": partial(levels_into_a_product, (0, 1, 2, 3), (-255.0, -85.0, 85.0, 255.0)),
        "the ends of a byte": partial(levels_into_a_product, (-127, 127), (-128.0, 127.0), channels=20),
        "uneven levels, pool of 9": partial(levels_into_a_product, (-2, 0, 1), pool=3),
        "fractions": partial(levels_into_a_product, (-0.5, 0.5), pad_value=0.25),
        "few pixels": partial(pixels_into_a_product, 3, 0.0),
        "many pixels": partial(pixels_into_a_product, 20, 255.0),
        "residual": partial(residual, levels=(-1.0, 0.0, 1.0)),
        "missing": missing_features,
        **{f"random {seed}": partial(frozen, random_network, seed, True) for seed in range(seeds)},
        **{f"k-bit {seed}": partial(frozen, partial(random_network, k_bits=True), seed, True) for seed in range(seeds)},
        **{f"digits {seed}": partial(on_digits, seed) for seed in range(seeds // 2)},
    }


def to_compile(everything):
    """Pairs of a graph and a batch size. On 132 multiprocessors, the sizes reach the three tiles."""
    if not everything:
        yield Graph((128, 16, 16), (threshold(0, 128), conv(1, 128, 128), threshold(2, 128))), 128
        return
    for build, x in (models.binarynet, pixels(2, 3, 32, 32)), (models.resnet, torch.rand(2, 3, 32, 32)):
        graph = qnets.freeze(build(), x).graph
        yield from ((graph, rows) for rows in (1024, 64, 1))
    for build in cases(0).values():
        yield build()[0], 1
    for graph in residual(256, 8, pad_value=1.0)[0], levels_into_a_product(range(256), channels=75)[0]:
        yield from ((graph, rows) for rows in (1024, 128, 1))
