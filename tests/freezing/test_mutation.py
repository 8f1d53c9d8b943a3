"""Operations in place, views, hooks and wrappers; and the checks behind them."""

import operator
import random
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.optim.swa_utils import AveragedModel

import qnets
from qnets import FreezeError, QuantDense, freeze


class Doubling(nn.Module):
    """Writes to its argument, and returns something else."""

    def forward(self, x):
        x *= 2
        return x + 1


class Clamping(qnets.Sign):
    def forward(self, x):
        return super().forward(x.clamp_(-0.5, 0.5))


class Net(nn.Module):
    """`middle(net, x, y)` stands between two layers."""

    def __init__(self, middle):
        super().__init__()
        self.middle, self.first, self.last = middle, QuantDense(8, 8, output_quantizer=None), nn.Linear(8, 3)
        self.relu, self.doubling, self.clamping = nn.ReLU(inplace=True), Doubling(), Clamping()
        self.views = nn.Sequential(nn.Identity(), nn.Dropout(), nn.Unflatten(1, (2, 4)))
        self.register_buffer("store", torch.zeros(4, 8))

    def forward(self, x):
        return self.last(self.middle(self, x, self.first(x)))


def through_another_name(net, x, y):
    other = y
    y += x
    y /= 3
    other -= 1
    return other + y


def accumulating(net, x, y):
    total = torch.zeros_like(x)
    for part in x, y:
        total += part
    return total


def assigning(net, x, y):
    early = y[:, 2:7]
    y[:, :4] += x[:, 4:]
    y[:, 6:7] = 2
    y[..., 5::2] = x[:, :1]
    return y + functional.pad(early, (1, 2))


def reshaping(net, x, y):
    y.unsqueeze_(2)
    return y.mean(2)


@pytest.mark.parametrize(
    "middle",
    [
        through_another_name,
        accumulating,
        reshaping,
        assigning,
        lambda net, x, y: (y[:, :4].zero_(), y)[-1],
        lambda net, x, y: (y.view(-1, 2, 4)[:, 1, 1:3].tanh_(), y)[-1],
        lambda net, x, y: (halves := y.chunk(2, 1), halves[0].relu_(), y.mul_(3), torch.cat(halves[::-1], 1))[-1],
        lambda net, x, y: (wide := y[:, :1].expand(-1, 8), y.relu_(), wide * x)[-1],
        lambda net, x, y: (turned := y.view(-1, 2, 4).transpose(1, 2), turned.reshape(-1, 8).relu_(), y)[-1],
        lambda net, x, y: (turned := y.view(-1, 2, 4).transpose(1, 2), turned.relu_(), y)[-1],
        lambda net, x, y: (y[:, [0, 1]].relu_(), y.flip(1).relu_(), y)[-1],
        lambda net, x, y: (y.add_(x), y)[-1],
        lambda net, x, y: (y.sub_(x, alpha=0.3).mul_(2).clamp_(-1, 1).neg_(), y)[-1],
        lambda net, x, y: (x.mul_(3), x + y)[-1],
        lambda net, x, y: (y.view(-1, 2, 4).relu_(), y)[-1],
        lambda net, x, y: (view := y.view(-1, 4, 2), y.tanh_(), view.flatten(1))[-1],
        lambda net, x, y: (y.detach().contiguous().float().sigmoid_(), y)[-1],
        lambda net, x, y: (kept := y.clone(), y.relu_(), kept - y)[-1],
        lambda net, x, y: (before := y * 2, y.zero_(), before + y)[-1],
        lambda net, x, y: (net.views(y).add_(1), y)[-1],
        lambda net, x, y: net.relu(y) + y,
        lambda net, x, y: y + functional.leaky_relu(y, 0.3, inplace=True),
        lambda net, x, y: (torch.relu_(y), functional.hardtanh(x, inplace=True), x + y)[-1],
        lambda net, x, y: net.doubling(y) + y,
        lambda net, x, y: (net.doubling(net.views(x)), x - y)[-1],
        lambda net, x, y: net.clamping(y),
        lambda net, x, y: (torch.add(x, y, out=y), y)[-1],
        lambda net, x, y: (torch.tanh(y, out=x), x + y)[-1],
        lambda net, x, y: (y.copy_(x), x.relu_(), x + y)[-1],
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_operations_in_place_are_frozen(middle, mode):
    model, x, example = Net(middle).eval(), torch.randn(64, 8), torch.zeros(1, 8)
    with mode():
        torch.testing.assert_close(freeze(model, example)(x), model(x.clone()), rtol=1e-4, atol=1e-4)
    assert not example.any()


@pytest.mark.parametrize("seed", range(30))
def test_random_programs_of_views_and_writes(seed):
    def middle(net, x, y):
        pick, tensors = random.Random(seed).choice, [x, y]
        for _ in range(10):
            a, b = pick(tensors), pick(tensors)
            steps = [a.clone, a.relu_, a.tanh, a.neg_, a.detach, lambda a=a: net.views(a).flatten(1)]
            steps += [partial(step, a) for step in (net.relu, net.doubling, net.first)]
            steps += [partial(step, a, b.clone()) for step in (operator.iadd, operator.isub, operator.add)]
            part, other = (pick([slice(0, 4), slice(3, 7), slice(0, 8, 2)]) for _ in range(2))
            steps += [lambda a=a, b=b, part=part, other=other: (a[:, part].add_(b[:, other].clone()), a)[-1]] * 2
            steps += [
                lambda a=a, part=part: (net.doubling(a[:, part]), a.view(-1, 2, 4).transpose(1, 2).flatten(1))[-1]
            ]
            tensors.append(pick(steps)())
        return sum(tensors)

    model, x = Net(middle).eval(), torch.randn(16, 8)
    with torch.no_grad():
        torch.testing.assert_close(freeze(model, torch.zeros(1, 8))(x), model(x.clone()), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("middle", "words"),
    [
        (lambda net, x, y: (torch.tanh(y, out=net.store), x)[-1], "constant tensor"),
        (lambda net, x, y: net.clamping(y) + y, "'clamping'.*in place"),
        (lambda net, x, y: (operator.setitem(y, (slice(None), [1, 2]), 0), y)[-1], "not a slice"),
        (lambda net, x, y: (y.data.mul_(2), y)[-1], "getattr"),
        (lambda net, x, y: (y.masked_fill_(y > 99, 0), y)[-1], "no frozen form"),
        (lambda net, x, y: y + x if isinstance(y, torch.Tensor) else y, "does not give its output"),
    ],
)
def test_what_cannot_be_followed_is_refused_even_on_zeros(middle, words):
    with pytest.raises(FreezeError, match=words):
        freeze(Net(middle), torch.zeros(1, 8))


@pytest.mark.parametrize("write", [lambda y: y.clamp_(-99, 99), lambda y: y.data.mul_(1.00001)])
@pytest.mark.parametrize("before", [False, True])
def test_a_hook_that_writes_is_refused(write, before):
    def hook(module, inputs, output=None):
        write(inputs[0] if before else output)

    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 3))
    (model[1].register_forward_pre_hook if before else model[1].register_forward_hook)(hook)
    with pytest.raises(FreezeError, match=r"layer '1'.*hook"):
        freeze(model, torch.zeros(1, 8))


def test_a_difference_in_the_middle_of_a_large_example_is_refused():
    model, x = Net(lambda net, x, y: y.clamp(max=20) if isinstance(y, torch.Tensor) else y), torch.randn(5000, 8)
    x[2000:3000] *= 100
    with pytest.raises(FreezeError, match="predicts otherwise"):
        freeze(model, x)


@pytest.fixture
def process_group(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", world_size=1, rank=0)
    yield
    torch.distributed.destroy_process_group()


def test_wrappers_freeze_as_the_model_inside(tiny, process_group):
    x, distributed = torch.randn(16, 8), nn.parallel.DistributedDataParallel
    expected = freeze(tiny, x)
    for wrapped in (
        AveragedModel(tiny),
        nn.DataParallel(tiny),
        distributed(tiny),
        torch.compile(distributed(tiny)),
        nn.DataParallel(AveragedModel(torch.compile(tiny))),
        nn.Sequential(torch.compile(tiny[0]), distributed(tiny[1])),
    ):
        packed = freeze(wrapped, x)
        assert torch.equal(packed(x), expected(x))
        assert repr(packed) == repr(expected)


@pytest.mark.parametrize("pixels", [False, True])
def test_the_default_device_does_not_matter(pixels, trained_cnn, digits):
    x = digits[1].x[:20] if pixels else digits[1].x[:20] / 255
    with torch.device("meta"):
        found = freeze(trained_cnn, x)(x)
    assert torch.equal(found, freeze(trained_cnn, x)(x))
