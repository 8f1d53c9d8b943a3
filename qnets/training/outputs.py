"""Finding a tensor among a model's outputs, and telling whether it holds probabilities."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from qnets.layers.inspection import evaluating
from qnets.tensors import Tensors, called, mapped

Key = int | str | None  # a place or a name among several, or None for the main one

_KEEPING = ("View", "Squeeze", "Unsqueeze", "Reshape", "Select", "Clone", "Alias", "ToCopy", "Clamp", "Hardtanh")


def tensors_among(outputs: Any) -> dict[Key, Tensor]:
    """By place and, if they have one, by name: those of a tuple, a dictionary or an object's attributes."""
    if isinstance(outputs, Tensor):
        return {None: outputs}
    if isinstance(outputs, tuple | list):
        found = dict(enumerate(outputs)) | dict(zip(getattr(outputs, "_fields", ()), outputs, strict=False))
    else:
        found = dict(outputs if isinstance(outputs, Mapping) else getattr(outputs, "__dict__", {}))
    return {key: part for key, part in found.items() if isinstance(part, Tensor)}


def output_at(outputs: Any, key: Key) -> Tensor:
    """The main output is the only tensor, or the one named "logits"."""
    found = tensors_among(outputs)
    if key is None and len(set(found.values())) == 1:
        return next(iter(found.values()))
    if (wanted := "logits" if key is None else key) not in found:
        has = "one output" if None in found else f"the outputs {list(found)}"
        raise ValueError(
            f"the model has {has}, and the targets do not say which they are for; give them in a tuple or a dictionary "
            "that follows the outputs, as (y,) or {'name': y} for one of several, or pass a loss of your own"
        )
    return found[wanted]


def ends_in_a_sigmoid(model: Any, x: Tensors, key: Key) -> bool:
    """Autograd's record tells this for any `forward`, and a packed model's graph does for that."""
    if not isinstance(model, nn.Module):
        graph = getattr(model, "graph", None)
        main = "logits" if "logits" in getattr(graph, "output_names", ()) else 0
        return graph is not None and graph.ends_in_a_sigmoid(main if key is None else key)
    with evaluating(model), torch.inference_mode(False), torch.enable_grad(), torch.compiler.set_stance("force_eager"):
        x = mapped(lambda part: part[:2].detach().clone().requires_grad_(part.is_floating_point()).clone(), x)
        step = output_at(called(model, x), key).grad_fn
    while step and any(name in step.name() for name in _KEEPING):
        step = step.next_functions[0][0]
    return step is not None and step.name().startswith("Sigmoid")
