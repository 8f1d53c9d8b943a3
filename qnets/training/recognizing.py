"""Telling the task from a model's outputs, the targets and the loss, or refusing where they leave it in doubt."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from qnets.checks import FEW, check_task
from qnets.data import Batches
from qnets.layers.inspection import evaluating
from qnets.layers.targets import denormalizes, mean_and_spread
from qnets.tensors import Tensors, called, count_rows, mapped
from qnets.training.feeding import Data, Sample, arranged
from qnets.training.losses import ignored_by, is_own, task_of
from qnets.training.outputs import Key, ends_in_a_sigmoid, output_at, tensors_among
from qnets.training.tasks import (
    BY_NAME,
    IGNORED,
    SUM_TOLERANCE,
    Classes,
    Labels,
    Regression,
    Task,
    Tokens,
    are_alike,
    shown_shape,
)

TELLING_ROWS = 1024  # of a loader's targets


def find_tasks(model: Any, data: Data, loss: Any = None, stated: Any = None) -> list[Task]:
    """A task for the targets, or for each of several. `stated` is the user's word: a name, or one for each."""
    with evaluating(model):
        if not (first := next(arranged(model, data), None)):
            raise ValueError("the data is empty: it gave no batches")
        x, y = mapped(lambda part: part[:2].clone(), first)
        outputs = called(model, x)
    tasks = []
    for key, part in tensors_among(y).items():
        name, values = _stated_for(stated, key), functools.cache(functools.partial(_targets_in, data, key))
        try:
            output = None if name == "custom" else _checked(output_at(outputs, key), x)
            if name is None and output is not None:
                is_marked = len(tensors_among(outputs)) == 1 and denormalizes(model)
                name = "regression" if is_marked else _recognized(output, part, values, loss)
        except ValueError:
            if name or not is_own(loss):
                raise
            output = None  # the user's loss knows what it is doing, and nothing is reported that would be a guess
        if output is None or name is None:
            tasks.append(Task(key))
        else:
            _check_classes(data, task := _completed(BY_NAME[name](key), output, values, loss), output)
            tasks.append(as_read_from(model, x, output, task))
    return tasks


def stated_tasks(model: Any, x: Tensors, outputs: Any, stated: Any) -> list[Task]:
    """The same with no targets to go by. Where nothing is stated, the outputs must be a classifier's."""
    tasks = []
    found = list(tensors_among(outputs))
    keys: Any = stated if isinstance(stated, Mapping) else range(len(stated)) if isinstance(stated, tuple) else [None]
    for key in [key for key in found if type(key) is type(found[0])] if stated == "custom" else keys:
        if (name := _stated_for(stated, key)) == "custom" and key not in found:  # a target such as the rows' weights
            continue
        output = _checked(output_at(outputs, key), x)
        if name is None and output.ndim > 2:
            raise ValueError(f"expected logits shaped (N, classes), got {shown_shape(output.shape)}; pass task=")
        tasks.append(as_read_from(model, x, output, BY_NAME[name or "classes"](key)))
    return tasks


def by_key(tasks: list[Task], values: list[Any]) -> Any:
    """A value for each task, laid out as the targets are."""
    if tasks[0].key is None:
        return values[0]
    if isinstance(tasks[0].key, int):
        return tuple(values)
    return {task.key: value for task, value in zip(tasks, values, strict=True)}


def as_read_from(model: Any, x: Tensors, output: Tensor, task: Task) -> Task:
    """The task, knowing whether this model's yes or no is a probability or a logit."""
    is_lone = isinstance(task, Classes) and task.positions(output).numel() == output.numel()
    is_probability = (is_lone or isinstance(task, Labels)) and ends_in_a_sigmoid(model, x, task.key)
    return dataclasses.replace(task, is_probability=is_probability)


def _stated_for(stated: Any, key: Key) -> str | None:
    if isinstance(stated, Mapping | tuple):
        if key is None:
            raise ValueError(f"the task is {stated}, for several targets; lay the targets out alike, or pass task=")
        stated = dict(enumerate(stated) if isinstance(stated, tuple) else stated).get(key)
    if stated is not None:
        check_task(stated)
    return stated


def _checked(output: Tensor, x: Tensors) -> Tensor:
    if not output.ndim or len(output) != count_rows(x):
        raise ValueError(f"expected logits shaped ({count_rows(x)}, ...), a row for each, got {tuple(output.shape)}")
    return output


def _targets_in(data: Data, key: Key) -> Tensor:
    """All that are in memory, or a loader's first. Rows of differing lengths have no columns, and are laid flat."""
    if isinstance(data, Batches):
        return tensors_among(data.y)[key].cpu().float()
    parts = [tensors_among(y)[key].to("cpu", torch.float32, copy=True) for _, y in Sample(data, TELLING_ROWS)]
    alike = [part for part in parts if part.shape[1:] == parts[0].shape[1:]]
    return torch.cat(alike).flatten() if len(alike) < len(parts) and parts[0].ndim == 2 else torch.cat(alike)


def _recognized(output: Tensor, y: Tensor, values: Callable[[], Tensor], loss: Any) -> str:
    is_lone = output.shape[1:].numel() == 1
    if are_alike(output.shape, y.shape):
        is_mask = output.ndim > 2 and output.shape[1] == 1 and task_of(loss) is None
        if is_mask and values().unique().tolist() == [IGNORED, 0, 1]:
            return "classes"  # of which some pixels do not count
        return _by_values(values(), task_of(loss), "classes" if is_lone else "labels")
    kinds = [Classes, Tokens] if output.ndim > 2 else [Classes]
    fitting = [kind.name for kind in kinds if are_alike(kind.positions(output), y.shape)]
    shapes = f"outputs {shown_shape(output.shape)} and targets {shown_shape(y.shape)}"
    if len(fitting) > 1:
        raise ValueError(f'with {shapes}, the classes may be on axis 1 or last; pass task="classes" or task="tokens"')
    if not fitting or task_of(loss) not in (None, "classes"):
        raise ValueError(f"{shapes} do not fit; expected labels, or numbers or one-hot {shown_shape(output.shape)}")
    if is_own(loss) and (values() % 1).any():
        raise ValueError("the targets are not labels")
    return fitting[0]


def _by_values(values: Tensor, of_loss: str | None, yes_or_no: str) -> str:
    """For targets that are shaped like the outputs."""
    if not values.isfinite().all():
        raise ValueError(f"the data has {Regression.complaint}")
    is_binary = bool(((values == 0) | (values == 1)).all())
    are_shares = bool(values.min() >= 0 and values.max() <= 1)
    for kind in (Classes, Tokens) if values.ndim > 1 and are_shares else ():
        sums_to_one = values.shape[kind.axis] > 1 and ((values.sum(kind.axis) - 1).abs() < SUM_TOLERANCE).all()
        if sums_to_one and (is_binary or of_loss != "regression"):  # one-hot rows are classes under any loss
            return kind.name
    if of_loss or is_binary:
        return of_loss or yes_or_no
    if are_shares:
        raise ValueError('the targets lie in [0, 1], as soft labels do; pass task="labels" or task="regression"')
    if not (values % 1).any() and len(found := values.unique()) <= FEW:
        raise ValueError(
            f"the targets are a few whole numbers, from {found[0]:.0f} to {found[-1]:.0f}. For classes, give the model "
            'an output for each; for a yes or a no, make them 0 and 1; for amounts, pass task="regression"'
        )
    return "regression"


def _completed(task: Task, output: Tensor, values: Callable[[], Tensor], loss: Any) -> Task:
    if isinstance(task, Regression):
        mean, spread = mean_and_spread(values())
        return dataclasses.replace(task, mean=mean.to(output.device), spread=spread.to(output.device))
    ignored = ignored_by(loss)
    if isinstance(task, Classes) and (output.ndim > 2 or ignored != IGNORED):  # a whole row is not padding
        return dataclasses.replace(task, ignored=ignored)
    return task


def _check_classes(data: Any, task: Task, output: Tensor) -> None:
    """Text labels are numbered among those that occur, so one that is absent would shift the others."""
    if not (isinstance(data, Batches) and data.classes and data.has_found_classes):
        return
    if len(data.classes) != (task.scores(output).shape[1] if isinstance(task, Classes) else 2):
        raise ValueError(
            f"the labels are the {len(data.classes)} classes {data.classes}, and the model's outputs are shaped "
            f"{shown_shape(output.shape)}; give Batches all of the model's classes, as classes=train.classes"
        )
