"""Which back end may stand in for an operation, and which modules it may pass over."""

import threading
from abc import ABC
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Generic

import torch
from torch import Tensor, nn

from qnets import torch_internals
from qnets.backends.cpu import operations as cpu
from qnets.backends.cpu.tape import is_recording
from qnets.rule import Rule

# What the classes of these modules compute depends only on their tensors and attributes.
_TORCH = "activation batchnorm container conv dropout flatten linear loss module normalization padding pooling"
_KNOWN_CLASSES = ("qnets.", *(f"torch.nn.modules.{name}" for name in _TORCH.split()))
_KNOWN_FUNCTIONS = ("torch", nn.functional.gelu.__module__, "torch.nn.functional")


class _Settings(threading.local):
    def __init__(self) -> None:
        self.is_plain = False


_settings = _Settings()


@contextmanager
def plain_torch() -> Iterator[None]:
    """Makes layers and quantizers use torch's own operations only, in this thread. Second derivatives need it."""
    before, _settings.is_plain = _settings.is_plain, True
    try:
        yield
    finally:
        _settings.is_plain = before


def backend_for(*tensors: Tensor) -> Any:
    """The back end for these tensors, if they are ordinary ones and nothing needs to see torch's own operations.

    Each of a back end's functions returns None for what it cannot do, or cannot do faster.
    """
    for tensor in tensors:
        if not (type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and tensor.layout is torch.strided):
            return None
    if _settings.is_plain or torch_internals.is_transforming():
        return None
    if torch.compiler.is_compiling():
        return None if torch_internals.is_exporting() else cpu
    return None if torch.jit.is_tracing() or torch_internals.dispatch_modes() > is_recording() else cpu


def has_stock(thing: object, kind: type, *methods: str) -> bool:
    """Whether it is a `kind` with that class's own methods: no subclass, mixin or assignment has replaced one."""
    if not isinstance(thing, kind):
        return False
    for name in methods:
        if getattr(type(thing), name) is not getattr(kind, name) or name in thing.__dict__:
            return False
    return True


def may_pass_over(module: nn.Module, kind: type, *methods: str) -> bool:
    """Whether calling this module would do what a `kind` does and no more, so that other code may do its work."""
    return has_stock(module, kind, "forward", *methods) and not torch_internals.has_hooks(module)


def is_library_code(part: object) -> bool:
    """Whether a module or an estimator, apart from its children and hooks, runs torch's and qnets' own code alone."""
    classes = [kind for kind in type(part).__mro__ if kind not in (object, ABC, Generic)]
    functions = [value for value in vars(part).values() if callable(value)]
    is_known = all(kind.__module__.startswith(_KNOWN_CLASSES) for kind in classes)
    return is_known and all(getattr(function, "__module__", None) in _KNOWN_FUNCTIONS for function in functions)


def rule_of(quantizer: Any) -> Rule | None:
    """A quantizer's rule and slope as numbers, if they are all that calling it would apply."""
    return quantizer.fusable_rule() if hasattr(quantizer, "fusable_rule") else None
