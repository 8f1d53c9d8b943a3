"""The recipes' schedule, as a torch scheduler and as arithmetic on a device."""

from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

WARM_UP = 0.05


def _factor(step: int, steps: int, power: float) -> float:
    rising = max(1, round(WARM_UP * steps))
    return (step + 1) / rising if step < rising else (max(0, steps - step) / max(1, steps - rising)) ** power


def default_schedule(optimizer: Optimizer, steps: int, power: float = 2) -> LambdaLR:
    """A short linear warm-up, then (the share of the remaining steps)^power, which is zero after `steps` batches."""
    return LambdaLR(optimizer, lambda step: _factor(step, steps, power))


class TensorSchedule:
    """The same with its count and the rates in tensors, so that a replayed step moves them too.

    The optimizer must take a tensor as its rate. The state is a part of `LambdaLR`'s, and loads from that.
    """

    def __init__(self, optimizer: Optimizer, steps: int, power: float) -> None:
        device = next(weight.device for group in optimizer.param_groups for weight in group["params"])
        floats: dict[str, Any] = {"dtype": torch.float32, "device": device}
        self.optimizer, self.count = optimizer, torch.zeros(1, dtype=torch.int64, device=device)
        self.factors = torch.tensor([_factor(step, steps, power) for step in range(steps + 1)], **floats)
        self.peaks = torch.tensor([group["lr"] for group in optimizer.param_groups], **floats)
        self.rates = torch.empty_like(self.peaks)
        self.load_state_dict({"last_epoch": 0})

    def step(self) -> None:
        self._set_rates(self.count.add_(1))

    def _set_rates(self, count: torch.Tensor) -> None:
        torch.mul(self.peaks, self.factors.index_select(0, count.clamp(max=len(self.factors) - 1)), out=self.rates)

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": int(self.count)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Call it after the optimizer's own, which replaces the groups' rates."""
        self._set_rates(self.count.fill_(state["last_epoch"]))
        for group, rate in zip(self.optimizer.param_groups, self.rates, strict=True):
            group["lr"] = rate
