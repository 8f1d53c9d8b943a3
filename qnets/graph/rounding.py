"""A quantizer with too many levels to store a threshold for each."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from qnets.graph.nodes import MAX_ELEMENTS, Threshold, Value, are_whole, bound_of, check_floats, check_levels, require

MOST_STAGES = 16
REACH = np.float32(2.0**60)  # no real value is further out


@dataclass(frozen=True, eq=False, kw_only=True)
class Rounding(Threshold):
    """y[c] = levels[clip(round(z) − lowest)], with halves to even, where z is x[c] after each of the `stages` in turn.

    `stages` (count, 3, channels) hold a scale, a shift and a divisor: z ← (scale·z + shift) / divisor, in float32, with
    the sum and the quotient rounded. A stage whose index is in `ties` instead moves z onto round(scale·z) / divisor,
    if that is no further away than its shift. All this is a step function, so it can also be read as thresholds.
    """

    stages: np.ndarray
    ties: tuple[int, ...] = ()
    lowest: int = 0
    # These are worked out when first read, and are not stored.
    thresholds: Any = field(init=False, repr=False, default=cached_property(lambda self: self._bisected()))
    falling: Any = field(init=False, repr=False, default=cached_property(lambda self: self._falls()))

    def output(self, x: Value) -> Value:
        check_levels(self.levels)
        check_floats(self.stages, (len(self.stages), 3, x.channels), "stages")
        require(1 <= len(self.stages) <= MOST_STAGES and self.stages[:, 2].all(), "its stages are not valid")
        require(are_whole(self.ties, 0) and max(self.ties, default=0) < len(self.stages), "its ties are not valid")
        require(type(self.lowest) is int and abs(self.lowest) <= 2**16 and self.repeat == 1, "its range is not valid")
        require(len(self.levels) * x.channels <= MAX_ELEMENTS, "it has too many channels")
        return Value(x.shape, self.levels, bound_of(self.levels))

    def indices(self, x: np.ndarray) -> np.ndarray:
        """Those of the levels, for float32 (rows, channels)."""
        with np.errstate(over="ignore", invalid="ignore"):
            for index, (scale, shift, divisor) in enumerate(self.stages):
                if index in self.ties:
                    nearest = np.rint(x * scale) / divisor
                    x = np.where(np.abs(nearest - x) <= shift, nearest, x)
                else:
                    x = (x.astype(np.float64) * scale + shift).astype(np.float32) / divisor
        return np.fmin(np.fmax(np.rint(x) - self.lowest, 0), len(self.levels) - 1).astype(int)

    def _falls(self) -> np.ndarray:
        first, last = self.indices(np.array([[-REACH], [REACH]]))
        return last < first

    def _bisected(self) -> np.ndarray:
        """Floats ascend as their signed bits do. `low` stays before each step, and `high` at or after it."""

        def floats(keys: np.ndarray) -> np.ndarray:
            return np.copysign(np.abs(keys).astype(np.int32).view(np.float32), keys, dtype=np.float32)

        limit, below = int(REACH.view(np.int32)), np.arange(len(self.levels) - 1)[:, None]
        low = np.full((len(below), len(self.falling)), -limit - 1)
        high = -low
        for _ in range(32):
            middle = (low + high + 1) // 2
            stepped = (self.indices(floats(middle)) > below) != self.falling
            low, high = np.where(stepped, low, middle), np.where(stepped, middle, high)
        return np.select([high <= -limit, high > limit], [np.float32(-np.inf), np.float32(np.inf)], floats(high))
