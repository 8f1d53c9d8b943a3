"""AdaBelief, the optimizer of QuantizedNetworks.jl's examples."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, ParamsT


class AdaBelief(Optimizer):
    """Adam that divides by the gradient's deviation from its mean (Zhuang et al., 2020).

    m ← β₁m + (1 − β₁)g;  s ← β₂s + (1 − β₂)(g − m)² + ε;  w ← w − lr·m̂ / (√ŝ + ε), with m̂ and ŝ bias-corrected.
    """

    def __init__(
        self, params: ParamsT, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-16
    ) -> None:
        if not (lr >= 0 and eps >= 0 and all(0 <= beta < 1 for beta in betas)):
            raise ValueError(f"expected lr ≥ 0, eps ≥ 0 and betas in [0, 1), got {lr=}, {eps=}, {betas=}")
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._update(weight, weight.grad, group)
        return loss

    @torch.no_grad()
    def _update(self, weight: torch.Tensor, gradient: torch.Tensor, group: dict[str, Any]) -> None:
        state, (beta1, beta2), eps = self.state[weight], group["betas"], group["eps"]
        if not state:
            state.update(step=0, mean=torch.zeros_like(weight), variance=torch.zeros_like(weight))
        state["step"] += 1
        deviation = gradient - state["mean"].lerp_(gradient, 1 - beta1)
        state["variance"].mul_(beta2).addcmul_(deviation, deviation, value=1 - beta2).add_(eps)
        spread = (state["variance"] / (1 - beta2 ** state["step"])).sqrt_().add_(eps)
        weight.addcdiv_(state["mean"], spread, value=-group["lr"] / (1 - beta1 ** state["step"]))
