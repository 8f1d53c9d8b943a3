"""Frozen layers whose weights stay packed, on inputs of up to eight bits and on floats."""

import numpy as np
import pytest

from qnets.backends.cpu.inference import choice
from qnets.backends.cpu.inference.runner import Runner
from qnets.graph import Conv, Dense, Graph, Pool, Threshold, Window, reference

WEIGHT_LEVELS = [(-1, 1), (-1, 0, 1), (-3, -1, 1, 3), tuple(range(-15, 16, 2)), (-4, -1, 0, 2)]
INPUT_LEVELS = [tuple(range(16)), tuple(range(-127, 128)), tuple(range(-15, 16, 2)), (0, 1, 2, 4, 8, 16, 255)]


def random_graph(rng, levels, input_levels=(), pixels=False):
    """A quantizer if there are input levels, then a dense layer or a convolution, and maybe a pool and signs."""
    groups, out, inputs = (int(n) for n in (rng.choice([1, 1, 2]), rng.integers(1, 140), rng.integers(20, 70)))
    is_dense, nodes = rng.random() < 0.3, []
    shape = (7 * inputs,) if is_dense else (groups * inputs, 7, 6)

    def add(kind, /, **fields):
        nodes.append(kind(inputs=(len(nodes),), **fields))

    def quantize(levels, channels):
        cuts = rng.normal(0, 5, (len(levels) - 1, channels)).astype(np.float32)
        add(Threshold, thresholds=cuts, falling=rng.random(channels) < 0.3, levels=levels)

    if input_levels:
        quantize(input_levels, shape[0])
    size = (groups * out, *shape) if is_dense else (groups * out, inputs, 3, 2)
    weight = rng.integers(0, len(levels), size, np.uint8)
    if is_dense:
        add(Dense, weight=weight, levels=levels)
    else:
        window = Window((3, 2), (1, 1), (1, int(rng.integers(1, 3))), (1, 1), (1, 0))
        add(Conv, weight=weight, levels=levels, window=window, groups=groups, pad_value=int(rng.integers(2)))
        if rng.random() < 0.5:
            add(Pool, kind="max", window=Window((2, 2), (2, 2), (1, 1), (0, 0), (0, 0)))
    product = nodes[bool(input_levels)]
    if rng.random() < 0.3:
        quantize((-1, 1), groups * out)
        add(Dense if is_dense else Conv, **ones(groups * out, is_dense))
    return Graph(input_shape=shape, nodes=tuple(nodes), pixels=pixels), product


def ones(inputs, is_dense):
    window = {} if is_dense else {"window": Window((1, 1), (1, 1), (1, 1), (0, 0), (0, 0))}
    return {"weight": np.ones((3, inputs) if is_dense else (3, inputs, 1, 1), np.uint8), "levels": (-1, 1)} | window


@pytest.mark.parametrize("levels", WEIGHT_LEVELS)
@pytest.mark.parametrize("given", [*INPUT_LEVELS, "pixels", "floats"])
def test_packed_sums_in_a_graph_are_exact(levels, given, monkeypatch):
    monkeypatch.setattr(choice, "LOOKUP_TIME", dict.fromkeys([1, 2, 4], 0))
    rng = np.random.default_rng([len(levels), len(given)])
    for images, threads in (1, 2), (3, 1), (21, 2):
        graph, product = random_graph(rng, levels, () if isinstance(given, str) else given, given == "pixels")
        assert choice.kernel_for(graph, product) == ("lookup" if given == "floats" else "int8")
        x = rng.integers(*(0, 256) if graph.pixels else (-9, 10), (images, *graph.input_shape)).astype(np.float32)
        assert np.array_equal(Runner(graph)(x, threads), reference.run(graph, x)[-1])


@pytest.mark.parametrize("pad_value", [-1, 256, 0.5])
def test_padding_that_no_byte_holds_is_multiplied_as_floats(pad_value):
    weight, window = np.ones((4, 40, 3), np.uint8), Window((3,), (1,), (1,), (1,), (1,))
    node = Conv(inputs=(0,), weight=weight, levels=(-1, 1), window=window, pad_value=pad_value)
    graph, x = Graph(input_shape=(40, 5), nodes=(node,), pixels=True), np.full((1, 40, 5), 255, np.float32)
    assert np.array_equal(Runner(graph)(x, 1), reference.run(graph, x)[-1])
