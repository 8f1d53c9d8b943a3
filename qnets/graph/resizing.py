"""A fully convolutional graph for an input of another size.

The rules here are guesses from one size. `freeze` sets a graph's `size_step` only once they prove right at a second.
"""

import itertools
import math
from dataclasses import replace

import numpy as np

from qnets.graph.network import Graph, input_value
from qnets.graph.nodes import Conv, Node, Pool, Value, require
from qnets.graph.structure import Constant, Remap, Reshape, offsets_through
from qnets.window import Shape

LONGEST_PERIOD, LARGEST_STEP = 32, 2**12


class _Indivisible(ValueError):
    """An axis's growth would have to be `factor` times as large to pass through a stride."""

    def __init__(self, axis: int, factor: int) -> None:
        self.axis, self.factor = axis, factor


def size_step(graph: Graph) -> Shape:
    """The least growth of each spatial axis that all strides divide, so that no padding changes; or () if none does."""
    step = np.ones(len(graph.input_shape) - 1, int)
    while len(step) and step.max() <= LARGEST_STEP:
        try:
            resized(graph, tuple(np.add(graph.input_shape[1:], step).tolist()))
            return tuple(step.tolist())
        except _Indivisible as error:
            step[error.axis] *= error.factor
        except ValueError:
            break
    return ()


def resized(graph: Graph, size: Shape) -> Graph:
    nodes, values = [], [input_value((graph.input_shape[0], *size), graph.pixels)]
    for node in graph.nodes:
        old, new = graph.values[node.inputs[0]], values[node.inputs[0]]
        if old.shape != new.shape and not isinstance(node, Constant):
            node = _grown(node, old, new, len(size))
        nodes.append(node)
        values.append(node.output(*(values[index] for index in node.inputs)))
    return replace(graph, input_shape=values[0].shape, nodes=tuple(nodes), features=())


def _grown(node: Node, old: Value, new: Value, dims: int) -> Node:
    """For an input whose last `dims` axes have changed."""
    size, growth = old.shape[-dims:], np.subtract(new.shape, old.shape)[-dims:].tolist()
    match node:
        case Reshape():
            require(node.shape[-dims:] == size and len(node.shape) > dims, "it flattens its input")
            return replace(node, shape=node.shape[:-dims] + new.shape[-dims:])
        case Remap():
            return _stretched(node, old, new, growth)
        case Pool() | Conv():
            window = node.window
            kernel, stride = list(window.kernel), list(window.stride)
            for axis in range(-dims, 0):
                if isinstance(node, Pool) and kernel[axis] == size[axis] and window.margins[axis] == (0, 0):
                    kernel[axis] = stride[axis] = new.shape[axis]  # a global pool stays one
                else:
                    _periods(axis, growth[axis], stride[axis])
            return replace(node, window=replace(window, kernel=tuple(kernel), stride=tuple(stride)))
    return node


def _periods(axis: int, growth: int, period: int) -> int:
    if growth % period:
        raise _Indivisible(axis, period // math.gcd(growth, period))
    return growth // period


def _stretched(node: Remap, old: Value, new: Value, growth: list[int]) -> Remap:
    require(len(node.shape) > len(growth), "it drops a spatial axis")
    first = int(node.lines[0][node.lines[0] >= 0].min())  # the least index read, to which the other axes add nothing
    lines: list[np.ndarray] = []
    for axis, offsets in enumerate(node.lines, -len(node.shape)):
        indices = offsets + first * bool(lines)
        line = np.stack([*np.unravel_index(indices.clip(0), old.shape), indices < 0], 1)  # coordinates; is it padding?
        line = _with_growth(line, axis, growth[axis]) if axis >= -len(growth) and growth[axis] else line
        lines.append(np.where(line[:, -1], -1, np.ravel_multi_index(tuple(line[:, :-1].T), new.shape)))
    crossing = int(np.ravel_multi_index(np.unravel_index(first, old.shape), new.shape))
    return replace(node, shape=tuple(map(len, lines)), offsets=offsets_through(lines, crossing))


def _period_of(line: np.ndarray, along: np.ndarray) -> tuple[int, int]:
    """The shortest period of a line's middle half, and how far `along` the input each one advances."""
    for length in range(1, min(LONGEST_PERIOD, len(line) // 2) + 1):
        times = max(2, len(line) // 2 // length + 1)
        start = (len(line) - times * length) // 2
        advance = int(((line[start + length :][:length] - line[start:][:length]) @ along).max())
        if advance > 0 and _repeats(line, start, length, times, advance * along):
            return length, advance
    raise ValueError("it does not repeat along a spatial axis")


def _with_growth(line: np.ndarray, axis: int, growth: int) -> np.ndarray:
    """Repeats or drops periods in the middle of a line. What reads from beyond them moves along."""
    along = np.eye(line.shape[1], dtype=int)[axis - 1]
    length, advance = _period_of(line, along)
    start = len(line) // 2 - length
    count = _periods(axis, growth, advance)
    if count < 0:
        start += count // 2 * length + length
        require(start >= 0 and _repeats(line, start, length, 1 - count, advance * along), "its input is too small")
    period, is_read = line[start : start + length], line[:, -1] == 0
    cut = period[period[:, -1] == 0, axis - 1].min()
    is_beyond = is_read & (line[:, axis - 1] >= cut)
    head = line[:start] + growth * along * (is_beyond & (line[:, axis - 1] > cut + advance))[:start, None]
    tail = (line + growth * along * is_beyond[:, None])[start + max(0, -count) * length :]
    return np.concatenate([head, *(period + index * advance * along for index in range(count)), tail])


def _repeats(line: np.ndarray, start: int, length: int, times: int, advance: np.ndarray) -> bool:
    """Whether each of these periods is the one before it, moved on."""
    periods = [line[start + index * length :][:length] for index in range(times)]
    return all(len(b) == length and (b == a + advance * (1 - a[:, -1:])).all() for a, b in itertools.pairwise(periods))
