"""The convolutional layer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from qnets import ops
from qnets.checks import check_sizes
from qnets.layers.base import IDENTITY, SIGN, TERNARY, Activation, Init, QuantLayer
from qnets.layers.sparsity import L0Gate
from qnets.ops.plain_product import torch_margins
from qnets.ops.products import MAX_POOLS
from qnets.quantizers import Quantizer
from qnets.quantizers.clipping import Bounds
from qnets.window import Window

Size = int | Sequence[int]
PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


class QuantConv(QuantLayer):
    """y = output_quantizer(activation(norm(pool(input_quantizer(x) ⋆ weight_quantizer(W) + b))))

    Maps (N, in_channels, *size) to (N, out_channels, *new_size). Options not listed here are `QuantDense`'s.

    Args:
        in_channels: The input's channels.
        out_channels: The output's channels.
        kernel_size: An int is a square 2-D kernel; a tuple's length gives 1-D, 2-D or 3-D.
        stride: The step between outputs.
        padding: How much to add on each side; "valid" for none; "same" for ceil(size / stride) outputs, with
            any odd padding at the end; "causal" for as many, with all of it at the start of each axis, so that no
            output sees a later input.
        dilation: The step between a kernel's taps.
        groups: Splits the channels into independent groups; `in_channels` makes the layer depthwise.
        pad_value: What the padding holds, after the input quantizer.
        padding_mode: "zeros" pads with `pad_value`; "reflect", "replicate" and "circular" are torch's.
        pool: The size of a max-pool ahead of the batchnorm, or a pooling module.
    """

    padding_mode = "zeros"  # for layers that were pickled without one

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        activation: Activation = None,
        *,
        stride: Size = 1,
        padding: Size | str = 0,
        dilation: Size = 1,
        groups: int = 1,
        pad_value: float = 0,
        padding_mode: str = "zeros",
        pool: Size | nn.Module | None = None,
        weight_quantizer: Quantizer | None = TERNARY,
        input_quantizer: Quantizer | None = IDENTITY,
        output_quantizer: Quantizer | None = SIGN,
        weight_sparsifier: L0Gate | None = None,
        batchnorm: bool | nn.Module = True,
        bias: bool = False,
        weight_lims: Bounds | None = (-1, 1),
        init: Init = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_sizes(in_channels=in_channels, out_channels=out_channels, groups=groups)
        if in_channels % groups or out_channels % groups:
            raise ValueError(f"groups={groups} must divide both {in_channels} and {out_channels} channels")
        if padding_mode not in PADDING_MODES or (pad_value and padding_mode != "zeros"):
            raise ValueError(f'padding_mode must be one of {PADDING_MODES}, and "zeros" if there is a pad_value')
        dims = len(kernel_size) if isinstance(kernel_size, Sequence) else 2
        if dims not in (1, 2, 3):
            raise ValueError(f"kernel_size must have 1, 2 or 3 entries, got {kernel_size!r}")
        kernel = per_axis("kernel_size", kernel_size, dims)
        if not isinstance(pool, nn.Module):
            pool = nn.Identity() if pool is None else MAX_POOLS[dims](per_axis("pool", pool, dims))
        super().__init__(
            (out_channels, in_channels // groups, *kernel),
            activation,
            weight_quantizer=weight_quantizer,
            input_quantizer=input_quantizer,
            output_quantizer=output_quantizer,
            weight_sparsifier=weight_sparsifier,
            pool=pool,
            batchnorm=batchnorm,
            bias=bias,
            weight_lims=weight_lims,
            init=init,
            device=device,
            dtype=dtype,
        )
        self.in_channels, self.out_channels, self.kernel_size, self.groups = in_channels, out_channels, kernel, groups
        self.stride, self.dilation = per_axis("stride", stride, dims), per_axis("dilation", dilation, dims)
        padding = 0 if padding == "valid" else padding
        self.padding = str(padding) if padding in ("same", "causal") else per_axis("padding", padding, dims, 0)
        self.pad_value, self.padding_mode = pad_value, padding_mode

    def margins(self, size: Sequence[int]) -> list[tuple[int, int]]:
        """The padding (before, after) of each axis, for an input of this size."""
        if not isinstance(self.padding, str):
            return [(margin, margin) for margin in self.padding]
        if self.padding == "causal":
            return [(reach, 0) for reach in self._reaches()]
        axes = zip(size, self._reaches(), self.stride, strict=True)
        totals = [max(0, reach - (int(length) - 1) % step) for length, reach, step in axes]
        return [(total // 2, total - total // 2) for total in totals]

    def _reaches(self) -> list[int]:
        """The distance from a kernel's first tap to its last."""
        return [(kernel - 1) * gap for kernel, gap in zip(self.kernel_size, self.dilation, strict=True)]

    def spread(self, x: Tensor) -> Tensor:
        """With any padding that is not a constant."""
        if self.padding_mode == "zeros":
            return x
        return functional.pad(x, torch_margins(self.margins(x.shape[2:])), self.padding_mode)

    def window(self, size: Sequence[int]) -> Window:
        margins = self.margins(size) if self.padding_mode == "zeros" else [(0, 0)] * len(size)
        return Window(self.kernel_size, self.stride, self.dilation, *zip(*margins, strict=True))

    def forward(self, x: Tensor) -> Tensor:
        dims = len(self.kernel_size)
        if x.ndim != dims + 2 or x.shape[1] != self.in_channels:
            axes = ("L", "H, W", "D, H, W")[dims - 1]
            last = x.ndim == dims + 2 and x.shape[-1] == self.in_channels
            hint = "; if it is channels-last, use x.movedim(-1, 1)" if last else ""
            raise ValueError(
                f"{type(self).__name__} expected input shaped (N, {self.in_channels}, {axes}), "
                f"got {tuple(x.shape)}{hint}"
            )
        return ops.in_best_order(self, super().forward, x)

    def extra_repr(self) -> str:
        names = ("kernel_size", "stride", "padding", "dilation", "groups", "pad_value", "padding_mode")
        options = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"{self.in_channels}, {self.out_channels}, {options}, {super().extra_repr()}"


def per_axis(name: str, size: Any, dims: int, least: int = 1) -> tuple[int, ...]:
    sizes = tuple(size) if isinstance(size, Sequence) else (size,) * dims
    if len(sizes) != dims or not all(hasattr(n, "__index__") and int(n) >= least for n in sizes):
        words = ', "same", "causal" or "valid"' if name == "padding" else ""
        raise ValueError(f"{name} must be a whole number from {least} up, {dims} of them{words}, got {size!r}")
    return tuple(map(int, sizes))
