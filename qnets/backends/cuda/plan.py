"""From a graph to steps on a device, here with a torch operation for each node."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qnets.backends.cuda.operations import operation
from qnets.graph import Graph, Node
from qnets.precision import full_float32

Key = tuple[int, str]  # a value's number, and the form in which it is held
INPUT: Key = 0, "given"
MOST_BYTES = 2**27  # in one tensor, unless one example needs more: this bounds the memory, and keeps offsets in 32 bits
MOST_ROWS = 2**16


class Step(NamedTuple):
    """`function` returns a tensor, or one for each of several `writes`. Its largest takes `nbytes` an example."""

    function: Callable[..., Any]
    reads: list[Key]
    writes: list[Key]
    nbytes: int


class Plan:
    """A graph as a function of a channels-last batch, which is uint8 for pixels and otherwise float32.

    Attributes:
        steps: In order, and only those that the result needs.
        most_rows: The largest batch that a call may take.
    """

    def __init__(self, graph: Graph, device: torch.device) -> None:
        self.graph, self.device = graph, device
        self.steps: list[Step] = []
        self._made = {INPUT}
        self._add(Tensor.float, [INPUT], [(0, "floats")], 4 * graph.values[0].size)
        for number, node in enumerate(graph.nodes, 1):
            self._plan(number, node)
        self._result = self._floats(len(graph.nodes))
        self._drop_unread()
        self._last_reader = {key: step for step in self.steps for key in step.reads}
        nbytes = max([4 * graph.values[0].size, *(step.nbytes for step in self.steps)])
        self.most_rows = max(1, min(MOST_ROWS, MOST_BYTES // nbytes))

    def __call__(self, x: Tensor) -> Tensor:
        """Float32 (N, *output shape), channels first."""
        held = {INPUT: x}
        with full_float32(), torch.autocast(self.device.type, enabled=False):
            for step in self.steps:
                made = step.function(*(held[key] for key in step.reads))
                held.update(zip(step.writes, [made] if isinstance(made, Tensor) else made, strict=True))
                for key in {key for key in step.reads if self._last_reader[key] is step}:
                    del held[key]
        return held[self._result].movedim(-1, 1).contiguous()

    def _plan(self, number: int, node: Node) -> None:
        x, y = self.graph.values[node.inputs[0]], self.graph.values[number]
        gathered = math.prod(node.window.kernel) * y.positions * x.channels if hasattr(node, "window") else 0
        reads = [self._floats(index) for index in node.inputs]
        self._add(operation(node, x, self.device), reads, [(number, "floats")], 4 * max(y.size, gathered))

    def _floats(self, number: int) -> Key:
        return number, "floats"

    def _add(self, function: Callable[..., Any], reads: list[Key], writes: list[Key], nbytes: int) -> None:
        self.steps.append(Step(function, reads, writes, nbytes))
        self._made.update(writes)

    def _drop_unread(self) -> None:
        needed, kept = {self._result}, []
        for step in reversed(self.steps):
            if needed.intersection(step.writes):
                needed.update(step.reads)
                kept.append(step)
        self.steps = kept[::-1]
