"""The nodes that make, move and join values, and have no numbers for each channel."""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from qnets.graph.nodes import MAX_ELEMENTS, Node, Value, bound_of, check_floats, is_number, require
from qnets.window import Shape

OUTSIDE = -2 * MAX_ELEMENTS  # a sum of offsets that has this among its terms is negative, and fits in 32 bits


@dataclass(frozen=True, eq=False, kw_only=True)
class Reshape(Node):
    """The same elements in the same order, channels first, in another shape."""

    shape: Shape

    def output(self, x: Value) -> Value:
        y = Value(self.shape, x.levels, x.bound)
        require(y.size == x.size, f"{x.shape} cannot become {self.shape}")
        return y


def offsets_through(lines: list[np.ndarray], crossing: int) -> np.ndarray:
    """A `Remap`'s offsets, from its table's lines through one element, which holds `crossing`."""
    lowest = [line[line >= 0].min(initial=MAX_ELEMENTS) for line in lines]
    lowest[0] = sum(crossing - least for least in lowest[1:])  # what the other axes add at that element
    offsets = [np.where(line < 0, -1, line - least) for line, least in zip(lines, lowest, strict=True)]
    return np.concatenate(offsets).astype(np.int32)


@dataclass(frozen=True, eq=False, kw_only=True)
class Remap(Node):
    """y[i, j, …] = x.flat[a[i] + b[j] + …], or `fill` where one of those terms is −1. `offsets` is a, b, … end to end.

    This is any padding, slice, transpose, shuffle or nearest upsampling. With one axis, it is any map at all.
    """

    shape: Shape
    offsets: np.ndarray
    fill: float = 0.0

    @classmethod
    def of(cls, table: np.ndarray, **fields: Any) -> "Remap | None":
        """The node that has this `table`, if one does."""
        anchor: Any = np.unravel_index((table >= 0).argmax(), table.shape)
        lines = [table[(*anchor[:axis], slice(None), *anchor[axis + 1 :])] for axis in range(table.ndim)]
        node = cls(shape=table.shape, offsets=offsets_through(lines, table[anchor]), **fields)
        return node if np.array_equal(node.table, table) else None

    @property
    def lines(self) -> list[np.ndarray]:
        """The offsets of each axis, with `OUTSIDE` for −1."""
        return np.split(np.where(self.offsets < 0, OUTSIDE, self.offsets), np.cumsum(self.shape[:-1]))

    @property
    def table(self) -> np.ndarray:
        """int32, of the output's shape: the flat index that each element reads, or −1 for `fill`."""
        return np.maximum(reduce(np.add.outer, self.lines), -1)

    @property
    def is_filled(self) -> bool:
        return bool((self.offsets < 0).any())

    def output(self, x: Value) -> Value:
        valid = self.offsets.dtype == np.int32 and self.offsets.shape == (sum(Value(self.shape).shape),)
        require(valid and self.offsets.min() >= -1 and is_number(self.fill), "its offsets or its fill are not valid")
        require(sum(int(line.max(initial=0)) for line in self.lines) < x.size, "it reads past the end of its input")
        if not self.is_filled:
            return Value(self.shape, x.levels, x.bound)
        is_level = np.float32(self.fill) in np.array(x.levels, np.float32)
        levels = x.levels if is_level else tuple(sorted((*x.levels, self.fill))) if 0 < len(x.levels) < 256 else ()
        fill = bound_of(self.fill)
        return Value(self.shape, levels, None if x.bound is None or fill is None else max(x.bound, fill))


@dataclass(frozen=True, eq=False, kw_only=True)
class Constant(Node):
    """The same `numbers` for each example. Its input only tells how many examples there are."""

    numbers: np.ndarray

    def output(self, x: Value) -> Value:
        check_floats(self.numbers, Value(self.numbers.shape).shape, "numbers")
        return Value(self.numbers.shape, bound=bound_of(self.numbers))


@dataclass(frozen=True, eq=False, kw_only=True)
class Join(Node):
    """Any number of values side by side along the channels ("concat"), or x + y, x·y or x / y for two.

    "add" takes one shape. For "multiply" and "divide", y may have a length of 1 on any axis.
    """

    kind: str

    def output(self, x: Value, *others: Value) -> Value:
        parts = x, *others
        bounds = [part.bound for part in parts if part.bound is not None]
        whole = len(bounds) == len(parts)
        match self.kind:
            case "add":
                require([part.shape for part in others] == [x.shape], "it adds two values of one shape")
                return Value(x.shape, bound=sum(bounds) if whole else None)
            case "multiply" | "divide":
                fits = len(others) == 1 and np.broadcast_shapes(x.shape, others[0].shape) == x.shape
                require(fits and len(others[0].shape) == len(x.shape), "its second input does not suit its first")
                return Value(x.shape, bound=bounds[0] * bounds[1] if whole and self.kind == "multiply" else None)
            case "concat":
                require(all(part.shape[1:] == x.shape[1:] for part in parts), "its inputs differ in size")
                levels = x.levels if all(part.levels == x.levels for part in parts) else ()
                shape = sum(part.channels for part in parts), *x.shape[1:]
                return Value(shape, levels, max(bounds) if whole else None)
        raise ValueError(f"there is no join {self.kind!r}")
