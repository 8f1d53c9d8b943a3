"""Keeping freed memory between steps. Getting it back from the system can take half of a step's time."""

import ctypes
import functools
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


@functools.cache
def keep_freed_memory() -> ctypes.CDLL | None:
    """From now on glibc, which this returns if it is in use, keeps up to 2 GiB for the next step."""
    if platform.libc_ver()[0] != "glibc":
        return None
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_THRESHOLD, 2**25)
    libc.mallopt(_TRIM_THRESHOLD, 2**31 - 1)
    return libc


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Has glibc keep freed memory for the next step, and hand it back to the system at the end."""
    libc = keep_freed_memory()
    try:
        yield
    finally:
        if libc:
            libc.malloc_trim(0)
