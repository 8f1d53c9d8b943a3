"""Which levels fit in planes of bits, and which are whole numbers in some unit."""

from collections.abc import Collection, Sequence

SIGNS = {-1.0, 0.0, 1.0}


def is_signs(levels: Collection[float]) -> bool:
    """Whether these are all −1, 0 or 1. No levels at all stands for floats, so that is not."""
    return bool(levels) and set(levels) <= SIGNS


def is_whole(levels: Collection[float]) -> bool:
    """Whether there are levels, and all are whole numbers."""
    return bool(levels) and not any(level % 1 for level in levels)


def unit_of(levels: Sequence[float]) -> float:
    """A number of which all of these levels, which are not whole, are small whole multiples; or else 1."""
    if len(levels) < 2 or is_whole(levels):
        return 1.0
    largest = max(abs(level) for level in levels)
    for steps in range(1, 256):
        if all(abs(level / largest * steps - round(level / largest * steps)) < 1e-6 * steps for level in levels):
            return largest / steps
    return 1.0
