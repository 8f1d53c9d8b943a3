"""From a float model to a quantized one."""

import copy
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from qnets.layers import Normalized, QuantConv, QuantDense, QuantLayer
from qnets.layers.inspection import check_module
from qnets.quantizers import Quantizer, Scaled, Sign

CONVERTIBLE = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_SCALED_SIGN, _SIGN = Scaled(Sign(1.0)), Sign(1.0)


def quantize(
    model: nn.Module,
    *,
    weight_quantizer: Quantizer = _SCALED_SIGN,
    input_quantizer: Quantizer | None = _SIGN,
    normalize: bool = True,
    include: str | Sequence[str] | None = None,
    exclude: str | Sequence[str] = (),
) -> nn.Module:
    """A copy of a model whose `nn.Linear` and `nn.Conv*` layers are quantized, with their weights carried over.

    The copy needs training before it is of use.

    Args:
        model: The float model, which is left as it is.
        weight_quantizer: Each layer gets a copy.
        input_quantizer: Each layer gets a copy. `None` leaves activations float.
        normalize: Puts a batchnorm ahead of each input quantizer. Without it, a sign behind a ReLU is constant.
        include: Names or glob patterns of the layers to convert, or of modules that hold them. By default it is
            all layers but the first and the last, in the order of `named_modules`.
        exclude: Names or patterns of those to leave float.
    """
    check_module(model)
    holder = nn.ModuleDict({"model": copy.deepcopy(model)})  # so that a lone layer has a parent too
    layers = {
        name: layer
        for name, layer in holder["model"].named_modules(remove_duplicate=False)
        if type(layer) in CONVERTIBLE
    }
    names = list(layers)
    chosen = set(names[1:-1] if include is None else _matching(names, include)) - _matching(names, exclude)
    if not chosen:
        raise ValueError(
            f"no layer is left to quantize among {names}; the first and last stay float unless `include` names them"
        )
    converted = {
        layer: _converted(name, layer, *copy.deepcopy((weight_quantizer, input_quantizer)), normalize)
        for name, layer in layers.items()
        if name in chosen
    }
    for name, layer in layers.items():
        if layer in converted:
            holder.set_submodule(f"model.{name}".rstrip("."), converted[layer])
    for module in holder.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0  # turns off its fused path, which would read the latent weights
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False  # which only that path can take
    return holder["model"]


def _matching(names: list[str], patterns: str | Sequence[str]) -> set[str]:
    found: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"layers are chosen by name, such as {str(pattern)!r}, got {pattern!r}")
        if not (matches := {name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}):
            raise ValueError(f"{pattern!r} matches none of the linear and convolutional layers, which are {names}")
        found |= matches
    return found


def _converted(name: str, layer: Any, weights: Quantizer, inputs: Quantizer | None, normalize: bool) -> QuantLayer:
    weight = layer.weight.detach()
    if inputs is not None and inputs.levels and normalize:
        inputs = Normalized(inputs, weight.shape[1] * getattr(layer, "groups", 1), weight.ndim - 2).to(weight)
    limit = max(1.0, float(weight.abs().max()))
    options: dict[str, Any] = {
        "weight_quantizer": weights, "input_quantizer": inputs, "output_quantizer": None, "batchnorm": False,
        "bias": layer.bias is not None, "weight_lims": (-limit, limit), "init": lambda empty: empty.copy_(weight),
        "device": weight.device, "dtype": weight.dtype,
    }  # fmt: skip
    made: QuantLayer
    if isinstance(layer, nn.Linear):
        made = QuantDense(layer.in_features, layer.out_features, **options)
    elif layer.padding_mode == "zeros":
        geometry = {option: getattr(layer, option) for option in ("stride", "padding", "dilation", "groups")}
        made = QuantConv(layer.in_channels, layer.out_channels, layer.kernel_size, **geometry, **options)
    else:
        raise ValueError(
            f"layer {name!r} pads by {layer.padding_mode!r}, and QuantConv pads with a constant; exclude it"
        )
    made.bias = layer.bias
    made.weight.requires_grad_(layer.weight.requires_grad)
    return made.train(layer.training)
