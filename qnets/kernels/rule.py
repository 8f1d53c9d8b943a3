"""A step quantizer as numbers, which kernels take as an argument. It loads without Numba."""

from typing import NamedTuple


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


NO_RULE = Rule()  # fills the argument's place when a kernel is told not to quantize
