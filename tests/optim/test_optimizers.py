import copy

import pytest
import torch
from torch import nn

from qnets import QuantDense, Sign
from qnets.optim import AdaBelief, Bop, Muon, default_schedule
from qnets.optim.schedule import TensorSchedule


def test_adabelief_takes_the_papers_steps():
    weight = nn.Parameter(torch.zeros(1, dtype=torch.float64))
    optimizer = AdaBelief([weight], lr=0.1)
    expected = m = s = 0
    for step, g in enumerate([1.0, -2.0, 0.5], 1):
        weight.grad = torch.full_like(weight, g)
        optimizer.step()
        m = 0.9 * m + 0.1 * g
        s = 0.999 * s + 0.001 * (g - m) ** 2
        expected -= 0.1 * m / (1 - 0.9**step) / (s / (1 - 0.999**step)) ** 0.5
        assert weight.item() == pytest.approx(expected)


def test_bop_flips_as_larq_does():
    steps = [
        ([0.35, 0.82, 0.33, -1.3, 0.91, 0.45], [-1, -1, -1, 1, -1, -1]),
        ([-0.54, 0.58, 0.36, 0.29, 0.03, 0.55], [1, -1, -1, 1, -1, -1]),
        ([-0.74, -0.16, -0.48, 0.6, 0.04, -0.29], [1, -1, -1, 1, -1, -1]),
        ([-0.78, -0.26, 0.01, -0.28, 1.29, 1.01], [1, -1, -1, 1, -1, -1]),
        ([-2.71, -1.89, -0.17, -0.42, 0.21, 0.22], [1, 1, -1, 1, -1, -1]),
        ([2.12, -1.11, -0.38, 2.04, 0.65, 0.66], [1, 1, 1, -1, -1, -1]),
    ]
    weight = nn.Parameter(torch.tensor([1.0, -1] * 3))
    optimizer = Bop([weight], gamma=0.25, threshold=0.05)
    for gradient, expected in steps:
        weight.grad = torch.tensor(gradient)
        optimizer.step()
        assert weight.tolist() == expected


def test_one_optimizer_for_a_model_schedules_and_resumes():
    model = nn.Sequential(QuantDense(8, 8, weight_quantizer=Sign()), QuantDense(8, 2, output_quantizer=None))
    optimizer, x = Bop.for_model(model, gamma=0.5), torch.randn(16, 8)
    assert optimizer.param_groups[0]["params"] == [model[0].weight]  # and not the batchnorm's scales, though they are 1

    def step(model, optimizer):
        optimizer.zero_grad()
        model(x).pow(3).sum().backward()
        optimizer.step()

    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    step(model, optimizer)
    scheduler.step()
    assert [inner.param_groups[0]["lr"] for inner in optimizer.optimizers] == [0.25, 0.005]
    twin = copy.deepcopy(model)
    resumed = Bop.for_model(twin)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    for _ in range(3):
        step(model, optimizer)
        step(twin, resumed)
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert model[0].weight.unique().tolist() == [-1, 1]


@pytest.mark.parametrize("shape", [(8, 4, 3, 3), (40, 1, 2, 2)])
def test_muon_steps_along_the_gradients_singular_vectors_evenly(shape):
    weight = nn.Parameter(torch.zeros(shape))
    u, spectrum, v = torch.linalg.svd(torch.randn(shape).flatten(1), full_matrices=False)
    weight.grad = (u * torch.logspace(0, -1.3, len(spectrum)) @ v).view(shape)
    Muon([weight], lr=0.1).step()
    gains = (u.T @ -weight.detach().flatten(1) @ v.T).diag()
    assert gains.min() / gains.max() > 0.5
    assert gains.square().sum() == pytest.approx(0.01 * weight.numel(), rel=1e-3)


@pytest.mark.parametrize("rate", [0.1, torch.tensor(0.1)])
def test_muon_steps_weights_of_one_shape_together_as_it_does_alone(rate):
    shapes = [(8, 4, 3, 3), (40, 1, 2, 2), (8, 4, 3, 3), (8, 4, 3, 3)]
    together = [nn.Parameter(torch.randn(shape)) for shape in shapes]
    together[2].data = together[2].data.to(memory_format=torch.channels_last)
    alone = copy.deepcopy(together)
    optimizers = [Muon(together, rate, weight_decay=0.5), *(Muon([weight], 0.1, weight_decay=0.5) for weight in alone)]
    for _ in range(3):
        for size, pair in enumerate(zip(together[:3], alone[:3], strict=True)):
            pair[0].grad = pair[1].grad = torch.randn_like(pair[0]) * 10**size
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(together, alone, rtol=0, atol=1e-3)


@pytest.mark.parametrize("power", [1, 2])
def test_the_schedule_in_tensors_is_the_default_one_and_resumes_from_it(power):
    def optimizer():
        return torch.optim.SGD([{"params": nn.Parameter(torch.ones(1)), "lr": rate} for rate in (1, 0.3)])

    stock, ours = default_schedule(optimizer(), 50, power), TensorSchedule(optimizer(), 50, power)
    for step in range(55):
        if step == 20:
            (ours := TensorSchedule(optimizer(), 50, power)).load_state_dict(stock.state_dict())
        assert [float(group["lr"]) for group in ours.optimizer.param_groups] == pytest.approx(stock.get_last_lr())
        for part in (stock.optimizer, stock, ours):
            part.step()
