"""Checking what a packed model is given."""

from typing import Any

import numpy as np

from qnets.checks import PIXEL_TOLERANCE
from qnets.graph import Graph


def checked_input(graph: Graph, x: Any) -> np.ndarray:
    """The batch as contiguous float32, or an error that says what is wrong with it. The kernels look for NaN."""
    x = np.asarray(x)
    if x.shape[1:] != graph.input_shape:
        if graph.input_parts:
            raise TypeError(f"this model takes {len(graph.input_parts)} inputs, got 1")
        raise ValueError(_wrong_shape(graph.input_shape, x.shape))
    if graph.pixels:
        x = _as_pixels(x)
    elif x.dtype.kind != "f":
        hint = "; divide 8-bit pixels by 255, or freeze with a uint8 example" if x.dtype == np.uint8 else ""
        raise TypeError(f"expected floating-point input, got {x.dtype}{hint}")
    x = np.ascontiguousarray(x, np.float32)
    if graph.missing and np.isinf(x).any():
        raise ValueError("the input holds an infinity; only NaN can stand for a missing value")
    return x if x.flags.aligned else x.copy()


def _wrong_shape(expected: tuple[int, ...], found: tuple[int, ...]) -> str:
    hint = ""
    if found == expected:
        hint = "; for one example, add a batch axis with x[None]"
    elif found[1:] == (*expected[1:], expected[0]):
        hint = "; if it is channels-last, move the last axis to place 1, as with np.moveaxis(x, -1, 1)"
    return f"expected input shaped (N, {', '.join(map(str, expected))}), got {found}{hint}"


def _as_pixels(x: np.ndarray) -> np.ndarray:
    """Bytes pass. So do floats that are bytes over 255, which is what the model was trained on."""
    if x.dtype == np.uint8:
        return x
    if x.dtype.kind == "f":
        pixels = np.rint(x * 255).clip(0, 255)
        if (np.abs(pixels - x * 255) < PIXEL_TOLERANCE).all():
            return pixels
    raise ValueError(f"this model takes 8-bit pixels, as uint8 or as uint8 / 255; got other values, of {x.dtype}")
