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
from qnets.freezing import freeze
from qnets.layers.base import quantized_layers
from qnets.layers.inspection import as_taken, device_of, evaluating
from qnets.layers.targets import known_task, noted
from qnets.models import summary
from qnets.tensors import Tensors, called, count_rows
from qnets.timing import take_turns
from qnets.training import History, evaluate, train_model
from qnets.training.arguments import check_arguments
from qnets.training.feeding import Data, batches
from qnets.training.history import shown
from qnets.training.meter import Meter
from qnets.training.metrics import Evaluator
from qnets.training.ranks import whole
from qnets.training.recognizing import find_tasks

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CPU = torch.device("cpu")


@dataclass
class Result:
    """One model's row.

    Attributes:
        history: Its run.
        figures: The task's and the user's metrics for the weights that the run left: on the test data, or on the
            training data if there is none.
        nbytes: The size of its weights.
        packed: Its frozen form, if it has quantized weights. The other figures are then this form's.
        rate: Examples a second on the comparison's device, on the first batch.
        note: Why a quantized model could not be frozen.
    """

    history: History
    figures: dict[str, float]
    nbytes: int
    packed: PackedModel | None = None
    rate: float = 0.0
    note: str = ""

    @property
    def accuracy(self) -> float | None:
        return self.figures.get("accuracy")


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
        """The curves of the task's headline, train above test, also written to `path` if there is one."""
        from qnets import plots  # here, so that training does not wait for matplotlib

        figure = plots.metric_curves(self.histories, title=title)
        if path is not None:
            plots.save(figure, path)
        return figure

    def __repr__(self) -> str:
        split = "test" if all(history.test_losses for history in self.histories.values()) else "train"
        speed = "GPU inference" if self.device.type == "cuda" else "CPU inference"
        measured = list(dict.fromkeys(name for result in self.results.values() for name in result.figures))
        headers = [
            "model",
            "epochs",
            *(f"{split} {name}" for name in measured),
            "weight bytes",
            "training",
            speed,
            "run by",
        ]
        rows = [
            [
                name,
                str(result.history.epochs),
                *(shown(each, result.figures[each]) if each in result.figures else "" for each in measured),
                f"{result.nbytes:,}",
                f"{sum(result.history.times):.1f} s",
                f"{result.rate:,.0f} /s",
                "qnets, packed" if result.packed else "PyTorch",
            ]
            for name, result in self.results.items()
        ]
        alignment = ["left", *["right"] * (4 + len(measured)), "left"] if rows else None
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
        tasks = find_tasks(model, whole(train), options.get("loss"), options.get("task"))
        Evaluator(model, Meter(model, tasks))(itertools.islice(train, 1), "the data")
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
    trained = {name: models[name] for name in histories}
    return _measure(trained, histories, whole(train if test is None else test), options.get("metrics"))


def _measure(models: Mapping[str, nn.Module], histories: Mapping[str, History], data: Data, metrics: Any) -> Comparison:
    """The comparison of models that are already trained."""
    device = next((device for device in map(device_of, models.values()) if device.type == "cuda"), CPU)
    first, _ = next(batches(data, device))
    comparison, calls = Comparison(device=device), {}
    for name, model in models.items():
        history, copied = histories[name], copy.deepcopy(model).to(device).eval()
        x = as_taken(copied, first)
        curves = history.curves("test") or history.curves("train")
        figures = {each: values[history.best_epoch or -1] for each, values in curves.items()}
        if len(figures) > 1:
            del figures["loss"]
        result = Result(history, figures, round(summary(model, x).nbytes))
        if quantized_layers(model):
            try:
                result.packed = freeze(model, x, classes=_class_names(copied, x, data))
                result.nbytes = result.packed.nbytes
            except (ValueError, TypeError) as error:  # for its layers, or its kind of input
                result.note = str(error)
        if result.packed and history.test_losses:
            as_trained = {"task": known_task(model), "ignore_index": noted(model, "ignore_index")}
            figures |= evaluate(result.packed, batches(data, device), metrics=metrics, **as_trained)
        comparison.results[name] = result
        calls[name] = functools.partial(called, result.packed or copied, x)
    wait = functools.partial(torch.get_device_module(device).synchronize, device)
    with torch.inference_mode():
        for name, seconds in take_turns(calls, wait=wait).items():
            comparison[name].rate = count_rows(first) / statistics.median(seconds)
    return comparison


def _class_names(model: nn.Module, x: Tensors, data: Data) -> Any:
    """The data's class names, if the model has an output for each, or one for two."""
    if (names := getattr(data, "classes", None)) is None:
        return None
    with evaluating(model):
        outputs = called(model, x)
    shape = outputs.shape[1:] if isinstance(outputs, torch.Tensor) else torch.Size([0])
    return names if len(names) == (2 if shape.numel() == 1 else shape[0]) else None
