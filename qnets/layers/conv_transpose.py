"""The transposed convolutional layer."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from qnets.layers.base import IDENTITY, Activation
from qnets.layers.channelwise import NOTHING
from qnets.layers.conv import QuantConv, Size, per_axis
from qnets.ops.plain_product import torch_margins, transposed_product, turned, with_zeros
from qnets.quantizers import Quantizer
from qnets.window import Window


class QuantConvTranspose(QuantConv):
    """A transposed convolution, as `nn.ConvTranspose1d` to `3d`, with `QuantConv`'s options and tail.

    `weight` is torch's, (in_channels, out_channels / groups, *kernel). Quantizers see it with its outputs first.

    Args:
        in_channels: The input's channels.
        out_channels: The output's channels.
        kernel_size: An int is a square 2-D kernel; a tuple's length gives 1-D, 2-D or 3-D.
        activation: As for `QuantDense`.
        output_padding: How many outputs to add at the end of each axis.
        options: `QuantConv`'s, but for `pad_value` and `padding_mode`. `padding` is how many outputs to drop on each
            side. "same" leaves size·stride, and "causal" as many, from the start.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        activation: Activation = None,
        *,
        output_padding: Size = 0,
        **options: Any,
    ) -> None:
        if options.get("pad_value") or options.get("padding_mode", "zeros") != "zeros":
            raise ValueError("a transposed convolution crops its output, so it has no pad_value or padding_mode")
        self.groups = options.get("groups", 1)
        super().__init__(in_channels, out_channels, kernel_size, activation, **options)
        self.output_padding = per_axis("output_padding", output_padding, len(self.kernel_size), 0)

    def outputs_first(self, weight: Tensor) -> Tensor:
        return turned(weight, self.groups)

    def _only_rounds(self) -> bool:
        return False

    def margins(self, size: Sequence[int]) -> list[tuple[int, int]]:
        """What is added to each axis of the full output (before, after), which is mostly negative."""
        if isinstance(self.padding, str):
            totals = [reach + 1 - step for reach, step in zip(self._reaches(), self.stride, strict=True)]
            starts = [max(0, total) // 2 if self.padding == "same" else 0 for total in totals]
        else:
            totals, starts = [2 * margin for margin in self.padding], list(self.padding)
        return [(-a, a - total + more) for a, total, more in zip(starts, totals, self.output_padding, strict=True)]

    def spread(self, x: Tensor) -> Tensor:
        """With zeros between its positions and around them, on which an ordinary convolution gives the same sums."""
        axes = zip(self._reaches(), self.margins(x.shape[2:]), strict=True)
        return with_zeros(x, self.stride, [(reach + a, reach + b) for reach, (a, b) in axes])

    def window(self, size: Sequence[int]) -> Window:
        ones, zeros = (1,) * len(size), (0,) * len(size)
        return Window(self.kernel_size, ones, self.dilation, zeros, zeros)

    def product(self, x: Tensor, weight: Tensor, quantizer: Quantizer = IDENTITY, pool: nn.Module = NOTHING) -> Tensor:
        """torch's own, which skips the zeros."""
        sums = transposed_product(x, quantizer(weight), self.stride, self.dilation, self._has_exact_sums())
        margins = torch_margins(self.margins(x.shape[2:]))
        return pool(functional.pad(sums, margins) if any(margins) else sums)

    def forward(self, x: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        """`output_size`, as in torch, takes the place of `output_padding`."""
        return QuantConv.forward(self.sized(x.shape[2:], output_size), x)

    def sized(self, size: Sequence[int], output_size: Sequence[int] | None = None) -> "QuantConvTranspose":
        """This layer, with the very same parts, and the `output_padding` that takes `size` to `output_size`."""
        if output_size is None:
            return self
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), output_padding=(0,) * len(size))
        axes = zip(size, self.stride, self._reaches(), twin.margins(size), strict=True)
        least = [(length - 1) * step + 1 + reach + a + b for length, step, reach, (a, b) in axes]
        twin.output_padding = tuple(n - fewest for n, fewest in zip(output_size[-len(size) :], least, strict=True))
        if not all(0 <= more < step for more, step in zip(twin.output_padding, self.stride, strict=True)):
            raise ValueError(f"output_size must be {least}, or more by less than the stride, got {tuple(output_size)}")
        return twin

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, output_padding={self.output_padding}"
