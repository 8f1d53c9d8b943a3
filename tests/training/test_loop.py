import copy
import csv
import json

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import qnets
from qnets import QuantConv, QuantDense, accuracy
from qnets.data import Batches


def train_model(*arguments, **options):
    return qnets.train_model(*arguments, **{"epochs": 2, "device": "cpu"} | options)


def joined(blobs):
    return [torch.cat(part) for part in zip(*blobs, strict=True)]


def test_the_ternary_mlp_learns_real_digits(trained_mlp, digits):
    assert accuracy(trained_mlp, digits[1]) > 0.86


def test_the_history_begins_before_training_and_logs_stay_quiet(tiny, blobs, capsys):
    before = accuracy(tiny, blobs)
    history = train_model(tiny, blobs, blobs, epochs=40, record_flips=True)
    assert {
        len(values)
        for values in (history.train_acc, history.test_acc, history.losses, history.times, history.flips["0"])
    } == {41}
    assert history.test_acc[0] == before
    assert history.test_acc[-1] == accuracy(tiny, blobs) > 0.95
    assert history.flips["0"][0] == 0 < max(history.flips["0"])
    assert capsys.readouterr() == ("", "")


def test_a_terminal_shows_live_figures(tiny, blobs, capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    train_model(tiny, blobs)
    assert "accuracy" in capsys.readouterr().err


def test_a_seed_fixes_the_run_and_labels_may_be_one_hot(tiny, blobs):
    x, y = joined(blobs)
    runs = [
        train_model(copy.deepcopy(tiny), Batches(x, labels, 16, shuffle=True), seed=seed).losses
        for labels, seed in [(y, 1), (y, 1), (y.int()[:, None], 1), (nn.functional.one_hot(y), 1), (y, 2)]
    ]
    assert runs[0] == runs[1] == runs[2] != runs[4]
    assert runs[3] == pytest.approx(runs[0], rel=1e-4)


def test_accuracy_changes_nothing_and_ignores_batching_and_autocast(tiny, blobs):
    tiny[1].norm.eval()
    state, modes = copy.deepcopy(tiny.state_dict()), [module.training for module in tiny.modules()]
    seen = []
    tiny.register_forward_hook(lambda *call: seen.append(call[2].dtype))
    with torch.autocast("cpu", torch.bfloat16):
        assert accuracy(tiny, blobs) == accuracy(tiny, Batches(*joined(blobs), 1))
    assert set(seen) == {torch.float32}
    torch.testing.assert_close(tiny.state_dict(), state, rtol=0, atol=0)
    assert [module.training for module in tiny.modules()] == modes


def test_the_recipe_ends_with_the_models_own_statistics(tiny, blobs):
    train_model(tiny, blobs)
    sums = joined(blobs)[0] @ tiny[0].quantized_weight().T
    torch.testing.assert_close(tiny[0].norm.running_mean, sums.mean(0))


@pytest.mark.parametrize("stop_early", [False, True])
def test_statistics_settle_on_mixed_batches_of_sorted_data(tiny, blobs, stop_early):
    x, y = joined(blobs)
    data = Batches(x[y.argsort()], y.sort().values, 32, shuffle=True)
    history = train_model(tiny, data, data, epochs=3, callback=lambda so_far: stop_early)
    torch.testing.assert_close(tiny[0].norm.running_var, (x @ tiny[0].quantized_weight().T).var(0), rtol=0.1, atol=0)
    assert (history.epochs, history.test_acc[-1]) == (1 if stop_early else 3, accuracy(tiny, data))


def test_numpys_doubles_are_taken(tiny, blobs):
    x = blobs[0][0]
    assert torch.equal(qnets.predict(tiny, x.double().numpy()), qnets.predict(tiny, x))


def test_ctrl_c_keeps_the_model_and_the_history(tiny, blobs):
    calls, start = iter(range(99)), tiny[0].weight.detach().clone()

    def loss(logits, y):
        if next(calls) == 10:
            raise KeyboardInterrupt
        return nn.functional.cross_entropy(logits, y)

    history = train_model(tiny, blobs, epochs=5, loss=loss)
    assert (history.interrupted, history.epochs) == (True, 1)
    assert not torch.equal(tiny[0].weight, start)


def test_a_last_batch_of_one_row_is_trained_on(tiny, blobs):
    sizes = []
    tiny.register_forward_hook(lambda module, x, y: sizes.append(len(y)) if module.training else None)
    train_model(tiny, DataLoader(TensorDataset(*joined(blobs)), 19), epochs=1)
    assert sizes == [19, 19, 19, 19, 20]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (iter, "one-shot"),
        (lambda blobs: [], "empty"),
        (lambda blobs: [(x, y + 1) for x, y in blobs], "out of range.*0 to 2"),
        (lambda blobs: [(x, y - 100) for x, y in blobs], "out of range"),
        (lambda blobs: [(x, y + 0.5) for x, y in blobs], "whole number"),
        (lambda blobs: [(x, torch.eye(4)[y]) for x, y in blobs], r"one-hot \(N, 3\)"),
        (lambda blobs: [(x / 0, y) for x, y in blobs], "non-finite inputs"),
        (lambda blobs: [(x, y[1:]) for x, y in blobs], "one label for each row"),
        (lambda blobs: blobs[0], "Batches"),
        (lambda blobs: TensorDataset(*blobs[0]), "DataLoader"),
    ],
)
def test_bad_data_is_named(tiny, blobs, spoil, message):
    with pytest.raises((TypeError, ValueError), match=message):
        train_model(tiny, spoil(blobs))


def test_non_finite_losses_and_weights_are_named(tiny, blobs):
    start = tiny[0].weight.detach().clone()
    with pytest.raises(FloatingPointError, match=r"loss is not finite.*epoch 1"):
        train_model(tiny, blobs, loss=lambda logits, y: logits.sum() * (torch.nan if logits.requires_grad else 1))
    assert torch.equal(tiny[0].weight, start)
    tiny[0].weight.detach()[0, 0] = torch.nan
    with pytest.raises(FloatingPointError, match=r"0\.weight"):
        train_model(tiny, blobs)


def test_mismatched_parts_are_named(tiny, blobs):
    with pytest.raises(ValueError, match="another model"):
        train_model(tiny, blobs, optimizer=torch.optim.SGD(copy.deepcopy(tiny).parameters()))
    with pytest.raises(TypeError, match="torch module"):
        train_model(blobs, tiny)
    with pytest.raises(TypeError, match=r"model\.float"):
        train_model(tiny.bfloat16(), blobs)


@pytest.mark.parametrize(
    ("scheduler", "rate"),
    [
        (None, 1),
        (lambda o: torch.optim.lr_scheduler.StepLR(o, 1, 0.5), 0.25),
        (lambda o: torch.optim.lr_scheduler.CyclicLR(o, 0, 1, 12), 0.5),
        (lambda o: torch.optim.lr_scheduler.ReduceLROnPlateau(o, "max", patience=0, threshold=1e9), 0.1),
    ],
)
def test_a_users_optimizer_and_scheduler(tiny, blobs, scheduler, rate):
    optimizer = torch.optim.SGD(tiny.parameters(), 1)
    train_model(tiny, blobs, optimizer=optimizer, scheduler=scheduler)
    assert optimizer.param_groups[0]["lr"] == pytest.approx(rate)


def test_a_callback_stops_the_run_and_the_history_saves(tiny, blobs, tmp_path):
    history = train_model(tiny, blobs, epochs=9, callback=lambda so_far: so_far.epochs == 3, train_rows=32)
    assert (history.epochs, history.train_rows) == (3, 32)
    history.save(tmp_path / "run.json")
    history.save(tmp_path / "run.csv")
    assert qnets.History(**json.loads((tmp_path / "run.json").read_text())) == history
    assert [
        float(row["losses"]) for row in csv.DictReader((tmp_path / "run.csv").read_text().splitlines())
    ] == history.losses


def test_a_student_follows_its_teacher(tiny, blobs):
    teacher = nn.Linear(8, 3, bias=False)
    teacher.weight.detach().copy_(torch.eye(3, 8).roll(1, 0))  # always one class on
    train_model(tiny, blobs, epochs=15, teacher=qnets.Teacher(teacher, weight=1))
    assert accuracy(tiny, [(x, (y + 1) % 3) for x, y in blobs]) > 0.9
    assert teacher.weight.grad is None


@pytest.mark.parametrize("bfloat16", [False, True])
def test_a_forward_that_uses_view_trains(digits, bfloat16):
    class Viewing(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(QuantConv(1, 16, 3, pool=2), QuantConv(16, 16, 3, pool=2))
            self.head = QuantDense(400, 10, output_quantizer=None)

        def forward(self, x):
            return self.head(self.body(x).view(-1, 400))

    assert train_model(Viewing(), digits[0].sample(1500), bfloat16=bfloat16).train_acc[-1] > 0.6


def test_compare(digits, tmp_path):
    comparison = qnets.compare({"float": qnets.models.mlp(False), "$b$": qnets.models.mlp()}, *digits, epochs=1)
    binary = comparison["$b$"]
    assert binary.accuracy == binary.history.test_acc[-1] > 0.7
    assert (comparison["float"].nbytes, comparison["float"].packed) == (4 * 203_530, None)
    assert binary.nbytes < 4 * 203_530 / 14
    assert f"{binary.accuracy:.2%}" in str(comparison)
    figure = comparison.plot(tmp_path / "plot.png")
    assert [list(line.get_ydata()) for line in figure.axes[1].lines] == [
        h.test_acc for h in comparison.histories.values()
    ]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
