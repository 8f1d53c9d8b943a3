"""Maps between values as they are stored, channels last. A table holds flat indices, and −1 for a fill."""

import math

import numpy as np

from qnets.graph import Remap, Value
from qnets.window import Shape


def stored_order(table: np.ndarray, source: Shape) -> np.ndarray:
    """(positions, channels): where each element that a table picks from a value of this shape is stored."""
    channel, position = np.divmod(table, math.prod(source[1:]))
    return np.where(table < 0, -1, position * source[0] + channel).reshape(len(table), -1).T


def as_runs(order: np.ndarray) -> np.ndarray:
    """The same with rows that are each one run of the source, or all fill: whole ones if they are, else elements."""
    runs = np.where(order[:, :1] < 0, -1, order[:, :1] + np.arange(order.shape[1], dtype=order.dtype))
    return order if np.array_equal(order, runs) else order.reshape(-1, 1)


def positions_read(node: Remap, x: Value) -> np.ndarray | None:
    """For a map that leaves the channels as they are, the position that each of its own reads."""
    channels, *others = node.lines
    first = node.table[0].ravel() if others else channels[:1]
    keeps_channels = np.array_equal(channels - channels[0], x.positions * np.arange(x.channels))
    return first if keeps_channels and channels[0] >= 0 and first.max() < x.positions else None
