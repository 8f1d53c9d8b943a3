"""Following operations in place, and views.

Each call is first made for real, on copies. That shows which arguments it writes to and whose memory its result shares,
so no list of such operations is needed. All views that freeze keep the elements' order, and so differ only in shape.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor, fx

from qnets.freezing.signals import Memory, Signal
from qnets.freezing.stages import FreezeError
from qnets.torch_internals import version_of


def items_in(arguments: Any, kind: type) -> list[Any]:
    """Those of one type among nested arguments."""
    found: list[Any] = []
    fx.node.map_aggregate(arguments, found.append)
    return [item for item in found if isinstance(item, kind)]


def map_signals(function: Callable[[Signal], Any], arguments: Any) -> Any:
    return fx.node.map_aggregate(arguments, lambda item: function(item) if isinstance(item, Signal) else item)


def current(signal: Signal) -> Signal:
    """What the tensor holds now."""
    if not signal.memory.writes:
        return signal
    if isinstance(latest := signal.memory.writes[-1], str):
        raise FreezeError(latest, "it changes its input in place, which is read again later; give it x.clone()")
    return replace(latest, example=latest.example.reshape(signal.example.shape), memory=signal.memory)


class Trial:
    """One real call, on copies of the signals' examples.

    Attributes:
        arguments: The call's, with each signal as it stood just before.
        options: The same for those with names.
        result: What it returned.
    """

    def __init__(self, name: str, function: Callable[..., Any], arguments: Any, options: Any) -> None:
        self.name, (self.arguments, self.options) = name, map_signals(current, (arguments, options))
        self._copies = {x.memory: x.example.clone() for x in items_in((self.arguments, self.options), Signal)}
        self._before = {memory: (version_of(copy), len(memory.writes)) for memory, copy in self._copies.items()}
        real, named = map_signals(self._copy_of, (self.arguments, self.options))
        self.result = function(*real, **named)

    @property
    def is_constant(self) -> bool:
        """Whether nothing that it read depends on the model's input."""
        return not self._copies

    def finish(self, lowered: Any) -> Any:
        """Notes the call's writes, and gives its frozen result the memory that the real one has."""
        if any(self._is_result(constant) for constant in items_in((self.arguments, self.options), Tensor)):
            raise FreezeError(self.name, "it writes a computed value into a constant tensor; use the value itself")
        home = next((memory for memory, copy in self._copies.items() if self._is_result(copy)), Memory())
        for memory, copy in self._copies.items():
            if self._before[memory][0] != version_of(copy) and self._before[memory][1] == len(memory.writes):
                memory.writes.append(lowered if memory is home else self.name)  # unless a call within noted it
        return replace(lowered, memory=home) if isinstance(lowered, Signal) else lowered

    def _copy_of(self, signal: Signal) -> Tensor:
        return self._copies[signal.memory].reshape(signal.example.shape)

    def _is_result(self, tensor: Tensor) -> bool:
        return isinstance(self.result, Tensor) and _address(self.result) == _address(tensor)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
