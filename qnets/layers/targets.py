"""What a model's outputs stand for: the targets' units, and what it was trained on."""

from typing import Any

import torch
from torch import Tensor, nn

from qnets.tensors import as_tensor

_NOTE = "_qnets_training"  # an attribute, so that it follows copies and leaves the state dict alone


class Denormalize(nn.Module):
    """A last layer that answers in the targets' units: y = x·std + mean. It marks the model as a regression.

    Args:
        targets: The training targets. Rows (N, C) give each column its own mean and standard deviation, and any other
            shape gives one of each.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, targets: Any) -> None:
        super().__init__()
        targets = as_tensor(targets).detach()
        if not targets.numel() or not targets.isfinite().all():
            raise ValueError("targets must have at least one row, and no NaN or infinity")
        mean, std = mean_and_spread(targets)
        self.register_buffer("mean", mean.to(torch.get_default_device()))
        self.register_buffer("std", std.to(torch.get_default_device()))

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(x, Tensor) and len(self.mean) not in (1, x.shape[-1]):  # `freeze` traces it with no tensor
            raise ValueError(f"Denormalize has {len(self.mean)} targets a row, and got the shape {tuple(x.shape)}")
        return x * self.std + self.mean


def mean_and_spread(targets: Tensor) -> tuple[Tensor, Tensor]:
    """Of each column of rows (N, C), or else of all. Where nothing varies, the spread is 1."""
    columns = targets.cpu().double().reshape(-1, targets.shape[1] if targets.ndim == 2 else 1)
    std, mean = torch.std_mean(columns, 0, correction=0)
    return mean.float(), std.where(std > 0, 1).float()


def note_training(model: nn.Module, task: Any, features: Any) -> None:
    setattr(model, _NOTE, {"task": task, "features": features})


def known_task(model: Any) -> Any:
    """The task that a model was trained or frozen for, or that a `Denormalize` shows; else None."""
    return _noted(model, "task") or ("regression" if denormalizes(model) else None)


def known_features(model: Any) -> Any:
    """The names of the columns that a model was trained or frozen on; else None."""
    return _noted(model, "features")


def _noted(model: Any, name: str) -> Any:
    if isinstance(model, nn.Module):
        return getattr(model, _NOTE, {}).get(name)
    return getattr(getattr(model, "graph", None), name, None) or None


def denormalizes(model: Any) -> bool:
    return isinstance(model, nn.Module) and any(isinstance(part, Denormalize) for part in model.modules())
