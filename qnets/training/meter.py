"""Running loss and accuracy, with the checks that each batch needs."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from qnets.layers import FeatureQuantizer
from qnets.training.ranks import ALONE, Ranks

Loss = Callable[[Tensor, Tensor], Tensor]


class Meter:
    """Totals stay on the device until `read`, so that an accelerator never waits for the host within an epoch."""

    def __init__(self, model: Any, loss: Loss, device: torch.device, place: str) -> None:
        self.loss, self.place = loss, place
        self.rows = self.classes = 0
        self.counts = torch.zeros(3, dtype=torch.int64, device=device)  # correct, bad labels, bad inputs
        self.loss_sum = torch.zeros((), device=device)
        # A packed model checks its own input, and to a FeatureQuantizer NaN means missing.
        self.checks_input = isinstance(model, nn.Module) and not any(
            isinstance(module, FeatureQuantizer) for module in model.modules()
        )

    def add(self, x: Tensor, logits: Tensor, y: Tensor) -> Tensor:
        """Counts a batch and returns its mean loss."""
        if not isinstance(logits, Tensor) or logits.ndim != 2 or len(logits) != len(y):
            found = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise ValueError(f"expected the model to return logits shaped ({len(y)}, classes), got {found}")
        self.classes = logits.shape[1]
        if y.ndim == 1:
            labels = targets = y.long().clamp(0, self.classes - 1)  # a label out of range would abort a CUDA kernel
            bad_labels = (labels != y).sum()
        elif y.shape == logits.shape:
            targets = y.float()
            labels, bad_labels = targets.argmax(1), ((targets < 0).any(1) | ~(targets.sum(1) > 0)).sum()
        else:
            raise ValueError(f"expected labels shaped (N,), or one-hot (N, {self.classes}), got {tuple(y.shape)}")
        bad_input = ~x.sum(dtype=torch.float32).isfinite() if self.checks_input else torch.zeros_like(bad_labels)
        self.counts += torch.stack([(logits.argmax(1) == labels).sum(), bad_labels, bad_input])
        loss = self.loss(logits.float(), targets) 
        if loss.ndim:
            raise ValueError(f"expected the loss to return one number, got shape {tuple(loss.shape)}")
        self.loss_sum.add_(loss.detach(), alpha=len(y))
        self.rows += len(y)
        return loss

    def read(self, ranks: Ranks = ALONE) -> tuple[float, float, int]:
        """(mean loss, accuracy, rows) over all ranks so far, or an error for what was wrong in them."""
        correct, bad_labels, bad_inputs = ranks.total(self.counts).tolist()
        rows = int(ranks.total(self.counts.new_tensor(self.rows)))
        loss = float(ranks.total(self.loss_sum))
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
