"""Checks of arguments that name the one at fault."""

from numbers import Integral
from typing import Any

PIXEL_TOLERANCE = 0.01  # how far 255·x may lie from a whole number, for a float x to pass as a pixel


def whole_number(name: str, value: Any, least: int = 1) -> int:
    """The value as an int. NumPy's integers count, and True and 2.0 do not."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        wanted = "a positive whole number" if least == 1 else f"a whole number from {least} up"
        raise ValueError(f"{name} must be {wanted}, got {value!r}")
    return int(value)


def check_sizes(**sizes: Any) -> None:
    """Refuses sizes that are not positive whole numbers."""
    for name, size in sizes.items():
        whole_number(name, size)


def class_names(classes: Any) -> tuple[str, ...]:
    """Names in the order of their labels. A dictionary or a set would give them in another."""
    if isinstance(classes, str | dict | set | frozenset):
        raise TypeError(f"classes must be a list of names in the order of their labels, got a {type(classes).__name__}")
    return tuple(map(str, () if classes is None else classes))
