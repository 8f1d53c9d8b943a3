"""Training several models alike, and setting the results side by side."""

import copy
import functools
import itertools
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from tabulate import tabulate
from torch import nn

from qnets.engine import PackedModel
from qnets.files import StrPath
from qnets.freezing import FreezeError, freeze
from qnets.layers.base import quantized_layers
from qnets.layers.inspection import device_of, evaluating
from qnets.models import summary
from qnets.timing import take_turns
from qnets.training import History, accuracy, train_model
from qnets.training.arguments import check_arguments
from qnets.training.feeding import Data, batches
from qnets.training.ranks import whole

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CPU = torch.device("cpu")


@dataclass
class Result:
    """One model's row.

    Attributes:
        history: Its run.
        accuracy: On the test data at the last epoch, or on the training data if there is none.
        nbytes: The size of its weights.
        packed: Its frozen form, if it has quantized weights. The other figures are then this form's.
        rate: Examples a second on the comparison's device, on the first batch.
        note: Why a quantized model could not be frozen.
    """

    history: History
    accuracy: float
    nbytes: int
    packed: PackedModel | None = None
    rate: float = 0.0
    note: str = ""


@dataclass
class Comparison:
    """A `Result` for each model, by name. It prints as a table.

    Attributes:
        device: Where the rates were measured: on the CUDA device that trained, or else on the CPU.
    """

    results: dict[str, Result] = field(default_factory=dict)
    device: torch.device = CPU

    def __getitem__(self, name: str) -> Result:
        return self.results[name]

    @property
    def histories(self) -> dict[str, History]:
        return {name: result.history for name, result in self.results.items()}

    def plot(self, path: StrPath | None = None, title: str = "") -> "Figure":
        """The accuracy curves, train above test, also written to `path` if there is one."""
        from qnets import plots  # here, so that training does not wait for matplotlib

        figure = plots.accuracy_curves(self.histories, title)
        if path is not None:
            plots.save(figure, path)
        return figure

    def __repr__(self) -> str:
        split = "test" if all(history.test_acc for history in self.histories.values()) else "train"
        speed = "GPU inference" if self.device.type == "cuda" else "CPU inference"
        headers = ["model", "epochs", f"{split} accuracy", "weight bytes", "training", speed, "run by"]
        rows = [
            [
                name,
                str(result.history.epochs),
                f"{result.accuracy:.2%}",
                f"{result.nbytes:,}",
                f"{sum(result.history.times):.1f} s",
                f"{result.rate:,.0f} /s",
                "qnets, packed" if result.packed else "PyTorch",
            ]
            for name, result in self.results.items()
        ]
        alignment = ["left", *["right"] * 5, "left"] if rows else None
        notes = [f"{name}: {result.note}" for name, result in self.results.items() if result.note]
        return "\n".join([tabulate(rows, headers, colalign=alignment, disable_numparse=True), *notes])


def compare(
    models: Mapping[str, nn.Module], train: Data, test: Data | None = None, *, epochs: int = 15, **options: Any
) -> Comparison:
    """Trains each model in place on the same batches, freezes those that are quantized, and measures them all.

    `options` go to `train_model`. Give an optimizer or a scheduler as a function that makes one, such as
    `optimizer=AdaBelief`. A `checkpoint` path gets each model's number added. After Ctrl-C, no further model starts.
    """
    if not (isinstance(models, Mapping) and models):
        raise TypeError('expected the models by name, as in {"float": a, "binary": b}')
    if len(models) > 1 and isinstance(options.get("optimizer"), torch.optim.Optimizer):
        raise TypeError("one optimizer cannot serve several models; pass a function from parameters to an optimizer")
    if len(set(map(id, models.values()))) < len(models):
        raise ValueError("one model stands under two names, and would be trained twice; pass a copy.deepcopy of it")
    if options.get("seed") is None:
        options["seed"] = int(torch.randint(2**31, ()))
    for model in models.values():  # so that a mistake in the last does not wait for the training of the first
        check_arguments(model, train, test, epochs)
        accuracy(model, itertools.islice(train, 1))
    histories: dict[str, History] = {}
    for number, (name, model) in enumerate(models.items()):
        own = dict(options)
        if path := options.get("checkpoint"):
            own["checkpoint"] = Path(path).with_stem(f"{Path(path).stem}-{number}")
        history = train_model(model, train, test, epochs=epochs, **own)
        if history.times:
            histories[name] = history
        if history.interrupted:
            break
    return _measure({name: models[name] for name in histories}, histories, whole(train if test is None else test))


def _measure(models: Mapping[str, nn.Module], histories: Mapping[str, History], data: Data) -> Comparison:
    """The comparison of models that are already trained."""
    device = next((device for device in map(device_of, models.values()) if device.type == "cuda"), CPU)
    x, _ = next(batches(data, device))
    comparison, calls = Comparison(device=device), {}
    for name, model in models.items():
        history = histories[name]
        result = Result(history, (history.test_acc or history.train_acc)[-1], round(summary(model, x).nbytes))
        if quantized_layers(model):
            try:
                result.packed = freeze(model, x, classes=_class_names(model, x, data))
                result.nbytes = result.packed.nbytes
                if history.test_acc:
                    result.accuracy = accuracy(result.packed, batches(data, device))
            except FreezeError as error:
                result.note = str(error)
        comparison.results[name] = result
        calls[name] = functools.partial(result.packed or copy.deepcopy(model).to(device).eval(), x)
    wait = functools.partial(torch.get_device_module(device).synchronize, device)
    with torch.inference_mode():
        for name, seconds in take_turns(calls, wait=wait).items():
            comparison[name].rate = len(x) / statistics.median(seconds)
    return comparison


def _class_names(model: nn.Module, x: torch.Tensor, data: Data) -> Any:
    """The data's class names, if the model has an output for each."""
    names = getattr(data, "classes", None)
    with evaluating(model):
        return names if names is not None and len(names) == model(x[:1].to(device_of(model))).shape[1] else None
