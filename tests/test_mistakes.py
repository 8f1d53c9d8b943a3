"""Mistakes that would otherwise give a wrong result, a late failure or an obscure one."""

import copy
import functools
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import qnets
from qnets import QuantDense, Sign, Ternary, models, optim, plots
from qnets.cli import main
from qnets.data import Batches, image_folder

X, Y = torch.eye(8).repeat(4, 1), torch.arange(32) % 3
DATA = Batches(X, Y, 16)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def net():
    return models.mlp(inputs=8, hidden=8, classes=3)


def train(**options):
    return qnets.train_model(net(), DATA, **{"epochs": 1} | options)


def packed():
    return qnets.freeze(net(), X)


def spoilt():
    model = net()
    model[2].weight.data[0, 0] = torch.nan
    return model


def folder(*paths):
    for path in map(Path, paths):
        (path.parent if path.suffix else path).mkdir(parents=True, exist_ok=True)
        if path.suffix:
            Image.new("L", (4, 4)).save(path)
    return "."


MISTAKES = {
    "non-finite inputs": lambda: qnets.predict(net(), X * torch.nan),
    "2.weight is not finite": lambda: qnets.accuracy(spoilt(), DATA),
    "logits shaped": lambda: qnets.predict(nn.Linear(8, 3), X[None]),
    "a model and then data": lambda: qnets.predict(X, net()),
    "got Batches": lambda: qnets.summary(net(), DATA),
    "may or may not be pixels": lambda: Batches(X.byte(), Y),
    "rows must be": lambda: DATA.sample(-5),
    "every weight .* to 0": lambda: QuantDense(4, 4, weight_quantizer=Ternary(1.0)),
    "every weight .* to 1": lambda: QuantDense(4, 4, weight_quantizer=Sign(), weight_lims=(0, 1)),
    "rest of its batch": lambda: QuantDense(4, 4, input_quantizer=qnets.AbsMean()),
    "ratio must be": lambda: qnets.AdaptiveTernary(float("nan")),
    "give sizes by name": lambda: models.mlp(128),
    "take a number of channels": lambda: models.resnet(activation=nn.LeakyReLU),
    "depth must be": lambda: models.resnet(depth=-1),
    "a depth for each": lambda: models.resnet(depth=(1, 2)),
    "chosen by name": lambda: qnets.quantize(models.mlp(False), include=[1]),
    "Bop.for_model": lambda: train(optimizer=optim.Bop),
    "another model": lambda: train(optimizer=lambda _: torch.optim.Adam(net().parameters())),
    "optimizer must be": lambda: train(optimizer="adam"),
    "scheduler must be": lambda: train(scheduler="cosine"),
    "loss must be": lambda: train(loss=nn.CrossEntropyLoss),
    "callback must be": lambda: train(callback=[print]),
    "got a PackedModel": lambda: train(teacher=packed()),
    "the run takes 2": lambda: train(scheduler=lambda made: torch.optim.lr_scheduler.OneCycleLR(made, 0.1, 1)),
    "lr ≥ 0": lambda: optim.Muon(net().parameters(), -0.1),
    "no optimizer": lambda: optim.Muon.with_adam(net().parameters()).add_param_group({"params": []}),
    "differ in meaning": lambda: qnets.train_model(net(), *(Batches(X, Y, classes=list(c)) for c in ("abc", "cba"))),
    "trained twice": lambda: qnets.compare(dict.fromkeys("ab", net()), DATA),
    "order of their labels": lambda: qnets.freeze(net(), X, classes={"b": 1, "a": 0, "c": 2}),
    "batch_size must be": lambda: qnets.export.to_qonnx(packed(), "net.onnx", batch_size=0),
    "is a folder": lambda: qnets.export.to_c(packed(), "."),
    "class indices": lambda: plots.confusion_matrix([0, 1], [0.1, 0.9]),
    "dictionary of them": lambda: plots.loss_curves([train()]),
    "the one class": lambda: image_folder(folder("pets/a/1.png", "pets/b/1.png")),
    "class folder c": lambda: image_folder(folder("a/1.png", "b/1.png", "c")),
    "held-out one": lambda: image_folder(folder("train/a/1.png", "train/b/1.png", "testing/a/1.png")),
    "a subfolder for each class": lambda: image_folder(folder("train/1.png", "test/1.png")),
    "size must be": lambda: image_folder(folder("a/1.png", "b/1.png"), size=4.0),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises((ValueError, TypeError, OSError, FloatingPointError), match=message):
        MISTAKES[message]()


def test_numpys_numbers_and_views_are_taken():
    model = nn.Sequential(QuantDense(np.int64(8), 3, weight_quantizer=Ternary(np.float32(0.1), np.float32(1))))
    for _ in range(2):
        history = qnets.train_model(model, Batches(X, Y, np.int64(8)), epochs=np.int64(1), checkpoint="run.pt")
    assert history.epochs == 1
    assert torch.equal(qnets.predict(model, X.numpy()[::-1]), qnets.predict(model, X.flip(0)))


def test_bytes_stand_for_pixels():
    model, pixels = nn.Linear(8, 30), torch.randint(256, (50, 8), dtype=torch.uint8)
    assert torch.equal(qnets.predict(model, pixels), model(pixels / 255).argmax(1))


@pytest.mark.parametrize("change", [{"train": Batches(X, Y, 4)}, {"test": DATA}, {"record_flips": True}])
def test_a_resumed_run_must_be_the_same_run(change):
    run = functools.partial(qnets.train_model, net(), train=DATA, checkpoint="run.pt")
    run(epochs=1)
    with pytest.raises(ValueError, match="checkpoint of another"):
        run(epochs=2, **change)


def test_compare_checks_every_model_before_it_trains_one():
    first = net()
    before = copy.deepcopy(first.state_dict())
    with pytest.raises(ValueError, match="labels out of range"):
        qnets.compare({"first": first, "second": nn.Linear(8, 2)}, DATA)
    torch.testing.assert_close(first.state_dict(), before)


def test_files_that_were_not_named_as_outputs_are_kept(capsys):
    Path("mine.h").write_text("mine")
    qnets.freeze(models.mlp(inputs=16), torch.rand(1, 1, 4, 4)).save("net.qnet")
    assert main(["export", "net.qnet", "--to", "c", "-o", "mine.c"]) == 1
    assert main(["predict", "net.qnet", folder("a/1.png"), "-o", "a/1.png"]) == 1
    assert Path("mine.h").read_text() == "mine"
    assert Image.open("a/1.png").size == (4, 4)
    for _ in range(2):
        assert main(["export", "net.qnet", "--to", "c", "-o", "other.c"]) == 0


@pytest.mark.parametrize("name", ["net.qnet", "net.onnx", "net.c", "plot.png", "run.json", "run.pt"])
def test_a_full_disk_is_named_and_harms_nothing(name):
    resource, model, history = pytest.importorskip("resource"), packed(), train()
    write = {
        "net.qnet": model.save,
        "net.onnx": functools.partial(qnets.export.to_onnx, model),
        "net.c": functools.partial(qnets.export.to_c, model),
        "plot.png": functools.partial(plots.save, plots.loss_curves(history)),
        "run.json": history.save,
        "run.pt": lambda path: train(checkpoint=path),
    }[name]
    write(name)
    before, limits = {path: path.read_bytes() for path in Path().iterdir()}, resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(OSError, match=f"cannot write {name}"):
            write(name)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
