"""The model at any batch size, the NumPy reference, the engine, ONNX Runtime and C must give the same bits."""

import os

import numpy as np
import pytest
import torch
from consumers import run_c, run_onnx
from random_networks import Even, Shortcut, digit_network, random_network
from torch import nn

import qnets
from qnets import DoReFa, Normalize, QuantConv, QuantDense, Sign
from qnets.backends.cpu.inference.choice import runs_on_bits
from qnets.backends.cpu.operations import LEAST_ROWS
from qnets.data import Batches
from qnets.graph import Product, reference

SEEDS = int(os.environ.get("QNETS_TEST_SEEDS", 64))


@torch.no_grad()
def assert_same_bits(model, x, folder=None, example=None, consumers=(run_onnx, run_c)):
    """For float or uint8 inputs. The exports run if they are given a folder."""
    floats = x / 255 if x.dtype == torch.uint8 else x
    expected, packed = model.eval()(floats), qnets.freeze(model, x if example is None else example)
    with qnets.layers.plain_torch():
        assert torch.equal(model(floats), expected)
    for rows in 1, LEAST_ROWS - 1, LEAST_ROWS:
        assert torch.equal(model(floats[:rows]), expected[:rows])
    assert torch.equal(packed(x), expected)
    assert np.array_equal(reference.run(packed.graph, x.numpy())[-1], expected)
    for run in consumers if folder else ():
        assert np.array_equal(run(packed, x.numpy(), folder), expected), run.__name__
    return packed


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_networks_keep_their_hidden_bits(seed, tmp_path):
    model, x = random_network(seed, k_bits=seed % 2 == 1)
    assert_same_bits(model[:-1], x, tmp_path, consumers=[run_onnx, run_c][: 1 + (seed % 16 == 1)])
    packed, logits = qnets.freeze(model, x), model(x).detach()
    torch.testing.assert_close(packed(x), logits, rtol=1e-5, atol=1e-5 * (1 + logits.abs().max()))
    assert np.array_equal(packed(x.numpy()), reference.run(packed.graph, x.numpy())[-1])


@pytest.mark.parametrize("seed", range(SEEDS // 8))
def test_trained_networks_keep_their_hidden_bits_on_digits(seed, digits, tmp_path):
    model, pixels = digit_network(seed), digits[1].x[:100]
    qnets.train_model(model, Batches(digits[0].x[::8], digits[0].y[::8], 64, shuffle=True), epochs=1, device="cpu")
    consumers = [run_onnx, run_c][: 1 + (seed % 3 == 0)]
    for x in pixels, pixels / 255:
        assert_same_bits(model[:-1], x, tmp_path, consumers=consumers)


@pytest.mark.parametrize("bits", range(1, 9))
def test_k_bit_sums_are_the_whole_sums_over_n(bits, digits, tmp_path):
    layer, n = QuantConv(1, 16, 3, padding=1, batchnorm=False, output_quantizer=None), 2**bits - 1
    x = digits[1].x[:20] / 255
    packed = assert_same_bits(nn.Sequential(DoReFa(bits), layer), x, tmp_path, consumers=[run_onnx])
    whole = nn.functional.conv2d((x * n).round().double(), layer.quantized_weight().double(), padding=1)
    assert torch.equal(packed(x), (whole / n).float())


@pytest.mark.parametrize("first", [nn.Identity(), Normalize(), Normalize(0.1307, 0.3081), Even(-0.123, 0.123, 7)])
@pytest.mark.parametrize("example", [None, torch.zeros(1, 1, 28, 28), torch.full((1, 1, 28, 28), 0.777)])
def test_plain_backgrounds_tie_alike_whatever_the_example(first, example, digits):
    model = nn.Sequential(first, QuantConv(1, 16, 3, batchnorm=False, pool=2))
    assert_same_bits(model, digits[1].x[:500] / 255, example=example)


def test_a_scale_and_a_shortcut_stay_out_of_onnx_runtimes_convolution(digits, tmp_path):
    bare = {"batchnorm": False, "output_quantizer": None}
    scaled = QuantConv(16, 16, 3, padding=1, weight_quantizer=qnets.Scaled(Sign()), **bare)
    first = QuantConv(1, 16, 3, output_quantizer=qnets.Heaviside())
    model = nn.Sequential(qnets.Binarize(0.5), first, Shortcut(scaled, 1), Sign())
    assert_same_bits(model, digits[1].x[:50], tmp_path, consumers=[run_onnx])


class Twins(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = (QuantConv(1, 8, 3, output_quantizer=DoReFa(2)) for _ in range(2))

    def forward(self, x):
        return nn.functional.max_pool2d(torch.cat([self.left(x), self.right(x)], 1), 2).flatten(1)


@pytest.mark.parametrize("scaling", [nn.Identity(), Normalize()])
def test_codes_pass_through_joins_pools_and_reshapes_and_stay_whole(scaling, digits, tmp_path):
    model = nn.Sequential(scaling, Twins(), QuantDense(16 * 13 * 13, 10, batchnorm=False, output_quantizer=None))
    graph = assert_same_bits(model, digits[1].x[:20], tmp_path).graph
    assert all(value.bound for value in graph.values[:-1])
    last = [node for node in graph.nodes if isinstance(node, Product)][-1]
    assert runs_on_bits(last, graph.values[last.inputs[0]])


def test_pixels_stay_whole_with_a_scale_for_each_channel_and_grey_padding(tmp_path):
    model = nn.Sequential(Normalize([0.5, 0.2, 0], [0.5, 0.25, 1]), QuantConv(3, 8, 3, padding=1, batchnorm=False))
    pixels = torch.tensor([0, 51, 127, 128, 255], dtype=torch.uint8)[torch.randint(5, (20, 3, 8, 8))]
    assert all(value.bound for value in assert_same_bits(model, pixels, tmp_path).graph.values)


@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
def test_the_cpus_exact_sums_are_the_definitions_row_by_row(order):
    whole = [torch.randint(-n, n + 1, (6, 20, 20)) / n for n in (1, 3, 7, 10, 16, 31, 127, 255)]
    plain, spoiled = torch.full((6, 20, 20), -0.4242), whole[1].clone()
    spoiled[-1, -1, -1] = torch.nan
    x = torch.stack([*whole, plain, plain * 1e-9, torch.randn(6, 20, 20), spoiled]).contiguous(memory_format=order)
    layer = QuantConv(6, 40, 3, pool=2, batchnorm=False, output_quantizer=None).eval()

    def both_passes():
        sums = layer(x.requires_grad_())
        return sums, *torch.autograd.grad(sums[:-1].sum(), x)

    found = both_passes()
    with qnets.layers.plain_torch():
        torch.testing.assert_close(found, both_passes(), rtol=0, atol=0, equal_nan=True)
    ties = layer.quantized_weight().sum((1, 2, 3)) == 0
    assert ties.any()
    for row in 8, 9:
        assert torch.equal((found[0][row] == 0).flatten(1).all(1), ties)
