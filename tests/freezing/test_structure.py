"""Moves, joins, several inputs and outputs, and other sizes. The model is the oracle for every engine and export."""

from collections import namedtuple

import numpy as np
import onnxruntime
import pytest
import torch
from consumers import run_c, run_onnx
from random_networks import Lambda, shuffled, with_awkward_statistics
from torch import nn
from torch.nn import functional

import qnets
from qnets import FreezeError, QuantConv, QuantConvTranspose, QuantDense, Sign, freeze
from qnets.backends.cpu.inference.choice import kernel_for
from qnets.backends.cpu.inference.plan import Plan
from qnets.backends.cpu.kernels.steps import Kind
from qnets.backends.cuda import plan as torch_plan
from qnets.graph import Remap, reference
from qnets.predicting import predictions_csv

FLOAT = {"output_quantizer": None}
GRID = torch.linspace(1, 2, 6 * 7).view(6, 7)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def assert_everywhere(model, x, folder):
    floats = x / 255 if x.dtype == torch.uint8 else x
    expected = model.eval()(floats).detach()
    freeze(model, x).save(folder / "net.qnet")
    packed = qnets.load(folder / "net.qnet")
    assert_close(packed(x), expected)
    assert_close(torch_plan.Plan(packed.graph, x.device)(x.movedim(1, -1)), expected)
    assert_close(reference.run(packed.graph, x.numpy())[-1], expected.numpy())
    for run in run_onnx, run_c:
        assert_close(run(packed, x.numpy(), folder).copy(), expected.numpy())
    return packed


OPERATIONS = {
    "cropping pad": lambda x: functional.pad(functional.pad(x, (1, -2, 0, 3, 1, 0), value=0.5), (1, 1), value=-2),
    "indices": lambda x: x[:, None, [2, 0, 2], -1],
    "diagonal": lambda x: x[:, :, [0, 1, 2], [3, 1, 0]].flatten(1).view(-1, 3, 4),
    "unshuffle": lambda x: functional.pixel_unshuffle(x[..., 1:], 2),
    "split": lambda x: torch.stack([part.mean(-1) for part in x.split([3, 4], -1)], 2),
    "unbind": lambda x: x.unbind(1)[1] - x.select(1, 3),
    "nearest": lambda x: functional.interpolate(x, (13, 4), mode="nearest-exact"),
    "bilinear": lambda x: functional.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True),
    "bicubic": lambda x: functional.interpolate(x, (9, 5), mode="bicubic"),
    "linear": lambda x: functional.interpolate(x.flatten(2), scale_factor=2.5, mode="linear"),
    "outer product": lambda x: x[..., :1] * x[:, :1, :1] + x[:, :, :1],
    "constants": lambda x: (GRID - x) / GRID[0] + 2 / (x * x + 1),
    "coordinates": lambda x: torch.cat([x, GRID.expand(len(x), 1, 6, 7), torch.ones_like(x[:, :2])], 1),
    "far out": lambda x: functional.silu(60 * x) + torch.sigmoid(60 * x) + functional.hardswish(4 * x),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_operations(name, tmp_path):
    assert_everywhere(Lambda(OPERATIONS[name]), torch.randn(3, 4, 6, 7), tmp_path)


def test_the_engines_sigmoid_is_right_to_rounding():
    x = torch.linspace(-80, 80, 100_000)[None]
    torch.testing.assert_close(freeze(nn.Sigmoid(), x)(x), x.double().sigmoid().float(), rtol=4e-7, atol=0)


def test_dense_layers_on_the_last_axis_turn_it_once_each_way(tmp_path):
    model, x = nn.Sequential(Sign(), QuantDense(9, 16), QuantDense(16, 3, **FLOAT)), torch.randn(8, 2, 5, 9)
    graph = assert_everywhere(with_awkward_statistics(model, x), x, tmp_path).graph
    assert sum(isinstance(node, Remap) for node in graph.nodes) == 2


@pytest.mark.parametrize(
    "move", [nn.ReflectionPad2d(1), nn.ConstantPad2d(2, -1), nn.Upsample(scale_factor=2), Lambda(lambda x: x[..., 2:])]
)
def test_bits_stay_bits(move, tmp_path):
    model = nn.Sequential(QuantConv(3, 40, 3), move, QuantConv(40, 8, 3, weight_quantizer=Sign(), **FLOAT))
    graph = assert_everywhere(model, torch.randint(256, (3, 3, 8, 8), dtype=torch.uint8), tmp_path).graph
    assert kernel_for(graph, graph.nodes[-2]) == "bits"
    assert Kind.LEVELS not in Plan(graph).steps["kind"]


@pytest.mark.parametrize("pixels", [False, True])
def test_ties_survive_moves(pixels, digits):
    """Plain backgrounds put many sums exactly on the sign's threshold."""
    first = QuantConv(1, 16, 3, padding=2, padding_mode="reflect", batchnorm=False, **FLOAT)
    model = nn.Sequential(qnets.Normalize(), first, Lambda(lambda x: x[..., :-2]), nn.BatchNorm2d(16), Sign()).eval()
    x = digits[1].x[:200] if pixels else digits[1].x[:200] / 255
    assert torch.equal(freeze(model, x)(x), model(x / 255 if pixels else x))


@pytest.mark.parametrize("layer", [nn.LayerNorm(8), nn.LSTM(8, 4), nn.TransformerEncoderLayer(8, 2, 4)])
def test_what_is_for_pack_says_so(layer):
    with pytest.raises(FreezeError, match=r"layer '1.*qnets\.pack"):
        freeze(nn.Sequential(Sign(), layer), torch.randn(2, 3, 8))


class TwoHeads(nn.Module):
    def __init__(self, named):
        super().__init__()
        self.named, self.image, self.row = named, QuantConv(2, 8, 3), QuantDense(5, 8, **FLOAT)

    def forward(self, image, row, mask=None):
        maps = self.image(image) * self.row(row)[..., None, None]
        outputs = maps if mask is None else maps * mask, maps.mean((2, 3))
        return dict(zip(("maps", "mean"), outputs, strict=True)) if self.named else outputs


@pytest.mark.parametrize(("named", "pixels"), [(False, [0, 0]), (True, [1, 0]), (False, [1, 1])])
def test_several_inputs_and_outputs(named, pixels, tmp_path):
    model, shapes = TwoHeads(named).eval(), [(6, 2, 5, 4), (6, 5)]
    inputs = [torch.randint(256, s).byte() if p else torch.randn(s) for s, p in zip(shapes, pixels, strict=True)]
    expected = model(*(x / 255 if p else x for x, p in zip(inputs, pixels, strict=True)))
    freeze(model, tuple(inputs)).save(tmp_path / "net.qnet")
    packed, arrays = qnets.load(tmp_path / "net.qnet"), [x.numpy() for x in inputs]
    assert_close(packed(*inputs), expected)

    outputs = [y.detach().numpy() for y in (expected.values() if named else expected)]
    qnets.export.to_onnx(packed, tmp_path / "net.onnx")
    names = ["output_maps", "output_mean"] if named else ["output0", "output1"]
    session = onnxruntime.InferenceSession(tmp_path / "net.onnx")
    assert_close(session.run(names, {"input0": arrays[0], "input1": arrays[1]}), outputs)
    flat = [np.hstack([x.reshape(6, -1) for x in parts]) for parts in (arrays, outputs)]
    assert_close(run_c(packed, flat[0], tmp_path).copy(), flat[1])
    assert "#define NET_INPUT1_START 40 " in (tmp_path / "net.h").read_text()

    with pytest.raises(ValueError, match="several inputs"):
        predictions_csv(packed, [tmp_path])
    for wrong, words in (
        (arrays[:1], "takes 2 inputs"),
        (arrays[::-1], "input 0 shaped"),
        ([arrays[0], arrays[1][:2]], "input 1 shaped"),
        ([arrays[0], arrays[1].astype(int)], "input 1 to be"),
    ):
        with pytest.raises((TypeError, ValueError), match=words):
            packed(*wrong)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = QuantConv(3, 8, 3, padding=1, padding_mode="circular")
        self.down = nn.Sequential(
            QuantConv(8, 16, 3, stride=2, padding="same"),
            QuantConv(16, 16, 3, padding=1, padding_mode="reflect", pool=2),
        )
        self.up, self.head = QuantConvTranspose(16, 8, 3, stride=2, padding=1), QuantConv(16, 4, 1, **FLOAT)

    def forward(self, x):
        skip = self.stem(x)
        y = self.up(self.down(skip), output_size=functional.max_pool2d(skip, 2).size())
        y = shuffled(torch.cat([skip, functional.interpolate(y, size=skip.shape[2:])], 1), 2)
        y = self.head(y)
        return functional.pixel_shuffle(y * y.mean((2, 3), keepdim=True).sigmoid(), 2)[..., 1:-1]


def pixels_of(*size):
    return torch.randint(256, (2, 3, *size), dtype=torch.uint8)


def test_a_u_net_takes_other_sizes_without_the_model(tmp_path):
    model = UNet().eval()
    packed = assert_everywhere(model, pixels_of(24, 28), tmp_path)
    assert packed.graph.size_step == (4, 4)
    for size in (24, 28), (12, 16), (20, 100), (64, 32):
        assert_close(packed.resized(size)(x := pixels_of(*size)), model(x / 255))
    with pytest.raises(ValueError, match=r"multiples of \(4, 4\)"):
        packed.resized((25, 28))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: functional.pad(x, (2, 2))[..., : x.size(3)],
        lambda x: functional.avg_pool2d(x, x.shape[2:]).view(x.size(0), -1),
        lambda x: functional.interpolate(x, (2 * x.size(2), 3 * x.size(3))),
        lambda x: functional.pad(y := x[..., 3:], ((x.size(3) - y.size(3)) // 2, 2)) + x,
    ],
)
def test_a_length_may_say_how_far_to_crop_pool_upsample_or_pad(function):
    packed, x = freeze(Lambda(function), torch.randn(2, 2, 12, 14)), torch.randn(2, 2, 51, 90)
    assert_close(packed.resized((51, 90))(x), function(x))


def test_torchs_transposed_convolution_takes_an_output_size(tmp_path):
    class Restoring(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x), output_size=x.size())

    up = nn.ConvTranspose2d(2, 3, 3, stride=2, padding=1, output_padding=(0, 1))
    assert_everywhere(Restoring(nn.MaxPool2d(1, 2), up), torch.randn(2, 2, 6, 9), tmp_path)


def test_named_tuples_pass_between_modules_and_out():
    pair, x = namedtuple("pair", "low high"), torch.randn(3, 4)
    model = nn.Sequential(Lambda(lambda x: pair(x[:, :2], x[:, 2:])), Lambda(lambda y: pair(y.high, -y.low)))
    assert_close(freeze(model, x)(x), tuple(model(x)))


def test_a_million_features_freeze_with_the_layers_own_kernels():
    model = nn.Sequential(QuantDense(2**20, 2, **FLOAT)).eval()
    x = torch.randint(2, (2, 2**20)) * 2.0 - 1
    assert_close(freeze(model, x)(x), model(x))


def test_a_clipped_probability_is_still_one():
    for function, boundary in (lambda x: x.sigmoid().clamp(0.01, 0.99), 0.5), (lambda x: x.clamp(-1, 1), 0):
        assert freeze(Lambda(function), torch.randn(4, 1)).graph.decision_boundary == boundary


def test_a_large_image_is_lowered_as_a_small_one_and_run_once():
    model, x, shapes = qnets.models.resnet(widths=(8, 8), depth=1).eval(), pixels_of(205, 170), []
    model.register_forward_pre_hook(lambda module, inputs: shapes.append(inputs[0].shape[2:]))
    packed = freeze(model, x)
    assert [shape for shape in shapes if max(shape) > 100] == [(205, 170)]
    assert_close(packed(x), model(x / 255))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.flatten(1),
        lambda x: x[..., :120].mean((2, 3)),
        lambda x: x[..., : x.size(3) // 2].mean((2, 3)),
        lambda x: x / x.size(2),
        lambda x: x / x.shape[2:].numel(),
        lambda x: x.chunk(2, -1)[0],
        lambda x: x.split(120, -1)[0],
        lambda x: x[..., x.size(3) // 9 :],
        lambda x: functional.interpolate(x, (180, 180)),
        lambda x: x.transpose(2, 3),
        lambda x: x[..., x.size(3) // 400 :],
        lambda x: x * (1 + x.shape[2] // 400),
        lambda x: functional.pad(x, (0, (x.size(2) > 400) + 1)),
        lambda x: x.clamp(max=x.size(3)),
        lambda x: functional.interpolate(x, scale_factor=1.001),
    ],
)
def test_what_depends_on_the_size_is_frozen_at_that_size_alone(function):
    x = torch.randn(2, 1, 180, 180)
    assert_close((packed := freeze(Lambda(function), x))(x), function(x))
    with pytest.raises(ValueError, match="tied"):
        packed.resized((181, 182))
