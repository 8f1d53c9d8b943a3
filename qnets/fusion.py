"""Which nodes of a frozen graph one step can do together, on any device."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum

from qnets.graph import Activation, Affine, Graph, Join, Node, Pool, Reshape


class Tail(IntEnum):
    """What a step may do to each element as it writes, in this order. They add up as flags."""

    AFFINE = 1
    ADD = 2
    PRELU = 4
    CLIP = 8


@dataclass
class Chain:
    """Pointwise nodes that a step applies as it writes: `end` is the last one's value, `added` a sum's other term."""

    end: int
    nodes: dict[Tail, Node] = field(default_factory=dict)
    numbers: list[int] = field(default_factory=list)
    added: int | None = None


def tail_of(node: Node | None) -> Tail | None:
    match node:
        case Affine():
            return Tail.AFFINE
        case Join(kind="add"):
            return Tail.ADD
        case Activation(kind="prelu" | "clip"):
            return Tail[node.kind.upper()]
    return None


class Fusion:
    """Questions about a graph's values, which go by number. A product can pool up to `most_pooled` windows."""

    def __init__(self, graph: Graph, most_pooled: int) -> None:
        self.graph, self.readers, self.most_pooled = graph, graph.readers(), most_pooled

    def maker(self, number: int) -> Node | None:
        return self.graph.nodes[number - 1] if number else None

    def before_reshapes(self, number: int) -> int:
        while isinstance(node := self.maker(number), Reshape):
            number = node.inputs[0]
        return number

    def pool_after(self, number: int) -> tuple[int, tuple[int, ...]]:
        """The value and size of a max-pool that a product can do as it goes, or else its own value and ()."""
        pooled, node = self._only_reader(number)
        if isinstance(node, Pool) and node.kind == "max" and not node.window.is_padded:
            kernel = node.window.kernel
            tiles = kernel == node.window.stride and max(node.window.dilation) == 1
            if tiles and math.prod(kernel) <= self.most_pooled:
                return pooled, kernel
        return number, ()

    def chain(self, source: int, first: int | None, is_ready: Callable[[int], bool]) -> Chain:
        """The longest tail from `source`, beginning with node `first` or else with its only reader."""
        chain, number = Chain(source), first or self._only_reader(source)[0]
        while (
            (node := self.maker(number))
            and (tail := tail_of(node))
            and max(chain.nodes, default=0) < min(tail, Tail.PRELU)
        ):
            if tail == Tail.ADD:
                added = sum(node.inputs) - chain.end
                if not is_ready(added):
                    break
                chain.added = added
            chain.nodes[tail], chain.end = node, number
            chain.numbers.append(number)
            number = self._only_reader(number)[0]
        return chain

    def _only_reader(self, number: int) -> tuple[int, Node | None]:
        readers = self.readers[number]
        return (readers[0], self.maker(readers[0])) if len(readers) == 1 else (0, None)
