"""Finding the rows that are whole numbers over a denominator, and taking the rounding out of rows."""

import numpy as np
from numba import types

from qnets.backends.cpu.kernels.jit import inlined, kernel

Array = np.ndarray
GLANCE = 128  # elements between chances to give up on a denominator
WHOLE = -1.0  # stands for the noise of a row that has a denominator


@inlined
def _fits(row: Array, denominator: np.float32, tolerance: np.float32) -> bool:
    for start in range(0, len(row), GLANCE):
        part, fits = row[start : start + GLANCE], True
        for index in range(len(part)):
            code = part[index] * denominator
            fits &= abs(code - np.rint(code)) <= tolerance
        if not fits:
            return False
    return True


def _find_denominators(rows: Array, candidates: Array, noise: Array, found: Array) -> tuple[bool, bool, bool]:
    """Gives each row the first candidate that fits, with the noise `WHOLE`, or else 1.

    Tells whether any row is whole, any has a denominator above 1, and any is not whole.
    """
    whole, scaled = 0, False
    for index in range(len(rows)):
        found[index] = 1
        for denominator in candidates:
            if _fits(rows[index], denominator, noise[index] * denominator):
                found[index], noise[index] = denominator, WHOLE
                whole, scaled = whole + 1, scaled or denominator > 1
                break
    return whole > 0, scaled, whole < len(rows)


def _remove_noise(rows: Array, noise: Array, gains: Array) -> None:
    """Rounds the whole rows. In the others, element i becomes zero if it is within noise·gains[i] of it."""
    for index in range(len(rows)):
        row, own = rows[index], noise[index]
        if own == WHOLE:
            for at in range(len(row)):
                row[at] = np.rint(row[at])
        else:
            for at in range(len(gains)):
                row[at] = np.float32(0) if abs(row[at]) <= own * gains[at] else row[at]


_rows, _floats = types.float32[:, ::1], types.float32[::1]
find_denominators = kernel(_find_denominators, (_rows, _floats, _floats, _floats))
remove_noise = kernel(_remove_noise, (_rows, _floats, _floats))
