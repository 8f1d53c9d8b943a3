"""Seeded random architectures with awkward batchnorms, for every test that has the model or the reference as oracle."""

import math
import random

import torch
from torch import nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from qnets import (
    Binarize,
    DoReFa,
    DoReFaWeights,
    Heaviside,
    LearnedSign,
    Normalize,
    QuantConv,
    QuantConvTranspose,
    QuantDense,
    Quantizer,
    Scaled,
    ShiftedPReLU,
    Sign,
    Ternary,
)


class Branches(nn.Module):
    """Two layers on one input, joined by a sum or side by side."""

    def __init__(self, left, right, add):
        super().__init__()
        self.left, self.right, self.add = left, right, add

    def forward(self, x):
        return self.left(x) + self.right(x) if self.add else torch.cat([self.left(x), self.right(x)], dim=1)


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def shuffled(x, groups):
    return x.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2)


def random_move(pick, channels, *size):
    """A module that only moves the elements of (N, channels, *size) or pads them."""
    margins = [pick([0, 1, min(2, length - 1)]) * (length > 1) for length in size[::-1] for _ in range(2)]
    fill, mode = pick([0, 1, -1]), pick(["reflect", "replicate", "circular"])
    moves = [
        lambda x: functional.pad(x, margins, value=fill),
        lambda x: functional.pad(x, margins, mode),
        lambda x: x[..., size[-1] // 3 :],
        lambda x: x[:, channels // 3 :, ::2],
        lambda x: x.transpose(1, -1)[..., :7].flip(2),
        lambda x: torch.cat(x.chunk(2, 1)[::-1], 1),
        lambda x: torch.cat([x, x.roll(1, -1)], -1),
        lambda x: shuffled(x, 2 - channels % 2),
        lambda x: functional.interpolate(x, scale_factor=1.5),
    ]
    if len(size) == 2 and channels % 4 == 0:
        moves += [lambda x: functional.pixel_shuffle(x, 2)] * 2
    return Lambda(pick(moves))


class Even(Quantizer):
    """A user's quantizer: `count` evenly spaced levels from `low` to `high`. Rounding down puts its steps on them."""

    def __init__(self, low, high, count, rounding=torch.round):
        super().__init__()
        self.low, self.step, self.rounding = low, (high - low) / (count - 1), rounding
        self.levels = tuple(low + index * self.step for index in range(count))
        self.init_bound = high

    def quantize(self, x):
        index = self.rounding((x - self.low) / self.step).nan_to_num().clamp(0, len(self.levels) - 1)
        return x.new_tensor(self.levels)[index.long()]


def many_levels(pick):
    users = [Even(-1, 1, 4), Even(-0.75, 0.75, 4), Even(0, 1, 7, torch.floor), Even(0, 6, 8), Even(-0.3, 0.3, 3)]
    return pick([DoReFa(pick([1, 2, 2, 3, 4, 5, 6, 7, 8])), pick(users)])


def random_network(seed, dims=None, k_bits=False):
    """(model, batch). Every product has quantized inputs and weights, so the frozen bits must be exact.

    With `k_bits`, levels need not be whole, and batchnorms may be missing.
    """
    pick = random.Random(seed).choice
    torch.manual_seed(seed)
    dims = pick([0, 1, 2, 2, 2, 3]) if dims is None else dims
    x = torch.randn(37, pick([1, 3, 8, 40]), *(pick([7, 10, 13] if dims < 3 else [6]) for _ in range(dims)))

    def quantizer():
        return many_levels(pick) if k_bits and pick([0, 1, 1]) else pick([Sign(), Sign(), Heaviside(), Ternary(0.5)])

    def options():
        weights = pick([Sign(), Sign(), Ternary(), Heaviside(), Scaled(Sign()), Scaled(Ternary(), learned=True)])
        chosen = {"weight_quantizer": weights, "output_quantizer": quantizer(), "bias": pick([False, False, True])}
        if k_bits:
            chosen["weight_quantizer"] = pick([weights, weights, DoReFaWeights(pick([1, 2, 3, 8])), Even(-1, 1, 4)])
            chosen |= {"batchnorm": pick([False, True]), "input_quantizer": pick([None, None, quantizer()])}
        return chosen

    def width():
        return pick([1, 5, 16, 33, 64, 70])

    layers = [quantizer() if k_bits else pick([Binarize(0.1), Sign(), Heaviside(), Ternary(0.4)])]

    def shape():
        return nn.Sequential(*layers).eval()(x[:2]).shape[1:]

    for _ in range(pick([1, 2, 3]) if dims else 0):
        layers += [random_move(pick, *shape())] if pick([0, 1]) and shape().numel() < 5000 else []
        channels, *size = shape()
        groups = pick([1, 1, 1, channels, *(g for g in (2, 3) if channels % g == 0)])
        outputs = width() if groups == 1 else groups * pick([1, 2] if groups > 3 else [1, 9, 16])
        roomy = min(size) >= 6
        kernel = tuple(pick([1, 2, 3] if roomy else [1]) for _ in size)
        geometry = {"groups": groups, "pad_value": pick([0, 0, 1, -1]), "padding": "same"}
        style = pick(["fused", "fused", "larq", "pool last", "branches", "transposed"])
        if style == "transposed":
            own = {
                "stride": 2 if math.prod(size) < 120 else 1,
                "padding": pick(["same", "causal", 0]),
                "groups": groups,
            }
            layers += [QuantConvTranspose(channels, outputs, kernel, **own, **options())]
            continue
        if style == "branches":
            sides = (QuantConv(channels, outputs, kernel, **geometry, **options()) for _ in range(2))
            layers += [Branches(*sides, add=pick([False, True])), *pick([[], [quantizer()]][k_bits:])]
            continue
        geometry |= pick([{}, {"stride": 2}, {"dilation": 2}, {"padding": 0}, {"padding": 1}, {"padding": "causal"}])
        geometry |= pick([{}, {}, {"pad_value": 0, "padding_mode": "replicate"}])
        pool = getattr(nn, f"MaxPool{dims}d")(*pick([(2,), (2,), (3, 2, 1)])) if roomy else nn.Identity()
        if style == "fused":
            activation = pick([None, nn.Hardtanh(), nn.PReLU(outputs)])
            layers += [
                QuantConv(channels, outputs, kernel, activation, pool=pick([None, pool]), **geometry, **options())
            ]
        else:
            bare = options() | {"output_quantizer": None, "batchnorm": False}
            tail = [getattr(nn, f"BatchNorm{dims}d")(outputs), pick([quantizer(), LearnedSign(outputs)])]
            tail.insert(pick([0, 1]) if style == "larq" else 2, pool)
            layers += [QuantConv(channels, outputs, kernel, **geometry, **bare), *tail]
    layers += [nn.Flatten()]
    for _ in range(pick([0, 1, 2])):
        layers += [QuantDense(shape()[0], width(), **options())]
    layers += [QuantDense(shape()[0], pick([3, 10]), **options() | {"output_quantizer": None})]
    return with_awkward_statistics(nn.Sequential(*layers), x), x


class Shortcut(nn.Module):
    def __init__(self, layer, divisor):
        super().__init__()
        self.layer, self.divisor = layer, divisor

    def forward(self, x):
        return x / self.divisor + self.layer(x)


def digit_network(seed):
    """An untrained network for (N, 1, 28, 28) digits, whose plain backgrounds put many sums on a threshold."""
    pick = random.Random(seed).choice
    torch.manual_seed(seed)

    def quantizer():
        return pick([Sign(), Sign(), Heaviside(), Ternary(0.2), Binarize(1.0), many_levels(pick), many_levels(pick)])

    def options(**fixed):
        weights = pick([Sign(), Ternary(), Ternary(), Scaled(Sign()), DoReFaWeights(pick([2, 4]))])
        return {"weight_quantizer": weights, "output_quantizer": quantizer(), "batchnorm": pick([False, True])} | fixed

    # Four channels are the most for a pooled stem, and eight the fewest for bits.
    width, first = pick([4, 7, 8, 16]), pick([None, None, Normalize(), Normalize(0.1307, 0.3081), many_levels(pick)])
    layers = [first or nn.Identity()]
    if pick([0, 1, 1, 1]):
        layers += [QuantConv(1, width, pick([3, 4]), stride=2, padding=pick([0, 1]), pool=pick([None, 2]), **options())]
        if pick([0, 1]):
            bare = options(output_quantizer=None, batchnorm=False)
            layers += [Shortcut(QuantConv(width, width, 3, padding=1, **bare), pick([1, 3])), quantizer()]
        layers += [QuantConv(width, 8, 3, padding=pick([0, 1]), pad_value=pick([0, 1]), **options()), nn.MaxPool2d(2)]
    features = nn.Sequential(*layers).eval()(torch.zeros(1, 1, 28, 28)).numel()
    last = QuantDense(32, 10, **options(output_quantizer=None, batchnorm=True))
    return nn.Sequential(*layers, nn.Flatten(), QuantDense(features, 32, **options()), last)


@torch.no_grad()
def with_awkward_statistics(model, x):
    """Real statistics, then scales that are negative, zero and tiny, and means that sums can hit exactly."""
    norms = [module for module in model.modules() if isinstance(module, _BatchNorm)]
    for norm in norms:
        norm.momentum = 1.0
        norm.weight.copy_(torch.tensor([1.0, 0.7, 1.3, -1, -0.6, 0, 1e-30])[torch.randint(7, norm.weight.shape)])
        norm.bias.normal_(0, 0.3).mul_(torch.rand_like(norm.bias) < 0.5)
    for name, parameter in model.named_parameters():
        if name.endswith(("scale", "activation.weight", "threshold")):
            parameter.normal_(0.2, 0.3)
    model.train()(x)
    for norm in norms:
        norm.running_mean.copy_(norm.running_mean.where(norm.bias != 0, norm.running_mean.round()))
    return model.eval()


class FloatMedley(nn.Module):
    """The float operations of a plain network, in a custom forward."""

    def __init__(self):
        super().__init__()
        self.scaling = Normalize([0.1, 0.2, 0.3], [0.5, 1, 2])
        self.stem = nn.Conv2d(3, 12, (4, 3), padding="same")
        self.depthwise = nn.Conv2d(12, 24, 3, 2, 1, groups=12)
        self.grouped = nn.Sequential(nn.Conv2d(24, 18, 2, groups=3, bias=False), nn.BatchNorm2d(18), ShiftedPReLU(18))
        self.gain = nn.Parameter(torch.randn(18, 1, 1))
        self.head = nn.Sequential(nn.Dropout(), nn.Linear(18 + 24 + 72, 20), nn.GELU(), nn.Linear(20, 5))

    def forward(self, x):
        x = functional.max_pool2d(self.stem(self.scaling(x)), 2, ceil_mode=True)
        x = functional.silu(self.depthwise(functional.leaky_relu(x, 0.2)))
        y = self.grouped(x - functional.avg_pool2d(x, 3, 1, 1).sigmoid()) * self.gain
        y = 1 - torch.relu(y) / 2
        flat = functional.adaptive_avg_pool2d(y.tanh(), 2).view(len(y), -1)
        joined = torch.cat([y.mean((2, 3)), x.amax((2, 3)).clamp(-0.1, 0.2), flat], 1)
        return self.head(joined.reshape(x.size(0), 6, -1).softmax(1).flatten(1) * 9).log_softmax(-1)


class GatedMedley(nn.Module):
    """The float operations that join branches or depend on the position."""

    def __init__(self):
        super().__init__()
        self.up = nn.ConvTranspose2d(3, 20, (3, 2), 2, (1, 0), (1, 0))
        self.norm, self.squeeze = nn.BatchNorm2d(20), nn.Conv2d(20, 20, 1)
        self.mean, self.std = nn.Parameter(torch.randn(3, 17, 19)), nn.Parameter(1 + torch.rand(17, 1))
        self.mixer = nn.Sequential(nn.Linear(20, 9), nn.SiLU(), nn.Linear(9, 6))

    def forward(self, x):
        x = functional.hardswish(self.norm(self.up(((x - self.mean) / self.std)[..., 2:7, ::4])))
        x = functional.hardsigmoid(9 * self.squeeze(x.mean((2, 3), keepdim=True))) * x
        x = functional.interpolate(x * x.amax(1, keepdim=True).sigmoid(), (7, 13), mode="bilinear")
        return self.mixer(x.permute(0, 2, 3, 1)).softmax(-1).mean(1)


def float_network(seed):
    torch.manual_seed(seed)
    x = torch.randn(5, 3, 17, 19)
    return with_awkward_statistics(GatedMedley() if seed % 2 else FloatMedley(), x), x
