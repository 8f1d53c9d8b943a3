"""The base class that joins a rounding rule to an estimator."""

import functools
from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from qnets.kernels.rule import Rule
from qnets.quantizers.estimators import STE, Estimator, PolynomialSTE
from qnets.quantizers.fast import can_be_skipped, kernels_can_read

LEAST_ELEMENTS = 2**13  # below this, torch's own operations are as quick as the one-pass kernel


class Quantizer(nn.Module):
    """A rounding rule with a stand-in gradient. A subclass declares `levels` and writes `quantize`.

    Args:
        estimator: The gradient to use, `STE()` by default. A number is the width of an `STE`.

    Attributes:
        levels: Every value that `quantize` can return, ascending.
        init_bound: As a weight quantizer, latent weights start uniform in at least ± this bound.
        sees_whole_tensor: Whether each result depends on all elements, so that layers take it for weights only.
    """

    levels: tuple[float, ...] = ()
    init_bound: float = 0.0
    sees_whole_tensor: bool = False

    def __init__(self, estimator: Estimator | float | None = None) -> None:
        super().__init__()
        if estimator is None:
            estimator = STE()
        elif isinstance(estimator, Real):
            estimator = STE(float(estimator))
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
        rounding, learns = self.quantize, x.requires_grad and torch.is_grad_enabled()
        is_large = kernels_can_read(x) and x.dtype == torch.float32 and x.numel() >= LEAST_ELEMENTS
        if is_large and (rule := self._valid_rule()):
            from qnets.quantizers import one_pass

            if learns and type(self.estimator) is STE:
                return one_pass.StraightThrough.apply(x, rule._replace(width=float(self.estimator.width)))
            rounding = functools.partial(one_pass.step, rule=rule)
        return _Estimated.apply(x, self.slope(x.detach()), rounding) if learns else rounding(x)

    def fusable_rule(self) -> Rule | None:
        """The rule with its slope, if a neighbouring kernel may apply them in place of a call."""
        rule, estimator = self._valid_rule(), self.estimator
        if not (rule and can_be_skipped(self, Quantizer.forward) and type(self).factor is Quantizer.factor):
            return None
        if type(estimator) is PolynomialSTE:
            return rule._replace(width=float(estimator.width), peak=2 / estimator.width, fall=2 / estimator.width**2)
        return rule._replace(width=float(estimator.width)) if type(estimator) is STE else None

    def _rule(self) -> Rule | None:
        """`quantize` as data for the kernels, if it has that form."""
        return None

    def _valid_rule(self) -> Rule | None:
        """`_rule`, unless a subclass, a mixin or the instance has replaced the methods that it describes."""
        owner: Any = next(kind for kind in type(self).__mro__ if "_rule" in vars(kind))
        methods = getattr(self.quantize, "__func__", None), getattr(self.slope, "__func__", None)
        return self._rule() if methods == (owner.quantize, owner.slope) else None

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


class _Estimated(torch.autograd.Function):
    """The rule forward and the slope backward. Unlike x + (q − x).detach(), its levels are exact for any x."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, slope: Tensor, rounding: Callable[[Tensor], Tensor]) -> Tensor:
        return rounding(x)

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
