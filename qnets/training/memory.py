"""Keeping freed memory between steps."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Has glibc keep freed memory for the next step. Getting it back from the system can take half of a step's time."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc, trim_threshold, mmap_threshold = ctypes.CDLL(None), -1, -3
    libc.mallopt(mmap_threshold, 2**25)
    libc.mallopt(trim_threshold, 2**31 - 1)
    try:
        yield
    finally:
        libc.mallopt(trim_threshold, 2**26)  # the pair at which glibc's own adjustment ends
