"""The fused batchnorm against torch's own, in float64."""

import copy
import random

import pytest
import torch
from autograd_steps import steps_behind
from torch import nn

from qnets import Heaviside, Identity, PolynomialSTE, Sign, SwishSTE, Ternary
from qnets.layers import Normalized


def results(module, x, upstream):
    x = x.detach().requires_grad_()
    y = module(x)
    return y, *torch.autograd.grad(y, (x, *module.parameters()), upstream), *module.buffers()


@pytest.mark.parametrize("seed", range(30))
def test_outputs_gradients_and_statistics_agree(seed):
    pick = random.Random(seed).choice
    torch.manual_seed(seed)
    channels, size = pick([1, 10, 16, 75]), pick([(), (7,), (5, 6), (2, 3, 2)])
    quantizer = pick([Identity(), Sign(), Sign(PolynomialSTE(1.5)), Ternary(0.5, 1.0), Heaviside(), Sign(SwishSTE())])
    module = Normalized(quantizer, channels, len(size))
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    exact = copy.deepcopy(module).double()
    x = (3 * torch.randn(pick([256, 301]), *size, channels) + 2).movedim(-1, 1)
    upstream = pick([torch.randn_like(x), torch.randn(x.shape)])

    found = results(module, x, upstream)
    assert "NormThenStepBackward" in steps_behind(found[0])
    for value, wanted in zip(found, results(exact, x.double(), upstream.double()), strict=True):
        torch.testing.assert_close(
            value.to(wanted.dtype), wanted, rtol=0, atol=1e-4 * max(1, wanted.abs().max().item())
        )


@pytest.mark.parametrize("first_row", [1e4, 0])
def test_a_large_mean_does_not_spoil_the_variance(first_row):
    x = 1e4 + torch.randn(50_000, 16, generator=torch.Generator().manual_seed(0))
    x[0] = first_row
    module = Normalized(Identity(), 16)
    module.norm.momentum = 1
    module(x)
    torch.testing.assert_close(module.norm.running_var, x.double().var(0).float(), rtol=5e-3, atol=0)


@pytest.mark.parametrize("options", [{"affine": False}, {"track_running_stats": False}, {"momentum": None}])
def test_other_batchnorms_run_as_they_are(options):
    module, x = Normalized(Identity(), 32), torch.randn(64, 32)
    module.norm, stock = nn.BatchNorm1d(32, **options), nn.BatchNorm1d(32, **options)
    assert torch.equal(module(x), stock(x))
    assert all(map(torch.equal, module.buffers(), stock.buffers()))


def test_a_wrong_number_of_channels_is_an_error():
    with pytest.raises(RuntimeError, match="should contain 64 elements"):
        Normalized(Sign(), 32)(torch.randn(64, 64))
