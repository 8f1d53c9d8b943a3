"""Muon for convolutions. torch's own takes only matrices, and works in bfloat16, which is slow on most CPUs."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from qnets.optim.base import Combined, WeightwiseOptimizer


class Muon(WeightwiseOptimizer):
    """Nesterov momentum whose update is orthogonalized (Jordan et al., 2024), then scaled to a mean square of 1.

    w ← (1 − lr·weight_decay)·w − lr·orthogonalize(update), with each weight seen as a matrix (out, the rest).
    """

    averages = ("momentum",)

    def __init__(self, params: ParamsT, lr: float = 5e-3, momentum: float = 0.9, weight_decay: float = 0.0) -> None:
        if not (lr >= 0 and 0 <= momentum < 1 and weight_decay >= 0):
            raise ValueError(
                f"expected lr ≥ 0, momentum in [0, 1) and weight_decay ≥ 0, got {lr, momentum, weight_decay}"
            )
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    @classmethod
    def with_adam(cls, parameters: Iterable[nn.Parameter], lr: float = 5e-3, weight_decay: float = 0.0) -> Combined:
        """One optimizer that gives Muon the convolutions' weights, and Adam all else."""
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        rest = [
            {"params": [parameter for parameter in trained if parameter.ndim == 2], "lr": 3e-3},
            {"params": [parameter for parameter in trained if parameter.ndim < 2], "lr": 2 * lr},
        ]
        kernels = [parameter for parameter in trained if parameter.ndim > 2]
        return Combined(cls([{"params": kernels}], lr, weight_decay=weight_decay), torch.optim.Adam(rest, fused=True))

    def update(self, weight: Tensor, gradient: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
        ahead = gradient.lerp(state["momentum"].lerp_(gradient, 1 - group["momentum"]), group["momentum"])
        direction = orthogonalize(ahead.reshape(len(weight), -1)).reshape(weight.shape)
        weight.mul_(1 - group["lr"] * group["weight_decay"]).add_(direction, alpha=-group["lr"])


def orthogonalize(matrix: Tensor) -> Tensor:
    """Brings the singular values near to one another by four Newton–Schulz steps, and the mean square to 1.

    The steps run on the small Gram matrix, so that the wide one is multiplied only twice.
    """
    if len(matrix) > matrix.shape[1]:
        return orthogonalize(matrix.T).T
    gram = matrix @ matrix.T
    gram /= gram.norm() + 1e-30
    gram.diagonal().add_(1e-6)  # rounding could make it indefinite, and the steps would then diverge
    factors: list[Tensor] = []
    for step in range(4):
        factor = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        factor.diagonal().add_(3.4445)
        factors.insert(0, factor)
        if step < 3:
            gram = factor @ gram @ factor
    direction = functools.reduce(torch.matmul, factors) @ matrix
    return direction.mul_(direction.numel() ** 0.5 / (direction.norm() + 1e-30))
