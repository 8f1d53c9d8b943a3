"""When the Numba kernels may stand in for torch's operations, and how they run beside torch's threads."""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _has_any_global_hook

from qnets.kernels.helpers import helpers, new_progress

_local = threading.local()
# torch's OpenMP threads spin between its operations, and would fight any others for the cores. So where it has GNU
# OpenMP, the kernels run on those same threads.
_openmp_parallel = ctypes.cast(getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", 0), ctypes.c_void_p).value

Rule = tuple[float, ...]  # `Steps`, then the width, peak and fall of a slope: see `kernels.quantizing`
NO_RULE = (0.0,) * 8
Tape = list[tuple[Callable[[], Any], Any]]  # calls, each with the answer that it must give again


class Steps(NamedTuple):
    """A rule that gives `low` where x < below, `high` where x > above, and `middle` elsewhere."""

    below: float
    above: float
    low: float
    middle: float
    high: float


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
    return all(type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu for tensor in tensors)


def can_be_skipped(module: nn.Module, forward: Any) -> bool:
    """Whether calling this module would run that `forward` and no hook, so that a kernel may do its work."""
    hooked = module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks
    return getattr(module.forward, "__func__", None) is forward and not (hooked or _has_any_global_hook())


def refuse_second_derivative() -> None:
    """For the kernels' backward passes, which autograd cannot see into."""
    if torch.is_grad_enabled():
        raise RuntimeError("for second derivatives, run the forward pass under `with qnets.layers.plain_torch():`")


def threads_for(worth: float) -> int:
    """As many of torch's threads as the work is worth."""
    return max(1, min(torch.get_num_threads(), int(worth)))


def ordered_like(x: Tensor, strides: tuple[int, ...]) -> Tensor:
    """The same values in this memory order."""
    return x if x.stride() == strides else x.new_empty_strided(x.shape, strides).copy_(x)


def run_kernel(kernel: Any, worth: float, scratch_bytes: int, *arguments: Any, keep: object = None) -> None:
    """Runs a `shared` kernel on up to `worth` of torch's threads, each with its own scratch.

    `keep` owns any memory that the arguments hold only addresses of. Helpers hold it, in case Ctrl-C ends this call.
    """
    threads = threads_for(worth)

    def launch(_: object = keep) -> None:
        progress = new_progress()
        if threads > 1 and _openmp_parallel:
            # Always the whole team: OpenMP ends the threads that a smaller one leaves out, and must start them again.
            kernel(progress, _openmp_parallel, torch.get_num_threads(), threads, scratch_bytes, *arguments)
            return

        def work(_: object = keep) -> None:
            kernel(progress, 0, 1, 1, scratch_bytes, *arguments)

        if threads > 1:
            helpers(os.getpid()).submit(work, threads - 1)
        work()

    recorded(launch)


@contextmanager
def recording(tape: Tape) -> Iterator[None]:
    """Has this thread's kernels, and any looks at what they found, add themselves to a tape."""
    _local.tape = tape
    try:
        yield
    finally:
        _local.tape = None


def recorded(call: Callable[[], Any]) -> Any:
    """Makes a call that torch does not see. If a tape is being recorded, it gets the call and its answer."""
    answer = call()
    if (tape := getattr(_local, "tape", None)) is not None:
        tape.append((call, answer))
    return answer
