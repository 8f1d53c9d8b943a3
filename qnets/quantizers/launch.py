"""Starting kernels beside torch's threads, and noting the starts on a tape."""

import ctypes
import functools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from qnets.kernels.helpers import helpers, new_progress

Tape = list[tuple[Callable[[], Any], Any]]  # calls, each with the answer that it must give again

_local = threading.local()
# torch's OpenMP threads spin between its operations, and would fight any others for the cores. So where it has GNU
# OpenMP, the kernels run on those same threads.
_openmp_parallel = ctypes.cast(getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", 0), ctypes.c_void_p).value


def threads_for(worth: float) -> int:
    """As many of torch's threads as the work is worth."""
    return max(1, min(torch.get_num_threads(), int(worth)))


def run_kernel(kernel: Any, worth: float, scratch_bytes: int, *arguments: Any, keep: object = None) -> None:
    """Runs a `shared` kernel on up to `worth` of torch's threads, each with its own scratch.

    `keep` owns any memory that the arguments hold only addresses of. A tape or a helper thread holds it too.
    """
    recorded(functools.partial(_start, kernel, threads_for(worth), (scratch_bytes, *arguments), keep))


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


@contextmanager
def recording(tape: Tape) -> Iterator[None]:
    """Has this thread's kernels, and any looks at what they found, add themselves to a tape."""
    _local.tape = tape
    try:
        yield
    finally:
        _local.tape = None


def is_recording() -> bool:
    return getattr(_local, "tape", None) is not None


def recorded(call: Callable[[], Any]) -> Any:
    """Makes a call that torch does not see. If a tape is being recorded, it gets the call and its answer."""
    answer = call()
    if is_recording():
        _local.tape.append((call, answer))
    return answer
