"""From a float model to a quantized one."""

import copy
import warnings
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from qnets.layers import Normalized
from qnets.layers.base import as_quantizer, quantized_layers
from qnets.layers.in_place import Layout, quantize_in_place
from qnets.layers.inspection import check_module, copied, evaluating
from qnets.models.choosing import chosen
from qnets.models.kinds import causality, is_replaceable, replacement, tensors_behind
from qnets.models.readers import DESCRIPTIONS, read_directly
from qnets.models.state import guard_ties, keep_limits_in_state, limits_around
from qnets.quantizers import AbsMax, Identity, Quantizer, Scaled, Sign
from qnets.quantizers.clipping import Clipped

_SCALED_SIGN, _SIGN = Scaled(Sign(1.0)), Sign(1.0)
NARROW = (torch.bfloat16, torch.float16)  # in which small steps vanish, so latent weights become float32


def quantize(
    model: nn.Module,
    *,
    weight_quantizer: Quantizer = _SCALED_SIGN,
    input_quantizer: Quantizer | None = _SIGN,
    normalize: bool = True,
    include: str | Sequence[str] | None = None,
    exclude: str | Sequence[str] = (),
) -> nn.Module:
    """A copy of a model whose linear, convolutional, attention and recurrent layers are quantized.

    Plain layers become `QuantDense` and `QuantConv`. The others keep their class, and their weights read as quantized.
    Weights are carried over, and a warning names whatever had to stay float. The copy needs training to be of use.

    Args:
        model: The float model, which is left as it is.
        weight_quantizer: Each weight gets a copy.
        input_quantizer: Each layer gets a copy. `None` leaves activations float.
        normalize: Puts a norm ahead of each input quantizer. Without it, a sign behind a ReLU is constant.
            `AbsMax` finds its own scale, and gets none.
        include: Names or glob patterns of the layers to convert, or of modules that hold them. By default it is
            all layers but the first and the last, in the order of `named_modules`.
        exclude: Names or patterns of those to leave float.
    """
    check_module(model)
    weights = as_quantizer(weight_quantizer, "weight_quantizer")
    inputs = as_quantizer(input_quantizer, "input_quantizer")
    model = copied(model)
    layouts, unknown = chosen(model, include, exclude)
    modules = dict(model.named_modules(remove_duplicate=False))
    projections = {module.out_proj for module in modules.values() if isinstance(module, nn.MultiheadAttention)}
    read = read_directly(model) | projections
    typed = read_directly(model, DESCRIPTIONS - {"dtype"})  # whose holders must not see a widened weight's type
    causal = causality(model)
    dtypes: dict[Tensor, torch.dtype] = {tensor: tensor.dtype for tensor in model.parameters()}

    converted: dict[nn.Module, Clipped] = {}
    unreached = []
    for layer, name in {modules[name]: name for name in layouts}.items():
        layout = layouts[name]
        if not layout.inputs or layer in read or isinstance(layer, nn.RNNBase | nn.RNNCellBase):
            unreached.append(name)
        if isinstance(inputs, Identity) or layer in projections:
            layout = replace(layout, inputs=())
        has_norm = normalize and inputs.levels and not isinstance(inputs, AbsMax)
        each = [
            Normalized(inputs, n, layout.dims, causal=causal[layout.dims]) if has_norm else inputs
            for n in layout.inputs
        ]
        dtype = dtypes[next(layer.parameters())]
        in_place = layer in read or (layer in typed and dtype in NARROW)
        converted[layer] = _converted(layer, layout, weights, each, dtype, in_place)
        _refuse_zeros(name, converted[layer])

    holder = nn.ModuleDict({"model": model})  # so that a lone layer has a parent too
    for name, module in modules.items():
        if converted.get(module, module) is not module:
            holder.set_submodule(f"model.{name}".rstrip("."), converted[module])
    _spare_float_sharers(holder, converted.values(), dtypes)
    _turn_off_fused_paths(holder)
    guard_ties(holder["model"])
    _announce(unknown, "stay float, since they are the weights of no layer that it knows; `exclude` silences this")
    if not isinstance(inputs, Identity):
        _announce(
            unreached,
            "have quantized weights, but inputs out of reach stay float: a recurrent state, or one that "
            "another module multiplies by the weight",
        )
    return holder["model"]


def _converted(
    layer: Any, layout: Layout, weights: Quantizer, inputs: list[Quantizer], dtype: torch.dtype, in_place: bool
) -> Clipped:
    for tensor in (tensor for name in layout.weights for tensor in tensors_behind(layer, name)):
        if tensor.dtype in NARROW:
            tensor.data = tensor.data.float()
    latent = [getattr(layer, name).detach() for name in layout.weights]
    inputs = [copy.deepcopy(quantizer).to(latent[0]).train(layer.training) for quantizer in inputs]
    each = [copy.deepcopy(weights).train(layer.training) for _ in latent]
    if in_place or not is_replaceable(layer):
        quantize_in_place(layer, layout, each, inputs, dtype)
    else:
        layer = replacement(layer, each[0], inputs[0] if inputs else Identity())
    layer.weight_lims = limits_around(latent)
    keep_limits_in_state(layer)
    return layer


def _refuse_zeros(name: str, layer: nn.Module) -> None:
    """Weights that were zero already may stay so, unless their scale is zero too, which no gradient would pass."""
    for part in quantized_layers(layer).values():
        with evaluating(layer):
            values, scale = part.factored_weight()
        if values.is_meta:
            continue
        if scale is not None and not scale.any():
            raise ValueError(
                f"layer {name!r} has weights of zero, so its scale is zero and it cannot learn; exclude it"
            )
        if part.weight.any() and not values.any():
            raise ValueError(
                f"{part.weight_quantizer} rounds every weight of layer {name!r} to zero, since the largest is "
                f"{part.weight.abs().max():.2g}; lower its threshold, or use AbsMean() or AdaptiveTernary()"
            )


def _spare_float_sharers(model: nn.Module, converted: Collection[Clipped], dtypes: dict[Tensor, torch.dtype]) -> None:
    """A float module, such as an embedding, that shares a quantized weight keeps its type and is not clipped."""
    latent = {layer: {p for name in layer.clipped_names() for p in layer.latent_behind(name)} for layer in converted}
    all_latent = set().union(*latent.values())
    for path, module in list(model.named_modules()):
        shared = {name: weight for name, weight in module.named_parameters(recurse=False) if weight in all_latent}
        if not shared or isinstance(module, Clipped) or ".parametrizations." in path:
            continue
        for layer in (layer for layer in converted if latent[layer].intersection(shared.values())):
            layer.weight_lims, layer.shares_float_weight = None, True
        weight = next(iter(shared.values()))
        if weight.dtype != dtypes[weight]:
            quantize_in_place(module, Layout(tuple(shared)), [Identity() for _ in shared], [], dtypes[weight])


def _turn_off_fused_paths(model: nn.Module) -> None:
    """Those of torch's transformers, which would read the latent weights."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False  # which only that path can take


def _announce(names: list[str], what: str) -> None:
    if names:
        warnings.warn(f"quantize: {names} {what}", stacklevel=3)
