"""Quantizers that look at a whole weight tensor, and so suit weights only."""

import copy
import math
from numbers import Real

import torch
from torch import Tensor, nn

from qnets.quantizers.base import Quantizer, along
from qnets.quantizers.estimators import Estimator
from qnets.quantizers.rules import steps_of, ternarize


class AdaptiveTernary(Quantizer):
    """Ternary Weight Networks (Li et al., 2016): ternary at the threshold ratio·mean|w| of the whole tensor."""

    levels = (-1.0, 0.0, 1.0)
    sees_whole_tensor = True

    def __init__(self, ratio: float = 0.7, estimator: Estimator | float | None = None) -> None:
        super().__init__(estimator)
        if not (isinstance(ratio, Real) and 0 <= ratio < math.inf):
            raise ValueError(f"AdaptiveTernary's ratio must be a number from 0 up, got {ratio!r}")
        self.ratio: float = float(ratio)

    def quantize(self, x: Tensor) -> Tensor:
        return ternarize(x, self.ratio * x.abs().mean())

    def extra_repr(self) -> str:
        return f"ratio={self.ratio}, {super().extra_repr()}"


class ScalingQuantizer(Quantizer):
    """Base of quantizers whose output is a value from `levels` times a scale. A subclass writes `factor`."""

    def factor(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError(f"{type(self).__name__} must define factor(weight)")

    def forward(self, x: Tensor) -> Tensor:
        values, scale = self.factor(x)
        return values * along(scale, x, 0)


class Scaled(ScalingQuantizer):
    """Any weight quantizer times a scale for each output channel: scale[o]·quantizer(w)[o].

    The scale is mean|w[o]|, with no gradient through it (XNOR-Net, Rastegari et al., 2016).
    With `learned=True` it is a parameter that starts there, and each layer gets its own.
    """

    scale: nn.Parameter | None

    def __init__(self, quantizer: Quantizer, learned: bool = False) -> None:
        if not isinstance(quantizer, Quantizer):
            raise TypeError(f"Scaled wraps a quantizer such as Sign(), got {quantizer!r}")
        super().__init__(quantizer.estimator)
        self.quantizer, self.learned = quantizer, learned
        self.levels, self.init_bound = quantizer.levels, quantizer.init_bound
        self.register_parameter("scale", None)

    def for_weight(self, weight: Tensor) -> Quantizer:
        if not self.learned:
            return self
        own = copy.deepcopy(self, {id(self.estimator): self.estimator})
        own.scale = nn.Parameter(_mean_magnitude(weight))
        return own

    def factor(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        if self.learned and self.scale is None:
            raise ValueError("a learned scale belongs to a weight: pass it as a layer's weight_quantizer")
        values, inner_scale = self.quantizer.factor(weight)
        scale = _mean_magnitude(weight) if self.scale is None else self.scale
        return values, scale if inner_scale is None else scale * inner_scale

    def extra_repr(self) -> str:
        return f"learned={self.learned}"


def _mean_magnitude(weight: Tensor) -> Tensor:
    return weight.detach().abs().reshape(len(weight), -1).mean(1)


class AbsMean(ScalingQuantizer):
    """BitNet b1.58 (Ma et al., 2024): γ·clip(round(w / γ), −1, 1), where γ = mean|w| of the whole tensor.

    The estimator sees w / γ. The default passes every gradient, as the paper's does.
    """

    levels = (-1.0, 0.0, 1.0)
    sees_whole_tensor = True

    def __init__(self, estimator: Estimator | float = float("inf")) -> None:
        super().__init__(estimator)

    def quantize(self, x: Tensor) -> Tensor:
        return ternarize(x, 0.5)

    def factor(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        scale = weight.detach().abs().mean().clamp(min=1e-5)
        return Quantizer.forward(self, weight / scale), scale.expand(len(weight))


class DoReFaWeights(ScalingQuantizer):
    """DoReFa-Net's k-bit weights (Zhou et al., 2016): tanh(w) / max|tanh(w)| rounded to 2^bits even levels in [−1, 1].

    `levels` holds them as the odd integers from −n to n, where n = 2^bits − 1, and the scale is 1 / n.
    """

    sees_whole_tensor = True

    def __init__(self, bits: int = 2, estimator: Estimator | float | None = None) -> None:
        super().__init__(estimator)
        self.bits, self.steps = bits, steps_of(bits)
        self.levels = tuple(map(float, range(-self.steps, self.steps + 1, 2)))

    def quantize(self, x: Tensor) -> Tensor:
        return ((x.clamp(-1, 1) + 1) * (self.steps / 2)).round() * 2 - self.steps

    def slope(self, x: Tensor) -> Tensor:
        return self.estimator.slope(x).to(x.dtype) * self.steps

    def factor(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        squashed = torch.tanh(weight)
        values = Quantizer.forward(self, squashed / squashed.detach().abs().max().clamp(min=1e-5))
        return values, weight.new_full((len(weight),), 1 / self.steps)

    def extra_repr(self) -> str:
        return f"bits={self.bits}, {super().extra_repr()}"
