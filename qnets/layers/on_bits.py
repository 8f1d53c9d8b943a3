"""The product of a layer whose inputs and weights are all −1, 0 or 1, computed on bits, forward and backward."""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qnets.kernels import gradients, training
from qnets.kernels.bit_weights import bit_layout
from qnets.kernels.product import scratch_bytes
from qnets.kernels.signed_sums import PASS, UNIT_BYTES
from qnets.kernels.steps import Tail, bit_bytes, make_step
from qnets.kernels.vectors import LANES
from qnets.layers.fast import Geometry
from qnets.layers.order import channels_last, channels_second, is_usual_order
from qnets.layers.signs import Signs
from qnets.quantizers import Quantizer
from qnets.quantizers.fast import readable_gradient
from qnets.quantizers.launch import run_kernel, threads_for

Array = np.ndarray


def product_on_bits(x: Tensor, weight: Tensor, quantizer: Quantizer, geometry: Geometry) -> Tensor | None:
    """max_pool(x ⋆ quantizer(weight)), or None if either holds other values than −1, 0 and 1.

    The quantizer is `Identity` or has a fusable rule, which is applied as the weights are packed.
    """
    if (inputs := Signs.of(x.detach())) and (weights := Signs.of(weight.detach(), quantizer.fusable_rule())):
        is_needed = not weights.slope_is_one and weight.requires_grad and torch.is_grad_enabled()
        slope = quantizer.slope(weight.detach()) if is_needed else None
        plan = _plan(x.shape[1:], weight.shape, geometry, inputs.levels, 1 if weights.levels == (-1, 1) else 2)
        return _Product.apply(x, weight, slope, inputs.bits, weights.bits, plan)
    return None


class _Plan:
    """What stays the same from one step to the next.

    Attributes:
        window: The table (positions, pooled, taps).
        size: The output's, for one image.
        padded: float32 (windows, taps), 1 in the padding; or None if clear bits stand for the padding's value.
    """

    def __init__(
        self, shape: torch.Size, weight_shape: torch.Size, geometry: Geometry, levels: tuple[float, ...], planes: int
    ) -> None:
        self.shape, self.weight_shape, self.levels, self.planes = shape, weight_shape, levels, planes
        self.window, self.size = geometry.window(shape[1:], weight_shape[2:])
        self.macs = self.window[..., 0].size * weight_shape.numel()
        self.pad_value, padded = geometry.pad_value, self.window.reshape(-1, self.window.shape[2]) < 0
        self.padded = padded.astype(np.float32) if self.pad_value != levels[0] and padded.any() else None

        self.layout = bit_layout(planes, 1, weight_shape[0], shape[0], self.window, levels, self.pad_value)
        ends = {
            "source_stride": 2 * bit_bytes(shape[0]), "source_positions": shape[1:].numel(),
            "target_stride": 4 * weight_shape[0], "tail": Tail.CHOICES,
        }  # fmt: skip
        self.arrays: list[Array] = []
        self.step = make_step(self.layout.fields | ends, self.arrays)
        self.scratch_bytes = scratch_bytes(self.layout.fields["patch_stride"], paired=True)


_plan = functools.lru_cache(maxsize=256)(_Plan)


class _Product(torch.autograd.Function):
    """For the backward pass it keeps bits, a byte for each pool's choice, and the weights' slope unless it is 1."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, slope: Tensor | None, bits: Array, weight_bits: Array, plan: _Plan
    ) -> Tensor:
        rows, channels, layout = len(bits) * len(plan.window), len(weight_bits), plan.layout
        arranged = weight.new_empty(layout.weights_shape, dtype=torch.uint8).numpy()  # torch's memory is aligned
        offsets = np.zeros(layout.offsets_shape, np.float32)
        arguments = weight_bits, layout.terms, layout.padded, arranged, offsets
        run_kernel(training.arrange_weights, weight.numel() / 2**15, 0, *arguments)

        step = plan.step.copy()
        step["weights"], step["offsets"] = arranged.ctypes.data, offsets.ctypes.data
        out = weight.new_empty(len(bits), *plan.size, channels)
        choices = training.new_choices(rows, channels, plan.window)
        run_kernel(
            training.pooled_sums, len(bits) * plan.macs / 2**22, plan.scratch_bytes, step, bits.ctypes.data,
            out.data_ptr(), choices, rows, keep=(plan, arranged, offsets, bits, out),
        )  # fmt: skip
        ctx.save_for_backward(slope, *map(torch.from_numpy, (bits, weight_bits, choices)))
        ctx.plan, ctx.usual_order = plan, is_usual_order(x)
        return channels_second(out, ctx.usual_order)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gradient = readable_gradient(gradient)
        (slope, *saved), plan = ctx.saved_tensors, ctx.plan
        bits, weight_bits, choices = (tensor.numpy() for tensor in saved)
        flat = channels_last(gradient).numpy().reshape(len(bits), len(plan.window), -1)
        threads = threads_for(len(bits) * plan.macs / 2**18)
        to_x = to_weight = None
        if ctx.needs_input_grad[0]:
            to_x = channels_second(_input_gradient(flat, choices, weight_bits, plan, threads), ctx.usual_order)
        if ctx.needs_input_grad[1]:
            to_weight = _weight_gradient(flat, choices, bits, plan, threads)
            to_weight = to_weight if slope is None else to_weight.mul_(slope)
        return to_x, to_weight, None, None, None, None


def _even_share(count: int, most: int, wanted_parts: int) -> int:
    """The size of even parts of `count`, each at most `most`, and at least `wanted_parts` of them if that can be."""
    return math.ceil(count / max(math.ceil(count / most), wanted_parts))


def _input_gradient(gradient: Array, choices: Array, bits: Array, plan: _Plan, threads: int) -> Tensor:
    """(N, *size, inputs)"""
    images, taps, units = len(gradient), plan.window.shape[2], bits.shape[-1] // 2
    signs = np.empty((math.ceil(len(bits) / PASS), plan.planes, taps, units, UNIT_BYTES), np.uint8)
    # A window's sums should fit in the second-level cache, and each thread should have a task.
    units_each = _even_share(units, max(1, 144 // taps), threads // math.ceil(images / LANES))
    out = torch.empty(images, *plan.shape[1:], plan.shape[0], dtype=torch.float32, device="cpu")
    by_position = out.numpy().reshape(images, -1, plan.shape[0])
    scratch = gradients.input_scratch_bytes(by_position.shape[1], units_each)
    arguments = gradient, choices, bits, signs, plan.window, units_each, by_position
    run_kernel(gradients.input_gradient, threads, scratch, *arguments)
    return out


def _weight_gradient(gradient: Array, choices: Array, bits: Array, plan: _Plan, threads: int) -> Tensor:
    """In the weights' shape."""
    channels, taps, planes, low = gradient.shape[2], plan.window.shape[2], len(plan.levels) - 1, plan.levels[0]
    units, blocks = taps * planes * bits.shape[-1] // 2, math.ceil(channels / LANES)
    units_each = _even_share(units, 72, 1)
    blocks_each = _even_share(blocks, 16, threads // math.gcd(threads, math.ceil(units / units_each)))
    totals = np.empty((0 if plan.padded is None else len(plan.padded), blocks * LANES), np.float32)
    out = torch.empty(channels, units * LANES, dtype=torch.float32, device="cpu")
    kept_blocks = blocks_each if len(bits) * plan.window[..., 0].size > gradients.PASSES_AT_ONCE * PASS else 1
    scratch = gradients.weight_scratch_bytes(units, units_each, kept_blocks)
    run_kernel(
        gradients.weight_gradient, threads, scratch, gradient, choices, bits,
        plan.window.reshape(-1, taps), planes, low / planes, plan.levels[1] - low, units_each, blocks_each, kept_blocks,
        out.numpy(), totals,
    )  # fmt: skip
    if out.shape == plan.weight_shape:
        return out
    out = out.view(channels, taps, planes, -1)[..., : plan.shape[0]]
    out = out.sum(2) if planes > 1 else out[:, :, 0]
    if plan.padded is not None:
        with torch.autocast("cpu", enabled=False):
            missed = torch.from_numpy(totals[:, :channels]).T @ torch.from_numpy(plan.padded)
        out += (plan.pad_value - low) * missed[:, :, None]
    return out.transpose(1, 2).contiguous().view(plan.weight_shape)
