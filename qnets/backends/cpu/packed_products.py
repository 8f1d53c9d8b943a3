"""Rows of int8 or floats times weights that stay packed, at 1, 2 or 4 bits each. A weight is low + step·code."""

from collections.abc import Callable
from typing import Any

import numpy as np

from qnets.backends.cpu.kernels.packed_rows import HEAD, ROWS, packed_rows
from qnets.backends.cpu.kernels.packed_tiles import block_sums
from qnets.backends.cpu.kernels.steps import aligned_copy, patch_stride
from qnets.backends.cpu.kernels.thread_pool import new_progress

Array = np.ndarray
BYTES_A_THREAD = 2**17  # of weights times rows: less work than this does not repay a thread
_ABSENT = np.empty(0, np.float32)


def pack_codes(codes: Array, bits: int) -> Array:
    """`ops.packed.pack_codes`, which describes the layout, for where there is no torch."""
    fields = 8 // bits
    codes = np.pad(codes, [(0, -len(codes) % 16), (0, -codes.shape[1] % (4 * fields))])
    blocks, steps = len(codes) // 16, codes.shape[1] // (4 * fields)
    quads = np.ascontiguousarray(codes, np.uint8).view(np.uint32).reshape(blocks, 16, steps, fields)
    words = np.bitwise_or.reduce([quads[..., f] << bits * f for f in range(fields)])
    return aligned_copy(words.swapaxes(1, 2)).view(np.uint8)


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
    (rows, inputs), steps = x.shape, -(-x.shape[1] * bits // 32)
    scale, bias = _by_output(scale, out), _by_output(bias, out)
    if bits not in (1, 2, 4) or packed.dtype != np.uint8 or packed.shape != (-(-out // 16), steps, 64):
        raise ValueError(f"{packed.dtype} {packed.shape} is not {out} × {inputs} packed codes of {bits} bits")
    if not 0 <= absmax <= 127:
        raise ValueError(f"absmax must be from 0 to 127, got {absmax}")
    fits_int32 = low % 1 == step % 1 == 0 and 128 * inputs * (abs(low) + abs(step) * 2**bits) < 2**31
    on_bytes = (absmax > 0 or x.dtype == np.int8) and fits_int32
    x = np.ascontiguousarray(x, np.int8 if on_bytes and not absmax else np.float32)
    y = np.empty((rows, out), np.float32)
    if not (inputs and y.size):
        return np.add(np.zeros_like(y), bias if len(bias) else 0)

    stride = patch_stride(steps * 32 // bits * (1 if on_bytes else 4))
    arrays = x.view(np.uint8), np.ascontiguousarray(packed), scale, bias, y
    numbers = block_sums(bits, on_bytes), on_bytes, stride, absmax, float(low), float(step)
    worth = rows * packed.size / (BYTES_A_THREAD if on_bytes else BYTES_A_THREAD // 2)
    (launch or _alone)(packed_rows, worth, HEAD + min(rows, ROWS) * stride, *arrays, *numbers)
    return y


def _by_output(numbers: Array | None, out: int) -> Array:
    if numbers is None:
        return _ABSENT
    if numbers.shape != (out,):
        raise ValueError(f"expected a scale or a bias of shape ({out},), got {numbers.shape}")
    return np.ascontiguousarray(numbers, np.float32)


def _alone(kernel: Any, worth: float, *arguments: Any) -> None:
    kernel(new_progress(), 0, 1, 1, *arguments)
