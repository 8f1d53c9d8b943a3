"""The activations of BitNet, whose scale follows each row."""

import torch
from torch import Tensor, nn

from qnets.ops.whole_rows import row_units
from qnets.quantizers.base import Quantizer, along
from qnets.quantizers.estimators import Estimator
from qnets.quantizers.weights import ScalingQuantizer


class AbsMax(ScalingQuantizer):
    """BitNet b1.58's activations (Ma et al., 2024): s·round(x / s), where s = max|x| / (2^(bits − 1) − 1) of each row.

    A row is the last axis, such as a token's features. Ahead of a convolution it is a whole image, or in 1-D the
    channels of one position. The estimator sees x / s, and the default passes every gradient.
    """

    def __init__(self, bits: int = 8, estimator: Estimator | float = float("inf")) -> None:
        super().__init__(estimator)
        if bits not in range(2, 9):
            raise ValueError(f"AbsMax's bits must be a whole number from 2 to 8, got {bits!r}")
        self.bits, self.steps = bits, 2 ** (int(bits) - 1) - 1
        self.levels = tuple(map(float, range(-self.steps, self.steps + 1)))

    def quantize(self, x: Tensor) -> Tensor:
        return x.round().clamp(-self.steps, self.steps)

    def factor(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Splits x (N, ...) into whole numbers and a scale (N,), both of at least 32 bits."""
        if not x.is_floating_point():
            raise TypeError(f"AbsMax takes floating-point tensors, got {x.dtype}; use x.float()")
        units = row_units(x, self.steps)
        return Quantizer.forward(self, x / units), units.flatten()

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.reshape(-1, x.shape[-1])).to(x.dtype).reshape(x.shape)

    def extra_repr(self) -> str:
        return f"bits={self.bits}, {super().extra_repr()}"


def quantized_input(quantizer: nn.Module, x: Tensor) -> Tensor:
    """A layer's input (N, C, ...), quantized."""
    if not isinstance(quantizer, AbsMax):
        return quantizer(x)
    if x.ndim == 3:  # no position of a sequence may depend on a later one
        return quantizer(x.mT).mT
    return quantizer(x.flatten(1)).reshape(x.shape)


def factored_input(quantizer: nn.Module, x: Tensor) -> tuple[Tensor, Tensor | None]:
    """The same as values that enter the product, and a scale (N, 1, ...) that follows it, if there is one."""
    if isinstance(quantizer, AbsMax) and x.ndim != 3 and _holds_whole_sums(x):
        values, scale = quantizer.factor(x)
        return values, along(scale, x, 0)
    return quantized_input(quantizer, x), None


def _holds_whole_sums(x: Tensor) -> bool:
    """In 16 bits they would round or overflow."""
    return x.element_size() >= 4 and (x.is_meta or not torch.is_autocast_enabled(x.device.type))
