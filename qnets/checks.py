"""Checks of arguments that name the one at fault."""

from numbers import Integral
from typing import Any

PIXEL_TOLERANCE = 0.01  # how far 255·x may lie from a whole number, for a float x to pass as a pixel
FEW = 20  # so many different whole numbers may well be classes
TASKS = ("classes", "tokens", "labels", "regression", "custom")

Feature = str | tuple[str, str]  # a column of numbers; or a column and a category, for 1 where it holds that, else 0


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


def check_task(task: Any) -> None:
    if not isinstance(task, str) or task not in TASKS:
        raise ValueError(f"task must be one of {', '.join(map(repr, TASKS))}, got {task!r}")


def feature_names(features: Any) -> tuple[Feature, ...]:
    """Names, or pairs of a column's and a category's, in the order of the input's elements."""
    names = zip(class_names(features), () if features is None else features, strict=True)
    return tuple((str(pair[0]), str(pair[1])) if isinstance(pair, tuple | list) else name for name, pair in names)


def class_names(classes: Any) -> tuple[str, ...]:
    """Names in the order of their labels. A dictionary or a set would give them in another."""
    if isinstance(classes, str | dict | set | frozenset):
        raise TypeError(f"classes must be a list of names in the order of their labels, got a {type(classes).__name__}")
    return tuple(map(str, () if classes is None else classes))
