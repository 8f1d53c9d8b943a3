"""What dense and convolutional layers share: their options, and everything around the product."""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from qnets.layers.fast import BATCHNORMS, normalize_and_quantize
from qnets.layers.pointwise import NOTHING, Function
from qnets.layers.sparsity import L0Gate
from qnets.quantizers import Identity, Quantizer, Sign, Ternary
from qnets.quantizers.base import along
from qnets.quantizers.clipping import Bounds, checked_bounds, keep_clipped
from qnets.quantizers.fast import kernels_can_read

Activation = Callable[[Tensor], Tensor] | None
Init = Callable[[Tensor], Any] | None

# Defaults for signatures. Layers copy them, so that changing one layer's estimator changes no other's.
TERNARY, IDENTITY, SIGN = Ternary(), Identity(), Sign()


class QuantLayer(nn.Module):
    """input_quantizer → product → scale, bias → pool → norm → activation → output_quantizer

    The options are described at `QuantDense`. A subclass writes `product`.
    """

    def __init__(
        self,
        weight_shape: tuple[int, ...],
        activation: Activation,
        *,
        weight_quantizer: Quantizer | None,
        input_quantizer: Quantizer | None,
        output_quantizer: Quantizer | None,
        weight_sparsifier: L0Gate | None,
        pool: nn.Module,
        batchnorm: bool | nn.Module,
        bias: bool,
        weight_lims: Bounds | None,
        init: Init,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        channels, dims = weight_shape[0], len(weight_shape) - 2
        self.weight_lims = None if weight_lims is None else checked_bounds(weight_lims)
        self.weight = nn.Parameter(torch.empty(weight_shape, device=device, dtype=dtype))
        self.bias = nn.Parameter(self.weight.new_zeros(channels)) if bias else None
        if self.weight_lims:
            keep_clipped(self, "weight", self.weight_lims)

        self.input_quantizer = _as_quantizer(input_quantizer, "input_quantizer")
        self.weight_quantizer = _as_quantizer(weight_quantizer, "weight_quantizer")
        _refuse_constant_weights(self.weight_quantizer, self.weight_lims)
        self._init_weight(init)
        self.weight_quantizer = self.weight_quantizer.for_weight(self.weight)
        self.weight_sparsifier = weight_sparsifier and weight_sparsifier.for_weight(self.weight)
        self.pool = pool
        if not isinstance(batchnorm, nn.Module):
            batchnorm = BATCHNORMS[dims](channels, device=device, dtype=dtype) if batchnorm else nn.Identity()
        self.norm = batchnorm
        self.activation = _as_module(activation)
        self.output_quantizer = _as_quantizer(output_quantizer, "output_quantizer")
        _refuse_constant_output(self.activation, self.output_quantizer, (channels, *[1] * dims))

    @torch.no_grad()
    def _init_weight(self, init: Init = None) -> None:
        if init:
            self.weight.copy_(filled if isinstance(filled := init(self.weight), Tensor) else self.weight)
        else:
            glorot = math.sqrt(6 / (self.weight[0].numel() + self.weight[:, 0].numel()))
            bound = max(glorot, self.weight_quantizer.init_bound)
            self.weight.uniform_(-bound, bound)
        if self.weight_lims:
            self.weight.clamp_(*self.weight_lims)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws new weights by the default rule and zeroes the bias. Child modules have resets of their own."""
        self._init_weight()
        self.weight_quantizer.load_state_dict(self.weight_quantizer.for_weight(self.weight).state_dict())
        if self.bias is not None:
            self.bias.zero_()

    def factored_weight(self) -> tuple[Tensor, Tensor | None]:
        """The weights that enter the product, and the scale (out,) that follows it, if there is one."""
        values, scale = self.weight_quantizer.factor(self.weight)
        return self.weight_sparsifier(values) if self.weight_sparsifier else values, scale

    @property
    def weight_levels(self) -> tuple[float, ...]:
        """The values that enter the product in evaluation, ascending; none if the weights are float."""
        levels = set(map(float, self.weight_quantizer.levels))
        return tuple(sorted(levels | {0.0} if levels and self.weight_sparsifier else levels))

    def quantized_weight(self) -> Tensor:
        """The weights that the layer applies, scale included, in the shape of `weight`."""
        values, scale = self.factored_weight()
        return values if scale is None else values * along(scale, values, 0)

    def product(self, x: Tensor, weight: Tensor, quantizer: Quantizer = IDENTITY, pool: nn.Module = NOTHING) -> Tensor:
        """pool(x · quantizer(weight)), (N, out, ...). As one operation it can skip work that would be thrown away."""
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        x, quantizer = self.input_quantizer(x), self._deferred_quantizer()
        weight, scale = self.factored_weight() if quantizer is IDENTITY else (self.weight, None)
        if scale is None and self.bias is None:
            y = self.product(x, weight, quantizer, self.pool)
        else:
            y = self.product(x, weight, quantizer)
            y = y if scale is None else y * along(scale, y, 1)
            y = self.pool(y if self.bias is None else y + along(self.bias, y, 1))
        return normalize_and_quantize(y, self.norm, self.activation, self.output_quantizer)

    def _deferred_quantizer(self) -> Quantizer:
        """The weight quantizer if it can be left to the product, which then never holds its values as floats."""
        is_alone = not self.weight_sparsifier and type(self).factored_weight is QuantLayer.factored_weight
        quantizer = self.weight_quantizer
        return quantizer if is_alone and kernels_can_read() and quantizer.fusable_rule() else IDENTITY

    def extra_repr(self) -> str:
        return f"bias={self.bias is not None}, weight_lims={self.weight_lims}"


def quantized_layers(model: nn.Module) -> dict[str, QuantLayer]:
    """A model's layers whose weights are quantized, by name."""
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, QuantLayer)}
    return {name: layer for name, layer in layers.items() if layer.weight_quantizer.levels}


def _as_quantizer(quantizer: Quantizer | None, role: str) -> Quantizer:
    if quantizer is None or isinstance(quantizer, nn.Identity):
        return Identity()
    if not isinstance(quantizer, Quantizer):
        raise TypeError(f"{role} must be a quantizer instance such as Sign(), or None, got {quantizer!r}")
    if quantizer.sees_whole_tensor and role != "weight_quantizer":
        raise ValueError(f"as {role}, {type(quantizer).__name__} would make each row depend on the rest of its batch")
    return copy.deepcopy(quantizer) if quantizer in (TERNARY, IDENTITY, SIGN) else quantizer


def _as_module(activation: Activation) -> nn.Module:
    if activation is None:
        return nn.Identity()
    if isinstance(activation, type) or not callable(activation):
        raise TypeError(f"activation must be a module such as nn.Hardtanh(), or a function, got {activation!r}")
    return activation if isinstance(activation, nn.Module) else Function(activation)


def _refuse_constant_weights(quantizer: Quantizer, limits: Bounds | None) -> None:
    if limits and quantizer.fusable_rule():
        lowest, highest = quantizer.quantize(torch.tensor(limits, dtype=torch.float32, device="cpu")).tolist()
        if lowest == highest:
            raise ValueError(f"{quantizer} rounds every weight within weight_lims={limits} to {lowest:g}; widen them")


def _refuse_constant_output(activation: nn.Module, quantizer: Quantizer, shape: tuple[int, ...]) -> None:
    """A sign behind a ReLU or a sigmoid is +1 everywhere, and such a layer would fail silently."""
    can_adapt = activation.state_dict() or quantizer.state_dict()
    if can_adapt or isinstance(activation, nn.Identity) or not quantizer.levels:
        return
    probe = torch.linspace(-64, 64, 129, device="cpu").reshape(-1, *[1] * len(shape)).repeat(1, *shape)
    outputs = quantizer.quantize(activation(probe)).unique()
    if len(outputs) == 1:
        raise ValueError(
            f"{type(quantizer).__name__} after {activation} is {outputs.item():+g} for every input; use "
            "output_quantizer=Heaviside() for 0/1 outputs, output_quantizer=None for floats, or no activation"
        )
