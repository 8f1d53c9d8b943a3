"""Measuring a model, torch or packed, without changing it."""

import functools
import itertools
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from qnets.checks import whole_number
from qnets.data import Batches, table_rows
from qnets.layers.inspection import check_finite, evaluating
from qnets.layers.targets import known_features, known_task, noted
from qnets.tensors import Tensors, as_input, as_tensors, called, count_rows, is_frame, leaves, mapped
from qnets.training.arguments import check_classes, check_features, check_metrics
from qnets.training.devices import best_form, device_for, sent
from qnets.training.feeding import Batch, Data, arranged, batches
from qnets.training.meter import Meter, Reading, hides_bad_input
from qnets.training.outputs import output_at
from qnets.training.ranks import ALONE, Ranks
from qnets.training.recognizing import by_key, find_tasks, stated_tasks
from qnets.training.replay import Replay
from qnets.training.tasks import IGNORED

ROWS_AHEAD = 256  # whose targets tell the task


def evaluate(
    model: Any,
    data: Data,
    *,
    metrics: Mapping[str, Any] | None = None,
    task: Any = None,
    ignore_index: int | None = None,
) -> dict[str, float]:
    """The task's figures by name, such as "accuracy", or "r2" and "rmse", and any `metrics` of your own.

    A torch model runs where it is, in evaluation mode and without autocast, and is left as it was. A packed model
    runs where the data is. `metrics` and `task` are as in `train_model`, whose task the model remembers.
    The label `ignore_index` does not count; by default it is that of the loss that trained a torch model.
    """
    _check_model(model)
    check_metrics(metrics)
    check_features(known_features(model), data)
    if isinstance(data, Batches) and data.has_found_classes:
        check_classes(noted(model, "classes"), data)
    ignore_index = noted(model, "ignore_index") if ignore_index is None else ignore_index
    ignoring = None if ignore_index in (None, IGNORED) else nn.CrossEntropyLoss(ignore_index=ignore_index)
    sample = data
    if not isinstance(data, Batches):  # it may be for one pass only
        sample = _first_batches(rest := batches(data, None))
        data = itertools.chain(sample, rest)
    meter = Meter(model, find_tasks(model, sample, ignoring, task or known_task(model)), metrics=metrics)
    reading = Evaluator(model, meter)(data, "the data")
    return reading.figures | reading.metrics


def accuracy(model: Any, data: Data) -> float:
    """The share of labels, from 0 to 1, that `predict` gets right. The model runs as in `evaluate`."""
    figures = evaluate(model, data)
    if "accuracy" not in figures:
        raise ValueError(f"this model's task has no one accuracy; qnets.evaluate gives its figures, {list(figures)}")
    return figures["accuracy"]


def predict(model: Any, x: Any, *, batch_size: int = 256, task: Any = None) -> Tensors:
    """For each row of `x`, on the CPU: its class, or its pixels' or tokens'; its labels as 0 and 1; or its numbers.

    The model runs as in `evaluate`. One that remembers no task and has no `Denormalize` is taken for a classifier.
    A data frame's columns are found by name, if the model knows its features.
    """
    _check_model(model)
    features, task = known_features(model), task or known_task(model)
    x = table_rows(x, features) if features and is_frame(x) else as_tensors(x)
    size, checks_input, tasks, found = whole_number("batch_size", batch_size), hides_bad_input(model), None, []
    arrange = None
    with evaluating(model):
        for start in range(0, max(1, count_rows(x)), size):
            part = mapped(as_input, mapped(operator.itemgetter(slice(start, start + size)), x))
            if checks_input and not all(leaf.sum(dtype=torch.float32).isfinite() for leaf in leaves(part)):
                raise ValueError("x has non-finite inputs (NaN or infinity), which a quantizer would hide")
            part = sent(part, device_for(model))
            part = (arrange := arrange or best_form(model, part))(part)
            outputs = called(model, part)
            tasks = tasks or stated_tasks(model, part, outputs, task)
            found.append(by_key(tasks, [each.predictions(output_at(outputs, each.key)).cpu() for each in tasks]))
    return mapped(lambda *pieces: torch.cat(pieces), *found)


def _first_batches(stream: Iterator[Batch]) -> list[Batch]:
    found: list[Batch] = []
    while sum(map(count_rows, found)) < ROWS_AHEAD and (batch := next(stream, None)):
        found.append(mapped(Tensor.clone, batch))  # a loader may fill the same tensors again
    return found


def _check_model(model: Any) -> None:
    if not callable(model):
        raise TypeError(f"expected a model and then data, but the model is a {type(model).__name__}")
    if isinstance(model, nn.Module):
        check_finite(model)


class Evaluator:
    """Reads a meter on some data. Each rank takes a share of each batch.

    With `replays`, which suits one that is called again and again, it replays its steps as training does.
    """

    def __init__(self, model: Any, meter: Meter, ranks: Ranks = ALONE, replays: bool = False) -> None:
        self.model, self.ranks, self.meter = model, ranks, meter
        self.replay = Replay(*[model, *meter.modules] if replays else [])
        self.replay.is_allowed = replays

    def __call__(self, data: Data, place: str) -> Reading:
        self.meter.start(place)
        with evaluating(self.model):
            for batch in arranged(self.model, data):
                if count_rows(batch := self.ranks.share(batch)):
                    x, y, outputs = self.replay.begin(self._forward, *batch)
                    count = functools.partial(self.meter.add, x, outputs, y)
                    self.replay.stage("count", count) if self.meter.is_predictable else count()
                    self.meter.add_metrics(outputs, y)
        return self.meter.read(self.ranks)

    def _forward(self, x: Tensors, y: Tensors) -> tuple[Tensors, Tensors, Any]:
        return x, y, called(self.model, x)
