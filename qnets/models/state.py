"""A converted model's state dict. Clipping limits come from the weights, and so must travel with them."""

import math
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from qnets.layers.in_place import QuantizedInPlace
from qnets.quantizers import Quantizer
from qnets.quantizers.clipping import Bounds, Clipped

KEY = "clipped_to"
FREE = (-math.inf, math.inf)


def limits_around(weights: Iterable[Tensor], least: Bounds = (-1.0, 1.0)) -> Bounds:
    """`least`, widened until it clips none of these weights."""
    filled = [weight.detach() for weight in weights if weight.numel() and not weight.is_meta]
    largest = max((float(weight.abs().max()) for weight in filled), default=0.0)
    return min(least[0], -largest), max(least[1], largest)


def keep_limits_in_state(layer: Clipped) -> None:
    """Adds a tensor to the layer's state dict. A buffer would be rounded along with the model."""
    layer.register_state_dict_post_hook(_save)
    layer.register_load_state_dict_pre_hook(_load)


def _save(layer: Clipped, state: dict[str, Any], prefix: str, _: Any) -> None:
    state[prefix + KEY] = torch.tensor(layer.weight_lims or FREE, dtype=torch.float64, device="cpu")


def _load(layer: Clipped, state: dict[str, Any], prefix: str, *_: Any) -> None:
    if prefix + KEY in state:
        limits = tuple(state.pop(prefix + KEY).tolist())
        layer.weight_lims = None if limits == FREE else limits
        return
    # A state dict without limits, such as a float model's or one from qnets 0.1, must not be clipped either.
    keys = [prefix + name + end for name in layer.clipped_names() for end in ("", "_orig")]
    weights = [state[key] for key in keys if key in state]
    if layer.weight_lims:
        layer.weight_lims = limits_around(weights, layer.weight_lims)
    quantizers = nn.ModuleDict({name: part for name, part in layer.named_children() if isinstance(part, Quantizer)})
    own = quantizers.state_dict(prefix=prefix)
    was_float = isinstance(layer, QuantizedInPlace) or (own and own.keys().isdisjoint(state))
    if was_float and any(key.startswith(prefix) for key in state):
        state.update(own | state)
        warnings.warn(
            f"layer {prefix[:-1]!r} was float when this state dict was saved, and is now quantized; "
            "to get the saved model back, exclude it from `quantize`",
            stacklevel=2,
        )


def guard_ties(model: nn.Module) -> None:
    """qnets 0.1 untied weights as it converted them, and loading two values into one weight would drop the first."""
    if len(list(model.parameters())) < len(list(model.named_parameters(remove_duplicate=False))):
        model.register_load_state_dict_pre_hook(_refuse_untied)


def _refuse_untied(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    first: dict[Tensor, str] = {}
    for name, weight in model.named_parameters(prefix[:-1], remove_duplicate=False):
        if name in state and (other := first.setdefault(weight, name)) != name and not state[name].equal(state[other]):
            raise ValueError(
                f"{other!r} and {name!r} are tied in this model and differ in the state dict; give one of them a "
                "parameter of its own ahead of `quantize`"
            )
