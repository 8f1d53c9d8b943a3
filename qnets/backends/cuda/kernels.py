"""The two Triton kernels. A value is a matrix with a row for each position of each image.

R, W and T are a `Reading`, a `Writing` and a `Tile`, which are fixed when a kernel is compiled. `numbers` is float32
(rows, W.channels), with the rows named below. `added`, `floats` and `codes` are None where a step has no such tensor.
"""

import triton
import triton.language as tl

OFFSET, SCALE, SHIFT, LOWER, UPPER, FALLING, THRESHOLDS = map(tl.constexpr, range(7))


@triton.jit(do_not_specialize=["rows"])
def multiply(x, weights, numbers, added, floats, codes, rows, R: tl.constexpr, W: tl.constexpr, T: tl.constexpr):
    """A convolution and a max-pool as one matrix product, of int8 or float32. A cell's corners are adjacent rows.

    `weights` are (W.channels, R.taps, R.channels). A dense layer is one tap at one position.
    """
    DEPTH: tl.constexpr = R.taps * R.channels
    OUT: tl.constexpr = W.channels // R.groups
    COLUMNS: tl.constexpr = (OUT + T.outputs - 1) // T.outputs
    block = tl.program_id(0)
    row_block, group = block // (COLUMNS * R.groups), block // COLUMNS % R.groups
    row, column = row_block * T.rows + tl.arange(0, T.rows), block % COLUMNS * T.outputs + tl.arange(0, T.outputs)
    out, is_out = group * OUT + column, column < OUT
    origin, front, top, left = _window(row // R.corners, row % R.corners, R)
    origin += group * R.channels
    sums = tl.zeros((T.rows, T.outputs), tl.int32 if x.dtype.element_ty == tl.int8 else tl.float32)
    for start in range(0, DEPTH, T.depth):
        depth = start + tl.arange(0, T.depth)
        if R.channels % T.depth == 0:  # one tap, so the loads are whole vectors
            tap = start // R.channels
            channel = tl.multiple_of(start % R.channels, T.depth) + tl.arange(0, T.depth)[None, :]
            is_real, is_weight = (row < rows)[:, None], is_out[None, :]
        else:
            tap, channel = (depth // R.channels)[None, :], (depth % R.channels)[None, :]
            is_real = (row < rows)[:, None] & (depth < DEPTH)[None, :]
            is_weight = is_out[None, :] & (depth < DEPTH)[:, None]
        b = tl.load(weights + out[None, :] * DEPTH + depth[:, None], is_weight, 0)
        a = _read(x + origin, front, top, left, tap, channel, is_real, R)
        sums = tl.dot(a, b, sums, input_precision="ieee", out_dtype=sums.dtype)
    CELLS: tl.constexpr = T.rows // R.corners
    if R.corners > 1:
        sums = tl.max(tl.reshape(sums, (CELLS, R.corners, T.outputs)), 1)
    cell = row_block * CELLS + tl.arange(0, CELLS)
    _write(sums.to(tl.float32), cell, out, cell < rows // R.corners, is_out, numbers, added, floats, codes, W)


@triton.jit(do_not_specialize=["rows"])
def map_rows(x, numbers, added, floats, codes, rows, R: tl.constexpr, W: tl.constexpr, T: tl.constexpr):
    """The maximum of each window of float32, which for one tap is the element itself."""
    COLUMNS: tl.constexpr = (W.channels + T.outputs - 1) // T.outputs
    cell = tl.program_id(0) // COLUMNS * T.rows + tl.arange(0, T.rows)
    out = tl.program_id(0) % COLUMNS * T.outputs + tl.arange(0, T.outputs)
    is_cell, is_out = cell < rows, out < W.channels
    is_inside = is_cell[:, None] & is_out[None, :]
    origin, front, top, left = _window(cell, 0, R)
    values = _read(x + origin, front, top, left, 0, out[None, :], is_inside, R)
    for tap in range(1, R.taps):
        values = tl.maximum(values, _read(x + origin, front, top, left, tap, out[None, :], is_inside, R))
    _write(values, cell, out, is_cell, is_out, numbers, added, floats, codes, W)


@triton.jit
def _window(cell, corner, R: tl.constexpr):
    """Columns of each window's offset, and of its first tap's place along each axis."""
    front, top, left = _start(cell, corner, R.z), _start(cell, corner, R.y), _start(cell, corner, R.x)
    position = cell // R.cells * R.positions + front * R.z.step + top * R.y.step + left
    return (position * R.pitch)[:, None], front[:, None], top[:, None], left[:, None]


@triton.jit
def _start(cell, corner, A: tl.constexpr):
    return (cell // A.cell_step % A.cells * A.pool + corner // A.corner_step % A.pool) * A.stride - A.before


@triton.jit
def _read(origin, front, top, left, tap, channel, is_real, R: tl.constexpr):
    deep, is_real = _move(front, tap, is_real, R.z)
    down, is_real = _move(top, tap, is_real, R.y)
    across, is_real = _move(left, tap, is_real, R.x)
    return tl.load(origin + (deep + down + across) * R.pitch + channel, is_real, R.fill)


@triton.jit
def _move(start, tap, is_real, A: tl.constexpr):
    """The positions from a window's first tap to this one along an axis, and whether that is still inside."""
    distance = tap // A.tap_step % A.kernel * A.dilation
    if A.is_padded:
        is_real = is_real & (start + distance >= 0) & (start + distance < A.length)
    return distance * A.step, is_real


@triton.jit
def _write(values, cell, out, is_cell, is_out, numbers, added, floats, codes, W: tl.constexpr):
    """Takes (cells, outputs) through the stages. The other tensors run along one of those axes."""
    own, is_inside = numbers + out, is_cell[:, None] & is_out[None, :]
    if W.offset:
        values += _number(own, OFFSET, is_out, W)
    if W.affine:
        values = tl.fma(values, _number(own, SCALE, is_out, W), _number(own, SHIFT, is_out, W))
    if added is not None:
        values += tl.load(added + cell[:, None] * W.channels + out[None, :], is_inside, 0)
    if W.prelu:
        values = tl.where(values > 0, values, values * _number(own, LOWER, is_out, W))
    if W.clip:
        values = tl.minimum(tl.maximum(values, _number(own, LOWER, is_out, W)), _number(own, UPPER, is_out, W))
    if floats is not None:
        tl.store(floats + cell[:, None] * W.channels + out[None, :], values, is_inside)
    if codes is not None:
        code = tl.where(_passes(values, own, 0, is_out, W), W.first_code + W.code_step, W.first_code)
        for index in range(1, W.thresholds):
            code += tl.where(_passes(values, own, index, is_out, W), W.code_step, 0)
        tl.store(codes + cell[:, None] * W.pitch + out[None, :], code.to(tl.int8), is_inside)


@triton.jit
def _passes(values, own, index, is_out, W: tl.constexpr):
    passes = values >= _number(own, THRESHOLDS + index, is_out, W)
    if W.falls:
        passes = passes ^ (_number(own, FALLING, is_out, W) != 0)
    return passes


@triton.jit
def _number(own, row, is_out, W: tl.constexpr):
    return tl.load(own + row * W.channels, is_out, 0)[None, :]
