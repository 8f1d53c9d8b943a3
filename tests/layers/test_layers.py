import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import qnets
from qnets import FeatureQuantizer, Heaviside, L0Gate, QuantConv, QuantDense, Scaled, Sign, Ternary

BARE = {"batchnorm": False, "output_quantizer": None}


def test_the_first_thing_a_user_does():
    layer = QuantDense(784, 256, weight_quantizer=Ternary(0.05))
    assert layer(torch.randn(4, 784)).unique().tolist() == [-1, 1]
    assert layer.quantized_weight().unique().tolist() == [-1, 0, 1]
    assert type(layer.weight) is nn.Parameter
    assert type(layer.norm) is nn.BatchNorm1d
    for part in ("784, 256", "weight_lims=(-1, 1)", "Ternary(threshold=0.05, estimator=STE(width=2.0))", "Sign("):
        assert part in repr(layer)


def test_the_order_of_the_stages():
    layer = QuantConv(
        3,
        4,
        3,
        torch.tanh,
        pool=2,
        bias=True,
        input_quantizer=Sign(),
        weight_quantizer=Scaled(Sign()),
        output_quantizer=Ternary(0.3),
    )
    nn.init.normal_(layer.bias)
    x = torch.randn(5, 3, 8, 8)
    pooled = functional.max_pool2d(functional.conv2d(x.sign(), layer.quantized_weight(), layer.bias), 2)
    assert torch.equal(layer(x), Ternary(0.3)(functional.batch_norm(pooled, None, None, training=True).tanh()))


def test_leading_axes_are_rows():
    layer, x = QuantDense(5, 4, output_quantizer=None), torch.randn(3, 4, 5)
    assert torch.equal(layer(x), layer(x.view(12, 5)).view(3, 4, 4))


def test_wide_layers_start_with_live_weights():
    assert QuantConv(128, 256, 3).quantized_weight().abs().mean() > 1 / 3


def test_layers_share_neither_default_quantizers_nor_learned_scales():
    first, second = QuantDense(2, 2), QuantDense(2, 2)
    first.output_quantizer.estimator.width = 0.1
    assert second.output_quantizer.estimator.width == 2
    scaled = Scaled(Sign(), learned=True)
    assert [len(QuantDense(2, n, weight_quantizer=scaled).weight_quantizer.scale) for n in (3, 5)] == [3, 5]


@pytest.mark.parametrize("activation", [nn.ReLU(), torch.relu, nn.Sigmoid(), nn.ReLU6(inplace=True)])
def test_a_constant_output_is_refused(activation):
    with pytest.raises(ValueError, match="Heaviside"):
        QuantDense(4, 4, activation)


def test_heaviside_follows_a_relu():
    assert QuantDense(4, 4, nn.ReLU(), output_quantizer=Heaviside())(torch.randn(9, 4)).unique().tolist() == [0, 1]


@pytest.mark.parametrize(("pad_value", "expected"), [(0, 4), (1, 9), (-1, -1)])
def test_pad_values_in_the_layer_and_frozen(pad_value, expected):
    layer = QuantConv(1, 1, 3, padding=1, pad_value=pad_value, input_quantizer=Sign(), init=nn.init.ones_, **BARE)
    x = torch.ones(1, 1, 2, 2)
    assert layer(x).unique().tolist() == qnets.freeze(layer, x)(x).unique().tolist() == [expected]


@pytest.mark.parametrize("kernel", [(3,), (2, 3), (2, 1, 3)])
@pytest.mark.parametrize(
    "options", [{"stride": 2, "padding": 1}, {"dilation": 2, "groups": 2}, {"padding": "same", "groups": 4}]
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_geometry_is_torchs(kernel, options):
    layer, x = QuantConv(4, 8, kernel, **options, **BARE), torch.randn(2, 4, *[7] * len(kernel))
    torch.testing.assert_close(
        layer(x), getattr(functional, f"conv{len(kernel)}d")(x, layer.quantized_weight(), **options)
    )


def test_same_padding_with_a_stride():
    assert QuantConv(1, 1, 3, stride=2, padding="same")(torch.randn(2, 1, 7, 8)).shape[2:] == (4, 4)


def test_a_batchnorm_without_a_scale():
    layer = QuantDense(4, 4, batchnorm=qnets.unscaled_batchnorm(4))
    assert [name for name, p in layer.named_parameters() if p.requires_grad] == ["weight", "norm.bias"]


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: QuantDense(784, 4)(torch.ones(2, 1, 28, 28)), "Flatten"),
        (lambda: QuantConv(3, 4, 3)(torch.ones(2, 9, 9, 3)), "channels-last"),
        (lambda: QuantDense(0, 4), "in_features"),
        (lambda: QuantDense(4, 4, weight_quantizer=Sign), "instance"),
        (lambda: QuantDense(4, 4, nn.Tanh), "activation"),
        (lambda: QuantDense(4, 4, weight_lims=(1, -1)), "lo below hi"),
        (lambda: QuantConv(3, 4, 3, groups=2), "divide"),
        (lambda: QuantConv(3, 4, 3, padding="full"), "same"),
        (lambda: QuantConv(3, 4, (3, 3), stride=(1, 1, 1)), "stride"),
    ],
)
def test_mistakes_are_named(act, message):
    with pytest.raises((TypeError, ValueError), match=message):
        act()


def small_model():
    return nn.Sequential(
        QuantConv(2, 4, 3, nn.Hardtanh(), pool=2), nn.Flatten(), QuantDense(16, 3, output_quantizer=None)
    )


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_whole_with_the_same_gradients(backend):
    model, x = small_model(), torch.randn(8, 2, 6, 6)
    twin = copy.deepcopy(model)
    model(x).pow(3).sum().backward()
    torch.compile(twin, fullgraph=True, backend=backend)(x).pow(3).sum().backward()
    torch.testing.assert_close(twin[0].weight.grad, model[0].weight.grad, rtol=1e-3, atol=1e-3)


def test_export_meta_autocast_and_transforms():
    model, x = small_model().eval(), torch.randn(8, 2, 6, 6)
    assert torch.equal(torch.export.export(model, (x,)).module()(x), model(x))
    with torch.device("meta"):
        assert small_model()(x.to("meta")).shape == (8, 3)
    with torch.autocast("cpu", torch.bfloat16):
        model(x).sum().backward()
    assert model[0].weight.grad.dtype == torch.float32
    assert torch.func.vmap(torch.func.grad(lambda row: model(row[None]).sum()))(x).any()


def test_binary_layers_keep_under_half_the_memory_of_a_handwritten_estimator():
    def kept(forward):
        storages = {}
        with torch.autograd.graph.saved_tensors_hooks(lambda t: storages.setdefault(t.data_ptr(), t), lambda t: t):
            forward(torch.randn(32, 64, 16, 16, requires_grad=True))
        return sum(tensor.nbytes for tensor in storages.values())

    def sign(x):
        clipped = x.clamp(-1, 1)
        return clipped + (torch.where(x < 0, -1.0, 1.0) - clipped).detach()

    layer = QuantConv(64, 64, 3, padding=1, input_quantizer=Sign(), weight_quantizer=Sign(), output_quantizer=None)
    assert kept(layer) < kept(lambda x: layer.norm(functional.conv2d(sign(x), sign(layer.weight), padding=1))) / 2


def test_feature_gradients_reach_the_right_rows_and_skip_missing_values():
    layer = FeatureQuantizer(2, 2, missing_indicator=True)
    x = torch.tensor([[0.0, torch.nan], [0.5, -0.5]], requires_grad=True)
    y = layer(x)
    assert y.tolist() == [[1, -1, -1, -1, -1, 1], [1, 1, -1, -1, -1, -1]]
    y.backward(torch.arange(12.0).view(2, 6))
    assert x.grad.tolist() == [[0 + 1, 0], [6 + 7, 9 + 10]]
    assert layer.positions.grad.tolist() == [[-(0 + 6), -(1 + 7)], [-9, -10]]


def test_feature_thresholds_start_at_the_quantiles():
    data = torch.tensor([[0, 10, 20, 30, 40, torch.nan]]).T
    assert FeatureQuantizer(1, 3, data).thresholds[0].tolist() == pytest.approx([10, 20, 30])


def test_gates_open_as_often_as_the_penalty_says_and_freeze():
    layer = QuantDense(200, 200, weight_quantizer=Sign(), weight_sparsifier=L0Gate(0.0), input_quantizer=Sign(), **BARE)
    nn.init.normal_(layer.weight_sparsifier.log_alpha, -1, 2)
    assert layer.quantized_weight().count_nonzero().item() == pytest.approx(qnets.l0_penalty(layer).item(), rel=0.02)
    assert torch.equal(layer.eval().quantized_weight() != 0, layer.weight_sparsifier.log_alpha > 0)
    x = torch.randn(4, 200)
    assert torch.equal(qnets.freeze(layer, x)(x), layer(x))


def test_shifted_prelu():
    layer = qnets.ShiftedPReLU(1)
    layer.load_state_dict({"before": torch.ones(1), "prelu.weight": torch.tensor([0.5]), "after": torch.tensor([2.0])})
    assert layer(torch.tensor([[-1.0], [4]])).tolist() == [[1], [5]]
