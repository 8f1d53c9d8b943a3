"""The one loop nest for dense layers and convolutions, on bits or floats, with a max-pool and thresholds fused in."""

from typing import Any

import numpy as np

from qnets.kernels import tiles
from qnets.kernels.jit import routine
from qnets.kernels.steps import Kind, round_up
from qnets.kernels.tiles import BIT_BLOCK, BIT_ROWS, BY_TABLE, FLOAT_BLOCK, FLOAT_ROWS, STEP_BITS, SUMS_STRIDE
from qnets.kernels.vectors import (
    LANES, at_least, copy_32, ints_at, load, masks_at, splat, store, store_bytes, store_first, where_above,
)  # fmt: skip

CHUNK = 48  # patches gathered at once: their sums stay in the first-level cache
SPAN = 105 if BY_TABLE else 64  # steps of bits in one call of a tile: their weights stay there too
FLOAT_SPAN = 256
PATCH_STEP = 6 if BY_TABLE else 4  # bytes that a step of bits takes in a patch, and in the weights of a block:
WEIGHT_STEP = BIT_BLOCK * (3 if BY_TABLE else 4)
MAX_POOLED = 16
_MOST_ROWS = CHUNK + max(BIT_ROWS, FLOAT_ROWS)


def product_fields(kind: Kind, window: np.ndarray, tap_bytes: int, weights: np.ndarray) -> dict[str, Any]:
    """A step's fields for a window table (positions, pooled, taps) and weights that are arranged for its tile."""
    positions, pooled, taps = window.shape
    steps = taps * tap_bytes // 4 if kind == Kind.FLOAT_PRODUCT else -(-8 * taps * tap_bytes // STEP_BITS)
    return {
        "kind": kind, "window": window, "positions": positions, "pooled": pooled, "taps": taps, "tap_bytes": tap_bytes,
        "weights": weights, "block_bytes": weights[0].nbytes, "steps": steps, "chunk": CHUNK // pooled,
        "weight_planes": weights.shape[1] if kind == Kind.BIT_PRODUCT else 1,
        "patch_stride": round_up(taps * tap_bytes + 32, 64) | 64,  # room to overrun; an odd count of lines spreads them
    }  # fmt: skip


def border_fields(window: np.ndarray, base: np.ndarray, padded_tap: np.ndarray) -> dict[str, Any]:
    """Fields that start each sum at base[channel], plus padded_tap[tap, channel] for each tap in the padding."""
    padded = window.reshape(-1, window.shape[-1]) < 0
    offsets, borders = base[None], np.zeros(len(padded), np.int32)
    if padded.any():
        keys = np.packbits(padded, axis=1)
        _, first, borders = np.unique(keys.view(f"V{keys.shape[1]}").ravel(), return_index=True, return_inverse=True)
        offsets = base + np.einsum("bt,tc->bc", padded[first], padded_tap)  # not @: BLAS would leave threads spinning
    offsets = tiles.padded(offsets.astype(np.float32, order="C"), 1, SUMS_STRIDE // 4)
    return {"offsets": offsets, "borders": (borders * offsets.strides[0]).astype(np.int32)}


def scratch_bytes(patch_stride: int, paired: bool) -> int:
    """What `multiply` needs for sums, patches, and, `paired`, the patches' offsets into the tables."""
    return 64 + _MOST_ROWS * (SUMS_STRIDE + 4 + 64 + patch_stride * (3 if paired and BY_TABLE else 1))


@routine
def gather(step: Any, source: int, first: int, count: int, patches: int, borders: int) -> None:
    """Copies the windows behind `count` rows of the target into patches, and notes the border that each is at."""
    window, tap_bytes, taps, stride = ints_at(step.window), step.tap_bytes, step.taps, step.source_stride
    windows, padding = step.positions * step.pooled, step.padding
    image, position = divmod(first * step.pooled, windows)
    for patch in range(count * step.pooled):
        to, rows = patches + patch * step.patch_stride, source + image * step.source_positions * stride
        for tap in range(position * taps, (position + 1) * taps):
            read = padding if window[tap] < 0 else rows + window[tap] * stride
            copy_32(to, read)  # the next tap overwrites what this copies too much
            done = 32
            while done < tap_bytes:
                copy_32(to + done, read + done)
                done += 32
            to += tap_bytes
        masks_at(to)[0] = 0  # the last step of bits may be a part of one
        ints_at(borders)[patch] = ints_at(step.borders)[position]
        position += 1
        if position == windows:
            image, position = image + 1, 0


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
def _write_floats(step: Any, sums: int, rows: int, channel: int, stop: int, target: int, choices: int) -> None:
    """Writes max(sums), and, if `choices` is an address, which window of the pool it came from."""
    pooled, choice_stride = step.pooled, (step.channels + LANES - 1) & -LANES
    for row in range(rows):
        for c in range(channel, stop, LANES):
            at = sums + row * pooled * SUMS_STRIDE + 4 * (c - channel)
            best, choice = load(at), splat(0.0)
            for window in range(1, pooled):
                rival = load(at + window * SUMS_STRIDE)
                choice = where_above(rival, best, splat(np.float32(window)), choice)
                best = where_above(rival, best, rival, best)
            store_first(target + row * step.target_stride + 4 * c, best, stop - c)
            if choices:
                store_bytes(choices + row * choice_stride + c, choice)


@routine
def multiply(step: Any, source: int, target: int, choices: int, first: int, count: int, scratch: int) -> None:
    """Computes `count` rows of the target, at most a chunk, from row `first`."""
    sums = scratch
    patches = sums + _MOST_ROWS * SUMS_STRIDE
    stride, used, gain = step.patch_stride, count * step.pooled, step.gain
    borders = patches + _MOST_ROWS * stride
    gather(step, source, first, count, patches, borders)

    is_float, is_masked = step.kind == Kind.FLOAT_PRODUCT, step.kind == Kind.MASKED_PRODUCT
    if BY_TABLE and not is_float:
        paired = borders + _MOST_ROWS * 4
        for row in range(0, used + BIT_ROWS - 1, 2):
            at = patches + row * stride
            tiles.pair_up(at, at + stride, (3 * step.steps + 1) // 2, paired + row * 2 * stride)
        patches, stride = paired, 2 * stride

    block, span = (FLOAT_BLOCK, FLOAT_SPAN) if is_float else (BIT_BLOCK, SPAN)
    weight_step = 4 * FLOAT_BLOCK if is_float else WEIGHT_STEP << is_masked
    target += first * step.target_stride
    if choices:
        choices += first * ((step.channels + LANES - 1) & -LANES)
    for channel in range(0, step.channels, block):
        for row in range(used):
            offsets = step.offsets + ints_at(borders)[row] + 4 * channel
            for c in range(0, SUMS_STRIDE, 4 * LANES):
                if c < 4 * block:
                    store(sums + row * SUMS_STRIDE + c, load(offsets + c))
        for plane in range(step.weight_planes):
            for start in range(0, step.steps, span):
                steps = min(span, step.steps - start)
                weights = step.weights + channel // block * step.block_bytes
                weights += plane * (step.block_bytes // step.weight_planes) + start * weight_step
                for row in range(0, used, FLOAT_ROWS if is_float else BIT_ROWS):
                    at, into = patches + row * stride, sums + row * SUMS_STRIDE
                    if is_float:
                        tiles.float_tile(at + 4 * start, stride, weights, steps, into, gain)
                    elif not BY_TABLE and is_masked:
                        tiles.masked_tile(at + PATCH_STEP * start, stride, weights, steps, into, gain)
                    else:
                        tiles.bit_tile(at + PATCH_STEP * start, stride, weights, steps, into, gain)
        stop = min(step.channels, channel + block)
        if step.planes:
            pack(step, sums, SUMS_STRIDE, count, channel, stop, target)
        else:
            _write_floats(step, sums, count, channel, stop, target, choices)
