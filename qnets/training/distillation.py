"""Learning from a float teacher."""

import functools
from dataclasses import dataclass

from torch import Tensor, nn

from qnets.layers.inspection import check_module, evaluating
from qnets.training.scores import Scores


@dataclass(frozen=True)
class Teacher:
    """Distillation (Hinton et al., 2015): (1 − weight)·loss + weight·T²·KL(teacher ‖ student) at temperature T.

    The teacher moves to the run's device, runs in evaluation mode, and is not trained.
    """

    model: nn.Module
    temperature: float = 2.0
    weight: float = 0.5

    def __post_init__(self) -> None:
        check_module(self.model)
        if not (self.temperature > 0 and 0 <= self.weight <= 1):
            raise ValueError(f"expected temperature > 0 and weight in [0, 1], got {self.temperature} and {self.weight}")

    @functools.cached_property
    def _scores(self) -> Scores:
        return Scores(self.model)

    def logits(self, x: Tensor) -> Tensor:
        with evaluating(self.model):
            taught = self.model(x.contiguous())
        return self._scores(x, taught)

    def blend(self, loss: Tensor, logits: Tensor, taught: Tensor) -> Tensor:
        if taught.shape != logits.shape:
            raise ValueError(
                f"the teacher's logits are shaped {tuple(taught.shape)}, the model's {tuple(logits.shape)}"
            )
        student, teacher = ((scores.float() / self.temperature).log_softmax(1) for scores in (logits, taught))
        divergence = nn.functional.kl_div(student, teacher, reduction="batchmean", log_target=True)
        return (1 - self.weight) * loss + self.weight * self.temperature**2 * divergence
