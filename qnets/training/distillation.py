"""Learning from a float teacher."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from qnets.layers.inspection import check_module, evaluating
from qnets.tensors import Tensors, called, mapped
from qnets.training.outputs import output_at
from qnets.training.recognizing import as_read_from
from qnets.training.tasks import Task


@dataclass(frozen=True)
class Teacher:
    """Distillation (Hinton et al., 2015): (1 − weight)·loss + weight·T²·KL(teacher ‖ student) at temperature T.

    For a regression, the squared error takes the place of T²·KL.
    The teacher moves to the run's device, runs in evaluation mode, and is not trained.
    """

    model: nn.Module
    temperature: float = 2.0
    weight: float = 0.5

    def __post_init__(self) -> None:
        check_module(self.model)
        if not (self.temperature > 0 and 0 <= self.weight <= 1):
            raise ValueError(f"expected temperature > 0 and weight in [0, 1], got {self.temperature} and {self.weight}")

    def outputs(self, x: Tensors) -> Any:
        with evaluating(self.model):
            return called(self.model, mapped(Tensor.contiguous, x))

    def lessons(self, x: Tensors, tasks: list[Task]) -> list[tuple[Task, Task]]:
        """Each of the student's tasks, and the same for the teacher's outputs."""
        if any(task.name == "custom" for task in tasks):
            raise ValueError("a teacher needs a task that says what the outputs mean; pass task=")
        x = mapped(Tensor.contiguous, x)
        return [(task, as_read_from(self.model, x, output_at(self.outputs(x), task.key), task)) for task in tasks]

    def blend(self, loss: Tensor, outputs: Any, taught: Any, lessons: list[tuple[Task, Task]]) -> Tensor:
        loss = (1 - self.weight) * loss
        for task, teachers in lessons:
            scores, wanted = task.scores(output_at(outputs, task.key)), teachers.scores(output_at(taught, task.key))
            if wanted.shape != scores.shape:
                raise ValueError(
                    f"the teacher's logits are shaped {tuple(wanted.shape)}, the model's {tuple(scores.shape)}"
                )
            loss = loss + self.weight * task.imitation(scores, wanted, self.temperature)
        return loss
