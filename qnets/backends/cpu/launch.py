"""Starting kernels beside torch's threads."""

import ctypes
import functools
import os
from typing import Any

import torch

from qnets.backends.cpu.kernels.thread_pool import helpers, new_progress
from qnets.backends.cpu.tape import recorded
from qnets.torch_internals import LIBRARY_PATH

# torch's OpenMP threads spin between its operations, and would fight any others for the cores. So where it has GNU
# OpenMP, the kernels run on those same threads.
_openmp_parallel = ctypes.cast(getattr(ctypes.CDLL(LIBRARY_PATH), "GOMP_parallel", 0), ctypes.c_void_p).value


def threads_for(worth: float) -> int:
    """As many of torch's threads as the work is worth."""
    return 1 if worth < 2 else min(torch.get_num_threads(), int(worth))


def run_kernel(kernel: Any, worth: float, scratch_bytes: int, *arguments: Any, keep: object = None) -> None:
    """Runs a `shared` kernel on up to `worth` of torch's threads, each with its own scratch.

    `keep` owns any memory that the arguments hold only addresses of. A tape or a helper thread holds it too.
    """
    recorded(_start, kernel, threads_for(worth), (scratch_bytes, *arguments), keep)


def _start(kernel: Any, threads: int, arguments: tuple[Any, ...], keep: object) -> None:
    progress = new_progress()
    if threads == 1:
        kernel(progress, 0, 1, 1, *arguments)
    elif _openmp_parallel:
        # Always the whole team: OpenMP ends the threads that a smaller one leaves out, and must then start them again.
        kernel(progress, _openmp_parallel, torch.get_num_threads(), threads, *arguments)
    else:
        work = functools.partial(_work, kernel, progress, arguments, keep)
        helpers(os.getpid()).submit(work, threads - 1)
        work()


def _work(kernel: Any, progress: Any, arguments: tuple[Any, ...], keep: object) -> None:
    kernel(progress, 0, 1, 1, *arguments)
