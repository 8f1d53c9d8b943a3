"""Measuring a model, torch or packed, without changing it."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from qnets.checks import whole_number
from qnets.layers.inspection import check_finite, device_of, evaluating
from qnets.tensors import as_input, as_tensor
from qnets.training.devices import best_layout, send
from qnets.training.feeding import Data, batches
from qnets.training.meter import Loss, Meter, hides_bad_input
from qnets.training.ranks import ALONE, Ranks
from qnets.training.replay import Replay
from qnets.training.scores import Scores


def accuracy(model: Any, data: Data) -> float:
    """The share of rows, from 0 to 1, whose largest logit is at the label. One logit means class 1 above zero.

    A torch model runs where it is, in evaluation mode and without autocast, and is left as it was. A packed model
    runs where the data is.
    """
    _check_model(model)
    return Evaluator(model, cross_entropy)(data, "the data")[1]


def predict(model: Any, x: Any, *, batch_size: int = 256) -> Tensor:
    """The predicted class (N,) of each row of `x`, on the CPU. The model runs as in `accuracy`."""
    _check_model(model)
    device, scores, checks_input, classes = _device_for(model), Scores(model), hides_bad_input(model), []
    with evaluating(model):
        for part in map(as_input, as_tensor(x).split(whole_number("batch_size", batch_size))):
            if checks_input and not part.sum(dtype=torch.float32).isfinite():
                raise ValueError("x has non-finite inputs (NaN or infinity), which a quantizer would hide")
            part = send(part, device or part.device)
            classes.append(scores(part, model(part)).argmax(1))
    return torch.cat(classes).cpu()


def _check_model(model: Any) -> None:
    if not callable(model):
        raise TypeError(f"expected a model and then data, but the model is a {type(model).__name__}")
    if isinstance(model, nn.Module):
        check_finite(model)


def _device_for(model: Any) -> torch.device | None:
    return device_of(model) if isinstance(model, nn.Module) else None


class Evaluator:
    """Gives (mean loss, accuracy, rows) on some data. Each rank takes a share of each batch.

    With `replays`, which suits one that is called again and again, it replays its steps as training does.
    """

    def __init__(self, model: Any, loss: Loss, ranks: Ranks = ALONE, replays: bool = False) -> None:
        self.model, self.ranks, self.meter = model, ranks, Meter(model, loss, device_of(model))
        self.replay = Replay(*[model, *self.meter.modules] if replays else [])
        self.replay.is_allowed = replays

    def __call__(self, data: Data, place: str) -> tuple[float, float, int]:
        self.meter.start(place)
        with evaluating(self.model):
            for x, y in arranged(self.model, data):
                if len(x := self.ranks.share(x)):
                    x, y, outputs = self.replay.begin(self._forward, x, self.ranks.share(y))
                    count = functools.partial(self.meter.add, x, outputs, y)
                    self.replay.stage("count", count) if self.meter.is_predictable else count()
        return self.meter.read(self.ranks)

    def _forward(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Any]:
        return x, y, self.model(x)


def arranged(model: Any, data: Data) -> Iterator[tuple[Tensor, Tensor]]:
    """The batches, where the model is and in the memory order that suits it."""
    arrange = None
    for x, y in batches(data, _device_for(model)):
        arrange = arrange or best_layout(model, x)
        yield arrange(x), y
