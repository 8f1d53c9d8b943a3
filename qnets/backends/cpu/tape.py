"""Noting the calls that some work makes, with the memory that they use, to make them again with no Python between."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from qnets.torch_internals import TorchDispatchMode, overload_with_out

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}


class _Current(threading.local):
    tape: "Tape | None" = None


_current = _Current()


class Tape(TorchDispatchMode):
    """The CPU's form of a CUDA graph. It notes torch's operations, and qnets' kernels put themselves on it.

    Args:
        undoes: Tensors that a replay changes, and must put back if it stops part way.
    """

    def __init__(self, undoes: Sequence[Tensor] = ()) -> None:
        super().__init__()
        self.kept = [(tensor.detach().numpy(), tensor.detach().numpy().copy()) for tensor in undoes]
        self.calls: list[tuple[Callable[[], Any], Any]] = []  # each with the answer that it must give again

    def sequel(self) -> "Tape":
        """One for work that follows this one's, and does not depend on values."""
        return Tape()

    def record(self, work: Callable[[], Any]) -> Any:
        """Does the work, and returns its result, whose tensors each replay fills anew."""
        _current.tape = self
        try:
            with self:
                return work()
        finally:
            _current.tape = None

    @torch.no_grad()
    def replay(self) -> bool:
        """False, with all as it was, if the values call for other kernels: at a first zero among signs, say."""
        randomness = torch.get_rng_state()
        for values, before in self.kept:
            before[...] = values
        if all((found := call()) is answer or found == answer for call, answer in self.calls):
            return True
        for values, before in self.kept:
            values[...] = before
        torch.set_rng_state(randomness)
        return False

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = functools.partial(operation, *args, **kwargs or {})
        result = call()
        if operation.is_view or operation.namespace != "aten" or operation.overloadpacket.__name__ in _ALLOCATIONS:
            return result
        if isinstance(result, int | float):
            self.calls.append((call, result))
        elif isinstance(result, Tensor) and (writer := overload_with_out(operation)):
            self.calls.append((functools.partial(writer, *args, **kwargs or {}, out=result), result))
        else:
            self.calls.append((functools.partial(_again, call, result), None))
        return result


def _again(call: Callable[[], Any], results: Any) -> None:
    """Repeats an operation, and leaves its results where the first ones were."""
    found = call()
    for old, new in [(results, found)] if isinstance(results, Tensor) else zip(results or (), found or (), strict=True):
        if old is not new:
            old.copy_(new)


def is_recording() -> bool:
    return _current.tape is not None


def recorded(function: Callable[..., Any], *arguments: Any) -> Any:
    """Makes a call that torch does not see. If a tape is being recorded, it gets the call and its answer."""
    answer = function(*arguments)
    if _current.tape is not None:
        _current.tape.calls.append((functools.partial(function, *arguments), answer))
    return answer
