"""Running loss and accuracy, with the checks that each batch needs."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from qnets.layers import FeatureQuantizer
from qnets.training.ranks import ALONE, Ranks

Loss = Callable[[Tensor, Tensor], Tensor]
BATCHES_AT_ONCE = 16


def hides_bad_input(model: Any) -> bool:
    """Whether NaN must be looked for. A packed model checks its own input, and to a FeatureQuantizer it is missing."""
    return isinstance(model, nn.Module) and not any(isinstance(part, FeatureQuantizer) for part in model.modules())


def check_logits(logits: Any, rows: int) -> None:
    if not isinstance(logits, Tensor) or logits.ndim != 2 or len(logits) != rows or logits.shape[1] < 2:
        found = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise ValueError(f"expected the model to return logits shaped ({rows}, classes), two or more, got {found}")


class Meter:
    """Totals stay on the device until `read`, so that an accelerator never waits for the host within an epoch."""

    def __init__(self, model: Any, loss: Loss, device: torch.device, place: str) -> None:
        self.loss, self.place = loss, place
        self.rows = self.classes = 0
        self.counts = torch.zeros(2, dtype=torch.int64, device=device)  # correct predictions, bad labels
        self.sums = torch.zeros(2, device=device)  # of the loss, and of the inputs times zero
        self._waiting: list[tuple[Tensor, ...]] = []
        self.checks_input = hides_bad_input(model)

    def add(self, x: Tensor, logits: Tensor, y: Tensor) -> Tensor:
        """Counts a batch and returns its mean loss."""
        check_logits(logits, len(y))
        self.classes = logits.shape[1]
        if y.ndim != 1 and y.shape != logits.shape:
            raise ValueError(f"expected labels shaped (N,), or one-hot (N, {self.classes}), got {tuple(y.shape)}")
        # A label out of range would abort a CUDA kernel.
        targets = y.long().clamp(0, self.classes - 1) if y.ndim == 1 else y.to(torch.float32, copy=True)
        loss = self.loss(logits.float(), targets)
        if loss.ndim:
            raise ValueError(f"expected the loss to return one number, got shape {tuple(loss.shape)}")
        checked = x.sum(dtype=torch.float32) if self.checks_input else self.sums[1]
        labels = y.clone()  # a loader may fill the same tensor again
        self._waiting.append((logits.detach(), labels, targets, loss.detach() * len(y), checked))
        self.rows += len(y)
        if logits.is_cpu and not (math.isfinite(loss.item() + checked.item()) and torch.equal(y, targets)):
            self.read()  # looking costs nothing here, so a bad batch is caught before it reaches the weights
        elif len(self._waiting) == BATCHES_AT_ONCE:
            self._count()
        return loss

    def _count(self) -> None:
        """Adds up the waiting batches together, since each small operation has a fixed cost."""
        if not self._waiting:
            return
        logits, ys, targets, losses, inputs = zip(*self._waiting, strict=True)
        y, labels = torch.cat(ys), torch.cat(targets)
        bad = labels != y if y.ndim == 1 else (labels < 0).any(1) | ~(labels.sum(1) > 0)
        correct = torch.cat(logits).argmax(1) == (labels if y.ndim == 1 else labels.argmax(1))
        self.counts += torch.stack([correct.sum(), bad.sum()])
        total = torch.stack(losses).sum()
        self.sums += torch.stack([total, (torch.stack(inputs) * 0).sum()])
        self._waiting.clear()

    def read(self, ranks: Ranks = ALONE) -> tuple[float, float, int]:
        """(mean loss, accuracy, rows) over all ranks so far, or an error for what was wrong in them."""
        self._count()
        correct, bad_labels = ranks.total(self.counts).tolist()
        loss, bad_inputs = ranks.total(self.sums).tolist()
        rows = int(ranks.total(self.counts.new_tensor(self.rows)))
        if not rows:
            raise ValueError(f"{self.place} is empty: it gave no batches")
        if bad_labels:
            raise ValueError(
                f"{self.place} has labels out of range: the model has {self.classes} outputs, "
                f"so each must be a whole number from 0 to {self.classes - 1}, or a one-hot row"
            )
        if bad_inputs:
            raise ValueError(f"{self.place} has non-finite inputs (NaN or infinity), which a quantizer would hide")
        if not math.isfinite(loss):
            raise FloatingPointError(f"the loss is not finite ({loss}) on {self.place}; is the learning rate too high?")
        return loss / rows, correct / rows, rows
