"""Which values fit in planes of bits."""

from collections.abc import Collection

SIGNS = {-1.0, 0.0, 1.0}


def is_signs(levels: Collection[float]) -> bool:
    """Whether these are all −1, 0 or 1. No levels at all stands for floats, so that is not."""
    return bool(levels) and set(levels) <= SIGNS
