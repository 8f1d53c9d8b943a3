"""Learned sparsity."""

import copy
import math

import torch
from torch import Tensor, nn

LOW, HIGH, TEMPERATURE = -0.1, 1.1, 2 / 3


class L0Gate(nn.Module):
    """A hard-concrete gate on each weight (Louizos et al., 2018), for a layer's `weight_sparsifier`.

    In training, gate = clip(1.2·sigmoid((logit u + log_alpha) / (2/3)) − 0.1, 0, 1) with u uniform.
    In evaluation it is 1 where log_alpha > 0, else 0, so that the layer still freezes.
    Add a multiple of `l0_penalty(model)` to the loss to close gates.

    Args:
        log_alpha: Where the gates' parameters start. Each layer gets gates of its own.
    """

    def __init__(self, log_alpha: float = 1.0) -> None:
        super().__init__()
        self.start = log_alpha
        self.log_alpha = nn.Parameter(torch.empty(0))

    def for_weight(self, weight: Tensor) -> "L0Gate":
        """A new gate with one parameter for each of these weights."""
        gate = copy.deepcopy(self)
        gate.log_alpha = nn.Parameter(torch.full_like(weight, self.start))
        return gate

    def reset_parameters(self) -> None:
        nn.init.constant_(self.log_alpha, self.start)

    def forward(self, weight: Tensor) -> Tensor:
        if not self.training:
            return weight * (self.log_alpha > 0)
        uniform = torch.rand_like(self.log_alpha).clamp(1e-6, 1 - 1e-6)
        noise = (uniform / (1 - uniform)).log()  # MPS has no logit
        stretched = torch.sigmoid((noise + self.log_alpha) / TEMPERATURE) * (HIGH - LOW) + LOW
        return weight * nn.functional.hardtanh(stretched, 0, 1)

    def penalty(self) -> Tensor:
        """The expected number of open gates: Σ sigmoid(log_alpha − (2/3)·log(0.1 / 1.1))."""
        return torch.sigmoid(self.log_alpha - TEMPERATURE * math.log(-LOW / HIGH)).sum()


def l0_penalty(model: nn.Module) -> Tensor:
    """The expected number of open gates in all of a model's `L0Gate`s."""
    penalties = [module.penalty() for module in model.modules() if isinstance(module, L0Gate)]
    if not penalties:
        raise ValueError("the model has no gates; give a layer weight_sparsifier=L0Gate()")
    return torch.stack(penalties).sum()
