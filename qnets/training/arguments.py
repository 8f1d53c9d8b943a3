"""Checking and completing what `train_model` is given."""

from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from qnets.layers import QuantLayer
from qnets.layers.inspection import check_module
from qnets.optim import default_optimizer


def check_arguments(model: Any, train: Any, test: Any, epochs: Any, schedule_by: Any, train_rows: Any) -> None:
    """Names a mistake before any work is done."""
    check_module(model)
    for name, data in ("train", train), ("test", () if test is None else test):
        if isinstance(data, Iterator):
            raise TypeError(
                f"{name} is a one-shot iterator, but each epoch reads it again; pass list({name}) or a loader"
            )
        if not hasattr(data, "__iter__"):
            raise TypeError(
                f"{name} must be an iterable of (x, y) batches, such as a DataLoader, got {type(data).__name__}"
            )
    if not (isinstance(epochs, int) and epochs >= 0):
        raise ValueError(f"epochs must be a whole number from 0 up, got {epochs!r}")
    if schedule_by not in (None, "epoch", "batch"):
        raise ValueError(f'schedule_by must be "epoch" or "batch", got {schedule_by!r}')
    if train_rows is not None and train_rows < 1:
        raise ValueError(f"train_rows must be positive, or None for all, got {train_rows!r}")
    for name, layer in model.named_modules():
        if isinstance(layer, QuantLayer) and layer.weight.element_size() < 4:
            raise TypeError(
                f"layer {name!r} has {layer.weight.dtype} weights, in which small steps vanish; use model.float()"
            )


def optimizer_and_scheduler(
    model: nn.Module, optimizer: Any, scheduler: Any, steps: int
) -> tuple[Optimizer, LRScheduler | None]:
    """Makes whichever was given as a function, and checks that they belong to each other and to the model."""
    if optimizer is None:
        optimizer = default_optimizer(model, steps)
    elif not isinstance(optimizer, Optimizer):
        optimizer = optimizer(model.parameters())
    elif set(model.parameters()).isdisjoint(p for group in optimizer.param_groups for p in group["params"]):
        raise ValueError("the optimizer holds none of this model's parameters; was it made for another model?")
    elif optimizer.state:
        optimizer.load_state_dict(optimizer.state_dict())  # which moves its state to its parameters' device
    if scheduler is not None and not isinstance(scheduler, LRScheduler):
        scheduler = scheduler(optimizer)
    if scheduler is not None and scheduler.optimizer is not optimizer:
        raise ValueError("the scheduler belongs to another optimizer; pass that one as optimizer=")
    return optimizer, scheduler
