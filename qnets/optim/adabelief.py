"""AdaBelief, the optimizer of QuantizedNetworks.jl's examples."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from qnets.optim.base import WeightwiseOptimizer


class AdaBelief(WeightwiseOptimizer):
    """Adam that divides by the gradient's deviation from its mean (Zhuang et al., 2020).

    m ← β₁m + (1 − β₁)g;  s ← β₂s + (1 − β₂)(g − m)² + ε;  w ← w − lr·m̂ / (√ŝ + ε), with m̂ and ŝ bias-corrected.
    """

    averages = ("mean", "variance")

    def __init__(
        self, params: ParamsT, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-16
    ) -> None:
        if not (lr >= 0 and eps >= 0 and all(0 <= beta < 1 for beta in betas)):
            raise ValueError(f"expected lr ≥ 0, eps ≥ 0 and betas in [0, 1), got {lr=}, {eps=}, {betas=}")
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps})

    def update(self, weight: Tensor, gradient: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
        (beta1, beta2), eps = group["betas"], group["eps"]
        deviation = gradient - state["mean"].lerp_(gradient, 1 - beta1)
        state["variance"].mul_(beta2).addcmul_(deviation, deviation, value=1 - beta2).add_(eps)
        spread = (state["variance"] / (1 - beta2 ** state["step"])).sqrt_().add_(eps)
        weight.addcdiv_(state["mean"], spread, value=-group["lr"] / (1 - beta1 ** state["step"]))
