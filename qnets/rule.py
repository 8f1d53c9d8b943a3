"""A step quantizer as numbers, which back ends take in place of a module. It needs neither torch nor Numba."""

from typing import Any, NamedTuple


class Rule(NamedTuple):
    """The value is `low` where x < below, `high` where x > above, and `middle` elsewhere.

    The slope is peak − fall·|x| where |x| ≤ width, and 0 elsewhere. Give floats: an int would compile a kernel anew.
    """

    below: float = 0.0
    above: float = 0.0
    low: float = -1.0
    middle: float = 0.0
    high: float = 1.0
    width: float = 0.0
    peak: float = 1.0
    fall: float = 0.0

    def values(self, x: Any) -> Any:
        """On a tensor."""
        middle = x.new_full(x.shape, self.middle)
        return middle.masked_fill_(x < self.below, self.low).masked_fill_(x > self.above, self.high)

    def slope(self, x: Any) -> Any:
        """On a tensor. A flat slope is a boolean mask."""
        size = x.abs()
        return (self.peak - self.fall * size) * (size <= self.width) if self.fall else size <= self.width


NO_RULE = Rule()  # fills the argument's place when a kernel is told not to quantize
