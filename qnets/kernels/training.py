"""Kernels for a layer in training whose inputs and weights are all −1, 0 or 1.

Rows of signs are stored as two planes of bits: where the value is 1, then where it is at least 0.
The gradient arrives pooled, with the choices that the forward pass noted, and is spread out as it is read.
"""

from typing import Any

import numpy as np

from qnets.kernels.jit import kernel, routine
from qnets.kernels.product import multiply
from qnets.kernels.signed_sums import PASS, TABLE_BYTES, UNIT_BYTES, VECTOR, add_signed, index_signs, tabulate
from qnets.kernels.threads import address, aligned, claim, complete, wait_for
from qnets.kernels.vectors import (
    LANES, addresses_at, equal, load, load_bytes, load_first, masks_at, splat, store, store_first, transpose, where_set,
)  # fmt: skip

Array = np.ndarray
MINUS_ONE, ZERO, OTHER = range(3)  # what `pack_signs` has seen
PASSES_AT_ONCE = 16
SMALL_SCRATCH = 64 + TABLE_BYTES + PASS * (VECTOR + 8) + LANES * VECTOR


@kernel
def pack_signs(progress: Array, _: Array, values: Array, bits: Array, seen: Array) -> None:
    """Floats (rows, channels) → bits (rows, 2, bytes). It gives up on meeting any other value."""
    rows, channels = values.shape
    chunk = 1 + 2**16 // channels
    tasks, task = -(-rows // chunk), claim(address(progress))
    while task < tasks:
        minus_ones = zeros = others = 0
        for row in range(task * chunk, min(rows, (task + 1) * chunk)):
            if others or seen[OTHER]:
                break
            to = masks_at(address(bits) + row * bits.strides[0])
            for c in range(0, channels, LANES):
                x = load_first(address(values) + 4 * (row * channels + c), channels - c)
                used = (1 << min(LANES, channels - c)) - 1
                one, zero, minus_one = equal(x, splat(1.0)), equal(x, splat(0.0)) & used, equal(x, splat(-1.0))
                to[c // LANES], to[bits.shape[2] // 2 + c // LANES] = one, one | zero
                minus_ones, zeros, others = minus_ones | minus_one, zeros | zero, others | (one | zero | minus_one) ^ used
        for kind, found in enumerate((minus_ones, zeros, others)):
            if found:
                seen[kind] = True
        task = complete(address(progress))
    wait_for(address(progress), tasks)


@kernel
def forward(progress: Array, scratch: Array, steps: Array, bits: Array, out: Array, choices: Array) -> None:
    """The pooled sums (rows, channels), and the choice that each pool made."""
    step, rows = steps[0], len(out)
    tasks, task = -(-rows // step.chunk), claim(address(progress))
    while task < tasks:
        first = task * step.chunk
        multiply(step, address(bits), address(choices), address(out), first, min(step.chunk, rows - first), aligned(address(scratch)))
        task = complete(address(progress))
    wait_for(address(progress), tasks)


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


@kernel
def weight_gradient(
    progress: Array, scratch: Array, gradient: Array, choices: Array, bits: Array, window: Array, planes: int,
    low: np.float32, spacing: np.float32, units_each: int, blocks_each: int, out: Array, totals: Array,
) -> None:  # fmt: skip
    """out[channel, (tap, plane, input)] = Σ gradient·sign, reading padding as clear bits. Lanes are channels.

    `totals` (windows, channels) receives the gradient summed over images, from which the caller corrects for padding.
    Each task owns some units of 16 inputs and some blocks of 16 channels, so threads never share a sum.
    """
    images, _, channels = gradient.shape
    positions, pooled, taps = window.shape
    table, windows = window.reshape(-1, taps), positions * pooled
    units_per_tap, blocks = planes * bits.shape[3] // 2, -(-channels // LANES)
    units, block_ranges = taps * units_per_tap, -(-blocks // blocks_each)
    noted = address(choices) if pooled > 1 else 0

    tables = aligned(address(scratch))
    values = tables + TABLE_BYTES
    square = values + PASS * VECTOR
    rows = square + LANES * VECTOR
    sums = rows + 8 * PASS
    signs = sums + blocks_each * units_each * LANES * VECTOR
    clear_row = signs + PASSES_AT_ONCE * units_each * UNIT_BYTES

    tasks, task = -(-units // units_each) * block_ranges, claim(address(progress))
    while task < tasks:
        first_unit, first_block = task // block_ranges * units_each, task % block_ranges * blocks_each
        my_units, my_blocks = min(units_each, units - first_unit), min(blocks_each, blocks - first_block)
        _clear(sums, my_blocks * my_units * LANES * VECTOR)
        _clear(clear_row, 2 * units_per_tap)
        for start in range(0, images * windows, PASSES_AT_ONCE * PASS):
            passes = min(PASSES_AT_ONCE, -(-(images * windows - start) // PASS))
            for turn in range(passes):
                for unit in range(my_units):
                    tap, part = divmod(first_unit + unit, units_per_tap)
                    if unit == 0 or part == 0:
                        image, position = divmod(start + turn * PASS, windows)
                        for k in range(PASS):
                            read = table[position, tap]
                            at = address(bits) + image * bits.strides[0] + read * bits.strides[1]
                            addresses_at(rows)[k] = at if read >= 0 and image < images else clear_row
                            image, position = (image + 1, 0) if position + 1 == windows else (image, position + 1)
                    index_signs(signs + (turn * my_units + unit) * UNIT_BYTES, rows, 2 * part)
            for block in range(my_blocks):
                c = (first_block + block) * LANES
                (row, choice), position = divmod(start, pooled), start % windows
                for turn in range(passes):
                    for k in range(PASS):
                        g = splat(0.0)
                        if row < images * positions:
                            g = _gradient_at(address(gradient), noted, channels, row, choice, c)
                        store(values + k * VECTOR, g)
                        if first_unit == 0 and len(totals):
                            at = address(totals) + position * totals.strides[0] + 4 * c
                            store(at, load(at) + g)
                        row, choice = (row + 1, 0) if choice + 1 == pooled else (row, choice + 1)
                        position = 0 if position + 1 == windows else position + 1
                    tabulate(tables, values, low, spacing)
                    add_signed(sums + block * my_units * LANES * VECTOR, tables, signs + turn * my_units * UNIT_BYTES, my_units)
        for block in range(my_blocks):
            c = (first_block + block) * LANES
            for unit in range(my_units):
                to = address(out) + c * out.strides[0] + (first_unit + unit) * VECTOR
                _write_transposed(to, out.strides[0], channels - c, LANES, sums + (block * my_units + unit) * LANES * VECTOR, square)
        task = complete(address(progress))
    wait_for(address(progress), tasks)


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
    images, _, channels = gradient.shape
    positions, pooled, taps = window.shape
    passes, planes, _, units, _ = signs.shape
    _, sources, inputs = out.shape
    unit_ranges, noted = -(-units // units_each), address(choices) if pooled > 1 else 0

    tables = aligned(address(scratch))
    values = tables + TABLE_BYTES
    square = values + PASS * VECTOR
    sums = square + LANES * VECTOR

    tasks, task = -(-images // LANES) * unit_ranges, claim(address(progress))
    while task < tasks:
        first_image, first_unit = task // unit_ranges * LANES, task % unit_ranges * units_each
        my_units = min(units_each, units - first_unit)
        stride = my_units * LANES * VECTOR
        _clear(sums, sources * stride)
        for position in range(positions):
            for choice in range(pooled):
                for turn in range(passes):
                    for half in range(0, PASS, LANES):
                        for lane in range(LANES):
                            g, c = splat(0.0), turn * PASS + half
                            if first_image + lane < images and c < channels:
                                row = (first_image + lane) * positions + position
                                g = _gradient_at(address(gradient), noted, channels, row, choice, c)
                            store(square + lane * VECTOR, g)
                        transpose(values + half * VECTOR, VECTOR, square, VECTOR)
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
