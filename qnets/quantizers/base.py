"""The base class that joins a rounding rule to an estimator."""

from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from qnets import ops
from qnets.ops.choice import has_stock, may_pass_over
from qnets.quantizers.estimators import STE, Estimator, PolynomialSTE
from qnets.rule import Rule
from qnets.torch_internals import parameter_table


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
    _can_learn = False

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
        if parameter_table(self) and not self._can_learn and self.training and not torch.compiler.is_compiling():
            self._check_parameters(x)
        return ops.quantize(self.estimator.perturb(x) if self.training else x, self)

    def _check_parameters(self, x: Tensor) -> None:
        """An estimator gives a gradient for x alone: a parameter that `quantize` only compares or rounds gets none."""
        if x.is_meta or not (torch.is_grad_enabled() and has_stock(self, Quantizer, "forward", "factor")):
            return
        probe = torch.linspace(-4, 5, x.numel()).to(x.detach()).view(x.shape)
        for name, parameter in self.named_parameters(recurse=False):
            if parameter.requires_grad and not _depends_on(self.quantize(probe), parameter):
                raise ValueError(
                    f"{type(self).__name__}'s parameter {name!r} would never learn, since no gradient passes through a "
                    f"comparison or a rounding; apply it to x in `forward`, as in super().forward(x - self.{name})"
                )
        self._can_learn = True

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

    def rule(self) -> Rule | None:
        """`quantize` and `slope` as numbers, unless they have no such form or are not those that `_steps` describes."""
        owner = next(kind for kind in type(self).__mro__ if "_steps" in vars(kind))
        estimator: Any = self.estimator
        if not (steps := has_stock(self, owner, "quantize", "slope") and self._steps()):
            return None
        if has_stock(estimator, STE, "slope", "perturb"):
            return Rule(*steps[:5], float(estimator.width))
        if has_stock(estimator, PolynomialSTE, "slope", "perturb"):
            return Rule(*steps[:5], float(estimator.width), 2 / estimator.width, 2 / estimator.width**2)
        return None

    def fusable_rule(self) -> Rule | None:
        """The same, if applying it is all that a call would do."""
        return self.rule() if may_pass_over(self, Quantizer, "factor") else None

    def _steps(self) -> Rule | None:
        """`quantize` as numbers, if it has that form."""
        return None


def _depends_on(y: Tensor, parameter: Tensor) -> bool:
    if not y.requires_grad:
        return False
    return bool(torch.autograd.grad(y.square().sum(), parameter, materialize_grads=True)[0].any())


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
