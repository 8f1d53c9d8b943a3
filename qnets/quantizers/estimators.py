"""Estimators: the gradient that stands in for a rounding rule's, which is zero almost everywhere."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor


class Estimator(ABC):
    """Base of all estimators. Their fields may be changed between steps, for progressive schemes."""

    @abstractmethod
    def slope(self, x: Tensor) -> Tensor:
        """The stand-in for d quantize(x) / dx. It is kept for the backward pass, so a boolean mask saves memory."""

    def perturb(self, x: Tensor) -> Tensor:
        """What the rounding rule sees during training."""
        return x

    def __setattr__(self, name: str, value: object) -> None:
        if name in ("width", "beta") and not (isinstance(value, Real) and float(value) > 0):
            raise ValueError(f"{type(self).__name__}'s {name} must be a positive number, got {value!r}")
        super().__setattr__(name, value)


@dataclass
class STE(Estimator):
    """The straight-through estimator (Bengio et al., 2013): slope 1 where |x| ≤ width, else 0."""

    width: float = 2.0

    def slope(self, x: Tensor) -> Tensor:
        return x.abs() <= min(self.width, torch.finfo(x.dtype).max)


@dataclass
class PolynomialSTE(Estimator):
    """Bi-Real Net's estimator (Liu et al., 2018): slope max(0, 2 − 2|x| / width) / width."""

    width: float = 1.0

    def slope(self, x: Tensor) -> Tensor:
        return (2 / self.width - 2 / self.width**2 * x.abs()).relu()


@dataclass
class SwishSTE(Estimator):
    """SignSwish (Darabi et al., 2018): slope β(2 − βx·tanh(βx/2)) / (1 + cosh βx)."""

    beta: float = 5.0

    def slope(self, x: Tensor) -> Tensor:
        z = (self.beta * x.float()).clamp(-80, 80)  # beyond this cosh overflows, and the slope is below 1e-30
        return (self.beta * (2 - z * torch.tanh(z / 2)) / (1 + torch.cosh(z))).to(x.dtype)


@dataclass
class StochasticSTE(Estimator):
    """Adds uniform noise in [−width, width] before the rule, in training only; slope 1 everywhere."""

    width: float = 1.0

    def slope(self, x: Tensor) -> Tensor:
        return x.abs() < torch.inf

    def perturb(self, x: Tensor) -> Tensor:
        return x + self.width * (2 * torch.rand_like(x) - 1)
