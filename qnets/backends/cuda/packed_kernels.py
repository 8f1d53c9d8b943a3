"""Triton kernels for rows times weights that stay packed, in the layout of `ops.packed.pack_codes`.

`C` is the weights' `Coding`, and `T` a `Tile`. A byte holds 8 / C.bits fields, and each output has `PITCH` bytes.
`spread` orders a row by field, so that one field of a run of bytes meets a run of inputs.
"""

import triton
import triton.language as tl

CHUNK = tl.constexpr(4096)
TINY = tl.constexpr(2.0**-126)
ROUNDER = tl.constexpr(1.5 * 2**23)  # a float32 sum with this has no fraction, and halves go to even
PTX = tl.constexpr(not triton.knobs.runtime.interpret)  # the interpreter has no inline assembly


@triton.jit
def spread(x, fields, units, totals, C: tl.constexpr, PITCH: tl.constexpr, ABSMAX: tl.constexpr):
    """One row, as (fields, PITCH). With ABSMAX it becomes whole numbers, whose unit and total are written too."""
    WIDTH: tl.constexpr = PITCH * 8 // C.bits
    row = tl.program_id(0).to(tl.int64)
    if ABSMAX:
        largest = tl.zeros((CHUNK,), tl.float32)
        for start in range(0, C.inputs, CHUNK):
            column = start + tl.arange(0, CHUNK)
            sizes = tl.abs(tl.load(x + row * C.inputs + column, column < C.inputs, 0).to(tl.float32))
            largest = tl.maximum(largest, sizes, tl.PropagateNan.ALL)
        # `max` passes over NaN, which the sum brings back.
        unit = tl.maximum(tl.div_rn(tl.max(largest), ABSMAX * 1.0), TINY) + tl.sum(largest * 0)
    total = tl.zeros((CHUNK,), tl.int32)
    for start in range(0, WIDTH, CHUNK):
        column = start + tl.arange(0, CHUNK)
        values = tl.load(x + row * C.inputs + column, column < C.inputs, 0)
        if ABSMAX:
            values = (tl.div_rn(values.to(tl.float32), unit) + ROUNDER - ROUNDER).to(tl.int8)
            total += values
        place = column // 4 % (8 // C.bits) * PITCH + column // (32 // C.bits) * 4 + column % 4
        tl.store(fields + row * WIDTH + place, values, column < WIDTH)
    if ABSMAX:
        tl.store(units + row, unit)
        tl.store(totals + row, tl.sum(total))


@triton.jit
def multiply(x, packed, units, totals, scale, bias, y, rows, C: tl.constexpr, PITCH: tl.constexpr, T: tl.constexpr):
    """The weights are the left operand, which the matrix unit reads from registers, where they unpack."""
    FIELDS: tl.constexpr = 8 // C.bits
    BLOCKS: tl.constexpr = T.outputs // 16
    row = tl.program_id(0).to(tl.int64) * T.rows + tl.arange(0, T.rows)[None, :]
    block = tl.program_id(1).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    sums = tl.zeros((T.outputs, T.rows), tl.float32 if units is None else tl.int32)
    for start in range(0, PITCH, T.depth):
        byte = 16 * start + tl.arange(0, 16 * T.depth)[None, :]
        codes = tl.load(packed + block * (16 * PITCH) + byte, (16 * block < C.outputs) & (byte < 16 * PITCH), 0)
        codes = codes.reshape(BLOCKS, T.depth // 4, 16, 4).permute(0, 2, 1, 3).reshape(T.outputs, T.depth)
        depth = start + tl.arange(0, T.depth)[:, None]
        for field in tl.static_range(FIELDS):
            inputs = tl.load(x + (row * FIELDS + field) * PITCH + depth, (row < rows) & (depth < PITCH), 0)
            weights = _field(codes, field * C.bits, C.bits)
            if units is None:
                weights = (weights.to(tl.float32) * C.step + C.low).to(inputs.dtype)
                sums = tl.dot(weights, inputs, sums, input_precision="ieee")
            else:
                sums = tl.dot(weights, inputs, sums, out_dtype=tl.int32)
    out = tl.program_id(1) * T.outputs + tl.arange(0, T.outputs)[:, None]
    _write(sums, row, out, units, totals, scale, bias, y, rows, C)


@triton.jit
def multiply_row(x, packed, units, totals, scale, bias, y, rows, C: tl.constexpr, PITCH: tl.constexpr, T: tl.constexpr):
    """The same for one row and 16 outputs, on the weights' 32-bit words."""
    WORDS: tl.constexpr = PITCH // 4
    MASK: tl.constexpr = (1 << C.bits) - 1
    row, block, lane = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.arange(0, 16)
    words = packed.to(tl.pointer_type(tl.int32)) + block * (16 * WORDS)
    sums = tl.zeros((T.depth, 16), tl.float32 if units is None else tl.int32)
    for start in range(0, WORDS, T.depth):
        step = start + tl.arange(0, T.depth)[:, None]
        codes = tl.load(words + step * 16 + lane[None, :], step < WORDS, 0)
        for field in tl.static_range(8 // C.bits):
            first = x + (row * (8 // C.bits) + field) * PITCH + 4 * step
            if units is None:
                for byte in tl.static_range(4):
                    weights = (codes >> (8 * byte + field * C.bits) & MASK) * C.step + C.low
                    sums += weights.to(tl.float32) * tl.load(first + byte, step < WORDS, 0).to(tl.float32)
            else:
                inputs = tl.load(first.to(tl.pointer_type(tl.int32)), step < WORDS, 0)
                sums = _dot4(codes >> (field * C.bits) & MASK * 0x01010101, inputs, sums)
    _write(tl.sum(sums, 0), row, 16 * block + lane, units, totals, scale, bias, y, rows, C)


@triton.jit
def _write(sums, row, out, units, totals, scale, bias, y, rows, C: tl.constexpr):
    """Whole sums are of codes: Σ x·(low + step·code) = low·Σ x + step·Σ x·code."""
    if units is not None:
        sums = C.step * sums + C.low * tl.load(totals + row, row < rows)
        sums = sums.to(tl.float32) * tl.load(units + row, row < rows)
    if scale is not None:
        sums *= tl.load(scale + out, out < C.outputs).to(tl.float32)
    if bias is not None:
        sums += tl.load(bias + out, out < C.outputs).to(tl.float32)
    tl.store(y + row * C.outputs + out, sums.to(y.dtype.element_ty), (row < rows) & (out < C.outputs))


@triton.jit
def _field(codes, SHIFT: tl.constexpr, BITS: tl.constexpr):
    """One field of each byte, as int8. The assembly takes four bytes at a time."""
    MASK: tl.constexpr = (1 << BITS) - 1
    if PTX:
        assembly: tl.constexpr = f"shr.b32 $0, $1, {SHIFT}; and.b32 $0, $0, {MASK * 0x01010101};"
        field = tl.inline_asm_elementwise(assembly, "=r,r", [codes], tl.int8, True, 4)
    else:
        field = (codes >> SHIFT & MASK).to(tl.int8)
    return field


@triton.jit
def _dot4(a, b, sums):
    """Adds the products of two words' four signed bytes."""
    if PTX:
        sums = tl.inline_asm_elementwise("dp4a.s32.s32 $0, $1, $2, $3;", "=r,r,r,r", [a, b, sums], tl.int32, True, 1)
    else:
        for byte in tl.static_range(4):
            sums += (a << (24 - 8 * byte) >> 24) * (b << (24 - 8 * byte) >> 24)
    return sums
