"""torch's fused AdamW with less Python around it, which is a fifth of a small network's step."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

_ONE = torch.ones((), dtype=torch.float32, device="cpu")  # a Python number would be converted anew for each count


class AdamW(torch.optim.AdamW):
    """For parameters of one device and dtype. Its numbers and its `state_dict` are those of torch's."""

    def __init__(self, params: ParamsT) -> None:
        super().__init__(params, fused=True)
        self._step_supports_amp_scaling = False  # so a GradScaler unscales the gradients itself

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                self._step_group(group)
        return loss

    def _step_group(self, group: dict[str, Any]) -> None:
        tensors: list[list[torch.Tensor]] = [[] for _ in range(6)]  # weights, gradients, three averages, step counts
        self._init_group(group, *tensors)
        if steps := tensors[-1]:
            (beta1, beta2), names = group["betas"], ("lr", "weight_decay", "eps", "amsgrad", "maximize")
            torch._foreach_add_(steps, [_ONE] * len(steps))
            torch._fused_adamw_(*tensors, beta1=beta1, beta2=beta2, **{name: group[name] for name in names})

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none:
            return super().zero_grad(False)
        for group in self.param_groups:
            for weight in group["params"]:
                weight.grad = None
