"""Rows of int8 or floats times weights that stay packed, at 1, 2 or 4 bits each. A weight is low + step·code."""

from collections.abc import Callable

import numpy as np

Array = np.ndarray


def pack_codes(codes: Array, bits: int) -> Array:
    """Codes (out, in) below 2^bits → uint8 (⌈out / 16⌉, ⌈in·bits / 32⌉, 64), padded with zeros, on every processor.

    Seen as (block, step, lane, j) of shape (·, ·, 16, 4), a byte holds 8 / bits fields, from its low bits up.
    Field f is the code of output 16·block + lane and input (32 / bits)·step + 4·f + j.
    """
    fields = 8 // bits
    codes = np.pad(codes, [(0, -len(codes) % 16), (0, -codes.shape[1] % (4 * fields))])
    parts = codes.reshape(len(codes) // 16, 16, -1, fields, 4).transpose(3, 0, 2, 1, 4)
    return np.ascontiguousarray(sum(part << bits * f for f, part in enumerate(parts))).reshape(len(codes) // 16, -1, 64)


def unpack_codes(packed: Array, out: int, inputs: int, bits: int) -> Array:
    """The codes (out, inputs) that `pack_codes` was given."""
    by_output = packed.reshape(len(packed), -1, 16, 1, 4).swapaxes(1, 2)
    codes = by_output >> np.arange(0, 8, bits, dtype=np.uint8)[:, None] & (1 << bits) - 1
    return codes.reshape(16 * len(packed), -1)[:out, :inputs]


def multiply(
    x: Array,
    packed: Array,
    out: int,
    bits: int,
    low: float,
    step: float,
    launch: Callable[..., None] | None = None,
    *,
    absmax: int = 0,
    scale: Array | None = None,
    bias: Array | None = None,
) -> Array:
    """(x · weightsᵀ)·scale + bias, as float32 (rows, out).

    Args:
        x: int8 or float32 (rows, in).
        packed: From `pack_codes`.
        out: The number of outputs.
        bits: In a code.
        low: The weight of code 0.
        step: Between the weights of neighbouring codes.
        launch: `launch.run_kernel`, to work on torch's threads. By default the caller's thread works alone.
        absmax: 127, or less for fewer bits, first rounds each float row to whole multiples of max|x| / absmax,
            with halves to even. With 0, floats are not rounded.
        scale: float32 (out,)
        bias: float32 (out,)
    """
    unit = np.float32(1)
    if absmax:
        unit = np.maximum(np.abs(x).max(1, keepdims=True) / np.float32(absmax), np.finfo(np.float32).tiny)
        x = np.rint(x / unit)
    weights = np.float32(low) + np.float32(step) * unpack_codes(packed, out, x.shape[1], bits)
    return x @ weights.T * unit * (1 if scale is None else scale) + (0 if bias is None else bias)
