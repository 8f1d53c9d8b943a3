"""A network's first convolution with its max-pool, on floats. It never stores the sums that the pool drops."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from qnets.kernels import float_gradient, training
from qnets.kernels.product import float_fields, scratch_bytes
from qnets.kernels.steps import Tail, make_step, round_up
from qnets.kernels.tiles import FLOAT_BLOCK, FLOAT_ROWS
from qnets.layers.fast import Geometry
from qnets.layers.order import channels_last, channels_second, is_usual_order
from qnets.quantizers.fast import readable_gradient
from qnets.quantizers.launch import run_kernel

TASKS = 16  # a fixed number, so that the gradient does not depend on the threads


class PooledStem(torch.autograd.Function):
    """max_pool(x ⋆ weight), for an `x` that needs no gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
        window, size = geometry.window(x.shape[2:], weight.shape[2:])
        (channels, inputs), rows = weight.shape[:2], len(x) * len(window)
        fields = float_fields(weight.flatten(2).numpy(), window, geometry.pad_value) | {
            "source_stride": 4 * inputs, "source_positions": x.shape[2:].numel(), "target_stride": 4 * channels,
            "adjacent": weight.shape[-1] if geometry.dilation[-1] == 1 else 1, "tail": Tail.CHOICES,
        }  # fmt: skip
        arrays: list[np.ndarray] = []
        step = make_step(fields, arrays)
        source = torch.nn.functional.pad(channels_last(x).view(-1), (0, 8))  # gathering reads up to 32 bytes too far
        out, choices = weight.new_empty(len(x), *size, channels), training.new_choices(rows, channels, window)
        scratch, threads = scratch_bytes(fields["patch_stride"], paired=False), rows * weight.numel() / 2**18
        arguments = step, source.data_ptr(), out.data_ptr(), choices, rows
        run_kernel(training.pooled_sums, threads, scratch, *arguments, keep=(arrays, source, out))
        ctx.save_for_backward(source, torch.from_numpy(choices))
        ctx.step, ctx.arrays, ctx.shape, ctx.threads = step, arrays, weight.shape, threads
        return channels_second(out, is_usual_order(x))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, None]:
        (source, choices), channels, depth = ctx.saved_tensors, ctx.shape[0], ctx.shape[1:].numel()
        flat = channels_last(readable_gradient(gradient)).view(-1, channels).numpy()
        parts = source.new_empty(TASKS, round_up(depth, FLOAT_ROWS), round_up(channels, FLOAT_BLOCK))
        arguments = ctx.step, source.data_ptr(), flat, choices.numpy(), parts.numpy()
        scratch = float_gradient.scratch_bytes(int(ctx.step["patch_stride"][0]))
        run_kernel(float_gradient.weight_gradient, ctx.threads, scratch, *arguments, keep=(ctx.arrays, source))
        by_tap = parts[:, :depth, :channels].sum(0).view(-1, ctx.shape[1], channels)
        return None, by_tap.permute(2, 1, 0).reshape(ctx.shape), None
