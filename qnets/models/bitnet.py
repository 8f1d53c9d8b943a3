"""The BitNet checkpoints of transformers, which is an optional dependency.

A weight there is uint8 (out / 4, in). Bits 2i and 2i + 1 of row r hold 1 + the weight of output r + i·out / 4.
"""

import copy
import os
import re
from typing import Any

import torch
from torch import Tensor, nn

from qnets.layers import QuantDense, QuantLayer
from qnets.layers.base import quantized_layers
from qnets.layers.packed import PackedWeight
from qnets.levels import is_signs
from qnets.models.packing import hold_bits, pack
from qnets.quantizers import AbsMax, AbsMean, Identity


def load_bitnet(name: str | os.PathLike[str], model_class: Any = None, **options: Any) -> nn.Module:
    """A checkpoint whose `quant_method` is "bitnet", as a packed model of transformers.

    Args:
        name: A folder, or a model's name on the hub.
        model_class: `AutoModelForCausalLM` by default.
        options: For `from_pretrained`, such as `dtype` or `revision`.
    """
    import transformers
    from transformers.integrations.bitnet import AutoBitLinear, BitLinear

    config = transformers.AutoConfig.from_pretrained(name, **options)
    settings = getattr(config, "quantization_config", None) or {}
    if settings.get("quant_method") != "bitnet":
        raise ValueError(f'{name} is no BitNet checkpoint: its config lacks the quant_method "bitnet"')
    multiplies = settings.get("linear_class") == "autobitlinear"  # by its scale, where the other class divides
    if settings.get("quantization_mode") != "online":
        config.quantization_config = settings | {"linear_class": "bitlinear"}  # which does not unpack to floats
    model = (model_class or transformers.AutoModelForCausalLM).from_pretrained(name, config=config, **options)
    for path in [path for path, module in model.named_modules() if isinstance(module, AutoBitLinear | BitLinear)]:
        model.set_submodule(path, _packed_layer(model.get_submodule(path), multiplies))
    model.hf_quantizer.remove_quantization_config(model)
    return pack(model)


def save_bitnet(model: Any, folder: str | os.PathLike[str]) -> None:
    """Writes a model of transformers, packed or not, as a checkpoint that its `from_pretrained` opens.

    The format holds dense layers with `AbsMax()` inputs, and weights of −1, 0 and 1 times one scale, as `AbsMean`'s.
    """
    if not hasattr(model, "save_pretrained"):
        raise TypeError(f"save_bitnet takes a model of transformers, got {type(model).__name__}; save its state dict")
    model = pack(model)
    own = {name: module for name, module in model.named_modules() if isinstance(module, QuantLayer)}
    layers: dict[str, Any] = quantized_layers(model) | own  # also those with float weights, which it cannot hold
    state = model.state_dict()
    for name, layer in layers.items():
        values, scale = layer.factored_weight()
        scale = values.new_ones(1) if scale is None else scale
        name = name if isinstance(layer, QuantLayer) else name.rpartition(".")[0]
        if reason := _misfit(layer, values, scale) or _why_opened_as_float(model, name):
            raise ValueError(f"a BitNet checkpoint cannot hold layer {name!r}: {reason}")
        module = model.get_submodule(name)
        for key in module.state_dict().keys() - {"bias", "rms_norm.weight"}:
            del state[f"{name}.{key}"]
        state[f"{name}.weight"], state[f"{name}.weight_scale"] = _in_quarters(values), 1 / scale[:1].float()
    floats = [name for name, module in model.named_modules() if _is_float_linear(name, module, state)]
    norm = getattr(next(iter(layers.values())), "rms_norm", None)
    model.config = copy.deepcopy(model.config)
    model.config.quantization_config = {
        "quant_method": "bitnet",
        "linear_class": "bitlinear",
        "quantization_mode": "offline",
        "modules_to_not_convert": [f"{re.escape(name)}$" for name in floats],
        **({"use_rms_norm": True, "rms_norm_eps": norm.variance_epsilon} if norm else {}),
    }
    model.save_pretrained(folder, state_dict={k: v for k, v in state.items() if not k.endswith(".float_type")})


def _is_float_linear(name: str, module: nn.Module, state: dict[str, Tensor]) -> bool:
    return isinstance(module, nn.Linear) and f"{name}.weight_scale" not in state


def _why_opened_as_float(model: Any, name: str) -> str:
    from transformers.quantizers.quantizers_utils import should_convert_module

    if f"{name}.weight" in model.all_tied_weights_keys:
        return "its weight is tied to another; exclude it from `quantize`"
    if not should_convert_module(name, model._keep_in_fp32_modules):
        return "transformers keeps it float; exclude it from `quantize`"
    return ""


def _misfit(layer: Any, values: Tensor, scale: Tensor) -> str:
    if not isinstance(getattr(layer, "module", layer), QuantDense | nn.Linear):
        return "it is no linear layer; exclude it from `quantize`"
    tail = (layer.norm, layer.activation, layer.output_quantizer) if isinstance(layer, QuantDense) else ()
    if not all(type(part) in (nn.Identity, Identity) for part in tail):
        return "it has a batchnorm, an activation or an output_quantizer"
    if not (type(layer.input_quantizer) is AbsMax and layer.input_quantizer.bits == 8):
        return "its input_quantizer is not AbsMax(8)"
    if not (is_signs(layer.weight_levels) and (scale == scale[0]).all()):
        return "its weights are not −1, 0 and 1 times one scale; use AbsMean()"
    return f"its {len(values)} outputs are no multiple of 4" if len(values) % 4 else ""


def _packed_layer(source: Any, multiplies: bool) -> QuantDense:
    if source.weight.dtype == torch.uint8:
        values, scale = _from_quarters(source.weight), source.weight_scale.float()
        scale = (scale if multiplies else 1 / scale).expand(len(values))
    else:  # latent weights
        values, scale = AbsMean().factor(source.weight.detach().float())
    bare: dict[str, Any] = {"output_quantizer": None, "batchnorm": False, "device": "meta"}
    layer = QuantDense(source.in_features, source.out_features, input_quantizer=AbsMax(), **bare)
    like = values.to(getattr(source, "dtype", source.weight.dtype))
    hold_bits(layer, "weight", PackedWeight(values, scale, AbsMean.levels), like)
    if source.bias is not None:
        scales_bias = multiplies and source.weight.dtype == torch.uint8  # as an offline AutoBitLinear does
        layer.bias = nn.Parameter(source.bias.detach() * (source.weight_scale if scales_bias else 1))
    if source.rms_norm is not None:
        layer.rms_norm = source.rms_norm
        layer.register_forward_pre_hook(_normalize)
    return layer


def _normalize(layer: Any, arguments: tuple[Tensor]) -> Tensor:
    return layer.rms_norm(*arguments)


def _in_quarters(values: Tensor) -> Tensor:
    quarters = (values + 1).to(torch.uint8).chunk(4)
    return quarters[0] | quarters[1] << 2 | quarters[2] << 4 | quarters[3] << 6


def _from_quarters(weight: Tensor) -> Tensor:
    return torch.cat([weight >> shift & 3 for shift in (0, 2, 4, 6)]).float() - 1
