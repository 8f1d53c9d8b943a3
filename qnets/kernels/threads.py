"""Sharing a kernel's tasks among threads.

Threads claim tasks from a counter inside the compiled code. The caller works too and never waits for a helper to
start, so a busy pool costs nothing and cannot deadlock. Numba's own threading is not used: it changes torch's thread
count and dies in forked workers.
"""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from qnets.kernels.jit import I32, I64, Value, primitive, routine

CLAIMED, DONE = 0, 64  # offsets in the progress array, a cache line apart


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One pool for each process id, since a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(os.cpu_count(), "qnets")


def on_pool(work: Callable[[], None], threads: int) -> None:
    """Runs `work` here, and on `threads` − 1 helpers as they come free."""
    for _ in range(threads - 1):
        _pool(os.getpid()).submit(work)
    work()


def share(kernel: Any, threads: int, scratch_bytes: int, *arguments: Any, keep: object = None, team: Any = on_pool) -> np.ndarray:
    """Runs kernel(progress, scratch, *arguments) on this thread and on `threads` − 1 helpers, each with its scratch.

    Returns the progress array, in whose spare entries a kernel may report.
    `keep` owns any memory that the arguments hold only addresses of. Helpers hold it, in case Ctrl-C ends this call.
    """
    progress = np.zeros(16, np.int64)

    def work(_: object = keep) -> None:
        kernel(progress, np.empty(scratch_bytes, np.uint8), *arguments)

    if threads > 1:
        team(work, threads)
    else:
        work()
    return progress


@primitive(types.int64)
def _increment(address: Value) -> Value:
    return address.emit("atomic_rmw", "add", address.pointer(I64), I64(1), "seq_cst")


@primitive(types.int64)
def _read(address: Value) -> Value:
    return address.emit("load_atomic", address.pointer(I64), "acquire", 8)


@primitive()
def _give_way(anchor: Value) -> None:
    name = "SwitchToThread" if os.name == "nt" else "sched_yield"
    anchor.emit("call", cgutils.get_or_insert_function(anchor.builder.module, ir.FunctionType(I32, []), name), [])


@routine
def claim(progress: int) -> int:
    """The number of the next task that no thread has taken."""
    return _increment(progress + CLAIMED)


@routine
def complete(progress: int) -> int:
    """Counts a task as done, and claims another."""
    _increment(progress + DONE)
    return claim(progress)


@routine
def wait_for(progress: int, tasks: int) -> None:
    """Returns once this many tasks are done."""
    while _read(progress + DONE) < tasks:
        _give_way(progress)


@routine
def address(array: np.ndarray) -> int:
    return np.int64(array.ctypes.data)


@routine
def aligned(at: int) -> int:
    """The first address of a cache line from `at` on."""
    return (at + 63) & -64
