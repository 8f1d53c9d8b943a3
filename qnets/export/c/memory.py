"""Which values the C code stores, in what form, and where in its scratch struct."""

from qnets.backends.cpu.inference.arena import Buffer, place
from qnets.graph import Graph, Join, Node, Pool, Product, Remap, Reshape, Value
from qnets.levels import is_signs


def element_type(value: Value) -> str:
    return "float" if value.bound is None else "int32_t"


def plane_bytes(value: Value) -> int:
    return -(-value.channels // 8)


def bit_planes(value: Value) -> int:
    """Signs are stored as the bits of x > 0, and then, unless they are just −1 and 1, those of x ≠ 0."""
    return 1 if value.levels == (-1, 1) else 2


class Memory:
    """A value is stored only if something reads it more than once or out of order. Others are made a row at a time.

    There is a pool for each C type, so that no memory is ever read as two types. Addresses are placeholders in the
    code until `resolved`.
    """

    def __init__(self, graph: Graph, wanted: int) -> None:
        self.graph, self.step = graph, 0
        self.pools: dict[str, list[Buffer]] = {"float": [], "int32_t": [], "uint8_t": []}
        self.stored: dict[int, tuple[str, Buffer]] = {}
        self.is_stored = [
            len(readers) != 1 or number == wanted or _reads_at_will(graph.nodes[readers[0] - 1], number)
            for number, readers in enumerate(graph.readers())
        ]

    def temporary(self, kind: str, count: int) -> str:
        """The address of `count` elements for the present step."""
        self.pools[kind].append(buffer := Buffer(1, count))
        return self._address(kind, buffer)

    def address(self, number: int) -> str:
        """That of a stored value, channels last."""
        if number not in self.stored:
            value = self.graph.values[number]
            kind, width = (
                ("uint8_t", bit_planes(value) * plane_bytes(value))
                if is_signs(value.levels)
                else (element_type(value), value.channels)
            )
            self.pools[kind].append(buffer := Buffer(value.positions, width))
            self.stored[number] = kind, buffer
        return self._address(*self.stored[number])

    def element(self, number: int, channel: str, position: str) -> str:
        """An expression for one element of a stored value, or of the input, which is channels first."""
        value = self.graph.values[number]
        if number == 0:
            return f"input[({channel}) * {value.positions} + ({position})]"
        if not is_signs(value.levels):
            return f"{self.address(number)}[({position}) * {value.channels} + ({channel})]"
        row = f"{self.address(number)} + ({position}) * {bit_planes(value) * plane_bytes(value)}"
        sign = f"(2 * BIT({row}, {channel}) - 1)"
        return sign if bit_planes(value) == 1 else f"({sign} * BIT({row} + {plane_bytes(value)}, {channel}))"

    def _address(self, kind: str, buffer: Buffer) -> str:
        buffer.touch(self.step)
        return f"(s->{kind}_pool + @{id(buffer)}@)"

    def resolved(self, code: str) -> tuple[str, dict[str, int]]:
        """The code with real addresses, and the number of elements in each pool that is used."""
        sizes = {kind: place(buffers, 1, alignment=8) for kind, buffers in self.pools.items() if buffers}
        starts = {str(id(buffer)): str(buffer.start) for buffers in self.pools.values() for buffer in buffers}
        parts = code.split("@")
        parts[1::2] = [starts[key] for key in parts[1::2]]
        return "".join(parts), sizes


def _reads_at_will(node: Node, number: int) -> bool:
    overlaps = isinstance(node, Pool) and any(
        k > step for k, step in zip(node.window.kernel, node.window.stride, strict=True)
    )
    broadcasts = isinstance(node, Join) and node.kind in ("multiply", "divide") and number == node.inputs[1]
    return overlaps or broadcasts or isinstance(node, Product | Reshape | Remap)
