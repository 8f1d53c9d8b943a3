"""From a quantized model to one that holds bits, and stays in torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from qnets import torch_internals
from qnets.layers import FeatureQuantizer, QuantLayer
from qnets.layers.base import quantized_layers
from qnets.layers.in_place import InPlaceWeight, QuantizedInPlace, quantized_class
from qnets.layers.inspection import check_module, copied, evaluating
from qnets.layers.packed import PackedWeight
from qnets.layers.targets import carry_notes, note_training, notes
from qnets.levels import is_whole
from qnets.models.kinds import ENDINGS
from qnets.ops.choice import has_stock
from qnets.quantizers import AbsMax, Quantizer


def pack(model: nn.Module) -> nn.Module:
    """A copy of any model, for inference, whose quantized weights are held as bits.

    It gives the model's outputs in evaluation, to rounding. Dense layers multiply their bits directly, and other
    layers unpack theirs for the length of a call. A packed layer's `weight_quantizer` holds the bits and the scale.
    """
    check_module(model)
    model = copied(model).eval()
    if not (layers := quantized_layers(model)):
        raise ValueError("the model has no quantized weights to pack; convert it with qnets.quantize(model) first")
    has_steps, facts = _has_steps(model), notes(model)
    for name, layer in layers.items():
        if not isinstance(layer.weight_quantizer, PackedWeight):
            try:
                _pack_layer(layer, has_steps)
            except ValueError as error:
                raise ValueError(f"cannot pack layer {name!r}: {error}") from None
    model.register_load_state_dict_pre_hook(_keep_ties)
    for module in model.modules():
        if isinstance(module, QuantizedInPlace):
            _finish_in_place(module)
    note_training(model, **facts)  # anew, since a note holds for the parameters that the model had
    return model.eval().requires_grad_(False)


@contextmanager
def meta_parameters() -> Iterator[None]:
    """Puts each new parameter, in any thread, on the meta device, where it takes no memory.

    Unlike `torch.device("meta")` it leaves buffers alone, since a state dict need not hold them all.
    """

    def to_meta(_: nn.Module, __: str, parameter: nn.Parameter) -> nn.Parameter:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        yield


def hold_bits(module: Any, name: str, bits: PackedWeight, like: Tensor) -> None:
    """Swaps a module's weight of this name for bits. An empty buffer keeps the type, device and channels of `like`."""
    if parametrize.is_parametrized(module):
        _drop_parametrizations(module)
    for table in (vars(module), *torch_internals.member_tables(module)):
        for ending in (*ENDINGS, "_kept"):
            table.pop(name + ending, None)
    for table in torch_internals.state_hook_tables(module):  # which are for latent weights
        table.clear()
    torch_internals.buffer_table(module)[name] = like.new_empty(*like.shape[:2], 0)
    setattr(module, f"{name}_quantizer", bits)
    module.weight_lims = None
    if isinstance(module, QuantLayer):
        module.weight_sparsifier = None
        carry_notes(module)


def _pack_layer(layer: QuantLayer | InPlaceWeight, has_steps: bool) -> None:
    module, name = (layer, "weight") if isinstance(layer, QuantLayer) else (layer.module, layer.name)
    if module is layer and not has_stock(layer, QuantLayer, "factored_weight"):
        raise ValueError("it has a `factored_weight` of its own; move that rule into a ScalingQuantizer")
    with evaluating(module):
        _settle_weight(module, name)
        latent, (values, scale), levels = layer.weight, layer.factored_weight(), layer.weight_levels
    if not (latent.is_meta or latent.isfinite().all()):
        raise ValueError("its weights hold NaN or an infinity")
    exact = has_steps and module is layer and values.ndim == 2 and is_whole(levels)
    hold_bits(module, name, PackedWeight(values, scale, levels, exact), latent)


def _finish_in_place(module: QuantizedInPlace) -> None:
    module.register_buffer("float_type", module.float_type)  # now saved, so that loading takes it off the meta device
    for name, weight in module.named_parameters(recurse=False):
        if name in module.layout.weights:  # a float one, which was widened since a quantized layer shared it
            weight.data = weight.data.to(module.float_type.dtype)


def _has_steps(model: nn.Module) -> bool:
    """Whether some activation is rounded to fixed levels, so that a sum's last bit may decide a tie."""
    layers = quantized_layers(model).values()
    for_weights = {part for layer in layers for part in layer.weight_quantizer.modules()}
    elsewhere = {part for layer in layers for part in (layer.input_quantizer, layer.output_quantizer)}
    parts = set(model.modules()) - for_weights | elsewhere
    return any(isinstance(p, Quantizer | FeatureQuantizer) and p.levels and not isinstance(p, AbsMax) for p in parts)


def _settle_weight(module: nn.Module, name: str) -> None:
    """Runs, for the last time, the hooks with which torch's pruning and norms compute a weight ahead of each call."""
    hooks = torch_internals.forward_hook_tables(module)[0]
    for key, hook in list(hooks.items()):
        is_norm = isinstance(hook, WeightNorm | SpectralNorm) and hook.name == name
        if is_norm or (isinstance(hook, BasePruningMethod) and torch_internals.pruned_name(hook) == name):
            hooks.pop(key)(module, ())


def _drop_parametrizations(module: Any) -> None:
    """Keeps their results. torch's own function would change a class that a copy shares with its original."""
    results = {name: getattr(module, name).detach() for name in module.parametrizations}
    if isinstance(module, QuantizedInPlace):
        results |= {name: InPlaceWeight(module, name).weight for name in results if name in module.layout.weights}
        module.__class__ = quantized_class(module.float_class.__bases__[0], module.layout)
    else:
        module.__class__ = parametrize.type_before_parametrizations(module)
    del module.parametrizations
    torch_internals.buffer_table(module).update(results)


def _keep_ties(model: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any) -> None:
    """safetensors holds a tied tensor under one of its names, and loading with `assign` would untie it."""
    if not metadata.get("assign_to_params_buffers"):
        return
    names: dict[Tensor, list[str]] = {}
    for name, tensor in model.state_dict(prefix=prefix, keep_vars=True).items():
        names.setdefault(tensor, []).append(name)
    for tensor, tied in names.items():
        if len(tied) > 1 and (saved := next((state[name] for name in tied if name in state), None)) is not None:
            saved = nn.Parameter(saved, requires_grad=False) if isinstance(tensor, nn.Parameter) else saved
            state.update({name: saved for name in tied if name not in state or torch.equal(state[name], saved)})
