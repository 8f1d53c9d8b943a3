"""Rows times weights that stay packed, as two launches: one orders and rounds the rows, and one multiplies."""

from dataclasses import replace

import torch
from torch import Tensor

from qnets.backends.coding import Coding
from qnets.backends.cuda import launches, packed_kernels
from qnets.backends.cuda.layouts import Tile

# The depth of ROW is in words of weights, and that of the others in bytes.
ROW, FEW, MANY = Tile(1, 16, 256, 8, 1), Tile(16, 32, 128, 2, 4), Tile(128, 128, 64, 8, 2)
NARROW, FLOAT32 = Tile(64, 32, 32, 4, 2), Tile(16, 64, 16, 4, 2)


def multiply(
    x: Tensor, packed: Tensor, coding: Coding, absmax: int, scale: Tensor | None, bias: Tensor | None, major: int
) -> Tensor:
    """As `ops.packed.multiply` defines it, on a card whose compute capability has this major number."""
    rows, pitch = x.numel() // coding.inputs, 4 * packed.shape[1]
    fields = x.new_empty((rows, 8 // coding.bits, pitch), dtype=torch.int8 if absmax else x.dtype)
    units, totals = (x.new_empty(rows, dtype=dtype) if absmax else None for dtype in (torch.float32, torch.int32))
    y = x.new_empty((*x.shape[:-1], coding.outputs))
    tile = tile_for(rows, coding.bits, fields.dtype, major)
    constants = launches.constant(coding), pitch
    packed_kernels.spread[(rows,)](x.contiguous(), fields, units, totals, *constants, absmax, num_warps=8)
    kernel = packed_kernels.multiply_row if tile is ROW else packed_kernels.multiply
    grid = -(-rows // tile.rows), -(-coding.outputs // tile.outputs)
    scale, bias = (None if numbers is None else numbers.contiguous() for numbers in (scale, bias))
    tensors = fields, packed, units, totals, scale, bias, y
    kernel[grid](*tensors, rows, *constants, launches.constant(tile), num_warps=tile.warps, num_stages=tile.stages)
    return y


def tile_for(rows: int, bits: int, dtype: torch.dtype, major: int) -> Tile:
    """One that fits in the memory of a multiprocessor, on every card."""
    if rows == 1:
        return ROW
    if dtype == torch.float32:  # which no matrix unit takes unrounded
        return FLOAT32
    if rows <= 128:
        return replace(FEW, depth=FEW.depth // 2) if bits == 1 else FEW
    # Each field has inputs of its own in shared memory, and in a wide tile sums of its own in sm_100's tensor memory.
    if bits == 1 or 10 <= major < 12:
        return NARROW
    return replace(MANY, rows=MANY.rows // dtype.itemsize)
