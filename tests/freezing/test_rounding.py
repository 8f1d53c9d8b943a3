"""Activations of five to eight bits freeze to a scale and a rounding, with the model's own bits."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from consumers import run_c, run_onnx
from torch import nn

import qnets
from qnets import DoReFa, QuantConv, QuantDense
from qnets.graph import Graph, Rounding, Threshold, reference, stored_bytes


class Symmetric(qnets.Quantizer):
    levels = tuple(0.03 * k for k in range(-127, 128))

    def quantize(self, x):
        return (x / 0.03).round().clamp(-127, 127) * 0.03


class Floored(qnets.Quantizer):
    levels = tuple(map(float, range(40)))

    def quantize(self, x):
        return x.floor().clamp(0, 39)


def with_random_norms(*layers):
    model = nn.Sequential(*layers).eval().requires_grad_(False)
    for norm in model.modules():
        if getattr(norm, "running_var", None) is not None:
            norm.running_var.uniform_(1, 30), norm.running_mean.normal_(), norm.bias.normal_(0.5, 0.3)
            norm.weight.normal_()[0] = 0
    return model


def kinds(packed):
    return [type(node) for node in packed.graph.nodes if isinstance(node, Threshold)]


@pytest.mark.parametrize("bits", [5, 8])
def test_a_network_of_roundings_keeps_its_hidden_bits(bits, tmp_path):
    options = {"weight_quantizer": qnets.Scaled(qnets.Ternary()), "output_quantizer": DoReFa(bits)}
    first = QuantConv(3, 20, 3, padding=1, pool=2, output_quantizer=DoReFa(bits))
    second = QuantConv(20, 9, 3, padding=1, activation=nn.ReLU(), **options)
    model = with_random_norms(first, second, nn.Flatten(), QuantDense(9 * 16, 33, output_quantizer=DoReFa(bits)))
    pixels = torch.randint(256, (200, 3, 8, 8), dtype=torch.uint8)
    qnets.freeze(model, pixels).save(tmp_path / "net.qnet")
    packed, expected = qnets.load(tmp_path / "net.qnet"), model(pixels / 255)
    assert kinds(packed) == [Rounding] * 3
    assert len(expected.unique()) > 20
    assert torch.equal(packed(pixels), expected)
    assert all(stored_bytes(node) <= 72 * 33 for node in packed.graph.nodes if isinstance(node, Rounding))
    assert np.array_equal(reference.run(packed.graph, pixels.numpy())[-1], expected)
    for run in [run_onnx, run_c] if bits == 5 else []:
        assert np.array_equal(run(packed, pixels.numpy(), tmp_path), expected)


@pytest.mark.parametrize(
    ("quantizer", "kind"), [(DoReFa(8), Rounding), (Symmetric(), Rounding), (Floored(), Threshold)]
)
def test_a_rounding_agrees_on_both_sides_of_every_step(quantizer, kind):
    model = with_random_norms(nn.BatchNorm1d(19), quantizer)
    packed = qnets.freeze(model, torch.randn(4, 19))
    assert kinds(packed) == [kind]
    steps = packed.graph.nodes[0].thresholds.clip(-1e9, 1e9)
    x = torch.from_numpy(np.vstack([np.nextafter(steps, -np.inf), steps, np.nextafter(steps, np.inf)]))
    torch.testing.assert_close(packed(x), model(x), rtol=1e-6, atol=0)


@pytest.mark.parametrize("scaling", [nn.Identity(), qnets.Normalize(0.1307, 0.3081)])
def test_float_sums_are_moved_onto_their_ties_before_a_rounding(scaling, digits):
    layer = QuantConv(1, 16, 3, batchnorm=False, bias=True, output_quantizer=DoReFa(8))
    model, x = with_random_norms(scaling, layer), digits[1].x[:50] / 255
    layer.bias.fill_(0.5 / 255)  # every sum of pixels, or of a plain background, is then halfway between two levels
    packed = qnets.freeze(model, x)
    assert kinds(packed) == [Rounding]
    assert packed.graph.nodes[-1].ties
    rows = slice(None) if isinstance(scaling, nn.Identity) else (..., 0, 0)
    assert torch.equal(packed(x)[rows], model(x)[rows])


@pytest.mark.parametrize(
    "change", [{"ties": (1,)}, {"stages": np.zeros((1, 3, 2), np.float32)}, {"lowest": 0.5}, {"repeat": 2}]
)
def test_a_malformed_rounding_is_refused(change):
    node = Rounding(inputs=(0,), levels=(0, 1), stages=np.ones((1, 3, 2), np.float32))
    with pytest.raises(ValueError, match="not valid"):
        Graph((2,), (replace(node, **change),))
