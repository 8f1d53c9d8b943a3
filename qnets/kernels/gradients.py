"""Both gradients of a layer whose inputs and weights are the planes of signs that `training.pack_signs` makes.

The gradient arrives pooled, with the choices that the forward pass noted, and is spread out as it is read.
Scratch begins with the tables, then the 32 vectors that they are made of, a square for transposing, and 32 addresses.
"""

from typing import Any

import numpy as np

from qnets.kernels.jit import kernel, routine
from qnets.kernels.signed_sums import PASS, TABLE_BYTES, UNIT_BYTES, VECTOR, add_signed, index_signs, tabulate
from qnets.kernels.threads import address, aligned, claim, complete, wait_for
from qnets.kernels.vectors import (
    LANES,
    addresses_at,
    equal,
    load,
    load_bytes,
    load_first,
    splat,
    store,
    store_first,
    transpose,
    where_set,
)  # fmt: skip

Array = np.ndarray
PASSES_AT_ONCE = 16
_VALUES = TABLE_BYTES
_SQUARE = _VALUES + PASS * VECTOR
_ROWS = _SQUARE + LANES * VECTOR
_SUMS = _ROWS + 8 * PASS
SMALL_SCRATCH = 64 + _SUMS


@routine
def _gradient_at(gradient: int, choices: int, channels: int, row: int, window: int, c: int) -> Any:
    """The gradient of 16 channels at one window of a pool: zero where another window was the maximum."""
    values = load_first(gradient + 4 * (row * channels + c), channels - c)
    if not choices:
        return values
    chosen = load_bytes(choices + row * ((channels + LANES - 1) & -LANES) + c)
    return where_set(equal(chosen, splat(np.float32(window))), values, splat(0.0))


@routine
def _clear(start: int, count: int) -> None:
    for at in range(start, start + count, VECTOR):
        store(at, splat(0.0))


@routine
def _write_transposed(target: int, stride: int, rows: int, columns: int, vectors: int, square: int) -> None:
    """Writes lane i of vector j to row i and column j, for 16 vectors, as far as there are rows and columns."""
    transpose(square, VECTOR, vectors, VECTOR)
    for row in range(min(rows, LANES)):
        store_first(target + row * stride, load(square + row * VECTOR), columns)


@routine
def _index_inputs(
    bits: Array, table: Array, start: int, units: range, per_tap: int, clear: int, rows: int, to: int
) -> None:
    """The words of signs of some units of inputs, for the 32 windows from `start`. Padding reads the row `clear`."""
    for unit in units:
        tap, part = divmod(unit, per_tap)
        if unit == units.start or part == 0:
            image, position = divmod(start, len(table))
            for k in range(PASS):
                read = table[position, tap]
                at = address(bits) + image * bits.strides[0] + read * bits.strides[1]
                addresses_at(rows)[k] = at if read >= 0 and image < len(bits) else clear
                image, position = (image + 1, 0) if position + 1 == len(table) else (image, position + 1)
        index_signs(to + (unit - units.start) * UNIT_BYTES, rows, 2 * part)


@routine
def _load_windows(gradient: Array, choices: int, pooled: int, start: int, c: int, values: int, totals: Array) -> None:
    """The gradient of 16 channels at the 32 windows from `start`. It is added to `totals` too, unless that is empty."""
    images, positions, channels = gradient.shape
    (row, choice), window = divmod(start, pooled), start % (positions * pooled)
    for k in range(PASS):
        g = splat(0.0)
        if row < images * positions:
            g = _gradient_at(address(gradient), choices, channels, row, choice, c)
        store(values + k * VECTOR, g)
        if len(totals):
            at = address(totals) + window * totals.strides[0] + 4 * c
            store(at, load(at) + g)
            window = 0 if window + 1 == len(totals) else window + 1
        row, choice = (row + 1, 0) if choice + 1 == pooled else (row, choice + 1)


@kernel
def weight_gradient(
    progress: Array, scratch: Array, gradient: Array, choices: Array, bits: Array, table: Array, planes: int,
    low: np.float32, spacing: np.float32, units_each: int, blocks_each: int, out: Array, totals: Array,
) -> None:  # fmt: skip
    """out[channel, (tap, plane, input)] = Σ gradient·sign, reading padding as clear bits. Lanes are channels.

    `totals` (windows, channels) receives the gradient summed over images, from which the caller corrects for padding.
    Each task owns some units of 16 inputs and some blocks of 16 channels, so threads never share a sum.
    """
    images, positions, channels = gradient.shape
    pooled, windows = len(table) // positions, images * len(table)
    per_tap, blocks = planes * bits.shape[3] // 2, -(-channels // LANES)
    all_units, block_ranges = table.shape[1] * per_tap, -(-blocks // blocks_each)
    noted, tables = address(choices) if pooled > 1 else 0, aligned(address(scratch))
    block_bytes, pass_bytes = units_each * LANES * VECTOR, units_each * UNIT_BYTES
    values, rows, sums = tables + _VALUES, tables + _ROWS, tables + _SUMS
    signs = sums + blocks_each * block_bytes
    clear = signs + PASSES_AT_ONCE * pass_bytes

    tasks, task = -(-all_units // units_each) * block_ranges, claim(address(progress))
    while task < tasks:
        first_unit, first_block = task // block_ranges * units_each, task % block_ranges * blocks_each
        units = range(first_unit, min(all_units, first_unit + units_each))
        my_blocks, my_totals = min(blocks_each, blocks - first_block), totals[: len(totals) if first_unit == 0 else 0]
        _clear(sums, my_blocks * block_bytes)
        _clear(clear, 2 * per_tap)
        for start in range(0, windows, PASSES_AT_ONCE * PASS):
            passes = min(PASSES_AT_ONCE, -(-(windows - start) // PASS))
            for turn in range(passes):
                _index_inputs(bits, table, start + turn * PASS, units, per_tap, clear, rows, signs + turn * pass_bytes)
            for block in range(my_blocks):
                c = (first_block + block) * LANES
                for turn in range(passes):
                    _load_windows(gradient, noted, pooled, start + turn * PASS, c, values, my_totals)
                    tabulate(tables, values, low, spacing)
                    add_signed(sums + block * block_bytes, tables, signs + turn * pass_bytes, len(units))
        for block in range(my_blocks):
            c = (first_block + block) * LANES
            for unit in units:
                to = address(out) + c * out.strides[0] + unit * VECTOR
                vectors = sums + block * block_bytes + (unit - first_unit) * LANES * VECTOR
                _write_transposed(to, out.strides[0], channels - c, LANES, vectors, tables + _SQUARE)
        task = complete(address(progress))
    wait_for(address(progress), tasks)


@routine
def _load_images(
    gradient: Array, choices: int, first: int, position: int, choice: int, start: int, tables: int
) -> None:
    """The gradient of the 32 channels from `start` at one window: a vector each, with a lane for each of 16 images."""
    images, positions, channels = gradient.shape
    for c in range(start, start + PASS, LANES):
        for lane in range(LANES):
            g = splat(0.0)
            if first + lane < images and c < channels:
                g = _gradient_at(address(gradient), choices, channels, (first + lane) * positions + position, choice, c)
            store(tables + _SQUARE + lane * VECTOR, g)
        transpose(tables + _VALUES + (c - start) * VECTOR, VECTOR, tables + _SQUARE, VECTOR)


@kernel
def index_weights(progress: Array, scratch: Array, bits: Array, signs: Array) -> None:
    """Weight bits (channels, taps, 2, bytes) → words of signs (pass, plane, tap, unit, …) for `input_gradient`."""
    tasks, planes, taps, units, _ = signs.shape
    task = claim(address(progress))
    while task < tasks:
        for k in range(PASS):  # rows past the last meet a gradient of zero
            addresses_at(address(scratch))[k] = address(bits) + min(task * PASS + k, len(bits) - 1) * bits.strides[0]
        to = address(signs) + task * signs.strides[0]
        for plane in range(planes):
            for tap in range(taps):
                for unit in range(units):
                    index_signs(to, address(scratch), tap * bits.strides[1] + plane * bits.strides[2] + 2 * unit)
                    to += UNIT_BYTES
        task = complete(address(progress))
    wait_for(address(progress), tasks)


@kernel
def input_gradient(
    progress: Array, scratch: Array, gradient: Array, choices: Array, signs: Array, window: Array, units_each: int,
    out: Array,
) -> None:  # fmt: skip
    """out[image, position read, input] = Σ gradient·weight. Lanes are images, so any window is one vector's work.

    Each task owns 16 images and some units of 16 inputs.
    """
    images = len(gradient)
    positions, pooled, taps = window.shape
    passes, planes, _, units, _ = signs.shape
    _, sources, inputs = out.shape
    unit_ranges, noted = -(-units // units_each), address(choices) if pooled > 1 else 0

    tables = aligned(address(scratch))
    values, square, sums = tables + _VALUES, tables + _SQUARE, tables + _SUMS

    tasks, task = -(-images // LANES) * unit_ranges, claim(address(progress))
    while task < tasks:
        first_image, first_unit = task // unit_ranges * LANES, task % unit_ranges * units_each
        my_units = min(units_each, units - first_unit)
        stride = my_units * LANES * VECTOR
        _clear(sums, sources * stride)
        for position in range(positions):
            for choice in range(pooled):
                for turn in range(passes):
                    _load_images(gradient, noted, first_image, position, choice, turn * PASS, tables)
                    tabulate(tables, values, np.float32(-1 / planes), np.float32(2 / planes))
                    for tap in range(taps):
                        read = window[position, choice, tap]
                        for plane in range(planes if read >= 0 else 0):
                            unit = ((turn * planes + plane) * taps + tap) * units + first_unit
                            add_signed(sums + read * stride, tables, address(signs) + unit * UNIT_BYTES, my_units)
        for read in range(sources):
            for unit in range(my_units):
                c = (first_unit + unit) * LANES
                to = address(out) + first_image * out.strides[0] + read * out.strides[1] + 4 * c
                vectors = sums + read * stride + unit * LANES * VECTOR
                _write_transposed(to, out.strides[0], images - first_image, inputs - c, vectors, square)
        task = complete(address(progress))
    wait_for(address(progress), tasks)
