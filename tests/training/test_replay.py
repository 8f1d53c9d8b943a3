"""A replayed run against one that calls the model at each step."""

import copy

import pytest
import torch
from torch import nn

import qnets
from qnets import Binarize, PolynomialSTE, QuantDense, Sign
from qnets.training import replay

NETWORKS = {
    "mlp": lambda: qnets.models.mlp(inputs=90, hidden=50),
    "published": lambda: qnets.models.mlp(inputs=90, hidden=64, published=True),
    "tiny": lambda: qnets.models.mlp(inputs=90, hidden=3),
    "mixed": lambda: nn.Sequential(
        nn.Linear(90, 40),
        nn.Dropout(0.2),
        QuantDense(40, 33, input_quantizer=Sign(PolynomialSTE()), weight_quantizer=Sign(0.1), bias=True),
        QuantDense(33, 10, nn.ReLU(inplace=True), output_quantizer=None, batchnorm=False),
    ),
}


def some_batches(count=6):
    return [(torch.randn(48, 90), torch.randint(10, (48,))) for _ in range(count)]


def assert_same_as_direct(monkeypatch, model, data, options=lambda model: {}):
    """Returns how many passes were replayed."""
    twin, replays, original = copy.deepcopy(model), [], replay._replay
    monkeypatch.setattr(replay, "_replay", lambda tape: replays.append(original(tape)) or replays[-1])
    qnets.train_model(model, data, epochs=1, seed=0, settle=False, device="cpu", **options(model))
    monkeypatch.setattr(replay, "MOST_ELEMENTS", 0)
    qnets.train_model(twin, data, epochs=1, seed=0, settle=False, device="cpu", **options(twin))
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    return sum(replays)


@pytest.mark.parametrize("name", NETWORKS)
def test_weights_and_statistics_are_the_same(monkeypatch, name):
    data = [*some_batches(), (torch.randn(20, 90), torch.randint(10, (20,)))]
    assert assert_same_as_direct(monkeypatch, NETWORKS[name](), data) == 10


@pytest.mark.parametrize("name", NETWORKS)
def test_weights_may_be_stored_transposed(monkeypatch, name):
    model = NETWORKS[name]()
    for weight in (weight for weight in model.parameters() if weight.ndim == 2):
        weight.data = weight.data.T.contiguous().T
    assert assert_same_as_direct(monkeypatch, model, some_batches()) == 10


@pytest.mark.parametrize("options", [{"bfloat16": True}, {"teacher": nn.Linear(90, 10)}])
def test_the_default_recipe_with_options(monkeypatch, options):
    replays = assert_same_as_direct(monkeypatch, NETWORKS["mlp"](), some_batches(), lambda _: options)
    assert replays == (10 if "teacher" in options else 0)


def test_hooks_on_gradients_run():
    model, seen = NETWORKS["mlp"](), []
    model[2].weight.register_post_accumulate_grad_hook(seen.append)
    qnets.train_model(model, some_batches(), epochs=1, device="cpu")
    assert len(seen) == 6


@pytest.mark.parametrize("value", [0.0, 0.5])
def test_a_later_batch_may_hold_more_than_signs(monkeypatch, value):
    data = [(x.sign(), y) for x, y in some_batches()]
    data[3][0][-1, -1] = value
    model = nn.Sequential(QuantDense(90, 40), QuantDense(40, 10, output_quantizer=None))
    assert assert_same_as_direct(monkeypatch, model, data) == 4


def test_falling_back_draws_no_noise_twice(monkeypatch):
    data = [(x if number == 3 else x.abs(), y) for number, (x, y) in enumerate(some_batches())]
    model = nn.Sequential(nn.Dropout(0.1), QuantDense(90, 10, input_quantizer=qnets.Ternary(), output_quantizer=None))
    assert assert_same_as_direct(monkeypatch, model, data) == 4


def test_an_optimizer_may_keep_its_gradients(monkeypatch):
    class Keeping(torch.optim.SGD):
        def zero_grad(self):
            super().zero_grad(set_to_none=False)

    assert assert_same_as_direct(monkeypatch, NETWORKS["mlp"](), some_batches(), lambda _: {"optimizer": Keeping}) == 10


CHANGES = {
    "width": lambda layer: setattr(layer.output_quantizer.estimator, "width", 0.1),
    "quantizer": lambda layer: setattr(layer, "weight_quantizer", Sign()),
    "mode": lambda layer: layer.norm.eval(),
    "frozen": lambda layer: layer.norm.bias.requires_grad_(False),
    "storage": lambda layer: setattr(layer.weight, "data", -layer.weight.data),
    "hook": lambda layer: layer.register_forward_hook(lambda _, x, y: -y),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_steps_takes_effect(monkeypatch, change):
    def options(model):
        def factor(step):
            if step == 2:
                CHANGES[change](model[1])
            return 1

        return {"scheduler": lambda made: torch.optim.lr_scheduler.LambdaLR(made, factor), "schedule_by": "batch"}

    model = nn.Sequential(Binarize(), QuantDense(90, 40), QuantDense(40, 10, output_quantizer=None))
    assert assert_same_as_direct(monkeypatch, model, some_batches(), options) == 2


def test_the_loss_may_use_the_parameters(monkeypatch):
    def options(model):
        def loss(logits, y):
            return nn.functional.cross_entropy(logits / model.temperature, y) + model[2].weight.square().mean()

        return {"loss": loss}

    model = NETWORKS["mlp"]()
    model.temperature = nn.Parameter(torch.ones(()))
    assert assert_same_as_direct(monkeypatch, model, some_batches(), options) == 10
