"""Quantizing a module whose `forward` is not ours to replace: it keeps its class, and its weights read as quantized."""

import functools
import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.utils.rnn import PackedSequence

from qnets.layers.channelwise import Normalized
from qnets.layers.packed import packed_linear
from qnets.quantizers import Identity, Quantizer
from qnets.quantizers.absmax import quantized_input
from qnets.quantizers.base import along
from qnets.quantizers.clipping import Clipped
from qnets.torch_internals import FLAT_WEIGHTS, flat_weights

PLAIN_LINEARS = {("torch.nn.modules.linear", "Linear.forward"), ("transformers.pytorch_utils", "Conv1D.forward")}


@dataclass(frozen=True)
class Layout:
    """Where a module's products find their operands.

    Attributes:
        weights: The weights' names.
        inputs: For each leading argument of `forward` that is multiplied by them, its number of channels.
        dims: The number of spatial axes behind the channels.
        transposed_groups: If not 0, a weight is (in, out / groups, ...) and not (out, in / groups, ...).
    """

    weights: tuple[str, ...]
    inputs: tuple[int, ...] = ()
    dims: int = 0
    transposed_groups: int = 0

    def outputs_first(self, weight: Tensor) -> Tensor:
        """A weight with its output channels first, as quantizers take it. Applied twice, it changes nothing."""
        if not self.transposed_groups:
            return weight
        return weight.unflatten(0, (self.transposed_groups, -1)).transpose(1, 2).flatten(0, 1)

    @property
    def input_quantizers(self) -> list[str]:
        return [f"input_quantizer{index or ''}" for index in range(len(self.inputs))]


class QuantizedInPlace(Clipped):
    """What `quantize_in_place` mixes into a module's class.

    Whoever reads one of its weights gets the quantized values. Its parameters are the latent ones, under their old
    names, and the quantizer of the weight `w` is its child `w_quantizer`.
    """

    layout: Layout
    float_class: type[nn.Module]
    float_type: Tensor  # empty: it follows the model's type, where latent weights stay float32
    held: dict[str, Tensor] | None = None  # the weights for the length of a call, which may mask them in place
    is_plain_linear: bool  # whether the float class's `forward` is x · weightᵀ + bias

    def forward(self, *arguments: Any, **options: Any) -> Any:
        if self.is_plain_linear and arguments and (y := packed_linear(self, *arguments)) is not None:
            return y
        if self.held:
            return self._float_forward(list(arguments), options)
        self.held = self.quantized_weights()
        try:
            return self._float_forward(list(arguments), options)
        finally:
            self.held = None

    def _float_forward(self, arguments: list[Any], options: dict[str, Any]) -> Any:
        """The float class's `forward`, on quantized inputs."""
        for index in range(len(self.layout.inputs)):
            if index < len(arguments):
                arguments[index] = self._quantized_input(arguments[index], index)
            else:
                keyword = list(inspect.signature(self.float_class.forward).parameters)[1 + index]
                options[keyword] = self._quantized_input(options[keyword], index)
        return self.float_class.forward(self, *arguments, **options)

    def _quantized_input(self, x: Any, index: int) -> Any:
        if isinstance(x, PackedSequence):
            return x._replace(data=self._quantized_input(x.data, index))
        channels, row = self.layout.inputs[index], x.shape[-1 - self.layout.dims :]
        if row[0] != channels:
            raise ValueError(
                f"{type(self).__name__} expected {channels} channels on axis {-1 - self.layout.dims}, got "
                f"{tuple(x.shape)}; if it rearranges its input itself, quantize it with input_quantizer=None"
            )
        # A quantizer takes (N, C, ...), where the module may take any number of leading axes.
        quantizer = getattr(self, self.layout.input_quantizers[index])
        if isinstance(quantizer, Normalized) and x.ndim > len(row) + 1:
            quantizer.expect_sequences()
        return quantized_input(quantizer, x.reshape(-1, *row)).reshape(x.shape)

    def quantized_weights(self) -> dict[str, Tensor]:
        """The weights that the module applies, by name."""
        return {name: getattr(self, name) for name in self.layout.weights}

    def clipped_names(self) -> tuple[str, ...]:
        return self.layout.weights

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle cannot find the class by name."""
        return _blank, (self.float_class, self.layout), self.__getstate__()


@dataclass(frozen=True)
class InPlaceWeight:
    """One weight of such a module, with the part of `QuantLayer`'s interface that describes a weight."""

    module: QuantizedInPlace
    name: str
    output_quantizer = Identity()

    @property
    def weight(self) -> Tensor:
        """The latent weight, as the float class would find it: a parameter, a parametrization or a pruned tensor."""
        if isinstance(inherited := getattr(self.module.float_class, self.name, None), property):
            return inherited.__get__(self.module)
        module: Any = self.module
        return vars(module)[self.name] if self.name in vars(module) else module.__getattr__(self.name)

    @property
    def weight_quantizer(self) -> Quantizer:
        return getattr(self.module, f"{self.name}_quantizer")

    @property
    def input_quantizer(self) -> Quantizer:
        return getattr(self.module, "input_quantizer", self.output_quantizer)

    @property
    def weight_levels(self) -> tuple[float, ...]:
        levels = self.weight_quantizer.levels
        return tuple(sorted({*levels, 0.0})) if levels and self._mask() is not None else levels

    def factored_weight(self) -> tuple[Tensor, Tensor | None]:
        """Values from `weight_levels` (out, ...), and their scale (out,) if there is one."""
        if isinstance(weight := self.weight, fx.Proxy):
            raise TypeError("a layer that is quantized in place has no frozen form; exclude it from `quantize`")
        outputs_first, mask = self.module.layout.outputs_first, self._mask()
        values, scale = self.weight_quantizer.factor(outputs_first(weight))
        return values if mask is None else values * outputs_first(mask), scale

    def quantized_weight(self) -> Tensor:
        values, scale = self.factored_weight()
        weight = self.module.layout.outputs_first(values if scale is None else values * along(scale, values, 0))
        return weight.to(self.module.float_type.dtype).contiguous()

    def latent_weights(self) -> list[nn.Parameter]:
        return self.module.latent_behind(self.name)

    def _mask(self) -> Tensor | None:
        return getattr(self.module, f"{self.name}_mask", None)


def in_place_weights(module: nn.Module) -> list[InPlaceWeight]:
    """A module's own weights that are quantized in place."""
    if not isinstance(module, QuantizedInPlace):
        return []
    return [InPlaceWeight(module, name) for name in module.layout.weights]


def quantize_in_place(
    module: Any, layout: Layout, weights: list[Quantizer], inputs: list[Quantizer], dtype: torch.dtype
) -> None:
    """Gives a module a quantizer for each of the layout's weights and inputs. It computes in `dtype`."""
    for name, quantizer in zip(layout.weights, weights, strict=True):
        weight = getattr(module, name).detach()
        module.add_module(f"{name}_quantizer", quantizer.for_weight(layout.outputs_first(weight)).to(weight.device))
    for name, quantizer in zip(layout.input_quantizers, inputs, strict=True):
        module.add_module(name, quantizer)
    module.register_buffer("float_type", weight.new_empty(0, dtype=dtype), persistent=False)
    module.__class__ = quantized_class(module.__class__, layout)
    module.weight_lims = None
    vars(module).pop(FLAT_WEIGHTS, None)


@functools.cache  # so that copies share a class, and torch.compile its code
def quantized_class(float_class: Any, layout: Layout) -> Any:
    members = {"float_class": float_class, "layout": layout, **{name: _property(name) for name in layout.weights}}
    members["is_plain_linear"] = (float_class.forward.__module__, float_class.forward.__qualname__) in PLAIN_LINEARS
    if issubclass(float_class, nn.RNNBase):  # which would keep its computed weights, and share them between threads
        members[FLAT_WEIGHTS] = property(flat_weights, lambda *_: None)
        members["__setattr__"] = nn.Module.__setattr__  # its own only keeps that list up to date
    return type(f"Quantized{float_class.__name__}", (QuantizedInPlace, float_class), members)


def _property(name: str) -> property:
    def read(module: QuantizedInPlace) -> Tensor:
        return held[name] if (held := module.held) else InPlaceWeight(module, name).quantized_weight()

    def write(module: QuantizedInPlace, latent: Tensor) -> None:  # as pruning does before each call
        vars(module)[name] = latent

    return property(read, write)


def _blank(float_class: Any, layout: Layout) -> nn.Module:
    return object.__new__(quantized_class(float_class, layout))
