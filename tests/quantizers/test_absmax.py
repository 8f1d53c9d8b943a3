import pytest
import torch
from torch import nn

import qnets
from qnets import AbsMax, AbsMean, QuantConv, QuantDense

BARE = {"input_quantizer": AbsMax(), "output_quantizer": None, "batchnorm": False}


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_each_token_is_rounded_on_its_own_scale(bits):
    x = (torch.randn(3, 5, 40) * torch.logspace(-20, 20, 5)[:, None]).requires_grad_()
    unit = x.detach().abs().amax(-1, keepdim=True) / (2 ** (bits - 1) - 1)
    y = AbsMax(bits)(x)
    assert torch.equal(y, (x / unit).round() * unit)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], torch.ones_like(x))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_a_row_of_zeros_stays_zero_and_the_type_stays(dtype):
    x = torch.tensor([[0, 0], [2**-14, -(2**-14)]], dtype=dtype)
    torch.testing.assert_close(AbsMax()(x), x, atol=0, rtol=1e-6)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="from 2 to 8"):
        AbsMax(1)
    with pytest.raises(TypeError, match="floating-point"):
        QuantDense(2, 2, **BARE)(torch.ones(1, 2, dtype=torch.int32))
    with pytest.raises(qnets.FreezeError, match=r"qnets\.pack"):
        qnets.freeze(QuantDense(4, 2, **BARE), torch.randn(3, 4))


def test_a_layer_sums_whole_numbers_and_then_scales():
    layer, x = QuantDense(300, 20, **BARE), torch.randn(7, 300)
    codes, scale = AbsMax().factor(x)
    assert torch.equal(layer(x), (codes.long() @ layer.quantized_weight().long().T) * scale[:, None])


def test_sums_of_sixteen_bits_do_not_overflow():
    layer, x = QuantDense(1024, 1, **BARE, init=nn.init.ones_), torch.ones(1, 1024)
    with torch.autocast("cpu", torch.float16):
        assert layer(x) == 1024
    assert layer.half()(x.half()) == 1024


@pytest.mark.parametrize("pad_value", [0, 1])
def test_an_image_has_one_scale(pad_value):
    layer, x = QuantConv(3, 4, 3, padding=1, pad_value=pad_value, **BARE), torch.randn(2, 3, 5, 5)
    padded = nn.functional.pad(AbsMax()(x.flatten(1)).view_as(x), [1] * 4, value=pad_value)
    torch.testing.assert_close(layer(x), nn.functional.conv2d(padded, layer.quantized_weight()))


def test_quantize_adds_no_norm_and_keeps_a_sequence_causal():
    floats = nn.Sequential(nn.Conv1d(4, 4, 2), nn.Conv1d(4, 4, 2, padding_mode="reflect"))
    model = qnets.quantize(floats, weight_quantizer=AbsMean(), input_quantizer=AbsMax(), include="*")
    assert not any(isinstance(module, nn.BatchNorm1d) for module in model.modules())
    x = torch.randn(2, 4, 9)
    torch.testing.assert_close(model(torch.cat([x, 100 * x], 2))[..., :7], model(x))
