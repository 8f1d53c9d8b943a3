"""The one loop nest for dense layers and convolutions, on bits, int8 or floats, with a pool and thresholds fused in."""

from typing import Any

import numpy as np

from qnets.backends.cpu.kernels import tiles
from qnets.backends.cpu.kernels.jit import call_at, inlined, routine
from qnets.backends.cpu.kernels.maps_and_pools import through_tail
from qnets.backends.cpu.kernels.packed_tiles import note_total
from qnets.backends.cpu.kernels.steps import Kind, Tail, patch_stride
from qnets.backends.cpu.kernels.tiles import (
    BIT_BLOCK,
    BIT_ROWS,
    BY_PAIRS,
    BY_TABLE,
    FLOAT_BLOCK,
    FLOAT_ROWS,
    SUMS_STRIDE,
)
from qnets.backends.cpu.kernels.vectors import (
    LANES,
    at_least,
    clear_32,
    copy_32,
    equal,
    ints_at,
    load,
    masks_at,
    splat,
    store,
    store_bytes,
    store_first,
    where_above,
    where_set,
)

CHUNK = 48  # patches gathered at once: their sums stay in the first-level cache
SPAN = 42 if BY_TABLE else 64  # steps in one call of a bit tile: their weights stay there too
PATCH_STEP = 2 * tiles.NIBBLES if BY_TABLE else 4  # bytes that a step takes in a patch, and in the weights of a block:
WEIGHT_STEP = BIT_BLOCK * (tiles.NIBBLES if BY_TABLE else 4)
PATCHES_BYTES = 2**18  # fewer patches are gathered where they would not fit in this much of the second-level cache
_MOST_ROWS = CHUNK + max(BIT_ROWS, FLOAT_ROWS)


def product_fields(kind: Kind, window: np.ndarray, tap_bytes: int, channels: int, step_bits: int) -> dict[str, Any]:
    """The fields that any product takes from its window table (positions, pooled, taps) and its step along a patch."""
    positions, pooled, taps = window.shape
    steps = -(-8 * taps * tap_bytes // step_bits)
    steps += steps % 2 if BY_PAIRS and kind == Kind.BIT_PRODUCT else 0
    stride = patch_stride(steps * step_bits // 8)
    patches = min(CHUNK, max(24, PATCHES_BYTES // stride // 24 * 24))
    reading = {"window": window, "positions": positions, "pooled": pooled, "taps": taps, "tap_bytes": tap_bytes}
    looping = {"channels": channels, "steps": steps, "chunk": patches // pooled, "patch_stride": stride}
    return {"kind": kind, "adjacent": 1} | reading | looping


def float_fields(weights: np.ndarray, window: np.ndarray, pad_value: float) -> dict[str, Any]:
    """All of a float product's fields, for float32 weights (channel, input, tap)."""
    channels, inputs, _ = weights.shape
    arranged = tiles.arrange_floats(weights.transpose(0, 2, 1).reshape(channels, -1))
    fields = product_fields(Kind.FLOAT_PRODUCT, window, 4 * inputs, channels, 32)
    padding = np.full(inputs, pad_value, np.float32)
    return fields | {"weights": arranged, "block_bytes": arranged[0].nbytes, "padding": padding}


def scratch_bytes(patch_stride: int, paired: bool) -> int:
    """What `multiply` needs for sums, patches, and, `paired`, the patches' offsets into the tables."""
    return 64 + _MOST_ROWS * (SUMS_STRIDE + 64 + patch_stride * (3 if paired and BY_TABLE else 1))


@routine
def _append(to: int, source: int, count: int) -> int:
    copy_32(to, source)  # the next copy overwrites what this one copies too much
    if count > 32:
        for done in range(32, count, 32):
            copy_32(to + done, source + done)
    return to + count


@routine
def gather(step: Any, source: int, first: int, count: int, patches: int) -> None:
    """Copies the windows behind `count` rows of the target into patches."""
    window, tap_bytes, taps, stride = ints_at(step.window), step.tap_bytes, step.taps, step.source_stride
    windows, padding = step.positions * step.pooled, step.padding
    patch_stride, adjacent = step.patch_stride, step.adjacent
    image, position = divmod(first * step.pooled, windows)
    rows = source + image * step.source_positions * stride
    for patch in range(count * step.pooled):
        to = patches + patch * patch_stride
        for line in range(position * taps, (position + 1) * taps, adjacent):
            if window[line] | window[line + adjacent - 1] >= 0:
                to = _append(to, rows + window[line] * stride, adjacent * tap_bytes)
            else:
                for tap in range(line, line + adjacent):
                    to = _append(to, padding if window[tap] < 0 else rows + window[tap] * stride, tap_bytes)
        clear_32(to)  # the last step of bits may be a part of one
        position += 1
        if position == windows:
            rows, position = rows + step.source_positions * stride, 0


@routine
def pack(step: Any, values: int, stride: int, rows: int, channel: int, stop: int, target: int) -> None:
    """Writes the bits of max(values) ≥ threshold for channels from `channel` to `stop`, where `values` begins."""
    plane_bytes, pooled, target_stride = step.target_stride // step.planes, step.pooled, step.target_stride
    for plane in range(step.planes):
        for c in range(channel, stop, LANES):
            thresholds = load(step.thresholds + 32 * plane * plane_bytes + 4 * c)
            falling = masks_at(step.falling)[c // LANES]
            at, to = values + 4 * (c - channel), target + plane * plane_bytes + c // 8
            for _ in range(rows):
                bits = at_least(load(at), thresholds)
                if pooled > 1:
                    best = load(at)
                    for _ in range(pooled - 1):
                        at += stride
                        best = where_above(load(at), best, load(at), best)
                    bits = at_least(best, thresholds)
                masks_at(to)[0] = bits ^ falling
                at += stride
                to += target_stride


@routine
def write_floats(
    step: Any, sums: int, first: int, count: int, channel: int, stop: int, target: int, other: int
) -> None:
    """Writes max(sums) through the step's tail. In training, `other` receives which window of the pool it came from."""
    pooled, stride, tail, numbers = step.pooled, step.target_stride, step.tail, step.numbers
    for row in range(first, first + count):
        for c in range(channel, stop, LANES):
            at = sums + (row - first) * pooled * SUMS_STRIDE + 4 * (c - channel)
            best, choice = load(at), splat(0.0)
            if pooled > 1:
                for window in range(1, pooled):
                    rival = load(at + window * SUMS_STRIDE)
                    choice = where_above(rival, best, splat(np.float32(window)), choice)
                    best = where_above(rival, best, rival, best)
                    if tail == Tail.CHOICES:  # a comparison would drop NaN, which inference refuses as input
                        best = where_set(equal(rival, rival), best, rival)
                if tail == Tail.CHOICES:
                    store_bytes(other + row * ((step.channels + LANES - 1) & -LANES) + c, choice)
            best = through_tail(best, tail, numbers, c, other + row * stride)
            store_first(target + row * stride + 4 * c, best, stop - c)


@routine
def _sum_bits(step: Any, patches: int, stride: int, used: int, starts: int, channel: int, sums: int) -> None:
    """One block's sums. `starts` holds int32: each patch's border offset, and then each one's parities."""
    gain, weights = step.gain, step.weights + channel // BIT_BLOCK * step.block_bytes
    offsets, row_gain = step.offsets + 4 * channel, gain * np.float32(step.weight_planes)
    for row in range(used):
        border, own = offsets + ints_at(starts)[row], splat(row_gain * np.float32(ints_at(starts)[_MOST_ROWS + row]))
        for c in range(0, 4 * BIT_BLOCK, 4 * LANES):
            store(sums + row * SUMS_STRIDE + c, load(border + c) + own if BY_TABLE or BY_PAIRS else load(border + c))
    is_masked = not BY_TABLE and step.kind == Kind.MASKED_PRODUCT
    for _ in range(step.weight_planes):
        for start in range(0, step.steps, SPAN):
            steps, span = min(SPAN, step.steps - start), weights + (start * WEIGHT_STEP << is_masked)
            for row in range(0, used, BIT_ROWS):
                at, into = patches + row * stride + PATCH_STEP * start, sums + row * SUMS_STRIDE
                if not BY_TABLE and is_masked:
                    tiles.masked_tile(at, stride, span, steps, into, gain)
                elif used - row <= 2:
                    tiles.short_tile(at, stride, span, steps, into, gain)
                elif step.channels - channel <= BIT_BLOCK // 2:
                    tiles.narrow_tile(at, stride, span, steps, into, gain)
                else:
                    tiles.bit_tile(at, stride, span, steps, into, gain)
        weights += step.block_bytes // step.weight_planes


@routine
def _finish_patches(step: Any, patches: int, used: int) -> None:
    """For packed weights. A step of floats may be longer than the zeros that `gather` leaves."""
    length, stride = step.taps * step.tap_bytes, step.patch_stride
    for patch in range(patches, patches + used * stride, stride):
        if step.kind == Kind.BYTE_PRODUCT:
            note_total(patch, length, stride)
        else:
            for at in range(length + 32, stride - 32, 32):
                clear_32(patch + at)


@inlined
def multiply(step: Any, source: int, other: int, target: int, first: int, count: int, scratch: int) -> None:
    """Computes `count` rows of the target, at most a chunk, from row `first`."""
    sums, starts = scratch, scratch + _MOST_ROWS * SUMS_STRIDE
    patches, stride, used = starts + _MOST_ROWS * 64, step.patch_stride, count * step.pooled
    gather(step, source, first, count, patches)

    is_float, on_bits = step.kind == Kind.FLOAT_PRODUCT, step.kind <= Kind.MASKED_PRODUCT
    if not (is_float or on_bits):
        _finish_patches(step, patches, used)
    if on_bits:
        windows = step.positions * step.pooled
        position = first * step.pooled % windows
        for row in range(used):
            ints_at(starts)[row] = ints_at(step.borders)[position]
            position = 0 if position + 1 == windows else position + 1
    if BY_PAIRS and on_bits:
        length = 4 * step.steps if step.kind == Kind.BIT_PRODUCT else 0
        for row in range(used):
            ints_at(starts)[_MOST_ROWS + row] = tiles.fold_pairs(patches + row * stride, length)
    if BY_TABLE and on_bits:
        paired, length = patches + _MOST_ROWS * stride, (tiles.NIBBLES * step.steps + 1) // 2
        for row in range(0, used, 2):
            at = patches + row * stride
            tiles.pair_up(at, at + stride, length, paired + row * 2 * stride, starts + 4 * (_MOST_ROWS + row))
        patches, stride = paired, 2 * stride

    block = BIT_BLOCK if on_bits else SUMS_STRIDE // 4
    for channel in range(0, step.channels, block):
        stop = min(step.channels, channel + block)
        if is_float:
            for c in range(channel, stop, FLOAT_BLOCK):
                weights = step.weights + c // FLOAT_BLOCK * step.block_bytes
                for row in range(0, used, FLOAT_ROWS):
                    into = sums + row * SUMS_STRIDE + 4 * (c - channel)
                    tiles.float_tile(patches + row * stride, stride, 4, weights, step.steps, into)
        elif on_bits:
            _sum_bits(step, patches, stride, used, starts, channel, sums)
        else:
            weights, offsets = step.weights + 4 * step.steps * channel, step.offsets + 4 * channel
            block_of = weights, step.steps, stop - channel, offsets, sums, step.low, step.gain
            call_at(step.block_sums, (patches, stride, used, *block_of))
        if step.planes:
            pack(step, sums, SUMS_STRIDE, count, channel, stop, target + first * step.target_stride)
        else:
            write_floats(step, sums, first, count, channel, stop, target, other)
