"""Rounding rules that treat each element alone, and so suit weights and activations alike."""

import math
from numbers import Integral, Real

import torch
from torch import Tensor, nn

from qnets.quantizers.base import Quantizer, along
from qnets.quantizers.estimators import Estimator
from qnets.rule import Rule
from qnets.tensors import divided


class Sign(Quantizer):
    """Maps negative values to −1 and all others, zero included, to +1 (Courbariaux et al., 2016)."""

    levels = (-1.0, 1.0)

    def quantize(self, x: Tensor) -> Tensor:
        return torch.ones_like(x).masked_fill_(x < 0, -1)

    def _steps(self) -> Rule:
        return Rule(middle=1.0)


class Heaviside(Quantizer):
    """Maps values above 0 to 1 and all others to 0."""

    levels = (0.0, 1.0)

    def quantize(self, x: Tensor) -> Tensor:
        return torch.zeros_like(x).masked_fill_(x > 0, 1)

    def _steps(self) -> Rule:
        return Rule(low=0.0)


class Binarize(Quantizer):
    """Maps values above the threshold to +1 and all others to −1. Use it on inputs, such as pixels in [0, 1]."""

    levels = (-1.0, 1.0)

    def __init__(self, threshold: float = 0.0, estimator: Estimator | float | None = None) -> None:
        super().__init__(estimator)
        if not (isinstance(threshold, Real) and math.isfinite(threshold)):
            raise ValueError(f"Binarize's threshold must be a finite number, got {threshold!r}")
        self.threshold: float = float(threshold)

    def quantize(self, x: Tensor) -> Tensor:
        return torch.full_like(x, -1).masked_fill_(x > self.threshold, 1)

    def slope(self, x: Tensor) -> Tensor:
        return self.estimator.slope(x - self.threshold)

    def _steps(self) -> Rule | None:
        return None if self.threshold else Rule(middle=-1.0)  # the kernel's gradient is centred on zero

    def extra_repr(self) -> str:
        return f"threshold={self.threshold}, {super().extra_repr()}"


class Ternary(Quantizer):
    """Maps values below −threshold to −1, values above it to +1, and the rest, ±threshold included, to 0."""

    levels = (-1.0, 0.0, 1.0)

    def __init__(self, threshold: float = 0.05, estimator: Estimator | float | None = None) -> None:
        super().__init__(estimator)
        if not (isinstance(threshold, Real) and 0 <= threshold < math.inf):
            raise ValueError(f"Ternary's first argument is its threshold, a number from 0 up, got {threshold!r}")
        self.threshold: float = float(threshold)
        self.init_bound = 2 * self.threshold  # half of the weights start non-zero, however wide the layer

    def quantize(self, x: Tensor) -> Tensor:
        return ternarize(x, self.threshold)

    def _steps(self) -> Rule:
        return Rule(-float(self.threshold), float(self.threshold))

    def extra_repr(self) -> str:
        return f"threshold={self.threshold}, {super().extra_repr()}"


def ternarize(x: Tensor, threshold: Tensor | float) -> Tensor:
    """[x > threshold] − [x < −threshold]"""
    return torch.zeros_like(x).masked_fill_(x > threshold, 1).masked_fill_(x < -threshold, -1)


class LearnedSign(Sign):
    """ReActNet's RSign (Liu et al., 2020): sign(x − threshold[c]) on (N, C, ...), with learned thresholds."""

    def __init__(self, channels: int, estimator: Estimator | float | None = None) -> None:
        super().__init__(estimator)
        self.threshold = nn.Parameter(torch.zeros(channels))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.threshold)

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim < 2 or x.shape[1] != len(self.threshold):
            raise ValueError(f"LearnedSign expected (N, {len(self.threshold)}, ...), got {tuple(x.shape)}")
        return super().forward(x - along(self.threshold, x, 1))

    def extra_repr(self) -> str:
        return f"{len(self.threshold)}, {super().extra_repr()}"


class DoReFa(Quantizer):
    """DoReFa-Net's k-bit activations (Zhou et al., 2016): round(n·clip(x, 0, 1)) / n, where n = 2^bits − 1.

    The estimator sees [0, 1] as [−1, 1], so the default, `STE(1)`, passes the gradient on [0, 1].
    """

    def __init__(self, bits: int = 2, estimator: Estimator | float = 1.0) -> None:
        super().__init__(estimator)
        self.bits, self.steps = bits, steps_of(bits)
        self.levels = tuple(level / self.steps for level in range(self.steps + 1))

    def quantize(self, x: Tensor) -> Tensor:
        return divided((x.clamp(0, 1) * self.steps).round(), self.steps)

    def slope(self, x: Tensor) -> Tensor:
        return self.estimator.slope(2 * x - 1)

    def extra_repr(self) -> str:
        return f"bits={self.bits}, {super().extra_repr()}"


def steps_of(bits: int) -> int:
    """The number of steps between the levels of a `bits`-bit quantizer."""
    if not (isinstance(bits, Integral) and 1 <= bits <= 8):
        raise ValueError(f"bits must be a whole number from 1 to 8, got {bits!r}")
    return 2 ** int(bits) - 1
