"""Measuring a model, torch or packed, without changing it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from qnets.checks import whole_number
from qnets.layers.inspection import check_finite, device_of, evaluating
from qnets.tensors import as_input, as_tensor
from qnets.training.devices import best_layout, send
from qnets.training.feeding import Data, batches
from qnets.training.meter import Loss, Meter, check_logits, hides_bad_input
from qnets.training.ranks import ALONE, Ranks


def accuracy(model: Any, data: Data) -> float:
    """The share of rows, from 0 to 1, whose largest logit is at the label. It takes packed models too.

    The model runs where it is, in evaluation mode and without autocast, and is left as it was.
    """
    _check_model(model)
    return evaluate(model, data, cross_entropy, "the data")[1]


def predict(model: Any, x: Any, *, batch_size: int = 256) -> Tensor:
    """The predicted class (N,) of each row of `x`, on the CPU. The model runs as in `accuracy`."""
    _check_model(model)
    device, classes, checks_input = device_of(model), [], hides_bad_input(model)
    with evaluating(model):
        for part in map(as_input, as_tensor(x).split(whole_number("batch_size", batch_size))):
            if checks_input and not part.sum(dtype=torch.float32).isfinite():
                raise ValueError("x has non-finite inputs (NaN or infinity), which a quantizer would hide")
            logits = model(send(part, device))
            check_logits(logits, len(part))
            classes.append(logits.argmax(1).cpu())
    return torch.cat(classes)


def _check_model(model: Any) -> None:
    if not callable(model):
        raise TypeError(f"expected a model and then data, but the model is a {type(model).__name__}")
    if isinstance(model, torch.nn.Module):
        check_finite(model)


def evaluate(model: Any, data: Data, loss: Loss, place: str, ranks: Ranks = ALONE) -> tuple[float, float, int]:
    """(mean loss, accuracy, rows). Each rank takes a share of each batch."""
    meter = Meter(model, loss, device_of(model), place)
    with evaluating(model):
        for x, y in _arranged(model, data):
            if len(x := ranks.share(x)):
                meter.add(x, model(x), ranks.share(y))
    return meter.read(ranks)


def _arranged(model: Any, data: Data) -> Iterator[tuple[Tensor, Tensor]]:
    arrange = None
    for x, y in batches(data, device_of(model)):
        arrange = arrange or best_layout(model, x)
        yield arrange(x), y


def settle_batchnorms(model: torch.nn.Module, data: Data) -> None:
    """Replaces each batchnorm's running averages, which trail weights that flip, with the final weights' own."""
    norms = [module for module in model.modules() if isinstance(module, torch.nn.modules.batchnorm._BatchNorm)]
    momenta = [norm.momentum for norm in norms]
    rows = 0
    try:
        with evaluating(model):
            for x, _ in _arranged(model, data) if norms else ():
                if len(x) > 1:
                    rows += len(x)
                    for norm in norms:
                        norm.training, norm.momentum = True, len(x) / rows  # a mean in which each row counts once
                    model(x)
    finally:
        for norm, momentum in zip(norms, momenta, strict=True):
            norm.momentum = momentum
