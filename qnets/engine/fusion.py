"""Which nodes one step can do together."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from qnets.backends.cpu.kernels.steps import MAX_POOLED, Tail
from qnets.engine.choice import runs_on_bits
from qnets.graph import Activation, Affine, Conv, Graph, Join, Node, Pool, Product, Reshape, Threshold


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
    """Questions about a graph's values, which go by number."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.readers = graph, graph.readers()

    def maker(self, number: int) -> Node | None:
        return self.graph.nodes[number - 1] if number else None

    def before_reshapes(self, number: int) -> int:
        while isinstance(node := self.maker(number), Reshape):
            number = node.inputs[0]
        return number

    def read_by(self, node: Product) -> int:
        """The value that a product reads. A dense layer reads through a flatten, unless that would waste most bits."""
        source = self.before_reshapes(node.inputs[0])
        through = source and not isinstance(node, Conv) and self.graph.values[source].channels >= 8
        return source if through else node.inputs[0]

    def takes_bits(self, node: Product) -> bool:
        return runs_on_bits(node, self.graph.values[node.inputs[0]])

    def pool_after(self, number: int) -> tuple[int, tuple[int, ...]]:
        """The value and size of a max-pool that a product can do as it goes, or else its own value and ()."""
        pooled, node = self._only_reader(number)
        if isinstance(node, Pool) and node.kind == "max" and not node.window.is_padded:
            kernel = node.window.kernel
            if kernel == node.window.stride and max(node.window.dilation) == 1 and math.prod(kernel) <= MAX_POOLED:
                return pooled, kernel
        return number, ()

    def threshold_after(self, number: int) -> int | None:
        """The threshold that alone reads these sums, if all that read it in turn want its bits whole."""
        packed, node = self._only_reader(number)
        return (
            packed if isinstance(node, Threshold) and node.repeat == 1 and self._only_as_bits(packed, packed) else None
        )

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

    def _only_as_bits(self, number: int, packed: int) -> bool:
        def wants_bits(reader: int) -> bool:
            node = self.maker(reader)
            if isinstance(node, Reshape) and number == packed:
                return self._only_as_bits(reader, packed)
            if not isinstance(node, Product) or getattr(node, "groups", 1) > 1:
                return False
            return self.takes_bits(node) and self.read_by(node) == packed

        return bool(self.readers[number]) and all(map(wants_bits, self.readers[number]))
