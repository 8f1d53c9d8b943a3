"""Which losses are torch's own, and watching what any loss or metric does with a batch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from qnets.optim import smoothed_cross_entropy
from qnets.training.tasks import IGNORED, are_alike

Loss = Callable[[Any, Any], Tensor]

_STOCK = {
    "classes": [functional.cross_entropy, smoothed_cross_entropy, nn.CrossEntropyLoss],
    "labels": [
        *(functional.binary_cross_entropy_with_logits, functional.binary_cross_entropy),
        *(nn.BCEWithLogitsLoss, nn.BCELoss),
    ],
    "regression": [
        *(functional.mse_loss, functional.l1_loss, functional.smooth_l1_loss, functional.huber_loss),
        *(nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss),
    ],
}


def task_of(loss: Any) -> str | None:
    """The task that one of torch's losses is for."""
    return next((task for task, known in _STOCK.items() if loss in known or type(loss) in known), None)


def ignored_by(loss: Any) -> int:
    """The label that does not count."""
    return int(loss.ignore_index) if isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss) else IGNORED


def is_own(loss: Any) -> bool:
    """Whether it is the user's Python, which may do anything, and otherwise at each call."""
    return loss is not None and task_of(loss) is None


class Watch(TorchFunctionMode):
    """Sees the calls inside a loss or a metric of these outputs and targets.

    Attributes:
        weight: What the last cross-entropy was a mean over: torch divides by the sum of its labels' class weights.
    """

    def __init__(self, outputs: Any, targets: Any) -> None:
        super().__init__()
        self.weight: Tensor | None = None
        shapes = {part.shape for part in (outputs, targets) if isinstance(part, Tensor)}
        self.shapes = shapes if len(shapes) == 2 and are_alike(*shapes) and outputs.shape[0] > 1 else None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in (functional.cross_entropy, functional.nll_loss):
            self._see_cross_entropy(*args[:2], **kwargs)
        is_mixed = self.shapes and self.shapes == {part.shape for part in args[:2] if isinstance(part, Tensor)}
        result = None if is_mixed and task_of(function) else function(*args, **kwargs)
        if is_mixed and (result is None or (isinstance(result, Tensor) and result.numel() > args[0].numel())):
            shapes = " and ".join(str(tuple(part.shape)) for part in args[:2])
            raise ValueError(
                f"a loss or a metric sets the shapes {shapes} against each other, which pairs each row with all rows; "
                "use targets.view_as(outputs) in it"
            )
        return result

    def _see_cross_entropy(self, logits: Tensor, y: Tensor, weight: Any, ignore_index: int, **options: Any) -> None:
        if logits.shape[1:2].numel() == 1:
            raise ValueError(
                "a cross-entropy over one output means nothing; use nn.BCEWithLogitsLoss(), or two outputs"
            )
        if options["reduction"] == "mean" and not y.is_floating_point():
            weights = 1.0 if weight is None else weight[y.clamp(0, len(weight) - 1)]
            self.weight = (weights * (y != ignore_index)).sum(dtype=torch.float32)
