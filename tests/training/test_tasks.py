"""Each task's figures against a direct computation, and the refusals where the task is in doubt."""

import copy
import functools
import json
from collections import namedtuple
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, StackDataset

import qnets
from qnets import Denormalize, QuantDense
from qnets.data import Batches

train_model = functools.partial(qnets.train_model, device="cpu", epochs=2)
ADAM = functools.partial(torch.optim.Adam, lr=0.02)
X = torch.randn(90, 6, generator=torch.Generator().manual_seed(0))
CLASSES, PRICES = X[:, :3].argmax(1), 50_000 + 9_000 * X[:, 0]
IMAGES, IDS = X.view(90, 1, 2, 3), (X * 2).long() % 5


def r2(found, y):
    return float((1 - (found - y).square().sum(0) / (y - y.mean(0)).square().sum(0)).mean())


def test_a_ternary_net_answers_in_prices_and_freezes(tmp_path):
    model = qnets.models.tabular(X, PRICES, hidden=64, dropout=0.0)
    history = train_model(model, data := Batches(X, PRICES, 32), data, epochs=25)
    qnets.freeze(model, X).save(tmp_path / "net.qnet")
    found = qnets.predict(packed := qnets.load(tmp_path / "net.qnet"), X)
    assert (history.train_acc, history.test_acc, history.headline) == ([], [], "r2")
    assert history.test_metrics["r2"][-1] == pytest.approx(r2(found, PRICES), abs=1e-4)
    assert history.test_metrics["r2"][-1] > 0.9
    assert qnets.evaluate(packed, data)["rmse"] == pytest.approx(
        (found - PRICES).square().mean().item() ** 0.5, rel=1e-3
    )
    with pytest.raises(ValueError, match=r"qnets\.evaluate"):
        qnets.accuracy(packed, data)


def test_columns_of_any_size_weigh_alike():
    y = torch.stack([PRICES * 100, X[:, 1] / 100], 1)
    model = nn.Sequential(nn.Linear(6, 2), Denormalize(y))
    history = train_model(model, Batches(X, y, 8), epochs=40, optimizer=ADAM)
    found = qnets.predict(model, X)
    assert min(r2(found[:, 0], y[:, 0]), r2(found[:, 1], y[:, 1])) > 0.9
    assert 1 - history.losses[-1] == pytest.approx(history.train_metrics["r2"][-1], abs=1e-4)
    assert history.train_metrics["r2"][-1] == pytest.approx(r2(found, y), abs=1e-4)


def embedding(classes):
    return nn.Sequential(nn.Embedding(5, 8), nn.Linear(8, classes))


CASES = {  # model, inputs, targets, and what its outputs predict
    "labels": (lambda: nn.Linear(6, 3), X, X[:, :3] > 0, lambda z: z > 0),
    "probabilities": (lambda: nn.Sequential(nn.Linear(6, 3), nn.Sigmoid()), X, X[:, :3] > 0, lambda p: p > 0.5),
    "mask": (lambda: nn.Conv2d(1, 1, 1), IMAGES, IMAGES[:, 0] > 0, lambda z: z[:, 0] > 0),
    "pixels": (lambda: nn.Conv2d(1, 5, 1), IMAGES, IDS.view(90, 2, 3).byte(), lambda z: z.argmax(1)),
    "tokens": (lambda: embedding(5), IDS, IDS.flip(1), lambda z: z.argmax(2)),
    "counts as features": (lambda: nn.Linear(6, 3), IDS, CLASSES, lambda z: z.argmax(1)),
}


@pytest.mark.parametrize("case", CASES)
def test_accuracy_and_predictions_follow_the_task(case, tmp_path):
    build, x, y, meaning = CASES[case]
    for epochs in (3, 6):
        history = train_model(model := build(), Batches(x, y, 16), epochs=epochs, checkpoint=tmp_path / "run.pt")
    expected = meaning(model(x if case == "tokens" else x.float())).long()
    assert torch.equal(qnets.predict(copy.deepcopy(model), x, batch_size=50), expected)
    assert history.train_acc[-1] == pytest.approx((expected == y).float().mean().item())
    assert history.train_acc[-1] == qnets.accuracy(model, iter(Batches(x, y, 7)))
    assert history.losses[-1] < history.losses[0]
    if y.dtype == torch.bool:
        assert history.train_metrics["f1"][-1] == pytest.approx(
            2 * (expected & y).sum().item() / (expected.sum() + y.sum()).item()
        )


@pytest.mark.parametrize(("loss", "padding"), [(None, -100), (nn.CrossEntropyLoss(ignore_index=4), 4)])
def test_padding_does_not_count_even_in_a_batch_of_nothing_else(loss, padding):
    y = IDS.masked_fill(X > 0.3, padding)
    y[:16] = padding
    history = train_model(model := embedding(5), Batches(IDS, y, 16, shuffle=False), loss=loss, train_rows=None)
    logits, counts = model(IDS), y != padding
    assert history.train_acc[-1] == pytest.approx((logits.argmax(2) == y)[counts].float().mean().item())
    assert history.losses[-1] == pytest.approx(functional.cross_entropy(logits[counts], y[counts]).item(), rel=1e-5)


@pytest.mark.parametrize(
    ("model", "x", "y", "task", "message"),
    [
        (embedding(6), IDS, IDS, "tokens", "axis 1 or last"),
        (nn.Linear(6, 1), X, CLASSES, "regression", "a few whole numbers"),
        (nn.Linear(6, 1), X, X[:, 0].sign(), "regression", "a few whole numbers"),
        (nn.Linear(6, 1), X, X[:, 0].sigmoid(), "labels", "soft labels"),
    ],
)
def test_a_task_in_doubt_is_refused_until_it_is_stated(model, x, y, task, message):
    with pytest.raises(ValueError, match=f'{message}.*task="{task}"'):
        train_model(model, Batches(x, y))
    assert train_model(model, Batches(x, y), task=task).epochs == 2


@pytest.mark.parametrize(
    ("y", "loss", "figure"),
    [
        (torch.eye(3)[CLASSES], nn.MSELoss(), ["accuracy"]),
        (torch.eye(3)[CLASSES], nn.BCEWithLogitsLoss(), ["accuracy"]),
        (X[:, :3].softmax(1), None, ["accuracy"]),
        (X[:, :3].softmax(1), nn.L1Loss(), ["r2", "rmse"]),
        (X[:, :3].sigmoid(), nn.BCEWithLogitsLoss(), ["accuracy", "f1"]),
        (X[:, :3], None, ["r2", "rmse"]),
        (X[:, :3].sign(), lambda z, y: (1 - z * y).relu().mean(), []),
        (X[:, 0], lambda z, y: functional.gaussian_nll_loss(z[:, 0], y, z[:, 1].exp()), []),
    ],
)
def test_only_figures_that_mean_something_are_reported(y, loss, figure):
    history = train_model(model := nn.Linear(6, 3), Batches(X, y), loss=loss)
    assert list(history.curves("train")) == [*figure, "loss"]
    assert qnets.predict(model, X).shape == ((90,) if figure == ["accuracy"] else (90, 3))


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (X[:, :3].log(), {}, "not finite"),
        (X[:, :3].log(), {"task": "regression"}, "not finite"),
        (X[:, :3], {"task": "labels"}, r"outside \[0, 1\]"),
        (X[:, :3] > 0, {"task": "classes"}, 'task="labels"'),
        (CLASSES, {"loss": nn.MSELoss()}, "do not fit"),
        (CLASSES, {"task": "custom"}, "a loss function of your own"),
        (CLASSES, {"task": "ranking"}, "task must be one of"),
        (CLASSES, {"patience": 2}, "held-out"),
        (CLASSES, {"metrics": [len]}, "by name"),
        (CLASSES, {"metrics": {"each": lambda z, y: z}}, "one number"),
        (["cat", "dog"] * 45, {}, "classes=train.classes"),
    ],
)
def test_a_mistake_is_named(y, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        train_model(nn.Linear(6, 3), Batches(X, y), **options)


def test_rows_are_never_set_against_all_other_rows():
    model, data = nn.Linear(6, 1), Batches(X, X[:, 0], 32)
    metrics = {"stock": functional.l1_loss, "own": lambda z, y: (z.squeeze(1) - y).abs().mean().item()}
    history = train_model(model, data, loss=nn.L1Loss(), metrics=metrics)
    expected = pytest.approx((model(X)[:, 0] - X[:, 0]).abs().mean().item(), rel=1e-5)
    assert [history.losses[-1], *(history.train_metrics[name][-1] for name in metrics)] == [expected] * 3
    for wrong in (lambda z, y: (z - y).abs().mean(), lambda z, y: functional.mse_loss(z, y)):
        for options in ({"loss": wrong}, {"metrics": {"wrong": wrong}}):
            with pytest.raises(ValueError, match="view_as"):
                train_model(model, data, **options)


class TwoHeads(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.wrap, self.words, self.linear, self.price = (
            wrap,
            nn.EmbeddingBag(5, 6),
            nn.Linear(6, 4),
            Denormalize(PRICES),
        )

    def forward(self, numbers, ids):
        z = self.linear(numbers + self.words(ids))
        return self.wrap(logits=z[:, :3], price=self.price(z[:, 3]))


Pair = namedtuple("Pair", ["logits", "price"])


@pytest.mark.parametrize("loader", [False, True])
@pytest.mark.parametrize("wrap", [dict, Pair, SimpleNamespace, lambda **parts: tuple(parts.values())])
def test_several_inputs_and_outputs(wrap, loader, tmp_path):
    keys = ["logits", "price"] if isinstance(wrap, type) else [0, 1]
    x, y = (
        ({"ids": IDS, "numbers": X}, {"logits": CLASSES, "price": PRICES}) if keys[0] else ((X, IDS), (CLASSES, PRICES))
    )
    stacked = [StackDataset(**part) if keys[0] else StackDataset(*part) for part in (x, y)]
    data = DataLoader(StackDataset(*stacked), 89) if loader else Batches(x, y, 89)
    for epochs in (1, 3):
        history = train_model(model := TwoHeads(wrap), data, data, epochs=epochs, checkpoint=tmp_path / "run.pt")
    found, figures = qnets.predict(model, x), qnets.evaluate(model, data)
    assert figures == pytest.approx({name: values[-1] for name, values in history.test_metrics.items()}, rel=1e-4)
    assert figures[f"{keys[0]} accuracy"] == pytest.approx((found[keys[0]] == CLASSES).float().mean().item())
    assert figures[f"{keys[1]} r2"] == pytest.approx(r2(found[keys[1]], PRICES), abs=1e-4)


def test_one_target_goes_with_the_logits_or_must_be_placed():
    data, plain = Batches((X, IDS), CLASSES), TwoHeads(lambda **parts: tuple(parts.values()))
    assert train_model(TwoHeads(dict), data).train_acc
    with pytest.raises(ValueError, match=r"\(y,\)"):
        train_model(plain, data)
    assert train_model(plain, Batches((X, IDS), (CLASSES,))).train_acc
    assert train_model(plain, data, loss=lambda z, y: functional.cross_entropy(z[0], y)).headline == "loss"
    torch.testing.assert_close(qnets.predict(plain, (X, IDS)), plain(X, IDS))


def test_a_transformer_trains_on_tokens():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=5, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    model, x = transformers.GPT2LMHeadModel(config), {"input_ids": IDS, "attention_mask": torch.ones_like(IDS)}
    assert train_model(model, Batches(x, IDS, 16), epochs=8).train_acc[-1] > 0.9
    assert torch.equal(qnets.predict(model, x), model(**x).logits.argmax(2))


@pytest.mark.parametrize("y", [X[:, :2], X[:, :2] > 0])
def test_a_student_follows_its_teacher_in_any_task(y):
    teacher, student = nn.Linear(6, 2), nn.Linear(6, 2)
    train_model(student, Batches(X, y, 8), epochs=20, optimizer=ADAM, teacher=qnets.Teacher(teacher, weight=1))
    torch.testing.assert_close(student(X), teacher(X), rtol=0, atol=0.1)


def test_rows_sorted_by_class_are_shuffled_unless_the_user_says_not_to():
    for shuffle in (None, False):
        seen, data = [], Batches(X, CLASSES.sort().values, 90, shuffle=shuffle)
        train_model(nn.Linear(6, 3), data, loss=lambda z, y, seen=seen: seen.append(y) or z.sum() * 0, epochs=1)
        assert torch.equal(seen[1], data.y) == (shuffle is False)
        assert torch.equal(next(iter(data))[1], data.y)


def overfitting(stop=None, **options):
    """The test labels are noise, so their loss soon rises."""

    def interrupt(history):
        if history.epochs == stop:
            raise KeyboardInterrupt

    torch.manual_seed(0)
    model = nn.Sequential(QuantDense(6, 32), QuantDense(32, 3, output_quantizer=None))
    test = Batches(X, CLASSES.where(X[:, 5] > 0, CLASSES.roll(1)))
    options = {"epochs": 60, "patience": 3, "seed": 0, "callback": interrupt} | options
    return model, test, train_model(model, Batches(X, CLASSES, 16), test, **options)


def test_patience_leaves_the_best_epochs_weights_settled():
    model, test, history = overfitting()
    assert 1 < history.best_epoch == history.epochs - 3 < 50
    assert history.test_losses[history.best_epoch] == min(history.test_losses)
    assert functional.cross_entropy(model(test.x), test.y).item() == pytest.approx(min(history.test_losses))
    torch.testing.assert_close(model[0].norm.running_mean, (X @ model[0].quantized_weight().T).mean(0))


def test_patience_resumes(tmp_path, capsys):
    expected, _, whole = overfitting()
    overfitting(stop=whole.epochs - 1, checkpoint=tmp_path / "run.pt")
    for news in ("Resuming", "ran out of patience"):
        model, _, history = overfitting(checkpoint=tmp_path / "run.pt")
        torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
        assert (history.test_losses, history.best_epoch) == (whole.test_losses, whole.best_epoch)
        assert news in capsys.readouterr().err
    assert overfitting(checkpoint=tmp_path / "run.pt", patience=5)[2].epochs >= whole.epochs + 2
    for other in ({"patience": None}, {"metrics": {"spread": lambda z, _: z.std()}}):
        with pytest.raises(ValueError, match="checkpoint of another"):
            overfitting(checkpoint=tmp_path / "run.pt", **other)


def test_the_comparison_the_plots_the_history_and_the_bar_follow_a_regression(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    models = {str(kind): qnets.models.tabular(X, PRICES, quantized=kind, hidden=16) for kind in (False, True)}
    data = Batches(X, PRICES, 32).split()
    comparison = qnets.compare(models, *data, epochs=3, patience=1, metrics={"mae": nn.L1Loss()})
    result, history = comparison["True"], comparison["True"].history
    assert result.accuracy is None
    assert result.packed
    assert result.figures["mae"] == pytest.approx(history.test_metrics["mae"][history.best_epoch], rel=1e-4)
    shown = str(comparison) + capsys.readouterr().err
    assert shown.count("test r2") > 1
    assert "accuracy" not in shown
    assert list(comparison.plot().axes[1].lines[1].get_ydata()) == history.test_metrics["r2"]
    with pytest.raises(ValueError, match="no 'accuracy'"):
        qnets.plots.accuracy_curves(history)
    history.save(tmp_path / "run.csv")
    history.save(tmp_path / "run.json")
    assert "test rmse" in (tmp_path / "run.csv").read_text()
    assert qnets.History(**json.loads((tmp_path / "run.json").read_text())) == history


def test_compare_takes_several_inputs_and_outputs():
    model = qnets.quantize(TwoHeads(dict), include=["linear"])
    data = Batches((X, IDS), {"logits": CLASSES, "price": PRICES})
    assert "test price r2" in str(qnets.compare({"two": model}, data, data, epochs=1))


def test_a_packed_model_knows_which_of_its_outputs_are_probabilities():
    class Heads(nn.Linear):
        def forward(self, x):
            z = nn.functional.linear(x, self.weight)
            return {"first": z, "second": z.sigmoid(), "third": -z}

    model, tasks = Heads(6, 2), dict.fromkeys(["first", "second", "third"], "labels")
    found, z = qnets.predict(qnets.freeze(model, X), X, task=tasks), model(X)["first"]
    assert [part.tolist() for part in found.values()] == [part.long().tolist() for part in (z > 0, z > 0, z < 0)]
