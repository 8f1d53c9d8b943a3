import copy
from collections import OrderedDict

import numpy as np
import pytest
import torch
from random_networks import Lambda, float_network
from torch import nn
from torch.nn.utils import prune

import qnets
from qnets import FreezeError, QuantConv, QuantDense, Quantizer, Sign, freeze
from qnets.graph import Conv, reference

BINARY = {"input_quantizer": Sign(), "weight_quantizer": Sign(), "init": nn.init.ones_}
SUMS = BINARY | {"batchnorm": False, "output_quantizer": None}


def frozen_result(model, x):
    x = torch.as_tensor(x, dtype=torch.float32)
    found = freeze(model, x)(x)
    assert torch.equal(found, model.eval()(x))
    return found.flatten().tolist()


def test_zero_is_plus_one():
    assert frozen_result(QuantDense(2, 1, **SUMS), [[0, -0.0]]) == [2]


@pytest.mark.parametrize("n", [1, 33, 65, 70_000])
def test_channels_need_not_fill_words(n):
    assert frozen_result(QuantDense(n, 1, **SUMS), -torch.ones(1, n)) == [-n]


@pytest.mark.parametrize(("scale", "bias", "expected"), [(-1, 0, [1, 1, -1]), (0, -1, [-1] * 3), (1e-30, -1, [-1] * 3)])
def test_awkward_scales(scale, bias, expected):
    layer = QuantDense(2, 1, **BINARY)
    nn.init.constant_(layer.norm.weight, scale)
    nn.init.constant_(layer.norm.bias, bias)
    assert frozen_result(layer, [[-1, -1], [1, -1], [1, 1]]) == expected


def test_a_pool_does_not_cross_a_falling_threshold():
    x = [[[-1, 1], [-1, 1]]]
    first, last = (
        QuantConv(2, 1, (1,), pool=2, **BINARY),
        nn.Sequential(QuantConv(2, 1, (1,), **BINARY), nn.MaxPool1d(2)),
    )
    for norm in first.norm, last[0].norm:
        nn.init.constant_(norm.weight, -1)
    assert frozen_result(first, x) + frozen_result(last, x) == [-1, 1]


def test_the_flatten_order():
    dense = QuantDense(4, 1, **SUMS | {"init": lambda w: w.copy_(torch.tensor([[1, 1, -1, -1]]))})
    assert frozen_result(nn.Sequential(nn.Flatten(), dense), [[[1, 1], [-1, -1]]]) == [4]


@pytest.mark.parametrize("seed", range(3))
def test_float_operations_agree_to_rounding(seed):
    model, x = float_network(seed)
    packed = freeze(model, x)
    torch.testing.assert_close(packed(x), model(x), rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(packed(x), reference.run(packed.graph, x.numpy())[-1], rtol=1e-4, atol=1e-5)


def test_the_model_is_untouched_and_unshared(tiny, blobs):
    x, state = blobs[0][0], copy.deepcopy(tiny.state_dict())
    with torch.autocast("cpu", torch.bfloat16):
        packed = freeze(tiny, x)
    assert tiny.training
    assert tiny[0].weight.requires_grad
    torch.testing.assert_close(tiny.state_dict(), state, rtol=0, atol=0)
    expected = tiny.eval()(x)
    qnets.train_model(tiny, blobs, epochs=1)
    torch.testing.assert_close(packed(x), expected)


def test_a_trained_net_keeps_every_prediction(trained_mlp, digits):
    x = digits[1].x / 255
    assert torch.equal(qnets.predict(freeze(trained_mlp, x), x), qnets.predict(trained_mlp, x))


@pytest.mark.parametrize(
    ("padding", "mean", "whole"), [(0, 0.5, True), (1, 0.0, True), (1, 0.2, True), (1, 0.5, False)]
)
def test_raw_pixels_keep_sums_whole_where_the_padding_allows(padding, mean, whole):
    model = nn.Sequential(qnets.Normalize(mean, 0.3), QuantConv(3, 8, 3, padding=padding, output_quantizer=None)).eval()
    pixels = torch.randint(256, (4, 3, 6, 6), dtype=torch.uint8)
    packed = freeze(model, pixels)
    torch.testing.assert_close(packed(pixels), model(pixels / 255), rtol=1e-4, atol=1e-4)
    assert torch.equal(packed(pixels / 255), packed(pixels))
    assert isinstance(packed.graph.nodes[0], Conv) == whole
    with pytest.raises(ValueError, match="8-bit pixels"):
        packed(pixels.float())


@pytest.mark.parametrize("indicator", [False, True])
def test_features_freeze_with_their_missing_values(indicator):
    x = (torch.randn(200, 3) * 50).masked_fill(torch.rand(200, 3) < 0.2, torch.nan)
    model = nn.Sequential(
        qnets.Normalize([1, 2, 3], 7), qnets.FeatureQuantizer(3, 5, x / 7, missing_indicator=indicator)
    )
    x[:5] = model[1].thresholds.detach().T * 7 + torch.tensor([1, 2, 3])
    assert set(frozen_result(model, x)) == {-1, 1}


class Powers(Quantizer):
    levels = (-2.0, -0.5, 0.5, 2.0)

    def quantize(self, x):
        return torch.where(x < 0, -1.0, 1.0) * torch.where(x.abs() > 0.2, 2.0, 0.5)


def test_a_users_quantizer_trains_freezes_and_exports(blobs, tmp_path):
    import onnxruntime

    options = {"weight_quantizer": Powers(), "output_quantizer": Powers()}
    model = nn.Sequential(QuantDense(8, 16, **options), QuantDense(16, 3, **options | {"output_quantizer": None}))
    assert qnets.train_model(model, blobs, epochs=10, device="cpu").train_acc[-1] > 0.9
    x = blobs[0][0]
    torch.testing.assert_close((packed := freeze(model, x))(x), model(x))
    qnets.export.to_onnx(packed, tmp_path / "net.onnx")
    (found,) = onnxruntime.InferenceSession(tmp_path / "net.onnx").run(None, {"input": x.numpy()})
    np.testing.assert_allclose(found, packed(x), atol=1e-5)


class Band(Sign):
    def quantize(self, x):
        return super().quantize(1 - x.abs())


class Clamping(QuantDense):
    def forward(self, x):
        return super().forward(x).clamp(-99, 99)


def hooked():
    layer = nn.Linear(8, 8)
    layer.register_forward_hook(lambda module, x, y: y.clamp(-99, 99))
    return layer


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LayerNorm(8),
        lambda: nn.BatchNorm1d(8, track_running_stats=False),
        nn.ELU,
        Band,
        qnets.AdaptiveTernary,
        lambda: Clamping(8, 8),
        hooked,
        lambda: Lambda(lambda x: x if x.sum() > 0 else -x),
        lambda: Lambda(lambda x: x @ x.T),
        lambda: Lambda(lambda x: x - x.mean(0)),
        lambda: Lambda(lambda x: x[:4]),
        lambda: Lambda(lambda x: x.view(-1, 4)),
        lambda: Lambda(lambda x: x.flip(0)),
        lambda: Lambda(lambda x: x.view(-1, 4, 2).transpose(0, 1)),
        lambda: Lambda(lambda x: x.view(-1, 4, 2) * x[:, :2]),
        lambda: Lambda(lambda x: x + torch.arange(4.0)[:, None]),
        lambda: Lambda(lambda x: nn.functional.dropout(x, 0.5)),
        lambda: Lambda(lambda x: x / x.size(0)),
    ],
)
def test_what_cannot_be_lowered_names_its_layer(make):
    model = nn.Sequential(OrderedDict(first=nn.Linear(8, 8), odd=make()))
    with pytest.raises(FreezeError, match="layer 'odd'"):
        freeze(model, torch.randn(4, 8))


@pytest.mark.parametrize("again", [0, 1])
def test_a_shortcut_is_overwritten_only_by_its_last_reader(again):
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = (
                qnets.QuantConv(20, 20, 3, padding=1, input_quantizer=Sign(), output_quantizer=None) for _ in range(2)
            )

        def forward(self, x):
            y = self.first(x) + x
            return self.second(y) + (x if again else y)

    model, x = Twice().eval(), torch.randn(3, 20, 9, 9)
    torch.testing.assert_close(qnets.freeze(model, x)(x), model(x), rtol=1e-5, atol=1e-4)


def test_pruned_watched_and_one_channel_layers_freeze():
    model = nn.Sequential(nn.BatchNorm2d(1), nn.Flatten(), Sign(), nn.Linear(16, 3)).eval()
    prune.l1_unstructured(model[3], "weight", 0.5)
    model[2].register_forward_hook(lambda *_: None)
    x = torch.randn(5, 1, 4, 4)
    torch.testing.assert_close(freeze(model, x)(x), model(x))


def test_zero_stays_below_zeros_threshold_when_subnormals_are_flushed():
    x = torch.zeros(1, 4)
    packed = freeze(qnets.Binarize(), x)
    torch.set_flush_denormal(True)
    try:
        assert (packed(x) == -1).all()
    finally:
        torch.set_flush_denormal(False)


def test_non_finite_statistics_are_named(tiny):
    tiny[0].norm.running_var[3] = torch.nan
    with pytest.raises(FloatingPointError, match=r"0\.norm\.running_var"):
        freeze(tiny, torch.randn(2, 8))
