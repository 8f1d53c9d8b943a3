"""Seeing every matrix product and convolution that torch makes, whichever function or module asked for it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from qnets.torch_internals import TorchDispatchMode

Note = Callable[[int, Sequence[Tensor]], None]


@contextmanager
def watching_products(note: Note) -> Iterator[None]:
    """Calls note(multiply-accumulates, operands) for each. Fused kernels, which hide theirs, are off meanwhile."""
    with ExitStack() as stack:
        backend: Any
        for backend in (torch.backends.mkldnn, torch.backends.cudnn):
            stack.callback(setattr, backend, "enabled", backend.enabled)
            backend.enabled = False
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        with sdpa_kernel(SDPBackend.MATH), _Watcher(note):
            yield


class _Watcher(TorchDispatchMode):
    def __init__(self, note: Note) -> None:
        super().__init__()
        self.note = note

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self:  # in inference mode, operations such as `linear` arrive whole
            if (result := function.decompose(*args, **(kwargs or {}))) is not NotImplemented:
                return result
        result = function(*args, **(kwargs or {}))
        match function.overloadpacket.__name__.strip("_"):
            case "mm" | "bmm" | "mv" | "dot" | "vdot" | "int_mm":
                self.note(_matrix_macs(*args[:2]), args[:2])
            case "addmm" | "baddbmm" | "addbmm" | "addmv":
                self.note(_matrix_macs(*args[1:3]), args[1:3])
            case "convolution":
                x, weight, is_transposed = args[0], args[1], args[6]
                self.note((x if is_transposed else result).numel() * weight[0].numel(), (x, weight))
            case "trilinear":  # nn.Bilinear, whose weight is (out, in1, in2)
                self.note(result.numel() * args[1][0].numel(), args[:3])
        return result


def _matrix_macs(left: Tensor, right: Tensor) -> int:
    return left.numel() * (right.shape[-1] if right.ndim > 1 else 1)
