"""The convolutional layer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qnets import ops
from qnets.checks import check_sizes
from qnets.layers.base import IDENTITY, SIGN, TERNARY, Activation, Init, QuantLayer
from qnets.layers.sparsity import L0Gate
from qnets.ops.products import MAX_POOLS
from qnets.quantizers import Quantizer
from qnets.quantizers.clipping import Bounds
from qnets.window import Window

Size = int | Sequence[int]


class QuantConv(QuantLayer):
    """y = output_quantizer(activation(norm(pool(input_quantizer(x) ⋆ weight_quantizer(W) + b))))

    Maps (N, in_channels, *size) to (N, out_channels, *new_size). Options not listed here are `QuantDense`'s.

    Args:
        in_channels: The input's channels.
        out_channels: The output's channels.
        kernel_size: An int is a square 2-D kernel; a tuple's length gives 1-D, 2-D or 3-D.
        stride: The step between outputs.
        padding: How much to add on each side; "valid" for none; "same" for ceil(size / stride) outputs, with
            any odd padding at the end.
        dilation: The step between a kernel's taps.
        groups: Splits the channels into independent groups; `in_channels` makes the layer depthwise.
        pad_value: What the padding holds, after the input quantizer.
        pool: The size of a max-pool ahead of the batchnorm, or a pooling module.
    """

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
        dims = len(kernel_size) if isinstance(kernel_size, Sequence) else 2
        if dims not in (1, 2, 3):
            raise ValueError(f"kernel_size must have 1, 2 or 3 entries, got {kernel_size!r}")
        kernel = _per_axis("kernel_size", kernel_size, dims)
        if not isinstance(pool, nn.Module):
            pool = nn.Identity() if pool is None else MAX_POOLS[dims](_per_axis("pool", pool, dims))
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
        self.stride, self.dilation = _per_axis("stride", stride, dims), _per_axis("dilation", dilation, dims)
        self.padding = (
            "same" if padding == "same" else _per_axis("padding", 0 if padding == "valid" else padding, dims, 0)
        )
        self.pad_value = pad_value

    def margins(self, size: Sequence[int]) -> list[tuple[int, int]]:
        """The padding (before, after) of each axis, for an input of this size."""
        if not isinstance(self.padding, str):
            return [(margin, margin) for margin in self.padding]
        axes = zip(size, self.kernel_size, self.stride, self.dilation, strict=True)
        totals = [max(0, (kernel - 1) * gap - (int(length) - 1) % step) for length, kernel, step, gap in axes]
        return [(total // 2, total - total // 2) for total in totals]

    def window(self, size: Sequence[int]) -> Window:
        return Window(self.kernel_size, self.stride, self.dilation, *zip(*self.margins(size), strict=True))

    def forward(self, x: Tensor) -> Tensor:
        dims = len(self.kernel_size)
        if x.ndim != dims + 2 or x.shape[1] != self.in_channels:
            axes = ("L", "H, W", "D, H, W")[dims - 1]
            last = x.ndim == dims + 2 and x.shape[-1] == self.in_channels
            hint = "; if it is channels-last, use x.movedim(-1, 1)" if last else ""
            raise ValueError(
                f"QuantConv expected input shaped (N, {self.in_channels}, {axes}), got {tuple(x.shape)}{hint}"
            )
        return ops.in_best_order(self, super().forward, x)

    def extra_repr(self) -> str:
        names = ("kernel_size", "stride", "padding", "dilation", "groups", "pad_value")
        options = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"{self.in_channels}, {self.out_channels}, {options}, {super().extra_repr()}"


def _per_axis(name: str, size: Any, dims: int, least: int = 1) -> tuple[int, ...]:
    sizes = tuple(size) if isinstance(size, Sequence) else (size,) * dims
    if len(sizes) != dims or not all(hasattr(n, "__index__") and int(n) >= least for n in sizes):
        words = ', "same" or "valid"' if name == "padding" else ""
        raise ValueError(f"{name} must be a whole number from {least} up, {dims} of them{words}, got {size!r}")
    return tuple(map(int, sizes))
