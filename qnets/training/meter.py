"""The running loss and figures of some tasks, with the checks that each batch needs."""

import math
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qnets.layers import FeatureQuantizer
from qnets.layers.inspection import device_of
from qnets.tensors import Tensors, count_rows, leaves, mapped
from qnets.training.losses import Loss, Watch, is_own, task_of
from qnets.training.outputs import output_at
from qnets.training.predictable import reads_values
from qnets.training.ranks import ALONE, Ranks
from qnets.training.tasks import Classes, Task, shaped_like


class Reading(NamedTuple):
    loss: float
    figures: dict[str, float]  # the tasks'
    metrics: dict[str, float]  # the user's
    rows: int


class _Judged(NamedTuple):
    task: Task
    output: Tensor
    y: Tensor
    scores: Tensor
    targets: Tensor
    is_bad: Tensor


def hides_bad_input(model: Any) -> bool:
    """Whether NaN must be looked for. A packed model checks its own input, and to a FeatureQuantizer it is missing."""
    return isinstance(model, nn.Module) and not any(isinstance(part, FeatureQuantizer) for part in model.modules())


class Meter:
    """Totals stay on the device and change in place, so that `add` can be replayed and never waits for the host.

    Args:
        model: That whose outputs it is given.
        tasks: One for each of the targets.
        loss: One of torch's, which each task gets; or the user's own, of all outputs; or None for the tasks' defaults.
        metrics: The user's, by name.
        smoothing: That of the default loss's labels.

    Attributes:
        is_predictable: Whether `add` runs no Python of the user's.
        modules: The loss, if it is such a one and has settings.
    """

    def __init__(
        self,
        model: Any,
        tasks: list[Task],
        loss: Loss | None = None,
        metrics: Mapping[str, Any] | None = None,
        smoothing: float = 0.0,
    ) -> None:
        self.tasks, self.loss, self.metrics, self.smoothing = tasks, loss, metrics or {}, smoothing
        self.built_in = [task for task in tasks if task.name != "custom"]
        self.checks_input, self.is_own = hides_bad_input(model), is_own(loss)
        self.is_predictable = not self.is_own and not reads_values(loss)
        self.modules = [loss] if self.is_predictable and isinstance(loss, nn.Module) else []
        self.place, self.classes = "", dict.fromkeys(tasks, 0)
        # By task, by the name of a metric, and under None: the weighted loss, weights, inputs times zero, and rows.
        zeros: dict[Any, Tensor] = {task: task.zeros() for task in self.built_in}
        zeros |= {name: torch.zeros(1, dtype=torch.float32) for name in self.metrics}
        zeros[None] = torch.zeros(4, dtype=torch.float32)
        self.totals = {key: torch.zeros_like(total, device=device_of(model)) for key, total in zeros.items()}

    def start(self, place: str) -> None:
        """Clears the totals, for the data that errors will call `place`."""
        self.place = place
        for total in self.totals.values():
            total.zero_()

    def add(self, x: Tensors, outputs: Any, y: Tensors) -> Tensor:
        """Counts a batch and returns its mean loss."""
        judged = self._judged(outputs, y)
        for task, _, _, scores, targets, is_bad in judged:
            self.classes[task] = scores.shape[-1]
            self._add(task, task.tally(scores.detach(), targets, is_bad))
        given = self._as_given(judged, outputs, y) if self.is_own else (None, None)
        with nullcontext() if torch.is_grad_enabled() else Watch(*given) as watch:
            losses = [self.loss(*given)] if self.loss and self.is_own else [*map(self._loss_of, judged)]
        loss = sum(losses[1:], losses[0]) if losses else leaves(x)[0].new_zeros((), dtype=torch.float32)
        if not isinstance(loss, Tensor) or loss.ndim:
            raise ValueError(f"expected the loss to return one number, got {getattr(loss, 'shape', loss)}")
        self._add_loss(x, loss.detach().float(), watch.weight if watch and len(self.tasks) == 1 else None)
        return loss

    def add_metrics(self, outputs: Any, y: Tensors) -> None:
        """Counts the user's metrics. They are Python that may change, so this is never replayed."""
        for name, metric in self.metrics.items():
            given = self._as_given(self._judged(outputs, y), outputs, y)
            given = [part.clone() if isinstance(part, Tensor) else part for part in given]  # a replay fills them anew
            with Watch(*given):
                value = metric(given[0], shaped_like(*given)) if task_of(metric) == "regression" else metric(*given)
            if value is None or (value := torch.as_tensor(value, device=self.totals[None].device).float()).numel() != 1:
                raise ValueError(f"expected the metric {name!r} to return one number, the batch's mean")
            self._add(name, value.reshape(()), count_rows(y))

    def _judged(self, outputs: Any, y: Tensors) -> list[_Judged]:
        found = []
        for task in self.built_in:
            output, own = output_at(outputs, task.key), y if task.key is None else y[task.key]
            found.append(_Judged(task, output, own, task.scores(output), *task.targets(output, own)))
        return found

    def _as_given(self, judged: list[_Judged], outputs: Any, y: Tensors) -> Any:
        """The arguments of a user's loss or metric."""
        outputs = outputs.float() if isinstance(outputs, Tensor) else outputs
        if judged and isinstance(y, Tensor):
            return outputs, judged[0].task.as_given(judged[0].output, y, judged[0].targets)
        return outputs, mapped(Tensor.clone, y)

    def _loss_of(self, judged: _Judged) -> Tensor:
        task, output, y, scores, targets, _ = judged
        if self.loss and not (isinstance(task, Classes) and task_of(self.loss) == "classes"):
            return self.loss(output.float(), shaped_like(output, y))
        loss = self.loss(scores, targets) if self.loss else task.loss(scores, targets, self.smoothing)
        if isinstance(task, Classes) and task.ignored is not None:  # torch's mean of nothing is NaN
            return loss.where((targets != task.ignored).any(), 0)
        return loss

    def _add_loss(self, x: Tensors, loss: Tensor, weight: Tensor | None) -> None:
        checked = [part.detach() for part in leaves(x) if self.checks_input and part.is_floating_point()]
        sums = [part.sum(dtype=torch.float32) for part in checked]
        poison = sum(sums[1:], sums[0]) * 0 if sums else torch.zeros_like(loss)
        one, rows = torch.ones_like(loss), count_rows(x)
        if weight is None:
            self._add(None, torch.stack([loss, one, poison, one]), rows)
        else:
            self._add(None, torch.stack([(loss * weight).where(weight > 0, 0), weight, poison, one * rows]))

    def _add(self, key: Task | str | None, values: Tensor, times: int = 1) -> None:
        self.totals[key] = self.totals[key].to(values.device)  # a packed model runs where its input is
        self.totals[key].add_(values, alpha=times)

    def check(self) -> None:
        """On a CPU, where looking costs nothing, this catches a bad batch before it reaches the weights."""
        sums = self.totals[None]
        if sums.is_cpu:
            has_bad_targets = any(self.totals[task].tolist()[0] for task in self.built_in)
            if has_bad_targets or not math.isfinite(sum(sums.tolist())):
                self.read()

    def read(self, ranks: Ranks = ALONE) -> Reading:
        """The means over all ranks so far, or an error for what was wrong in them."""
        totals: dict[Any, Any] = {key: ranks.total(total).tolist() for key, total in self.totals.items()}
        loss, weight, bad_inputs, rows = totals[None]
        if not rows:
            raise ValueError(f"{self.place} is empty: it gave no batches")
        figures: dict[str, float] = {}
        for task in self.built_in:
            bad_targets, *others = totals[task]
            if bad_targets:
                complaint = task.complaint.format(classes=self.classes[task], last=self.classes[task] - 1)
                way_out = '; if your loss gives them another meaning, pass task="custom"' * self.is_own
                raise ValueError(f"{self.place} has {complaint}{way_out}")
            prefix = f"{task.key} " * (len(self.tasks) > 1)
            figures |= {prefix + name: value for name, value in task.figures(others).items()}
        if bad_inputs:
            raise ValueError(f"{self.place} has non-finite inputs (NaN or infinity), which a quantizer would hide")
        if not math.isfinite(loss):
            raise FloatingPointError(f"the loss is not finite ({loss}) on {self.place}; is the learning rate too high?")
        metrics = {name: totals[name][0] / rows for name in self.metrics}
        return Reading(loss / (weight or 1), figures, metrics, round(rows))
