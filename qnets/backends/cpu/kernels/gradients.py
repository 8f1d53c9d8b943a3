"""Both gradients of a layer whose inputs and weights are the planes of signs that `training.pack_signs` makes.

The gradient arrives pooled, with the choices that the forward pass noted, and is spread out as it is read.
Scratch begins with the tables, then the 32 vectors that they are made of, a square for transposing, and 32 addresses.
"""

from typing import Any

import numpy as np

from qnets.backends.cpu.kernels.jit import routine
from qnets.backends.cpu.kernels.openmp import shared
from qnets.backends.cpu.kernels.signed_sums import (
    PASS,
    TABLE_BYTES,
    UNIT_BYTES,
    VECTOR,
    add_signed,
    index_signs,
    tabulate,
)
from qnets.backends.cpu.kernels.threads import address, claim, complete, wait_for
from qnets.backends.cpu.kernels.vectors import (
    LANES,
    addresses_at,
    clear,
    equal,
    load,
    load_bytes,
    load_first,
    splat,
    store,
    store_first,
    transpose,
    where_set,
)

Array = np.ndarray
PASSES_AT_ONCE = 16
_VALUES = TABLE_BYTES
_SQUARE = _VALUES + PASS * VECTOR
_ROWS = _SQUARE + LANES * VECTOR
_SUMS = _ROWS + 8 * PASS


def weight_scratch_bytes(units: int, units_each: int, kept_blocks: int) -> int:
    """After the small parts come the sums, a round's words of signs, and a row of clear bits."""
    return _SUMS + units_each * (kept_blocks * LANES * VECTOR + PASSES_AT_ONCE * UNIT_BYTES) + 2 * units + VECTOR


def input_scratch_bytes(sources: int, units_each: int) -> int:
    """After the small parts come the sums."""
    return _SUMS + sources * units_each * LANES * VECTOR


@routine
def gradient_at(gradient: int, choices: int, channels: int, row: int, window: int, c: int) -> Any:
    """The gradient of 16 channels at one window of a pool: zero where another window was the maximum."""
    values = load_first(gradient + 4 * (row * channels + c), channels - c)
    if not choices:
        return values
    chosen = load_bytes(choices + row * ((channels + LANES - 1) & -LANES) + c)
    return where_set(equal(chosen, splat(np.float32(window))), values, splat(0.0))


@routine
def _write_transposed(target: int, stride: int, rows: int, columns: int, vectors: int, square: int) -> None:
    """Writes lane i of vector j to row i and column j, for 16 vectors, as far as there are rows and columns."""
    transpose(square, VECTOR, vectors, VECTOR)
    for row in range(min(rows, LANES)):
        store_first(target + row * stride, load(square + row * VECTOR), columns)


@routine
def _index_inputs(
    bits: Array, table: Array, start: int, units: range, per_tap: int, zeros: int, rows: int, to: int
) -> None:
    """The words of signs of some units of inputs, for the 32 windows from `start`. Padding reads the row `zeros`."""
    for unit in units:
        tap, part = divmod(unit, per_tap)
        if unit == units.start or part == 0:
            image, position = divmod(start, len(table))
            for k in range(PASS):
                read = table[position, tap]
                at = address(bits) + image * bits.strides[0] + read * bits.strides[1]
                addresses_at(rows)[k] = at if read >= 0 and image < len(bits) else zeros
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
            g = gradient_at(address(gradient), choices, channels, row, choice, c)
        store(values + k * VECTOR, g)
        if len(totals):
            at = address(totals) + window * totals.strides[0] + 4 * c
            store(at, load(at) + g)
            window = 0 if window + 1 == len(totals) else window + 1
        row, choice = (row + 1, 0) if choice + 1 == pooled else (row, choice + 1)


@shared
def weight_gradient(
    progress: int,
    tables: int,
    gradient: Array,
    choices: Array,
    bits: Array,
    table: Array,
    planes: int,
    low: float,
    spacing: float,
    units_each: int,
    blocks_each: int,
    kept_blocks: int,
    out: Array,
    totals: Array,
) -> None:
    """out[channel, (tap, plane, input)] = Σ gradient·sign, reading padding as clear bits. Lanes are channels.

    `totals` (windows, channels) receives the gradient summed over images, from which the caller corrects for padding.
    Each task owns some units of 16 inputs and some blocks of 16 channels, so threads never share a sum.
    If one round of passes covers all windows, `kept_blocks` may be 1: each block then reuses the same cached sums.
    """
    images, positions, channels = gradient.shape
    pooled, windows = len(table) // positions, images * len(table)
    per_tap, blocks = planes * bits.shape[3] // 2, -(-channels // LANES)
    all_units, block_ranges = table.shape[1] * per_tap, -(-blocks // blocks_each)
    noted = address(choices) if pooled > 1 else 0
    block_bytes, pass_bytes = units_each * LANES * VECTOR, units_each * UNIT_BYTES
    values, rows, signs = tables + _VALUES, tables + _ROWS, tables + _SUMS + kept_blocks * block_bytes
    zeros = signs + PASSES_AT_ONCE * pass_bytes

    tasks, task = -(-all_units // units_each) * block_ranges, claim(progress)
    while task < tasks:
        first_unit, first_block = task // block_ranges * units_each, task % block_ranges * blocks_each
        units = range(first_unit, min(all_units, first_unit + units_each))
        my_blocks, my_totals = min(blocks_each, blocks - first_block), totals[: len(totals) if first_unit == 0 else 0]
        my_totals[:, first_block * LANES : (first_block + my_blocks) * LANES] = 0
        clear(zeros, 2 * per_tap)
        for start in range(0, windows, PASSES_AT_ONCE * PASS):
            passes = min(PASSES_AT_ONCE, -(-(windows - start) // PASS))
            for turn in range(passes):
                _index_inputs(bits, table, start + turn * PASS, units, per_tap, zeros, rows, signs + turn * pass_bytes)
            for block in range(my_blocks):
                c, sums = (first_block + block) * LANES, tables + _SUMS + block % kept_blocks * block_bytes
                clear(sums, 0 if start else block_bytes)
                for turn in range(passes):
                    _load_windows(gradient, noted, pooled, start + turn * PASS, c, values, my_totals)
                    tabulate(tables, values, np.float32(low), np.float32(spacing))
                    add_signed(sums, tables, signs + turn * pass_bytes, len(units))
                for unit in range(len(units) if start + passes * PASS >= windows else 0):
                    to = address(out) + c * out.strides[0] + (first_unit + unit) * VECTOR
                    vectors = sums + unit * LANES * VECTOR
                    _write_transposed(to, out.strides[0], channels - c, LANES, vectors, tables + _SQUARE)
        task = complete(progress)
    wait_for(progress, tasks)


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
                g = gradient_at(address(gradient), choices, channels, (first + lane) * positions + position, choice, c)
            store(tables + _SQUARE + lane * VECTOR, g)
        transpose(tables + _VALUES + (c - start) * VECTOR, VECTOR, tables + _SQUARE, VECTOR)


@routine
def _index_weights(bits: Array, turn: int, signs: Array, rows: int) -> None:
    """Weight bits (channels, taps, 2, bytes) → one pass of the words of signs (pass, plane, tap, unit, …)."""
    _, planes, taps, units, _ = signs.shape
    for k in range(PASS):  # rows past the last meet a gradient of zero
        addresses_at(rows)[k] = address(bits) + min(turn * PASS + k, len(bits) - 1) * bits.strides[0]
    to = address(signs) + turn * signs.strides[0]
    for plane in range(planes):
        for tap in range(taps):
            for unit in range(units):
                index_signs(to, rows, tap * bits.strides[1] + plane * bits.strides[2] + 2 * unit)
                to += UNIT_BYTES


@shared
def input_gradient(
    progress: int,
    tables: int,
    gradient: Array,
    choices: Array,
    bits: Array,
    signs: Array,
    window: Array,
    units_each: int,
    out: Array,
) -> None:
    """out[image, position read, input] = Σ gradient·weight. Lanes are images, so any window is one vector's work.

    The first tasks fill `signs` from the weights' bits. Each later one owns 16 images and some units of 16 inputs.
    """
    images = len(gradient)
    positions, pooled, taps = window.shape
    passes, planes, _, units, _ = signs.shape
    _, sources, inputs = out.shape
    unit_ranges, noted = -(-units // units_each), address(choices) if pooled > 1 else 0
    values, square, sums = tables + _VALUES, tables + _SQUARE, tables + _SUMS

    tasks, task = passes + -(-images // LANES) * unit_ranges, claim(progress)
    while task < passes:
        _index_weights(bits, task, signs, tables + _ROWS)
        task = complete(progress)
    wait_for(progress, passes)
    while task < tasks:
        group, part = divmod(task - passes, unit_ranges)
        first_image, first_unit = group * LANES, part * units_each
        my_units = min(units_each, units - first_unit)
        stride = my_units * LANES * VECTOR
        clear(sums, sources * stride)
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
        task = complete(progress)
    wait_for(progress, tasks)
