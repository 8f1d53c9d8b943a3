"""Looking at a model without changing it."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn


def device_of(model: Any) -> torch.device:
    """Where a model's tensors are. Packed models are on the CPU."""
    tensors = itertools.chain(model.parameters(), model.buffers()) if isinstance(model, nn.Module) else ()
    return next((tensor.device for tensor in tensors), torch.device("cpu"))


@contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """Evaluation mode, with no gradients and no autocast (which rounds integer sums). Each module's mode comes back."""
    modes = {module: module.training for module in model.modules()} if isinstance(model, nn.Module) else {}
    kind = device_of(model).type
    try:
        if modes:
            model.eval()
        with torch.no_grad(), torch.autocast(kind if torch.amp.is_autocast_available(kind) else "cpu", enabled=False):
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def check_finite(model: nn.Module) -> None:
    """Names the first weight or statistic that holds NaN or an infinity, which a sign would hide."""
    for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
        if tensor.is_floating_point() and not tensor.detach().sum(dtype=torch.float32).isfinite():
            raise FloatingPointError(f"{name} is not finite: it holds NaN or an infinity")


def check_module(model: Any) -> None:
    """Catches swapped arguments."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch module as the model, got a {type(model).__name__}")
