"""From a classifier's outputs to a score for each class."""

from typing import Any

import torch
from torch import Tensor, nn

from qnets.layers.inspection import evaluating

_KEEPING_PROBABILITIES = (
    "View",
    "Squeeze",
    "Unsqueeze",
    "Reshape",
    "Select",
    "Clone",
    "Alias",
    "ToCopy",
    "Clamp",
    "Hardtanh",
)


class Scores:
    """Turns a model's outputs for `x` into logits (N, classes).

    One output z, shaped (N, 1) or (N,), stands for two classes with the logits 0 and z; or, behind a sigmoid, for the
    second's probability.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self._is_probability: bool | None = None

    def __call__(self, x: Tensor, outputs: Any) -> Tensor:
        if not isinstance(outputs, Tensor) or outputs.ndim not in (1, 2) or len(outputs) != len(x):
            found = tuple(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
            raise ValueError(f"expected the model to return logits shaped ({len(x)}, classes), got {found}")
        if outputs.shape[1:].numel() != 1:
            return outputs.float()
        if self._is_probability is None:
            self._is_probability = _ends_in_a_sigmoid(self.model, x)
        z = outputs.float().reshape(-1, 1)
        if self._is_probability:
            z = z.clamp(min=1e-30).log() - (1 - z).clamp(min=1e-30).log()
        return torch.cat([torch.zeros_like(z), z], 1)


def _ends_in_a_sigmoid(model: Any, x: Tensor) -> bool:
    """Autograd's record tells this for any `forward`, and a packed model's graph does for that."""
    if not isinstance(model, nn.Module):
        return getattr(getattr(model, "graph", None), "decision_boundary", 0) == 0.5
    with evaluating(model), torch.inference_mode(False), torch.enable_grad(), torch.compiler.set_stance("force_eager"):
        step = model(x[:2].detach().clone().requires_grad_(x.is_floating_point()).clone()).grad_fn
    while step and any(name in step.name() for name in _KEEPING_PROBABILITIES):
        step = step.next_functions[0][0]
    return bool(step) and step.name().startswith("Sigmoid")
