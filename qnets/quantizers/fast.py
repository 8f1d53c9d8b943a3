"""When the Numba kernels may stand in for torch's operations, and how they run beside torch's threads."""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

_local = threading.local()
# torch's OpenMP threads spin between its operations, and would fight any others for the cores. So where it has GNU
# OpenMP, the kernels run on those same threads.
_openmp_parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
_OpenMPTask = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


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


def refuse_second_derivative() -> None:
    """For the kernels' backward passes, which autograd cannot see into."""
    if torch.is_grad_enabled():
        raise RuntimeError("for second derivatives, run the forward pass under `with qnets.layers.plain_torch():`")


def threads_for(worth: float) -> int:
    """As many of torch's threads as the work is worth."""
    return max(1, min(torch.get_num_threads(), int(worth)))


def run_kernel(kernel: Any, worth: float, scratch_bytes: int, *arguments: Any, keep: object = None) -> None:
    """Runs kernel(progress, scratch, *arguments) on up to `worth` of torch's threads, each with its own scratch.

    `keep` owns any memory that the arguments hold only addresses of. Helpers hold it, in case Ctrl-C ends this call.
    """
    from qnets.kernels.threads import helpers, new_progress

    progress, threads = new_progress(), threads_for(worth)

    def work(_: object = keep) -> None:
        kernel(progress, np.empty(scratch_bytes, np.uint8), *arguments)

    if threads > 1 and _openmp_parallel:
        _on_torchs_threads(work, threads)
        return
    helpers(os.getpid()).submit(work, threads - 1)
    work()


def _on_torchs_threads(work: Callable[[], None], threads: int) -> None:
    errors: list[BaseException] = []
    places = iter(range(threads))

    def task(_: Any) -> None:
        try:
            if next(places, None) is not None:
                work()
        except BaseException as error:  # ctypes would print it, Ctrl-C included, and go on
            errors.append(error)

    assert _openmp_parallel
    # Always the whole team: OpenMP ends the threads that a smaller one leaves out, and would have to start them again.
    _openmp_parallel(_OpenMPTask(task), None, torch.get_num_threads(), 0)
    if errors:
        raise errors[0]
