"""Looking at a model without changing it."""

import copy
import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from qnets.precision import full_float32
from qnets.tensors import Tensors


def device_of(model: Any) -> torch.device:
    """Where a model's tensors are. Packed models are on the CPU."""
    tensors = itertools.chain(model.parameters(), model.buffers()) if isinstance(model, nn.Module) else ()
    return next((tensor.device for tensor in tensors), torch.device("cpu"))


def copied(model: nn.Module) -> nn.Module:
    """A deep copy. deepcopy alone refuses computed tensors, such as a pruned weight or a feature map that was kept."""
    values = [value for module in model.modules() for value in vars(module).values()]
    values += [item for value in values if isinstance(value, list) for item in value]
    computed = [value for value in values if isinstance(value, torch.Tensor) and not value.is_leaf]
    return copy.deepcopy(model, {id(tensor): tensor.detach().clone() for tensor in computed})


@contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """Evaluation mode in full float32, with no gradients. Each module's mode comes back afterwards.

    Autocast would round integer sums, and TF32 the inputs of a sign.
    """
    modes = {module: module.training for module in model.modules()} if isinstance(model, nn.Module) else {}
    kind = device_of(model).type
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        if torch.amp.is_autocast_available(kind):
            stack.enter_context(torch.autocast(kind, enabled=False))
        stack.enter_context(full_float32())
        for module, training in modes.items():
            stack.callback(setattr, module, "training", training)
        if modes:
            model.eval()
        yield


def takes(model: Any, x: torch.Tensor) -> bool:
    """Whether it runs on a batch of this type and memory order."""
    try:
        with evaluating(model):
            model(x)
    except (RuntimeError, IndexError):
        return False
    return True


def takes_floats(model: Any, x: Tensors) -> bool:
    """Whether `x` is integers that are amounts to this model, and not indices as they are to an embedding."""
    if not isinstance(x, torch.Tensor) or x.is_floating_point() or x.dtype == torch.uint8:
        return False
    parts = model.modules() if isinstance(model, nn.Module) else ()
    return not any(isinstance(part, nn.Embedding | nn.EmbeddingBag) for part in parts) and takes(model, x[:2].float())


def as_taken(model: Any, x: Tensors) -> Tensors:
    return x.float() if takes_floats(model, x) else x


def check_finite(model: nn.Module) -> None:
    """Names the first weight or statistic that holds NaN or an infinity, which a sign would hide."""
    for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
        if tensor.is_floating_point() and not tensor.detach().sum(dtype=torch.float32).isfinite():
            raise FloatingPointError(f"{name} is not finite: it holds NaN or an infinity")


def check_module(model: Any) -> None:
    """Catches swapped arguments."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch module as the model, got a {type(model).__name__}")
