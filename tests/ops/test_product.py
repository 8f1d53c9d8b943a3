"""The fast path against the plain formula."""

import functools
import random

import pytest
import torch
from autograd_steps import steps_behind
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from qnets import Heaviside, PolynomialSTE, QuantConv, QuantDense, Sign, SwishSTE, Ternary
from qnets.backends.cpu import operations as fast
from qnets.layers import plain_torch


@pytest.fixture(autouse=True)
def on_bits_at_any_size(monkeypatch):
    for limit in ("LEAST_MACS", "LEAST_ROWS", "LEAST_CHANNELS"):
        monkeypatch.setattr(fast, limit, 1)


def random_case(seed):
    pick = random.Random(seed).choice
    torch.manual_seed(seed)
    inputs, outputs, dims = pick([1, 7, 16, 33, 130]), pick([1, 10, 32, 70, 300]), pick([0, 1, 2, 2, 2, 3])
    options = {
        "input_quantizer": pick([Sign(), Sign(), Heaviside(), Ternary(0.5)]),
        "weight_quantizer": pick([Sign(), Sign(0.03), Heaviside(), Ternary(), Sign(PolynomialSTE()), Sign(SwishSTE())]),
        "output_quantizer": None,
        "batchnorm": False,
    }
    if not dims:
        inputs = pick([inputs, 2500])
        return QuantDense(inputs, outputs, **options), torch.randn(pick([1, 50, 700]), inputs)
    layer = QuantConv(
        inputs,
        outputs,
        tuple(pick([1, 2, 3]) for _ in range(dims)),
        stride=pick([1, 1, 2]),
        dilation=pick([1, 1, 2]),
        padding=pick([0, 1, "same"]),
        pad_value=pick([0, 0, 1, -1]),
        pool=pick([None, 2]),
        **options,
    )
    x = torch.randn(pick([1, 5, 18] if dims < 3 else [2]), *(pick([8, 9, 11]) for _ in range(dims)), inputs).movedim(
        -1, 1
    )
    return layer, pick([x, x.contiguous()])


def outputs_and_gradients(layer, x):
    x = x.detach().requires_grad_()
    y = layer(x)
    upstream = torch.randn(y.shape, generator=torch.Generator().manual_seed(0))
    return y, *torch.autograd.grad(y, (x, layer.weight), upstream)


@pytest.mark.parametrize("seed", range(60))
def test_sums_are_equal_and_gradients_agree(seed, monkeypatch):
    monkeypatch.setattr(fast, "MOST_STEM_CHANNELS", 0)
    layer, x = random_case(seed)
    y, *gradients = outputs_and_gradients(layer, x)
    with plain_torch():
        expected, *expected_gradients = outputs_and_gradients(layer, x)
    assert "_ProductBackward" in steps_behind(y) - steps_behind(expected)
    assert torch.equal(y, expected)
    for found, wanted in zip(gradients, expected_gradients, strict=True):
        torch.testing.assert_close(found, wanted, rtol=0, atol=1e-5 * max(10, wanted.abs().max()))


@pytest.mark.parametrize("seed", range(20))
def test_a_pooled_stem_agrees_with_torch(seed, monkeypatch):
    monkeypatch.setattr(fast, "LEAST_STEM_MACS", 1)
    pick = random.Random(seed).choice
    torch.manual_seed(seed)
    inputs, dims = pick([1, 3, 4]), pick([1, 2, 2, 3])
    options = {"stride": pick([1, 2]), "dilation": pick([1, 2]), "padding": pick([0, 1, "same"]), "pool": 2}
    layer = QuantConv(
        inputs,
        pick([1, 16, 50, 96]),
        (pick([1, 3, 4]),) * dims,
        pad_value=pick([0, 0.5]),
        **options,
        weight_quantizer=pick([None, Sign()]),
        output_quantizer=None,
        batchnorm=nn.Sequential(),
    )
    x = torch.randn(pick([1, 7]), *(pick([11, 14]) for _ in range(dims)), inputs).movedim(-1, 1)
    y = layer(x := pick([x, x.contiguous()]))
    with plain_torch():
        expected = layer(x)
    assert "_ProductBackward" in steps_behind(y)
    torch.testing.assert_close(y, expected, rtol=0, atol=1e-4)
    upstream = torch.randn(y.shape)
    found, wanted = (torch.autograd.grad(sums, layer.weight, upstream) for sums in (y, expected))
    torch.testing.assert_close(found, wanted, rtol=0, atol=1e-3)


def test_one_float_among_the_signs_takes_the_plain_path():
    layer = QuantDense(40, 20, batchnorm=False, output_quantizer=None)
    x = torch.ones(30, 40)
    x[-1, -1] = 0.5
    assert torch.equal(layer(x), x @ layer.quantized_weight().T)


def test_the_output_keeps_the_inputs_memory_order_and_can_change_in_place():
    layer = QuantConv(16, 16, 3, nn.ReLU(inplace=True), input_quantizer=Sign(), output_quantizer=None, batchnorm=False)
    x = torch.randn(4, 16, 6, 6)
    layer(x).view(4, -1).sum().backward()
    assert layer.weight.grad.any()
    assert layer(x.to(memory_format=torch.channels_last)).is_contiguous(memory_format=torch.channels_last)


def test_second_derivatives_name_the_way_to_get_them():
    layer, x = QuantDense(16, 16, input_quantizer=Sign(), output_quantizer=None), torch.randn(8, 16, requires_grad=True)
    with pytest.raises(RuntimeError, match="plain_torch"):
        torch.autograd.grad(layer(x).pow(3).sum(), x, create_graph=True)
    with plain_torch():
        (slope,) = torch.autograd.grad(layer(x).pow(3).sum(), x, create_graph=True)
    slope.square().sum().backward()
    assert layer.weight.grad.any()


@pytest.mark.parametrize("part", ["weight_quantizer", "pool", "norm", "activation", "output_quantizer"])
def test_a_hook_on_any_part_is_called(part):
    layer, calls = QuantConv(16, 16, 3, pool=2, input_quantizer=Sign()), []
    getattr(layer, part).register_forward_hook(lambda *_: calls.append(part))
    layer(torch.randn(16, 8, 8, 16).movedim(-1, 1))
    assert calls == [part]


def test_a_replaced_rule_is_used():
    class Upside:
        def quantize(self, x):
            return -super().quantize(x)

    class Inherited(Upside, Sign):
        pass

    patched, x = Sign(), torch.randn(20, 128).sign()
    patched.quantize = Inherited().quantize
    for quantizer in (Inherited(), patched):
        layer = QuantDense(128, 128, weight_quantizer=quantizer, batchnorm=False, output_quantizer=None)
        assert torch.equal(layer(x), -x @ layer.weight.sign().T)


def test_a_weight_of_another_width_is_an_error():
    layer = QuantDense(64, 64)
    layer.weight = nn.Parameter(torch.randn(64, 48))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        layer(torch.ones(32, 64))


@pytest.mark.parametrize("module", [Sign(), QuantDense(128, 128), QuantDense(128, 128, batchnorm=False)])
def test_gradients_that_have_no_memory_of_their_own(module):
    x = torch.randn(128, 128).sign().requires_grad_()
    assert not torch.autograd.grad(module(x).sgn().sum(), x)[0].any()
    look_up = functools.partial(nn.functional.embedding, torch.tensor([1, 5]))
    sparse, dense = (torch.autograd.grad(look_up(module(x), sparse=s).sum(), x) for s in (True, False))
    torch.testing.assert_close(sparse, dense)
    with pytest.raises(RuntimeError, match="plain_torch"):
        torch.autograd.grad(module(x), x, torch.ones(2, 128, 128), is_grads_batched=True)


def test_torchs_counters_see_the_product():
    with FlopCounterMode(display=False) as counter:
        QuantDense(64, 32)(torch.ones(16, 64))
    assert counter.get_total_flops() == 2 * 16 * 64 * 32


@pytest.mark.parametrize("limit", [None, 1])
def test_helper_threads_give_the_same_numbers_as_openmp(monkeypatch, limit):
    torch.manual_seed(0)
    layer, x = QuantConv(40, 40, 3, padding=1, input_quantizer=Sign()), torch.randn(40, 9, 9, 40).movedim(-1, 1)
    expected = outputs_and_gradients(layer, x)
    monkeypatch.setattr("qnets.backends.cpu.launch._openmp_parallel", None)
    monkeypatch.setattr(torch, "get_num_threads", lambda: limit or 3)
    assert all(map(torch.equal, outputs_and_gradients(layer, x), expected))
