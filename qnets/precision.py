"""Keeping torch's float32 products in float32, which by default or on request it rounds to TF32 or bfloat16."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from qnets.torch_internals import get_precision, set_precision

_BACKENDS = "cuda", "mkldnn"
_lock, _restore = threading.Lock(), ExitStack()
_blocks = 0


@contextmanager
def full_float32() -> Iterator[None]:
    """Matrix products, convolutions and recurrent layers use all of float32's bits, on a GPU and on a CPU.

    The settings are the whole process's. They come back, as they were, when the last such block in any thread ends.
    Within one, torch refuses to read the old `cudnn.allow_tf32` if it is on: writing it could not be undone.
    """
    global _blocks
    try:
        with _lock:
            _blocks += 1
            if _blocks == 1:
                _switch_to_ieee()
        yield
    finally:
        with _lock:
            _blocks -= 1
            if not _blocks:
                _restore.close()


def _switch_to_ieee() -> None:
    """The settings are a tree, in which "none" reads as its parent. So each is read after its parents are known."""
    _replace("generic", "all", "none")
    for backend in _BACKENDS:
        _replace(backend, "all", "none")
        _replace(backend, "matmul", "none")
    set_precision("generic", "all", "ieee")
    for backend in _BACKENDS:
        for operation in ("conv", "rnn"):
            if get_precision(backend, operation) != "ieee":  # cuDNN's default may yield, and cannot be written back
                _replace(backend, operation, "ieee")
    # The old setting must agree with the tree, or reading it raises.
    _restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    torch.set_float32_matmul_precision("highest")


def _replace(backend: str, operation: str, precision: str) -> None:
    _restore.callback(set_precision, backend, operation, get_precision(backend, operation))
    set_precision(backend, operation, precision)
