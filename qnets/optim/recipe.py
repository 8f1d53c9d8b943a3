"""The optimizer, schedule and loss that `train_model` uses when it is given no optimizer."""

import math

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from qnets.layers.base import latent_weights
from qnets.optim.adamw import AdamW

RATE, CHANNEL_RATE = 1e-2, 2e-2
LATENT_DECAY, FLOAT_DECAY = 15, 3  # rate × weight decay × steps
WARM_UP = 0.05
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
    is_uniform = all(parameter.is_cpu and parameter.dtype == torch.float32 for parameter in model.parameters())
    return AdamW(settings) if is_uniform else torch.optim.AdamW(settings, fused=True)


def default_schedule(optimizer: Optimizer, steps: int, power: float = 2) -> LambdaLR:
    """A short linear warm-up, then (the share of the remaining steps)^power, which is zero after `steps` batches."""
    rising = max(1, round(WARM_UP * steps))

    def factor(step: int) -> float:
        return (step + 1) / rising if step < rising else (max(0, steps - step) / max(1, steps - rising)) ** power

    return LambdaLR(optimizer, factor)


def smoothed_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy with a little of each label's weight spread over all classes."""
    return nn.functional.cross_entropy(logits, labels, label_smoothing=SMOOTHING)


def default_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """The same for a batch that the loop has checked, in a third of the operations, which a small network notices."""
    if labels.ndim > 1:
        return smoothed_cross_entropy(logits, labels)
    (rows, classes), scores = logits.shape, logits.log_softmax(1)
    spread = -SMOOTHING / classes / rows
    weights = torch.full_like(scores, spread).scatter_(1, labels[:, None], spread - (1 - SMOOTHING) / rows)
    return (scores * weights).sum()
