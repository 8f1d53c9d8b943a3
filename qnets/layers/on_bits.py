"""The product of a layer whose inputs and weights are all −1, 0 or 1, computed on bits, forward and backward."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qnets.kernels import gradients, training
from qnets.kernels.bit_weights import bit_product_fields
from qnets.kernels.product import scratch_bytes
from qnets.kernels.signed_sums import PASS, UNIT_BYTES, VECTOR
from qnets.kernels.steps import Tail, bit_bytes, make_step, pooled_table, round_up, window_table
from qnets.kernels.vectors import LANES
from qnets.layers.fast import Geometry
from qnets.quantizers.fast import refuse_second_derivative, run_kernel, threads_for


@dataclass
class Signs:
    """Values as bits (rows, positions, 2, bytes), of which the first len(levels) − 1 planes matter."""

    bits: np.ndarray
    levels: tuple[float, ...]

    @classmethod
    def of(cls, values: Tensor) -> "Signs | None":
        """Packs (rows, channels, ...), unless it holds something other than −1, 0 and 1."""
        rows, channels = values.shape[:2]
        flat = _channels_last(values).reshape(-1, channels)
        spare = np.empty((len(flat) + 8, 2, bit_bytes(channels)), np.uint8)  # gathering reads up to 32 bytes too far
        bits, seen = spare[: len(flat)], np.zeros(3, bool)
        run_kernel(training.pack_signs, flat.size / 2**17, 0, flat, bits, seen)
        if seen[training.OTHER]:
            return None
        levels = (
            (-1.0, 1.0) if not seen[training.ZERO] else (-1.0, 0.0, 1.0) if seen[training.MINUS_ONE] else (0.0, 1.0)
        )
        return cls(bits.reshape(rows, -1, *bits.shape[1:]), levels)


def product_on_bits(x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor | None:
    """max_pool(x ⋆ weight), or None if either holds other values than −1, 0 and 1."""
    if (inputs := Signs.of(x)) and (weights := Signs.of(weight)):
        return _Product.apply(x, weight, inputs, weights, geometry)
    return None


def _channels_last(values: Tensor) -> np.ndarray:
    return values.detach().float().movedim(1, -1).contiguous().numpy()


def _channels_second(values: Tensor, like_usual: bool) -> Tensor:
    values = values.movedim(-1, 1)
    return values.contiguous() if like_usual else values


@functools.lru_cache(maxsize=256)
def _window(size: tuple[int, ...], kernel: tuple[int, ...], geometry: Geometry) -> tuple[np.ndarray, tuple[int, ...]]:
    """The table (positions, pooled, taps), and the size of the output."""
    table = pooled_table(
        window_table(size, kernel, geometry.stride, geometry.dilation, geometry.margins), geometry.pool
    )
    return np.ascontiguousarray(table.reshape(-1, *table.shape[-2:])), table.shape[:-2]


def _even_share(count: int, most: int, wanted_parts: int) -> int:
    """The size of even parts of `count`, each at most `most`, and at least `wanted_parts` of them if that can be."""
    return math.ceil(count / max(math.ceil(count / most), wanted_parts))


class _Product(torch.autograd.Function):
    """It keeps only bits for the backward pass, and a byte for each pool's choice."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, inputs: Signs, weights: Signs, geometry: Geometry) -> Tensor:
        window, size = _window(x.shape[2:], weight.shape[2:], geometry)
        channels, rows = len(weight), len(x) * len(window)
        weight_planes = 1 if weights.levels == (-1, 1) else 2
        planes = np.moveaxis(weights.bits, 2, 0)[weight_planes - 1 :: -1]
        fields = bit_product_fields(planes, 1, x.shape[1], window, inputs.levels, geometry.pad_value)
        fields.update(
            source_stride=inputs.bits.strides[1],
            source_positions=inputs.bits.shape[1],
            target_stride=4 * channels,
            tail=Tail.CHOICES,
        )
        keep: list[np.ndarray] = []
        out = torch.empty(len(x), *size, channels, dtype=torch.float32, device="cpu")
        choices = np.empty((rows if window.shape[1] > 1 else 0, round_up(channels, LANES)), np.uint8)
        threads = threads_for(rows * window.shape[1] * weight.numel() / 2**24)
        run_kernel(
            training.forward,
            threads,
            scratch_bytes(fields["patch_stride"], paired=True),
            make_step(fields, keep),
            inputs.bits,
            out.view(rows, channels).numpy(),
            choices,
            keep=keep,
        )

        ctx.save_for_backward(*map(torch.from_numpy, (inputs.bits, weights.bits, choices)))
        ctx.shapes, ctx.geometry, ctx.levels, ctx.weight_planes = (
            (x.shape, weight.shape),
            geometry,
            inputs.levels,
            weight_planes,
        )
        ctx.usual_order = x.stride(1) != 1
        return _channels_second(out, ctx.usual_order).detach()  # not a view, so that it may be changed in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        input_bits, weight_bits, choices = (saved.numpy() for saved in ctx.saved_tensors)
        x_shape, weight_shape = ctx.shapes
        window, _ = _window(x_shape[2:], weight_shape[2:], ctx.geometry)
        flat = _channels_last(gradient).reshape(x_shape[0], len(window), -1)
        threads = threads_for(flat.size * window.shape[1] * weight_shape[1:].numel() / 2**22)
        to_x = to_weight = None
        if ctx.needs_input_grad[0]:
            to_x = _input_gradient(flat, choices, weight_bits, ctx.weight_planes, window, x_shape, threads)
            to_x = _channels_second(to_x, ctx.usual_order)
        if ctx.needs_input_grad[1]:
            to_weight = _weight_gradient(
                flat, choices, Signs(input_bits, ctx.levels), window, ctx.geometry.pad_value, threads
            )
            to_weight = to_weight[:, :, : x_shape[1]].transpose(1, 2).contiguous().view(weight_shape)
        return to_x, to_weight, None, None, None


def _input_gradient(
    gradient: np.ndarray,
    choices: np.ndarray,
    bits: np.ndarray,
    planes: int,
    window: np.ndarray,
    shape: torch.Size,
    threads: int,
) -> Tensor:
    """(N, *size, inputs)"""
    units, sources = bits.shape[-1] // 2, shape[2:].numel()
    signs = np.empty((math.ceil(len(bits) / PASS), planes, window.shape[2], units, UNIT_BYTES), np.uint8)
    run_kernel(gradients.index_weights, signs.size / 2**15, 8 * PASS, bits, signs)
    # A window's sums should fit in the second-level cache, and each thread should have a task.
    units_each = _even_share(units, max(1, 144 // window.shape[2]), threads // math.ceil(shape[0] / LANES))
    out = torch.empty(shape[0], *shape[2:], shape[1], dtype=torch.float32, device="cpu")
    run_kernel(
        gradients.input_gradient,
        threads,
        gradients.SMALL_SCRATCH + sources * units_each * LANES * VECTOR,
        gradient,
        choices,
        signs,
        window,
        units_each,
        out.view(shape[0], sources, -1).numpy(),
    )
    return out


def _weight_gradient(
    gradient: np.ndarray, choices: np.ndarray, inputs: Signs, window: np.ndarray, pad_value: float, threads: int
) -> Tensor:
    """(channels, taps, inputs rounded up to 16)"""
    channels, taps, planes, low = gradient.shape[2], window.shape[2], len(inputs.levels) - 1, inputs.levels[0]
    units, blocks = taps * planes * inputs.bits.shape[-1] // 2, math.ceil(channels / LANES)
    units_each = _even_share(units, 72, 1)
    blocks_each = _even_share(blocks, 16, threads // math.gcd(threads, math.ceil(units / units_each)))
    padded = torch.from_numpy(window.reshape(-1, taps) < 0)
    corrects = pad_value != low and bool(padded.any())
    totals = np.zeros((len(padded) * corrects, blocks * LANES), np.float32)
    out = torch.empty(channels, taps, planes, units * LANES // (taps * planes), dtype=torch.float32, device="cpu")
    scratch = units_each * (blocks_each * LANES * VECTOR + gradients.PASSES_AT_ONCE * UNIT_BYTES) + 2 * units + VECTOR
    run_kernel(
        gradients.weight_gradient,
        threads,
        gradients.SMALL_SCRATCH + scratch,
        gradient,
        choices,
        inputs.bits,
        window.reshape(-1, taps),
        planes,
        np.float32(low / planes),
        np.float32(inputs.levels[1] - low),
        units_each,
        blocks_each,
        out.view(channels, -1).numpy(),
        totals,
    )
    out = out.sum(2) if planes > 1 else out[:, :, 0]
    if corrects:
        with torch.autocast("cpu", enabled=False):
            out += (pad_value - low) * (torch.from_numpy(totals[:, :channels]).T @ padded.float())[:, :, None]
    return out
