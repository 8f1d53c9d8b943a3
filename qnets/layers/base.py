"""What dense and convolutional layers share: their options, and everything around the product."""

import copy
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qnets import ops
from qnets.layers.channelwise import NOTHING, Function
from qnets.layers.in_place import InPlaceWeight, in_place_weights
from qnets.layers.sparsity import L0Gate
from qnets.layers.targets import carry_notes
from qnets.levels import is_whole, unit_of
from qnets.ops.choice import has_stock
from qnets.ops.exact_sums import whole_if_near
from qnets.ops.quantizing import BATCHNORMS
from qnets.quantizers import Identity, Quantizer, Sign, Ternary
from qnets.quantizers.absmax import factored_input, quantized_input
from qnets.quantizers.base import along
from qnets.quantizers.clipping import Bounds, Clipped
from qnets.torch_internals import buffer_table
from qnets.window import Window

Activation = Callable[[Tensor], Tensor] | None
Init = Callable[[Tensor], Any] | None

# Defaults for signatures. Layers copy them, so that changing one layer's estimator changes no other's.
TERNARY, IDENTITY, SIGN = Ternary(), Identity(), Sign()
NO_WINDOW = Window()


class QuantLayer(Clipped):
    """input_quantizer → product → scale, bias → pool → norm → activation → output_quantizer

    The options are described at `QuantDense`. A subclass with spatial axes writes `window`.
    """

    pad_value: float = 0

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
        self.weight = nn.Parameter(
            self.outputs_first(torch.empty(weight_shape, device=device, dtype=dtype)).contiguous()
        )
        self.bias = nn.Parameter(self.weight.new_zeros(channels)) if bias else None
        self.weight_lims = weight_lims

        self.input_quantizer = as_quantizer(input_quantizer, "input_quantizer")
        self.weight_quantizer = as_quantizer(weight_quantizer, "weight_quantizer")
        _refuse_constant_weights(self.weight_quantizer, self.weight_lims)
        self._init_weight(init)
        self.weight_quantizer = self.weight_quantizer.for_weight(self.outputs_first(self.weight))
        self.weight_sparsifier = weight_sparsifier and weight_sparsifier.for_weight(self.outputs_first(self.weight))
        self.pool = pool
        if not isinstance(batchnorm, nn.Module):
            batchnorm = BATCHNORMS[dims](channels, device=device, dtype=dtype) if batchnorm else nn.Identity()
        self.norm = batchnorm
        self.activation = _as_module(activation)
        self.output_quantizer = as_quantizer(output_quantizer, "output_quantizer")
        _refuse_constant_output(self.activation, self.output_quantizer, (channels, *[1] * dims))
        for part in self.children():
            part.to(device=device, dtype=dtype)
        self.register_load_state_dict_pre_hook(_make_room_for_a_mask)
        carry_notes(self)

    def forward(self, x: Tensor) -> Tensor:
        x, row_scale = self._factored_input(x)
        sums = self._pooled_sums(x, row_scale)
        return ops.norm_quantize(sums, self.norm, self.activation, self.output_quantizer)

    def _factored_input(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """input_quantizer(x), with any scale for each row set apart, unless padding would have no share in that."""
        quantizer = self.input_quantizer
        return (quantized_input(quantizer, x), None) if self.pad_value else factored_input(quantizer, x)

    def _pooled_sums(self, x: Tensor, row_scale: Tensor | None) -> Tensor:
        """pool(row_scale·scale·(x ⋆ weights) + bias)"""
        if row_scale is None and self.bias is None and self._only_rounds():
            return self.product(x, self.weight, self.weight_quantizer, self.pool)
        weight, scale = self.factored_weight()
        y = self.product(x, weight)
        y = y if row_scale is None else y * row_scale
        y = y if scale is None else y * along(scale, y, 1).to(y.dtype)
        return self.pool(y if self.bias is None else y + along(self.bias, y, 1).to(y.dtype))

    def product(self, x: Tensor, weight: Tensor, quantizer: Quantizer = IDENTITY, pool: nn.Module = NOTHING) -> Tensor:
        """pool(x ⋆ quantizer(weight)), (N, out, ...)."""
        weights = ops.Weights(weight, quantizer, self.weight_levels, self._has_exact_sums())
        return ops.product(self.spread(x), weights, self.window(x.shape[2:]), self.pad_value, pool)

    def _has_exact_sums(self) -> bool:
        """In training, a batchnorm's statistics move every tie off its threshold, and gates are not whole."""
        has_ties = not self.training or (isinstance(self.norm, nn.Identity) and not self.weight_sparsifier)
        return has_ties and is_whole(self.weight_levels)

    def spread(self, x: Tensor) -> Tensor:
        """The input as the window slides over it. It may only move, repeat or drop elements, and add zeros."""
        return x

    def window(self, size: Sequence[int]) -> Window:
        """The window, with its padding, for an input of this spatial size."""
        return NO_WINDOW

    def outputs_first(self, weight: Tensor) -> Tensor:
        """From the layout of `weight` to the product's (out, in, *kernel), or back."""
        return weight

    def _only_rounds(self) -> bool:
        """Whether `factored_weight` is the weight quantizer's output and no more."""
        quantizer = self.weight_quantizer
        is_stock = has_stock(self, QuantLayer, "factored_weight") and has_stock(quantizer, Quantizer, "factor")
        return is_stock and not (self.weight_sparsifier or self._masks()) and unit_of(quantizer.levels) == 1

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
        self.weight_quantizer.load_state_dict(
            self.weight_quantizer.for_weight(self.outputs_first(self.weight)).state_dict()
        )
        if self.bias is not None:
            self.bias.zero_()

    def factored_weight(self) -> tuple[Tensor, Tensor | None]:
        """The weights that enter the product, and the scale (out,) that follows it, if there is one.

        Evenly spaced levels enter as whole numbers, so that the sums can be exact.
        """
        values, scale = self.weight_quantizer.factor(self.outputs_first(self.weight))
        if (unit := unit_of(self.weight_quantizer.levels)) != 1:
            values = whole_if_near(values / unit)
            scale = unit * (values.new_ones(len(values)) if scale is None else scale)
        for mask in self._masks():
            values = values * self.outputs_first(mask)
        return self.weight_sparsifier(values) if self.weight_sparsifier else values, scale

    @property
    def weight_levels(self) -> tuple[float, ...]:
        """The values that enter the product in evaluation, ascending; none if the weights are float."""
        unit = unit_of(self.weight_quantizer.levels)
        levels = {float(level if unit == 1 else round(level / unit)) for level in self.weight_quantizer.levels}
        return tuple(sorted(levels | {0.0} if levels and (self.weight_sparsifier or self._masks()) else levels))

    def quantized_weight(self) -> Tensor:
        """The weights that the layer applies, scale included, in the shape of `weight`."""
        values, scale = self.factored_weight()
        return self.outputs_first(values if scale is None else values * along(scale, values, 0))

    def latent_weights(self) -> list[nn.Parameter]:
        """The parameters behind `weight`: itself, unless it is pruned or parametrized."""
        return self.latent_behind("weight")

    def _masks(self) -> list[Tensor]:
        """Those of torch.nn.utils.prune. They apply behind the quantizer too, which may round a zero to +1."""
        return [mask for mask in map(buffer_table(self).get, ("weight_mask", "weight_kept")) if mask is not None]

    def __delattr__(self, name: str) -> None:
        if name == "weight" and self._masks() and hasattr(self, "weight_orig"):  # prune.remove, which drops its mask
            self.register_buffer("weight_kept", functools.reduce(torch.mul, self._masks()))
        super().__delattr__(name)

    def extra_repr(self) -> str:
        return f"bias={self.bias is not None}, weight_lims={self.weight_lims}"


def quantized_layers(model: nn.Module) -> dict[str, QuantLayer | InPlaceWeight]:
    """A model's layers whose weights are quantized, by name. Each weight that is quantized in place counts as one."""
    layers: dict[str, QuantLayer | InPlaceWeight] = {}
    for name, module in model.named_modules():
        if isinstance(module, QuantLayer):
            layers[name] = module
        layers |= {f"{name}.{weight.name}".lstrip("."): weight for weight in in_place_weights(module)}
    return {name: layer for name, layer in layers.items() if layer.weight_quantizer.levels}


def latent_weights(model: nn.Module) -> set[nn.Parameter]:
    """The parameters behind all of a model's quantized weights."""
    return {weight for layer in quantized_layers(model).values() for weight in layer.latent_weights()}


def _make_room_for_a_mask(layer: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    if f"{prefix}weight_kept" in state:
        layer.register_buffer("weight_kept", torch.ones_like(layer.get_parameter("weight")))


def as_quantizer(quantizer: Quantizer | None, role: str) -> Quantizer:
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
