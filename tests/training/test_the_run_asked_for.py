"""A run does what its arguments say, or says that it cannot."""

import copy
import functools
import time
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from torch.optim.lr_scheduler import CosineAnnealingLR, MultiStepLR, OneCycleLR, StepLR
from torch.utils.data import DataLoader, TensorDataset

import qnets
from qnets import Binarize, QuantDense, Ternary
from qnets.data import Batches

Y = torch.arange(96) % 3
X = torch.eye(3, 8)[Y] * 3 + torch.randn(96, 8, generator=torch.Generator().manual_seed(0)) * 0.3
DATA = Batches(X, Y, 32, shuffle=True)
train_model = functools.partial(qnets.train_model, device="cpu")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def net(activation=None, **options):
    return nn.Sequential(
        Binarize(1.0), QuantDense(8, 32, activation, **options), QuantDense(32, 3, output_quantizer=None)
    )


class Gain(nn.Sequential):
    def __init__(self, gain):
        super().__init__(*net())
        self.gain = gain

    def forward(self, x):
        return super().forward(x) * self.gain


def teacher(seed):
    torch.manual_seed(seed)
    return nn.Linear(8, 3)


def loader(labels):
    return DataLoader(TensorDataset(X, labels), 32, shuffle=True)


def penalized(weight):
    return lambda logits, y: cross_entropy(logits, y) + weight * logits.square().mean()


def smoothed(arguments):
    return lambda logits, y: cross_entropy(logits, y, label_smoothing=arguments.smoothing)


class Sharpened(nn.Module):
    def __init__(self, power):
        super().__init__()
        self.power, self.learnt = power, nn.Parameter(torch.rand(()))

    def forward(self, logits, y):
        return cross_entropy(logits * self.learnt, y) ** self.power


def adam(**options):
    return functools.partial(torch.optim.Adam, **options)


PAIRS = {  # two runs that differ in one thing
    "rate": lambda other: {"optimizer": adam(lr=1e-2 if other else 1e-5)},
    "rate under a schedule": lambda other: {"optimizer": adam(lr=1 + other), "scheduler": lambda o: StepLR(o, 1)},
    "decay": lambda other: {"optimizer": adam(weight_decay=0.1 * other)},
    "schedule": lambda other: {"optimizer": adam(), "scheduler": lambda o: CosineAnnealingLR(o, 5 + other)},
    "recipe": lambda other: {"optimizer": qnets.optim.MuonRecipe(0.01 + other)},
    "loss": lambda other: {"loss": qnets.optim.smoothed_cross_entropy if other else cross_entropy},
    "loss's weights": lambda other: {"loss": nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]).roll(other))},
    "loss's constant": lambda other: {"loss": penalized(0.1 + other)},
    "loss's argument": lambda other: {"loss": smoothed(SimpleNamespace(smoothing=0.1 + other / 2))},
    "loss's attribute": lambda other: {"loss": Sharpened(1 + other)},
    "milestones": lambda other: {"optimizer": adam(), "scheduler": lambda o: MultiStepLR(o, [1 + other])},
    "batch size": lambda other: {"train": Batches(X, Y, 32 + other)},
    "seed": lambda other: {"seed": other},
    "teacher": lambda other: {"teacher": teacher(other)},
    "temperature": lambda other: {"teacher": qnets.Teacher(teacher(0), 1 + other)},
    "activation": lambda other: {"model": net(nn.Tanh() if other else nn.Hardtanh())},
    "activation's setting": lambda other: {"model": net(nn.LeakyReLU(0.1 + other))},
    "function": lambda other: {"model": net((lambda x: x.tanh()) if other else (lambda x: x.sin()))},
    "threshold": lambda other: {"model": net(weight_quantizer=Ternary(0.05 + other / 10))},
    "width": lambda other: {"model": net(weight_quantizer=Ternary(0.05, 1.0 + other))},
    "forward": lambda other: {"model": Gain(1 + other)},
    "labels": lambda other: {"train": Batches(X, (Y + other) % 3, 32)},
    "inputs": lambda other: {"train": Batches(X * (1 + other), Y, 32)},
    "loader": lambda other: {"train": loader((Y + other) % 3)},
    "list": lambda other: {"train": [(X[:48], Y[:48]), (X[48:], Y[48:].roll(other))]},
    "test set": lambda other: {"test": Batches(X[other:], Y[other:])},
}


@pytest.mark.parametrize("pair", PAIRS)
def test_a_checkpoint_answers_for_its_own_run_alone(pair, capsys):
    def arguments(other):
        return {"model": net(), "train": DATA, "checkpoint": "run.pt"} | PAIRS[pair](other)

    first = train_model(**arguments(0), epochs=1)
    before = copy.deepcopy((other := arguments(1))["model"].state_dict())
    with pytest.raises(ValueError, match=r"run\.pt is the checkpoint of another"):
        train_model(**other, epochs=2)
    torch.testing.assert_close(other["model"].state_dict(), before, rtol=0, atol=0)
    assert train_model(**arguments(0), epochs=2).losses[:2] == first.losses
    assert capsys.readouterr().err == "Resuming from epoch 1 of run.pt\n"


def test_workers_and_the_test_sets_batches_may_change():
    class Noisy(TensorDataset):
        def __getitem__(self, row):
            return X[row] + torch.randn(8), Y[row]

    for epochs, workers in (1, 0), (2, 1):
        train = DataLoader(Noisy(X), 32, shuffle=True, num_workers=workers)
        assert (
            train_model(net(), train, Batches(X, Y, 16 * epochs), epochs=epochs, checkpoint="run.pt").epochs == epochs
        )


def test_a_clock_in_a_callback_does_not_ask_a_stopped_run_to_go_on():
    def run():
        started = time.perf_counter()
        return train_model(net(), DATA, checkpoint="run.pt", callback=lambda _: time.perf_counter() > started).epochs

    assert run() == run() == 1


@pytest.mark.parametrize("same_objects", [False, True])
def test_annealed_settings_resume(same_objects):
    start = Gain(1.0).insert(1, nn.Dropout(0.3))

    def objects():
        model, sharpness = copy.deepcopy(start), nn.Parameter(torch.ones(()))
        optimizer = torch.optim.Adam([*model.parameters(), sharpness])
        options = {"optimizer": optimizer, "scheduler": OneCycleLR(optimizer, 0.1, 12)}
        return model, options | {"loss": lambda logits, y: cross_entropy(logits * sharpness, y)}

    def run(name, model, options, stop=None):
        def anneal(history):
            if history.epochs == stop:
                raise KeyboardInterrupt
            model[2].weight_quantizer.threshold *= 1.5
            model[2].weight_lims = tuple(limit * 0.7 for limit in model[2].weight_lims)
            model[1].p /= 2
            model.gain += 0.5

        train_model(model, DATA, epochs=4, seed=0, callback=anneal, checkpoint=name, **options)
        return model.state_dict(), model[2].quantized_weight()

    run("broken.pt", *(broken := objects()), stop=3)
    resumed = run("broken.pt", *(broken if same_objects else objects()))
    torch.testing.assert_close(resumed, run("whole.pt", *objects()), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "epochs"),
    [({}, 2), ({"epochs": 6}, 3), ({"callback": None}, 5), ({"callback": lambda so_far: so_far.epochs >= 4}, 4)],
)
def test_a_stopped_run_goes_on_when_asked(change, epochs, capsys):
    options = {"epochs": 5, "checkpoint": "run.pt", "callback": lambda so_far: so_far.epochs >= 2}
    assert train_model(net(), DATA, **options).epochs == 2
    assert train_model(net(), DATA, **options | change).epochs == epochs
    assert ("Resuming" if change else "was stopped") in capsys.readouterr().err


class AlwaysFrozen(nn.BatchNorm1d):
    def train(self, mode=True):
        return super().train(False)


@pytest.mark.parametrize("norm", [AlwaysFrozen(32), nn.BatchNorm1d(32).eval(), nn.BatchNorm1d(32, momentum=0)])
def test_a_frozen_batchnorm_stays_frozen(norm):
    train_model(model := net(batchnorm=copy.deepcopy(norm)), DATA, epochs=2)
    assert model[1].norm.running_var.eq(1).all()
    assert not model[2].norm.running_var.eq(1).any()


@pytest.mark.parametrize("is_frozen", [False, True])
def test_trained_layers_under_a_new_head_move_their_statistics_unless_their_parameters_are_frozen(is_frozen):
    old = net().append(nn.BatchNorm1d(3)).eval().requires_grad_(not is_frozen)
    train_model(model := nn.Sequential(*old, nn.Linear(3, 3)), DATA, epochs=1)
    assert model[2].norm.running_var.eq(1).all() == model[3].running_var.eq(1).all() == is_frozen


WEIGHTS = torch.tensor([50.0, 1.0, 0.0])


@pytest.mark.parametrize(
    "loss",
    [
        nn.CrossEntropyLoss(WEIGHTS),
        nn.CrossEntropyLoss(ignore_index=1, label_smoothing=0.1),
        lambda logits, y: nn.functional.nll_loss(logits.log_softmax(1), y, WEIGHTS),
    ],
)
def test_a_weighted_loss_is_averaged_as_torch_does(loss):
    model, test = net(), Batches(X[Y.argsort()], Y.sort().values, 8)
    history = train_model(model, DATA, test, epochs=1, loss=loss)
    assert history.test_losses[-1] == pytest.approx(loss(model(test.x), test.y).item(), rel=1e-4)


@pytest.mark.parametrize("tail", [[], [nn.Sigmoid()], [nn.Sigmoid(), nn.Flatten(0)], [nn.Flatten(0)]])
def test_one_output_means_two_classes(tail):
    model, x = nn.Sequential(nn.Linear(1, 1, bias=False), *tail), torch.tensor([[-2.0], [0.0], [0.1], [30.0]])
    nn.init.ones_(model[0].weight)
    assert qnets.predict(model, x).tolist() == [0, 0, 1, 1]
    assert qnets.accuracy(model.requires_grad_(False), Batches(x, [0, 1, 1, 1])) == 0.75
    if not any(isinstance(part, nn.Flatten) for part in tail):
        assert qnets.predict(qnets.freeze(model, x), x).tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("loss", [cross_entropy, binary_cross_entropy_with_logits, nn.BCEWithLogitsLoss()])
def test_one_output_trains(loss):
    model = nn.Sequential(Binarize(1.0), QuantDense(8, 32), QuantDense(32, 1, output_quantizer=None))
    assert train_model(model, Batches(X, Y == 0, 32), epochs=15, loss=loss).train_acc[-1] > 0.95


def test_a_probability_is_known_behind_a_clamp_and_when_compiled():
    model, x = nn.Sequential(nn.Sigmoid(), nn.Hardtanh(1e-6, 1 - 1e-6)), torch.tensor([[-2.0], [3.0]])
    assert qnets.predict(torch.compile(model, backend="aot_eager"), x).tolist() == [0, 1]


@pytest.mark.parametrize("tail", [[], [nn.Flatten(0)]])
def test_a_users_cross_entropy_over_one_output_is_refused(tail):
    with pytest.raises(ValueError, match="BCEWithLogitsLoss"):
        train_model(nn.Sequential(nn.Linear(8, 1), *tail), Batches(X, Y == 0), loss=penalized(0.1))


@pytest.mark.parametrize("channels", [(), (2,)])
def test_masks_move_with_their_images(channels):
    images = torch.randint(256, (64, 2, 9, 12), dtype=torch.uint8)
    x, y = next(iter(Batches(images, (images if channels else images[:, 0]).long()).augmented()))
    assert torch.equal((x if channels else x[:, 0]), y / 255)
    assert not torch.equal(x, images / 255)
    with pytest.raises(ValueError, match="cannot move"):
        Batches(images, images[:, 0, :4]).augmented()
