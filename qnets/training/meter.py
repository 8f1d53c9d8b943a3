"""Running loss and accuracy, with the checks that each batch needs."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from qnets.layers import FeatureQuantizer
from qnets.optim import smoothed_cross_entropy
from qnets.training.predictable import reads_values
from qnets.training.ranks import ALONE, Ranks
from qnets.training.scores import Scores

Loss = Callable[[Tensor, Tensor], Tensor]


def hides_bad_input(model: Any) -> bool:
    """Whether NaN must be looked for. A packed model checks its own input, and to a FeatureQuantizer it is missing."""
    return isinstance(model, nn.Module) and not any(isinstance(part, FeatureQuantizer) for part in model.modules())


class Meter:
    """Totals stay on the device and change in place, so that `add` can be replayed and never waits for the host.

    Attributes:
        is_predictable: Whether the loss is a stock cross-entropy. Any other function's Python may change.
        modules: The loss, if it is such a one and has settings.
    """

    def __init__(self, model: Any, loss: Loss, device: torch.device) -> None:
        self.loss, self.scores, self.checks_input = loss, Scores(model), hides_bad_input(model)
        self.modules = [loss] if type(loss) is nn.CrossEntropyLoss and not reads_values(loss) else []
        self.is_predictable = bool(self.modules) or loss in (functional.cross_entropy, smoothed_cross_entropy)
        self.place, self.classes = "", 0
        self.counts = torch.zeros(3, dtype=torch.int64, device=device)  # correct predictions, bad labels, rows
        self.sums = torch.zeros(3, dtype=torch.float32, device=device)  # weighted loss, weights, inputs times zero

    def start(self, place: str) -> None:
        """Clears the totals, for the data that errors will call `place`."""
        self.place = place
        self.counts.zero_()
        self.sums.zero_()

    def add(self, x: Tensor, outputs: Tensor, y: Tensor) -> Tensor:
        """Counts a batch and returns its mean loss."""
        scores = self.scores(x, outputs)
        self.classes, y = scores.shape[1], y[:, 0] if y.shape[1:] == (1,) else y
        if y.ndim != 1 and y.shape != scores.shape:
            raise ValueError(f"expected labels shaped (N,), or one-hot (N, {self.classes}), got {tuple(y.shape)}")
        if y.ndim == 1:
            labels = targets = y.long().clamp(0, self.classes - 1)  # a label out of range would abort a CUDA kernel
            is_bad = labels != y
        else:
            labels, targets = y.float().argmax(1), y.to(torch.float32, copy=True)
            is_bad = (targets < 0).any(1) | ~(targets.sum(1) > 0)
        if outputs.shape != scores.shape and not self.is_predictable:  # the user's loss for one output
            loss, weight = _weighed(self.loss, outputs.float(), labels.float().view(outputs.shape))
        else:
            loss, weight = _weighed(self.loss, scores, targets)
        self._count(x, scores.detach().argmax(1) == labels, is_bad, loss.detach().float(), weight)
        return loss

    def _count(self, x: Tensor, is_correct: Tensor, is_bad: Tensor, loss: Tensor, weight: Tensor | None) -> None:
        self.counts, self.sums = self.counts.to(x.device), self.sums.to(x.device)  # a packed model runs where x is
        self.counts += torch.stack([is_correct, is_bad, torch.ones_like(is_bad)]).sum(1)
        poison = x.detach().sum(dtype=torch.float32) * 0 if self.checks_input else torch.zeros_like(loss)
        if weight is None:
            self.sums.add_(torch.stack([loss, torch.ones_like(loss), poison]), alpha=len(x))
        else:
            self.sums += torch.stack([(loss * weight).where(weight > 0, 0), weight, poison])

    def check(self) -> None:
        """On a CPU, where looking costs nothing, this catches a bad batch before it reaches the weights."""
        if self.sums.is_cpu and (self.counts.tolist()[1] or not math.isfinite(sum(self.sums.tolist()))):
            self.read()

    def read(self, ranks: Ranks = ALONE) -> tuple[float, float, int]:
        """(mean loss, accuracy, rows) over all ranks so far, or an error for what was wrong in them."""
        correct, bad_labels, rows = ranks.total(self.counts).tolist()
        loss, weight, bad_inputs = ranks.total(self.sums).tolist()
        if not rows:
            raise ValueError(f"{self.place} is empty: it gave no batches")
        if bad_labels:
            raise ValueError(
                f"{self.place} has labels out of range: the model has {self.classes} classes, "
                f"so each must be a whole number from 0 to {self.classes - 1}, or a one-hot row"
            )
        if bad_inputs:
            raise ValueError(f"{self.place} has non-finite inputs (NaN or infinity), which a quantizer would hide")
        if not math.isfinite(loss):
            raise FloatingPointError(f"the loss is not finite ({loss}) on {self.place}; is the learning rate too high?")
        return loss / (weight or 1), correct / rows, rows


def _weighed(loss: Loss, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor | None]:
    """The loss, and in evaluation what it is a mean over, if that is not the number of rows."""
    if torch.is_grad_enabled():
        value, weight = loss(outputs, targets), None
    else:
        with _ClassWeights() as seen:
            value = loss(outputs, targets)
        weight = seen.total
    if value.ndim:
        raise ValueError(f"expected the loss to return one number, got shape {tuple(value.shape)}")
    return value, weight


class _ClassWeights(TorchFunctionMode):
    """torch divides a cross-entropy by the sum of its rows' class weights. This sees that call inside any function."""

    total: Tensor | None = None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function not in (functional.cross_entropy, functional.nll_loss):
            return function(*args, **kwargs)
        if args[0].shape[1:2].numel() == 1:
            raise ValueError(
                "a cross-entropy over one output means nothing; use nn.BCEWithLogitsLoss(), or two outputs"
            )
        if (
            kwargs["reduction"] == "mean"
            and args[1].ndim == 1
            and (kwargs["weight"] is not None or kwargs["ignore_index"] >= 0)
        ):
            weights = 1.0 if kwargs["weight"] is None else kwargs["weight"][args[1].clamp(min=0)]
            self.total = (weights * (args[1] != kwargs["ignore_index"])).sum(dtype=torch.float32)
        return function(*args, **kwargs)
