"""Register tiles: a few rows times a block of output channels, added into a scratch matrix of float sums.

Lanes are output channels, so nothing is summed across a vector. The bit tiles all take the same arguments:
(patches, bytes between rows, weights, steps, sums, gain), and compute sums[row, channel] += gain·total.
"""

from itertools import product
from typing import Any

import numpy as np
from numba import types

from qnets.backends.cpu.kernels.jit import F32, I8, I16, I32, I64, Value, Variable, primitive, repeat, vector_of
from qnets.backends.cpu.kernels.target import FEATURES, TARGET
from qnets.backends.cpu.kernels.vectors import FLOATS, LANES, embedded

Shape = tuple[int, int]  # rows × vectors

BY_TABLE, BY_PAIRS = TARGET.counter == "table", TARGET.counter == "pairs"
WIDTH = TARGET.vector_bytes
BIT_ROWS, BIT_VECTORS = TARGET.bit_tile
BIT_BLOCK = BIT_VECTORS * (WIDTH if BY_TABLE else WIDTH // 4)
NIBBLES = 7  # in a step of the table tile
STEP_BITS = 4 * NIBBLES if BY_TABLE else 32
FLOAT_ROWS, FLOAT_BLOCK = TARGET.float_tile[0], TARGET.float_tile[1] * LANES
SUMS_STRIDE = 4 * max(BIT_BLOCK, FLOAT_BLOCK, 4 * LANES)  # the last is a depthwise block

# For nibbles x and w, popcount(x ^ w) = 2·half(x, w) + parity(x) − parity(w), where half is 0, 1 or 2.
# Entry [b, a][w] of the tables holds half(a, w) in its low four bits and half(b, w) in its high four.
_x, _w = np.indices((16, 16))
_HALF = (np.bitwise_count(_x ^ _w) + np.bitwise_count(_w) % 2 - np.bitwise_count(_x) % 2) // 2
_PAIR_TABLES = (_HALF[None] + 16 * _HALF[:, None]).astype(np.uint8).tobytes()


def _add_into(address: Value, totals: Value, gain: Value) -> None:
    kind = vector_of(F32, totals.kind.count)
    floats = totals.emit("sitofp", totals, kind)
    address.store(floats.call("llvm.fmuladd.{}", gain.splat(kind.count), address.load(kind)))


def zeros(anchor: Value, kind: Any, *shape: int) -> dict[tuple[int, ...], Variable]:
    return {index: Variable(anchor.constant(kind, 0)) for index in np.ndindex(shape)}


def run_length(steps: Value, start: Value, most: int) -> Value:
    return (steps - start).call("llvm.smin.{}", steps.constant(steps.kind, most))


@primitive()
def float_tile(patches: Value, stride: Value, gap: Value, weights: Value, steps: Value, sums: Value) -> None:
    """Σ patch·weight, where steps are floats `gap` bytes apart. It replaces the sums, and needs no gain."""
    totals = zeros(steps, FLOATS, *TARGET.float_tile)
    for step in repeat(steps):
        for (row, column), total in totals.items():
            x = (patches + stride * row + step * gap).load(F32).splat(LANES)
            w = (weights + (step * FLOAT_BLOCK + column * LANES) * 4).load(FLOATS)
            total.value = x.call("llvm.fmuladd.{}", w, total.value)
    for (row, column), total in totals.items():
        (sums + row * SUMS_STRIDE + column * LANES * 4).store(total.value)


def _popcount_tile(
    shape: Shape,
    patches: Value,
    stride: Value,
    weights: Value,
    steps: Value,
    sums: Value,
    gain: Value,
    masked: bool = False,
) -> None:
    """The total is Σ popcount(patch ^ sign), or Σ popcount((patch ^ sign) & mask), and a step is 32 bits."""
    words = vector_of(I32, WIDTH // 4)
    counted = I8 if TARGET.counter == "bytes" else I32
    run = 31 if counted == I8 else 2**20  # steps before a count could overflow
    for start in repeat(steps, run):
        counts = zeros(steps, vector_of(counted, 8 * WIDTH // counted.width), *shape)
        for index in repeat(run_length(steps, start, run)):
            step = start + index
            for (row, column), count in counts.items():
                at = weights + (step * ((1 + masked) * BIT_VECTORS) + column) * WIDTH
                differing = (patches + stride * row + step * 4).load(I32).splat(words.count) ^ at.load(words)
                if masked:
                    differing &= (at + BIT_VECTORS * WIDTH).load(words)
                count.value += differing.view(counted).call("llvm.ctpop.{}")
        for (row, column), count in counts.items():
            total = count.value if counted == I32 else _pair_sums(_pair_sums(count.value, I16), I32)
            _add_into(sums + row * SUMS_STRIDE + column * WIDTH, total, gain)


def _pair_sums(lanes: Value, wider: Any) -> Value:
    """Adds neighbouring lanes into ones of twice the width: one instruction on NEON."""
    count = lanes.kind.count
    even, odd = (lanes.shuffle(lanes, list(range(k, count, 2))).widen(vector_of(wider, count // 2)) for k in (0, 1))
    return even + odd


def _pairs_tile(
    shape: Shape, patches: Value, stride: Value, weights: Value, steps: Value, sums: Value, gain: Value
) -> None:
    """The total is Σ 2·popcount(half), over pairs of steps: four instructions where two popcounts take six.

    Patches and weights hold a pair of words (x, y) as (x, X = x ^ y), and (w, W). In each bit,
    the two words' mismatches add up to X − W + 2·half, where half is the majority of x ^ w, not X, and W.
    """
    words = vector_of(I32, LANES)
    counts = zeros(steps, words, *shape)
    for step in repeat(steps, 2):
        for (row, column), count in counts.items():
            x, x_odd = ((patches + stride * row + (step + k) * 4).load(I32).splat(LANES) for k in (0, 1))
            w, w_odd = ((weights + ((step + k) * BIT_VECTORS + column) * WIDTH).load(words) for k in (0, 1))
            count.value += _half(x ^ w, x_odd, w_odd).call("llvm.ctpop.{}")
    for (row, column), count in counts.items():
        _add_into(sums + row * SUMS_STRIDE + column * WIDTH, count.value, gain + gain)


def _half(differing: Value, x_odd: Value, w_odd: Value) -> Value:
    """The majority of `differing`, not `x_odd`, and `w_odd`."""

    def formula(a: Any, b: Any, c: Any) -> Any:
        return a ^ ((b ^ c) & (a ^ c))

    if "+avx512f" not in FEATURES:
        return formula(differing, x_odd, w_odd)
    truth_table = differing.constant(I32, formula(0xF0, 0xCC, 0xAA))  # LLVM does not find this one instruction itself
    return differing.call("llvm.x86.avx512.pternlog.d.512", x_odd, w_odd, truth_table)


@primitive(types.int64)
def fold_pairs(patch: Value, count: Value) -> Value:
    """For `_pairs_tile`: rewrites the pairs of words in `count` bytes of a patch, and returns Σ popcount(X)."""
    pairs = vector_of(I64, 4)
    odd = Variable(count.constant(pairs, 0))
    for at in repeat(count, 32):
        both = (patch + at).load(pairs)
        both ^= both << 32
        (patch + at).store(both)
        odd.value += (both >> 32).call("llvm.ctpop.{}")
    return odd.value.call("llvm.vector.reduce.add.{}", returns=I64)


@primitive()
def pair_up(first: Value, second: Value, count: Value, target: Value, parities: Value) -> None:
    """For `_table_tile`: turns `count` bytes of two patches into a 16-bit offset into the tables for each nibble.

    Each patch's number of nibbles of odd parity goes to `parities`, as two int32.
    """
    octets, quads = vector_of(I8, 32), vector_of(I64, 4)
    odd = Variable(count.constant(quads, 0))
    for at in repeat(count, 16):
        a, b = (first + at).load(vector_of(I8, 16)), (second + at).load(vector_of(I8, 16))
        low, high = (a & 15) | (b << 4), (a >> 4) | (b & 0xF0)
        pairs = low.shuffle(high, [lane + half for lane in range(16) for half in (0, 16)])
        (target + at * 4).store(pairs.widen(vector_of(I16, 32)) << 4)
        bits = a.shuffle(b, list(range(32))).view(I16)
        bits ^= bits >> 2
        bits = (bits ^ (bits >> 1)) & 0x1111
        counts = ((bits + (bits >> 4)) & 0x0303).view(I8)
        odd.value += counts.call("llvm.x86.avx2.psad.bw", count.constant(octets, 0), returns=quads)
    totals = odd.value.shuffle(odd.value, [0, 2]) + odd.value.shuffle(odd.value, [1, 3])
    parities.store(totals.emit("trunc", totals, vector_of(I32, 2)))


def _table_tile(
    shape: Shape, patches: Value, stride: Value, weights: Value, steps: Value, sums: Value, gain: Value
) -> None:
    """The total is Σ 2·half(patch, sign) on AVX2, which has no popcount: the mismatches, but for the parities.

    A nibble of each of two rows picks a table, and one byte shuffle looks up 32 channels' weight nibbles in it.
    A step's seven results add up within a byte's halves, so 1,792 products take sixteen instructions.
    """
    rows, columns = shape
    tables, octets, pairs = embedded(steps, "pair_tables", _PAIR_TABLES), vector_of(I8, 32), rows // 2
    run = 255 // (2 * NIBBLES)  # steps before a byte could overflow
    wide = zeros(steps, vector_of(I16, 16), rows, columns, 2)
    for start in repeat(steps, run):
        plain, shifted = (zeros(steps, octets, pairs, columns) for _ in range(2))
        for index in repeat(run_length(steps, start, run)):
            found: dict[tuple[int, ...], Value] = {}
            for part, pair, column in product(range(NIBBLES), range(pairs), range(columns)):
                nibble = (start + index) * NIBBLES + part
                offset = (patches + stride * (2 * pair) + nibble * 2).load(I16).widen(steps.kind)
                table = (tables + offset).load(vector_of(I8, 16))
                signs = (weights + (nibble * BIT_VECTORS + column) * WIDTH).load(octets)
                counts = table.shuffle(table, list(range(16)) * 2).call("llvm.x86.avx2.pshuf.b", signs)
                found[pair, column] = (found[pair, column] + counts).opaque() if part else counts
            for key, counts in found.items():
                plain[key].value += counts
                shifted[key].value += (counts.view(I16) >> 4).view(I8)
        for pair, column in plain:
            # Neither sum was masked, so each holds, modulo 256, sixteen times a neighbour's count: take that out.
            both = plain[pair, column].value
            second = shifted[pair, column].value - ((both.view(I16) >> 4) & 0xF0).view(I8)
            for row, counts in enumerate((both - (second << 4), second), 2 * pair):
                wide[row, column, 0].value += counts.view(I16) & 0xFF
                wide[row, column, 1].value += counts.view(I16) >> 8
    for (row, column, odd), total in wide.items():
        for upper, counts32 in enumerate((total.value.view(I32) & 0xFFFF, total.value.view(I32) >> 16)):
            _add_into(sums + row * SUMS_STRIDE + (4 * column + 2 * upper + odd) * 32, counts32, gain + gain)


def _tile(emit: Any, rows: int, columns: int, **options: bool) -> Any:
    return primitive()(lambda a, b, c, d, e, f: emit((rows, columns), a, b, c, d, e, f, **options))


_binary_tile = {"table": _table_tile, "pairs": _pairs_tile, "bytes": _popcount_tile}[TARGET.counter]
bit_tile = _tile(_binary_tile, BIT_ROWS, BIT_VECTORS)
short_tile = _tile(_binary_tile, 2, BIT_VECTORS)  # for the last rows, and a lone image's dense layers
narrow_tile = _tile(_binary_tile, BIT_ROWS, BIT_VECTORS // 2)  # for the last channels
masked_tile = _tile(_popcount_tile, BIT_ROWS, BIT_VECTORS, masked=True)


def padded(matrix: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """Zero-pads the last two axes to multiples of (rows, columns)."""
    *outer, height, width = matrix.shape
    if not (height % rows or width % columns):
        return matrix
    larger = np.zeros((*outer, height + -height % rows, width + -width % columns), matrix.dtype)
    larger[..., :height, :width] = matrix
    return larger


def arrange_floats(weights: np.ndarray) -> np.ndarray:
    """Weights (channels, depth) in the order in which `float_tile` reads them: (block, step, channel)."""
    return padded(weights, FLOAT_BLOCK, 1).reshape(-1, FLOAT_BLOCK, weights.shape[1]).transpose(0, 2, 1)
