"""Each condition on which a kernel stands in for torch, broken at a size that reaches that kernel."""

import copy

import pytest
import torch
from autograd_steps import steps_behind
from torch import nn
from torch.nn import functional

from qnets import STE, Binarize, PolynomialSTE, QuantConv, QuantDense, Scaled, Sign, Ternary
from qnets.layers import plain_torch
from qnets.quantizers import clipping

KERNELS = {"_ProductBackward", "NormThenStepBackward", "StraightThroughBackward"}


def patched(thing, method, change=torch.neg):
    """The instance, with one method's result changed."""
    original = getattr(type(thing), method)
    setattr(thing, method, (lambda self, *arguments: change(original(self, *arguments))).__get__(thing))
    return thing


def subclassed(kind, method, change=torch.neg):
    return type("Own", (kind,), {method: lambda self, *arguments: change(getattr(kind, method)(self, *arguments))})


def hooked(module):
    module.register_forward_hook(lambda *call: -call[2])
    return module


def halved(slope):
    return slope / 2


def rescaled(pair):
    return pair[0], torch.full((len(pair[0]),), -2.0)


def conv(kind=QuantConv, inputs=16, **options):
    return kind(inputs, 32, 3, **{"input_quantizer": Sign(), "pool": 2} | options)


ODD_QUANTIZERS = {
    "own rule": lambda: subclassed(Sign, "quantize")(),
    "own slope": lambda: subclassed(Sign, "slope", halved)(),
    "own forward": lambda: subclassed(Sign, "forward")(),
    "patched rule": lambda: patched(Sign(), "quantize"),
    "patched forward": lambda: patched(Sign(), "forward"),
    "hooked": lambda: hooked(Sign()),
    "own estimator": lambda: Sign(subclassed(STE, "slope", halved)()),
    "own polynomial": lambda: Sign(subclassed(PolynomialSTE, "slope", halved)()),
    "perturbing estimator": lambda: Sign(subclassed(STE, "perturb")()),
    "polynomial": lambda: Sign(PolynomialSTE()),
    "narrow": lambda: Ternary(0.01, 0.03),
    "shifted": lambda: Binarize(0.02, 0.05),
}
LAYERS = {
    f"{name} {role}": lambda make=make, role=role: conv(**{f"{role}_quantizer": make()})
    for name, make in ODD_QUANTIZERS.items()
    for role in ("input", "weight", "output")
} | {
    "own factor": lambda: conv(weight_quantizer=subclassed(Sign, "factor", rescaled)()),
    "own factored weight": lambda: conv(subclassed(QuantConv, "factored_weight", rescaled)),
    "scale": lambda: conv(weight_quantizer=Scaled(Sign())),
    "groups": lambda: conv(groups=2),
    "fractional padding": lambda: conv(padding=1, pad_value=0.5),
    "own pool": lambda: conv(pool=subclassed(nn.MaxPool2d, "forward")(2)),
    "hooked pool": lambda: conv(pool=hooked(nn.MaxPool2d(2))),
    "overlapping pool": lambda: conv(pool=nn.MaxPool2d(3, 2)),
    "padded pool": lambda: conv(pool=nn.MaxPool2d(2, padding=1)),
    "dilated pool": lambda: conv(pool=nn.MaxPool2d(2, dilation=2)),
    "ceiling pool": lambda: conv(pool=nn.MaxPool2d(2, ceil_mode=True)),
    "large pool": lambda: conv(pool=7),
    "own norm": lambda: conv(batchnorm=subclassed(nn.BatchNorm2d, "forward")(32)),
    "patched norm": lambda: conv(batchnorm=patched(nn.BatchNorm2d(32), "forward")),
    "hooked norm": lambda: conv(batchnorm=hooked(nn.BatchNorm2d(32))),
    "frozen norm": lambda: conv(batchnorm=nn.BatchNorm2d(32).eval()),
    "cumulative norm": lambda: conv(batchnorm=nn.BatchNorm2d(32, momentum=None)),
    "norm without weights": lambda: conv(batchnorm=nn.BatchNorm2d(32, affine=False)),
    "norm that stopped tracking": lambda: conv(batchnorm=stopped_tracking()),
    "activation": lambda: conv(activation=torch.neg),
    "hooked absent activation": lambda: conv(activation=hooked(nn.Identity())),
    "viewing activation": lambda: conv(activation=lambda x: x.view(len(x), -1).view(x.shape), output_quantizer=None),
    "doubles": lambda: conv(dtype=torch.float64),
    "stem whose input learns": lambda: conv(inputs=4, input_quantizer=None),
}


def stopped_tracking():
    norm = nn.BatchNorm2d(32)
    norm.track_running_stats = False
    return norm


def formula(layer, x):
    """The layer's stages, each called as it is."""
    (weight, scale), margin = layer.factored_weight(), layer.padding[0]
    x = functional.pad(layer.input_quantizer(x), [margin] * 4, value=layer.pad_value)
    sums = functional.conv2d(x, weight, groups=layer.groups)
    sums = sums if scale is None else sums * scale[:, None, None]
    return layer.output_quantizer(layer.activation(layer.norm(layer.pool(sums))))


def results(layer, x, call):
    y = call(x := x.to(layer.weight.dtype).detach().requires_grad_())
    upstream = torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(y.dtype)
    return y, *torch.autograd.grad(y, (x, layer.weight), upstream), *layer.buffers()


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_its_formula(name):
    layer = LAYERS[name]()
    if getattr(layer.norm, "bias", None) is not None:
        nn.init.constant_(layer.norm.bias, 0.0123)  # so that no sum lies on a threshold
    x = torch.randn(128 if "stem" in name else 24, layer.in_channels, 15, 15)
    twin = copy.deepcopy(layer)
    found = results(layer, x, layer)
    with plain_torch():
        expected = results(twin, x, lambda x: formula(twin, x))
    for one, other in zip(found, expected, strict=True):
        torch.testing.assert_close(one, other, rtol=0, atol=1e-4 * max(1, other.abs().max().item()))


def test_those_sizes_reach_every_kernel_unless_plain_torch_is_asked_for():
    layer, x = conv(), torch.randn(24, 16, 15, 15, requires_grad=True)
    assert steps_behind(layer(x)) >= KERNELS
    with plain_torch():
        assert not steps_behind(layer(x)) & KERNELS
    assert "_ProductBackward" in steps_behind(conv(inputs=4, input_quantizer=None)(torch.randn(128, 4, 15, 15)))


def test_a_tensor_subclass_sees_its_operations():
    class Watched(torch.Tensor):
        pass

    assert not steps_behind(conv()(torch.randn(24, 16, 15, 15).as_subclass(Watched))) & KERNELS


def test_other_devices_and_layouts():
    assert conv(device="meta")(torch.empty(24, 16, 15, 15, device="meta")).is_meta
    layer, x = QuantDense(64, 64), torch.randn(24, 64).sign()
    assert torch.equal(layer(x.to_sparse()), layer(x))


def test_inputs_of_16_bits_keep_their_type():
    x = torch.randn(24, 15, 15, 16).movedim(-1, 1).bfloat16()
    assert conv(output_quantizer=None)(x).dtype == torch.bfloat16


@pytest.mark.parametrize("part", ["weight", "norm"])
def test_a_part_of_another_type_is_torchs_error(part):
    layer = QuantDense(64, 64)
    layer.double().norm.float() if part == "weight" else layer.norm.double()
    with pytest.raises(RuntimeError, match="type"):
        layer(torch.randn(24, 64).sign())


def test_a_stem_whose_ties_matter_is_left_to_exact_sums():
    layer = conv(inputs=4, input_quantizer=None, batchnorm=False)
    assert "_ProductBackward" not in steps_behind(layer(torch.randn(128, 4, 15, 15)))


def test_neither_a_hook_nor_evaluation_sees_another_memory_order():
    layer, x, orders = conv(), torch.randn(24, 16, 15, 15), []
    assert "CloneBackward0" not in steps_behind(layer.eval()(x))
    layer.train().norm.register_forward_hook(lambda *call: orders.append(call[2].is_contiguous()))
    assert layer(x).is_contiguous()
    assert orders == [True]


def test_a_module_that_only_borrows_a_forward_is_called():
    class Doubling(nn.Module):
        forward = nn.Identity.forward

        def __call__(self, x):
            return 2 * x

    layer, x = conv(activation=Doubling(), output_quantizer=Ternary(0.51)), torch.randn(24, 15, 15, 16).movedim(-1, 1)
    assert torch.equal(layer(x), formula(layer, x))


def test_a_hook_on_all_modules_sees_each_part():
    layer, seen = conv(), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        layer(torch.randn(24, 15, 15, 16).movedim(-1, 1))
    assert set(seen) == set(layer.modules())


def test_forward_mode_derivatives():
    with torch.autograd.forward_ad.dual_level():
        y = Sign(1.0)(torch.autograd.forward_ad.make_dual(x := torch.randn(2**14), torch.ones(2**14)))
        assert torch.equal(torch.autograd.forward_ad.unpack_dual(y).tangent, (x.abs() <= 1).float())


@pytest.mark.parametrize("weights", [None, Sign()])
def test_a_stem_evaluates_alike_at_any_batch_size_and_passes_nan_on(weights):
    layer, x = (
        conv(inputs=4, input_quantizer=None, weight_quantizer=weights, output_quantizer=None),
        torch.randn(128, 4, 15, 15),
    )
    assert "_ProductBackward" not in steps_behind(layer.eval()(x))
    layer.train().norm, x[0, 0, 6, 6] = nn.Sequential(), torch.nan
    assert "_ProductBackward" in steps_behind(y := layer(x))
    assert torch.equal(y.isnan(), formula(layer, x).isnan())


def test_the_clipping_hook_asks_other_layers_once(monkeypatch):
    others, asked = [QuantDense(2, 2) for _ in range(5)], []
    monkeypatch.setattr(clipping._OwnedBounds, "mark_parameters", lambda owner: asked.append(owner))
    optimizer = torch.optim.SGD(nn.Linear(2, 2).parameters())
    optimizer.step()
    first = len(asked)
    optimizer.step()
    assert len(asked) == first >= len(others)
