"""Keeping torch's float32 products in float32, which by default or on request it rounds to TF32 or bfloat16."""

import itertools
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from qnets.torch_internals import get_precision, set_cudnn_tf32, set_precision

_BACKENDS = "cuda", "mkldnn"
_lock, _restore = threading.Lock(), ExitStack()
_blocks = 0


@contextmanager
def full_float32() -> Iterator[None]:
    """Matrix products, convolutions and recurrent layers use all of float32's bits, on a GPU and on a CPU.

    The settings are the whole process's. They come back, as they were, when the last such block in any thread ends.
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
    own = {leaf: get_precision(*leaf) for leaf in itertools.product(_BACKENDS, ("conv", "rnn"))}
    set_precision("generic", "all", "ieee")
    # In newer releases cuDNN starts as "TF32 unless a parent says otherwise", which could not be written back.
    yielding = [leaf for leaf in own if own[leaf] == "tf32" != get_precision(*leaf) and torch.cuda.is_available()]
    for leaf in own.keys() - yielding:
        _restore.callback(set_precision, *leaf, own[leaf])
        set_precision(*leaf, "ieee")
    # The old settings must agree with the tree, or reading them raises. Writing one writes its leaves too.
    if not yielding and _old_cudnn_flag_is_on():
        _restore.callback(set_cudnn_tf32, True)
        set_cudnn_tf32(False)
    _restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    torch.set_float32_matmul_precision("highest")


def _old_cudnn_flag_is_on() -> bool:
    try:
        return torch.backends.cudnn.allow_tf32
    except RuntimeError:  # it disagrees with the leaves, which are off
        return True


def _replace(backend: str, operation: str, precision: str) -> None:
    _restore.callback(set_precision, backend, operation, get_precision(backend, operation))
    set_precision(backend, operation, precision)
