import random

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import qnets
from qnets import QuantConv, QuantConvTranspose, Scaled, Sign

BARE = {"batchnorm": False, "output_quantizer": None, "weight_quantizer": Scaled(Sign()), "bias": True}


def assert_like(layer, twin, x, **options):
    """`twin` is torch's layer, which gets the quantized weights."""
    twin.weight.data, twin.bias.data = layer.quantized_weight().detach(), layer.bias.data.normal_()
    found, expected = layer(x.requires_grad_(), **options), twin(x, **options)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    gradients = [torch.autograd.grad(y.square().sum(), x) for y in (found, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("seed", range(24))
def test_a_transposed_convolution_is_torchs(seed):
    pick, dims = random.Random(seed).choice, 1 + seed % 3
    kernel, stride = tuple(pick([1, 2, 3, 4]) for _ in range(dims)), pick([1, 2, 3])
    options = {"stride": stride, "padding": pick([0, 1]), "dilation": pick([1, 2]), "groups": pick([1, 2])}
    options["output_padding"] = pick(range(stride))
    layer, x = QuantConvTranspose(4, 6, kernel, **options, **BARE), torch.randn(2, 4, *[5] * dims)
    twin = getattr(nn, f"ConvTranspose{dims}d")(4, 6, kernel, **options)
    assert_like(layer, twin, x)
    assert_like(layer, twin, x, output_size=[n - options["output_padding"] for n in twin(x).shape[2:]])
    weight, _ = layer.factored_weight()
    ordinary = getattr(torch, f"conv{dims}d")(layer.spread(x), weight, dilation=layer.dilation, groups=layer.groups)
    torch.testing.assert_close(layer.product(x, weight), ordinary, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
@pytest.mark.parametrize("padding", [(1, 2), "same"])
def test_padding_modes_are_torchs(mode, padding):
    options = {"padding": padding, "padding_mode": mode}
    x = torch.randn(16, 8, 7, 9).sign()  # enough for the kernels on bits
    assert_like(QuantConv(8, 8, (3, 4), **options, **BARE), nn.Conv2d(8, 8, (3, 4), **options), x)


@pytest.mark.parametrize("stride", [1, 2, 5])
@pytest.mark.parametrize("kind", [QuantConv, QuantConvTranspose])
def test_causal_layers_see_the_present_and_no_future(kind, stride):
    layer, x = kind(1, 1, (3,), stride=stride, padding="causal", **BARE), torch.randn(1, 1, 11)
    depends = torch.autograd.functional.jacobian(layer, x).squeeze() != 0
    assert len(depends) == (-(-11 // stride) if kind is QuantConv else 11 * stride)
    outputs, inputs = depends.nonzero().T
    assert (outputs * stride - inputs if kind is QuantConv else outputs - inputs * stride).unique().tolist() == [
        0,
        1,
        2,
    ]
    assert kind(1, 1, (3,), stride=stride, padding="same")(x).shape[2] == len(depends)


def test_quantize_converts_to_them_and_masks_follow():
    source = nn.Sequential(nn.ConvTranspose2d(4, 6, 3, 2, 1, 1), nn.Conv2d(6, 2, 3, 1, 1, padding_mode="circular"))
    prune.l1_unstructured(source[0], "weight", 0.5)
    model = qnets.quantize(source, include="*")
    assert [type(layer) for layer in model] == [QuantConvTranspose, QuantConv]
    assert model(torch.randn(2, 4, 5, 5)).shape == (2, 2, 10, 10)
    assert torch.equal(model[0].quantized_weight().sign(), source[0].weight.sign())


def test_mistakes_are_named():
    for make in (
        lambda: QuantConv(1, 1, 3, padding_mode="mirror"),
        lambda: QuantConv(1, 1, 3, padding_mode="reflect", pad_value=1),
        lambda: QuantConvTranspose(1, 1, 3, pad_value=1),
    ):
        with pytest.raises(ValueError, match="padding_mode"):
            make()
    with pytest.raises(ValueError, match="output_size"):
        QuantConvTranspose(1, 1, 3, stride=2)(torch.ones(2, 1, 4, 4), output_size=(11, 11))


def test_they_pack():
    layers = (
        QuantConv(4, 6, 3, padding=1, padding_mode="reflect"),
        QuantConvTranspose(6, 4, 3, stride=2, groups=2, **BARE),
    )
    model, x = nn.Sequential(*layers).eval(), torch.randn(2, 4, 5, 5)
    torch.testing.assert_close(qnets.pack(model)(x), model(x))
