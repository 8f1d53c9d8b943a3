"""What a user may do to a layer's weights: prune them, bound them, place them, and round them in a way of their own."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import qnets
from qnets import AbsMean, QuantConv, QuantDense, Scaled, Sign, optim

BARE = {"batchnorm": False, "output_quantizer": None}


@pytest.mark.parametrize("removed", [False, True])
@pytest.mark.parametrize("optimizer", [None, optim.Bop.for_model])
@pytest.mark.parametrize("quantizer", [Sign(), Scaled(Sign())])
def test_pruned_weights_stay_zero_in_training_saving_and_freezing(quantizer, optimizer, removed):
    def build():
        return nn.Sequential(QuantDense(64, 64, input_quantizer=Sign(), weight_quantizer=quantizer, **BARE))

    model, x = build(), torch.randn(64, 64)
    mask = prune.l1_unstructured(model[0], "weight", 0.75).weight_mask
    if removed:
        prune.remove(model[0], "weight")
    qnets.train_model(model, [(x, torch.arange(64))], epochs=3, optimizer=optimizer and optimizer(model), device="cpu")
    models = [model, qnets.freeze(model, x)]
    if removed:
        models.append(build())
        models[-1].load_state_dict(model.state_dict())
    expected = x.sign() @ model[0].quantized_weight().detach().T
    assert torch.equal(model[0].quantized_weight() != 0, mask.bool())
    for each in models:
        torch.testing.assert_close(each(x), expected)


def test_pruning_again_after_a_removal_keeps_both_masks():
    layer, masks = QuantConv(4, 4, 3, weight_quantizer=Sign()), []
    for _ in range(2):
        masks.append(prune.random_unstructured(layer, "weight", 0.5).weight_mask)
        prune.remove(layer, "weight")
    assert torch.equal(layer.quantized_weight().abs(), masks[0] * masks[1])


@pytest.mark.parametrize("pruned", [False, True])
def test_assigned_limits_hold_in_the_layer_and_its_copy(pruned):
    layer = QuantDense(4, 4, init=nn.init.ones_)
    if pruned:
        with torch.no_grad():
            prune.identity(layer, "weight")
    for limits, expected in [((-0.5, 0.5), 0.5), ((-2, 2), 2), (None, 3)]:
        layer.weight_lims = limits
        for each in (layer, copy.deepcopy(layer)):
            nn.init.constant_(weight := each.latent_weights()[0], 3)
            torch.optim.SGD(each.parameters(), 0.0).step()
            assert weight.unique().tolist() == [expected]
    with pytest.raises(ValueError, match="lo below hi"):
        layer.weight_lims = (1, -1)


class Compared(qnets.Quantizer):
    levels = (-1.0, 1.0)

    def __init__(self):
        super().__init__()
        self.threshold = nn.Parameter(torch.tensor(0.1))

    def quantize(self, x):
        return torch.where(x < self.threshold, -1.0, 1.0)


class Shifted(Sign):
    def __init__(self):
        super().__init__()
        self.threshold = nn.Parameter(torch.tensor(0.1))

    def forward(self, x):
        return super().forward(x - self.threshold)


@pytest.mark.parametrize("role", ["input_quantizer", "weight_quantizer", "output_quantizer"])
def test_a_quantizers_own_parameter_learns_or_is_refused(role):
    x = torch.randn(64, 64)
    QuantDense(64, 64, **{role: (shifted := Shifted())})(x).backward(torch.randn(64, 64))
    assert shifted.threshold.grad != 0
    with pytest.raises(ValueError, match="'threshold' would never learn"):
        QuantDense(64, 64, **{role: Compared()})(x)
    assert QuantDense(64, 64, **{role: Compared().requires_grad_(False)})(x).shape == (64, 64)


class Tenths(qnets.Quantizer):
    levels = (-0.3, -0.1, 0.1, 0.3)
    init_bound = 0.4

    def quantize(self, x):
        return (2 * torch.floor(x / 0.2) + 1).clamp(-3, 3) / 10


def test_evenly_spaced_levels_sum_as_whole_numbers():
    layer, x = QuantDense(256, 64, input_quantizer=Sign(), weight_quantizer=Tenths(), **BARE), torch.randn(64, 256)
    whole = x.sign() @ (10 * Tenths()(layer.weight.detach())).round().T
    assert layer.weight_levels == (-3, -1, 1, 3)
    assert (whole == 0).any()
    for y in (layer(x), qnets.freeze(layer, x)(x)):
        assert torch.equal(y == 0, whole == 0)
        torch.testing.assert_close(y, whole / 10)
    layer(x).sum().backward()
    torch.testing.assert_close(layer.weight.grad, x.sign().sum(0).expand(64, -1))


def with_all_parts(**placement):
    parts = {"weight_quantizer": Scaled(AbsMean(), learned=True), "weight_sparsifier": qnets.L0Gate(), "bias": True}
    return QuantDense(8, 4, qnets.ShiftedPReLU(4), input_quantizer=qnets.LearnedSign(8), **parts, **placement)


def test_device_and_dtype_place_all_parts():
    tensors = with_all_parts(device="meta", dtype=torch.float64).state_dict().values()
    assert {(tensor.device.type, tensor.dtype) for tensor in tensors} == {
        ("meta", torch.float64),
        ("meta", torch.int64),
    }


@pytest.mark.parametrize(
    "build", [with_all_parts, lambda: QuantDense(8, 4, nn.Tanh(), output_quantizer=qnets.Ternary())]
)
def test_a_layer_from_the_meta_device_is_filled_by_resets(build):
    with torch.device("meta"):
        layer = build()
    for tensor in layer.to_empty(device="cpu").parameters():
        nn.init.constant_(tensor, torch.nan)
    for module in layer.modules():
        getattr(module, "reset_parameters", lambda: None)()
    assert all(tensor.isfinite().all() for tensor in layer.state_dict().values())
    assert len(layer(torch.randn(16, 8)).unique()) > 1
