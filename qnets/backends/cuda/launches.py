"""The kernels as functions from tensors to new tensors."""

from dataclasses import dataclass, is_dataclass, replace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from qnets.backends.cuda import kernels
from qnets.backends.cuda.codes import pitch_of
from qnets.backends.cuda.layouts import Chip, Reading, Writing, map_tile, product_tile
from qnets.fusion import Chain, Tail
from qnets.graph import Activation, Affine, Threshold
from qnets.window import Shape


def writing(chain: Chain, offsets: np.ndarray, threshold: Threshold | None, zero: int) -> tuple[Writing, np.ndarray]:
    """What a kernel does to its sums, and the `numbers` with which it does so. `zero` is that of the codes."""
    channels, tails = len(offsets), chain.nodes
    write = Writing(
        channels, pitch_of(channels), bool(offsets.any()), Tail.AFFINE in tails, Tail.PRELU in tails, Tail.CLIP in tails
    )
    numbers = np.zeros((kernels.THRESHOLDS.value, channels))
    numbers[kernels.OFFSET.value] = offsets
    for node in tails.values():
        if isinstance(node, Affine):
            numbers[[kernels.SCALE.value, kernels.SHIFT.value]] = node.scale, node.shift
        elif isinstance(node, Activation):
            numbers[[kernels.LOWER.value, kernels.UPPER.value]] = node.parameters
    if threshold is None:
        return write, numbers
    numbers[kernels.FALLING.value] = threshold.falling
    lowest, second = map(int, threshold.levels[:2])
    count, falls = len(threshold.thresholds), bool(threshold.falling.any())
    write = replace(write, thresholds=count, falls=falls, first_code=lowest - zero, code_step=second - lowest)
    return write, np.vstack([numbers, threshold.thresholds])


@dataclass(frozen=True, eq=False)
class Launch:
    """One kernel with its constants. It gives floats, codes or both, as (N, *size, channels or pitch).

    With `weights` it is a product, and with none a map.
    """

    read: Reading
    write: Writing
    weights: Tensor | None
    numbers: Tensor
    size: Shape
    keeps_floats: bool
    chip: Chip

    def __call__(self, x: Tensor, added: Tensor | None = None) -> list[Tensor]:
        read, write, shape = self.read, self.write, (len(x), *self.size)
        floats = x.new_empty((*shape, write.channels), dtype=torch.float32) if self.keeps_floats else None
        codes = x.new_empty((*shape, write.pitch), dtype=torch.int8) if write.thresholds else None
        rows, outputs = x.numel() // (read.positions * read.pitch) * read.cells * read.corners, write.channels
        if self.weights is None:
            kernel, operands, tile = kernels.map_rows, [x.contiguous()], map_tile(outputs)
        else:
            kernel, operands, outputs = kernels.multiply, [x.contiguous(), self.weights], outputs // read.groups
            tile = product_tile(rows, outputs, read, x.dtype == torch.int8, added is not None, self.chip)
        programs = -(-rows // tile.rows) * -(-outputs // tile.outputs) * read.groups
        ends = self.numbers, None if added is None else added.contiguous(), floats, codes
        constants = map(constant, (read, write, tile))
        kernel[(programs,)](*operands, *ends, rows, *constants, num_warps=tile.warps, num_stages=tile.stages)
        return [tensor for tensor in (floats, codes) if tensor is not None]


def constant(layout: Any) -> Any:
    """Triton does not carry a constant's constancy over to its fields, so each is marked."""
    fields = {name: constant(value) if is_dataclass(value) else value for name, value in vars(layout).items()}
    return replace(layout, **{name: tl.constexpr(value) for name, value in fields.items()})
