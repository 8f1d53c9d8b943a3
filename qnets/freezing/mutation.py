"""Following operations in place, and views.

Each call is first made for real, on copies. That shows which arguments it writes to and whose memory its result shares,
and where in it, so no list of such operations is needed.
"""

from collections.abc import Callable
from dataclasses import replace
from types import UnionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from qnets.freezing.builder import Builder
from qnets.freezing.moving import joined, remapped
from qnets.freezing.signals import Memory, Place, Signal
from qnets.freezing.stages import FreezeError
from qnets.torch_internals import version_of


def items_in(arguments: Any, kind: type | UnionType) -> list[Any]:
    """Those of one type among nested arguments."""
    found: list[Any] = []
    fx.node.map_aggregate(arguments, found.append)
    return [item for item in found if isinstance(item, kind)]


def map_signals(function: Callable[[Signal], Any], arguments: Any) -> Any:
    return fx.node.map_aggregate(arguments, lambda item: function(item) if isinstance(item, Signal) else item)


def paired(lowered: Any, real: Any) -> list[tuple[Signal, Any]]:
    """Each signal in a result, with what stands in its place in the real one."""
    pairs = zip(items_in(lowered, object), items_in(real, object), strict=False)
    return [(signal, tensor) for signal, tensor in pairs if isinstance(signal, Signal)]


def current(builder: Builder, signal: Signal) -> Signal:
    """What the tensor holds now."""
    memory = signal.memory
    known = memory.updated.get(signal, signal)
    if known.seen == len(memory.writes):
        return known
    held = _overwritten(builder, known, memory.writes[known.seen :])
    memory.updated[signal] = replace(held, memory=memory, view=signal.view, seen=len(memory.writes))
    return memory.updated[signal]


def _overwritten(builder: Builder, signal: Signal, writes: list[Signal | str]) -> Signal:
    if not writes:
        return signal
    if isinstance(latest := writes[-1], str):
        raise FreezeError(latest, "it changes its input in place, which is read again later; give it x.clone()")
    written = np.full(latest.place.size, -1)
    written[latest.addresses().ravel()] = np.arange(latest.example[0].numel())
    table = written[signal.addresses()]
    if table.min() >= 0:
        return remapped(builder, "", latest, table)
    before = _overwritten(builder, signal, writes[:-1])
    if table.max() < 0:
        return before
    kept = np.where(table < 0, np.arange(table.size).reshape(table.shape), -1)
    return joined(builder, "", "add", remapped(builder, "", before, kept), remapped(builder, "", latest, table))


class Trial:
    """One real call, on copies of the signals' examples.

    Attributes:
        arguments: The call's, with each signal as it stood just before.
        options: The same for those with names.
        result: What it returned.
    """

    def __init__(self, builder: Builder, name: str, function: Callable[..., Any], arguments: Any, options: Any) -> None:
        self.name = name
        self.arguments, self.options = map_signals(lambda x: current(builder, x), (arguments, options))
        self._copies: dict[Memory, Tensor] = {}
        real, named = map_signals(self._copy_of, (self.arguments, self.options))
        self._before = {memory: (version_of(copy), len(memory.writes)) for memory, copy in self._copies.items()}
        self.result = function(*real, **named)

    @property
    def is_constant(self) -> bool:
        """Whether nothing that it read depends on the model's input."""
        return not self._copies

    def finish(self, lowered: Any) -> Any:
        """Notes the call's writes, and gives its frozen result the memory that the real one has."""
        if any(_shares(self.result, constant) for constant in items_in((self.arguments, self.options), Tensor)):
            raise FreezeError(self.name, "it writes a computed value into a constant tensor; use the value itself")
        lowered = self.placed(lowered, self.result) if isinstance(lowered, Signal) else lowered
        for memory, copy in self._copies.items():
            version, count = self._before[memory]
            if version != version_of(copy) and count == len(memory.writes):  # unless a call within noted it
                is_result = isinstance(lowered, Signal) and lowered.memory is memory
                lowered = replace(lowered, seen=count + 1) if is_result else lowered
                memory.writes.append(lowered if is_result else self.name)
        return lowered

    def placed(self, lowered: Signal, real: Tensor) -> Signal:
        home = next((memory for memory, copy in self._copies.items() if _shares(real, copy)), Memory())
        return replace(lowered, memory=home, view=Place.of(real), seen=len(home.writes))

    def _copy_of(self, signal: Signal) -> Tensor:
        size, stride, offset = signal.place
        if signal.memory not in self._copies:
            self._copies[signal.memory] = torch.empty(size)
        copy = self._copies[signal.memory].as_strided(signal.example.shape, stride, offset)
        once = tuple(slice(None if step else 1) for step in stride)  # an expanded axis cannot be written to
        copy[once] = signal.example[once]
        return copy


def _shares(result: Any, tensor: Tensor) -> bool:
    return isinstance(result, Tensor) and result.untyped_storage().data_ptr() == tensor.untyped_storage().data_ptr()
