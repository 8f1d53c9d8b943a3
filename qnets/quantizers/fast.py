"""When the Numba kernels may stand in for torch's operations, and the tensors that they can read."""

import operator
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _has_any_global_hook

from qnets.quantizers.launch import is_recording

_local = threading.local()
HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_hooks_of = operator.attrgetter(*HOOKS)


@contextmanager
def plain_torch() -> Iterator[None]:
    """Makes layers and quantizers use torch's own operations only, in this thread. Second derivatives need it."""
    before = getattr(_local, "plain", False)
    _local.plain = True
    try:
        yield
    finally:
        _local.plain = before


def kernels_can_read(*tensors: Tensor) -> bool:
    """Whether these are ordinary CPU tensors, and nothing is tracing or transforming the operations on them."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or getattr(_local, "plain", False):
        return False
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        return False
    if torch._C._len_torch_dispatch_stack() > is_recording():  # a tape has its own mode
        return False
    return all(type(t) in (Tensor, nn.Parameter) and t.is_cpu and t.layout is torch.strided for t in tensors)


def can_be_skipped(module: nn.Module, forward: Any) -> bool:
    """Whether calling this module would run that `forward` and no hook, so that a kernel may do its work."""
    is_hooked = any(_hooks_of(module)) or _has_any_global_hook()
    return getattr(module.forward, "__func__", None) is forward and not is_hooked


def readable_gradient(gradient: Tensor) -> Tensor:
    """A gradient in memory of its own, for the kernels' backward passes, which autograd cannot see into."""
    if torch.is_grad_enabled() or not torch._C._has_storage(gradient := gradient.to_dense()):
        raise RuntimeError("for second or batched derivatives, run all passes under `with qnets.layers.plain_torch():`")
    return gradient.clone() if gradient._is_zerotensor() else gradient


def ordered_like(x: Tensor, strides: tuple[int, ...]) -> Tensor:
    """The same values in this memory order."""
    return x if x.stride() == strides else x.new_empty_strided(x.shape, strides).copy_(x)
