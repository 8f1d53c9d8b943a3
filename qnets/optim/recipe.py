"""Recipes: an optimizer, a schedule and a loss that go together, for `train_model` to follow."""

import math
from dataclasses import dataclass

from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from qnets.layers.base import latent_weights
from qnets.optim.muon import Muon

RATE, CHANNEL_RATE = 1e-2, 2e-2
LATENT_DECAY, FLOAT_DECAY, MUON_DECAY = 15, 3, 22  # rate × weight decay × steps
SMOOTHING = 0.05


def default_optimizer(model: nn.Module, steps: int) -> Optimizer:
    """AdamW with rates for latent weights, for float weights by their fan-in, and for all else, which does not decay.

    Decay keeps latent weights near their thresholds, where they can still change. It is set by the run's length,
    so that a long run forgets no more than a short one.
    """
    latent = latent_weights(model)
    weights = {parameter for name, parameter in model.named_parameters() if "weight" in name.rpartition(".")[2]}
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
        rate, decay = CHANNEL_RATE, 0.0
        if parameter in latent:
            rate, decay = RATE, LATENT_DECAY
        elif parameter in weights and parameter.ndim > 1:
            rate, decay = min(RATE, 0.3 / math.sqrt(parameter[0].numel())), FLOAT_DECAY
        groups.setdefault((rate, decay / (rate * max(steps, 3000))), []).append(parameter)
    if not groups:
        raise ValueError("the model has no parameters to train")
    settings = [{"params": group, "lr": rate, "weight_decay": decay} for (rate, decay), group in groups.items()]
    return AdamW(settings, fused=True)


def smoothed_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy with a little of each label's weight spread over all classes."""
    return nn.functional.cross_entropy(logits, labels, label_smoothing=SMOOTHING)


@dataclass(frozen=True)
class DefaultRecipe:
    """`default_optimizer`, with rates that fall as the square of the remaining steps."""

    smoothing = SMOOTHING
    power = 2

    def optimizer(self, model: nn.Module, steps: int) -> Optimizer:
        return default_optimizer(model, steps)


@dataclass(frozen=True)
class MuonRecipe:
    """The recipe for residual networks, as `train_model(optimizer=MuonRecipe())`.

    Convolutions get `Muon`, with rate × weight decay × steps = 22 and a decay of at most 1. Dense weights get Adam at
    0.6 times the rate, and all else at twice it. The rates warm up and then fall linearly, and batchnorms settle.

    Args:
        rate: Muon's highest. The default suits batches of 256, and 0.007 those of 512.
        smoothing: The share of each label's weight that is spread over all classes.
    """

    rate: float = 5e-3
    smoothing: float = SMOOTHING
    power = 1

    def __post_init__(self) -> None:
        if not (self.rate > 0 and 0 <= self.smoothing < 1):
            raise ValueError(f"expected rate > 0 and smoothing in [0, 1), got {self.rate} and {self.smoothing}")

    def optimizer(self, model: nn.Module, steps: int) -> Optimizer:
        decay = min(1, MUON_DECAY / (self.rate * max(1, steps)))
        return Muon.with_adam(model.parameters(), self.rate, decay, dense_lr=0.6 * self.rate)


Recipe = DefaultRecipe | MuonRecipe
