"""The base class that joins a rounding rule to an estimator."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from qnets.quantizers.estimators import STE, Estimator, PolynomialSTE
from qnets.quantizers.fast import Rule, Steps, can_be_skipped, kernels_can_read

LEAST_ELEMENTS = 2**13  # below this, torch's own operations are as quick as the one-pass kernel


class Quantizer(nn.Module):
    """A rounding rule with a stand-in gradient. A subclass declares `levels` and writes `quantize`.

    Args:
        estimator: The gradient to use, `STE()` by default. A number is the width of an `STE`.

    Attributes:
        levels: Every value that `quantize` can return, ascending.
        init_bound: As a weight quantizer, latent weights start uniform in at least ± this bound.
    """

    levels: tuple[float, ...] = ()
    init_bound: float = 0.0

    def __init__(self, estimator: Estimator | float | None = None) -> None:
        super().__init__()
        if estimator is None:
            estimator = STE()
        elif isinstance(estimator, int | float):
            estimator = STE(estimator)
        elif not isinstance(estimator, Estimator):
            raise TypeError(f"expected an estimator such as STE(), or its width, got {estimator!r}")
        self.estimator: Estimator = estimator

    def quantize(self, x: Tensor) -> Tensor:
        """Maps each element to one of `levels`, in a new tensor of the same shape and dtype."""
        raise NotImplementedError(f"{type(self).__name__} must define quantize(x)")

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_floating_point():
            raise TypeError(f"{type(self).__name__} takes floating-point tensors, got {x.dtype}; use x.float()")
        if self.training:
            x = self.estimator.perturb(x)
        rule, learns = self.quantize, x.requires_grad and torch.is_grad_enabled()
        is_large = kernels_can_read(x) and x.dtype == torch.float32 and x.numel() >= LEAST_ELEMENTS
        if is_large and (steps := self._steps()):
            from qnets.quantizers import one_pass

            if learns and type(self.estimator) is STE:
                return one_pass.StraightThrough.apply(x, _rule(steps, self.estimator.width))
            rule = functools.partial(one_pass.step, rule=_rule(steps))
        return _Estimated.apply(x, self.slope(x.detach()), rule) if learns else rule(x)

    def fusable_rule(self) -> Rule | None:
        """The rule and its slope as numbers, if a neighbouring kernel may apply them in place of a call."""
        steps, estimator = self._steps(), self.estimator
        if not (steps and can_be_skipped(self, Quantizer.forward) and type(self).factor is Quantizer.factor):
            return None
        if type(estimator) is PolynomialSTE:
            return _rule(steps, estimator.width, 2 / estimator.width, 2 / estimator.width**2)
        return _rule(steps, estimator.width) if type(estimator) is STE else None

    def _steps(self) -> Steps | None:
        """`quantize` as data for the one-pass kernel, if it has that form."""
        return None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if {"quantize", "slope"} & vars(cls).keys() and "_steps" not in vars(cls):
            cls._steps = Quantizer._steps  # type: ignore[method-assign]  # its parent's no longer describes it

    def slope(self, x: Tensor) -> Tensor:
        """The estimator's slope. A rule that is not centred on zero overrides this to shift it."""
        return self.estimator.slope(x)

    def factor(self, weight: Tensor) -> tuple[Tensor, Tensor | None]:
        """Splits quantized weights (out, ...) into values from `levels` and a scale (out,), if there is one.

        Layers scale after the product, so that their sums are exact integers.
        """
        return self(weight), None

    def for_weight(self, weight: Tensor) -> "Quantizer":
        """The quantizer that a layer keeps for this weight: a copy if it has to learn something of its own."""
        return self

    def extra_repr(self) -> str:
        return f"estimator={self.estimator}"


def _rule(steps: Steps, width: float = 0, peak: float = 1, fall: float = 0) -> Rule:
    return tuple(map(float, (*steps, width, peak, fall)))


class _Estimated(torch.autograd.Function):
    """The rule forward and the slope backward. Unlike x + (q − x).detach(), its levels are exact for any x."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, slope: Tensor, rule: Callable[[Tensor], Tensor]) -> Tensor:
        return rule(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(inputs[1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient * ctx.saved_tensors[0], None, None


class Identity(Quantizer):
    """Returns its input: the quantizer of whatever stays float."""

    def quantize(self, x: Tensor) -> Tensor:
        return x

    def forward(self, x: Tensor) -> Tensor:
        return x

    def extra_repr(self) -> str:
        return ""


def along(values: Tensor, x: Tensor, dim: int) -> Tensor:
    """Shapes one value a channel so that it broadcasts along dimension `dim` of `x`."""
    return values.reshape(-1, *[1] * (x.ndim - dim - 1))
