"""What an output and its targets mean: their checks, the default loss, the figures and the predictions.

A step may be replayed, so nothing that takes a batch reads a value back.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from qnets.training.outputs import Key

IGNORED = -100  # torch's label for a position that does not count
SUM_TOLERANCE = 0.02  # of a row of probabilities, from 1


@dataclass(frozen=True, eq=False)
class Task:
    """What the others have in common. A task that is none of them has only the user's loss and metrics.

    Attributes:
        key: Which of several outputs and targets it is about.
        is_probability: Whether the output comes from a sigmoid.
    """

    name: ClassVar[str] = "custom"
    complaint: ClassVar[str] = ""  # about bad targets

    key: Key = None
    is_probability: bool = False

    def scores(self, output: Tensor) -> Tensor:
        """The output in the form that the other methods take."""
        z = output.float()
        return z.clamp(min=1e-30).log() - (1 - z).clamp(min=1e-30).log() if self.is_probability else z

    def targets(self, output: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """The targets in that form, and which of them are bad."""
        raise NotImplementedError

    def as_given(self, output: Tensor, y: Tensor, targets: Tensor) -> Tensor:
        """The targets for a user's loss or metric."""
        return y.to(torch.float32, copy=True)

    def loss(self, scores: Tensor, targets: Tensor, smoothing: float) -> Tensor:
        raise NotImplementedError

    def imitation(self, scores: Tensor, taught: Tensor, temperature: float) -> Tensor:
        """How far the scores are from a teacher's."""
        raise NotImplementedError

    def zeros(self) -> Tensor:
        """The tally of no rows."""
        raise NotImplementedError

    def tally(self, scores: Tensor, targets: Tensor, is_bad: Tensor) -> Tensor:
        """Sums that add up over batches and ranks. The first counts bad targets."""
        raise NotImplementedError

    def figures(self, totals: list[Any]) -> dict[str, float]:
        """From the other sums. The first is the headline."""
        raise NotImplementedError

    def predictions(self, output: Tensor) -> Tensor:
        return output


@dataclass(frozen=True, eq=False)
class Classes(Task):
    """One class for each row or pixel: logits (N, classes, ...), and indices (N, ...) or probabilities like the logits.

    One output z stands for two classes, with the logits 0 and z.

    Attributes:
        ignored: A label that does not count, such as padding's.
    """

    name = "classes"
    complaint = (
        "labels out of range: the model has {classes} classes, so each must be a whole number from 0 to {last}, "
        'or a one-hot row (for several labels a row, pass task="labels")'
    )
    axis: ClassVar[int] = 1

    ignored: int | None = None

    @classmethod
    def positions(cls, output: Tensor) -> torch.Size:
        """The shape of the indices."""
        return output.shape if output.ndim == 1 else output.select(cls.axis, 0).shape

    def _rows(self, values: Tensor) -> Tensor:
        if values.ndim == 2:
            return values
        return values[:, None] if values.ndim == 1 else values.movedim(self.axis, -1).flatten(0, -2)

    def scores(self, output: Tensor) -> Tensor:
        z = super().scores(self._rows(output))
        return torch.cat([torch.zeros_like(z), z], 1) if z.shape[1] == 1 else z

    def targets(self, output: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        positions = self.positions(output)
        classes = max(2, output.numel() // positions.numel())
        if are_alike(y.shape, positions):
            y = y.flatten()
            labels = y.long().clamp(0, classes - 1)  # a label out of range would abort a CUDA kernel
            if self.ignored is not None:
                labels = labels.masked_fill(y.long() == self.ignored, self.ignored)
            return labels, labels != y
        if y.shape not in (output.shape, (*positions, classes) if len(positions) == 1 else None):
            raise ValueError(
                f"expected labels shaped {shown_shape(positions)}, or one-hot {shown_shape(output.shape)}, "
                f"got {shown_shape(y.shape)}"
            )
        shares = self._rows(y.float())
        return shares, (shares < 0).any(1) | ~((shares.sum(1) - 1).abs() < SUM_TOLERANCE)

    def as_given(self, output: Tensor, y: Tensor, targets: Tensor) -> Tensor:
        are_indices = targets.numel() < output.numel()
        return targets.view(self.positions(output)).clone() if are_indices else super().as_given(output, y, targets)

    def loss(self, scores: Tensor, targets: Tensor, smoothing: float) -> Tensor:
        ignored = IGNORED if self.ignored is None or targets.ndim > 1 else self.ignored
        return functional.cross_entropy(scores, targets, ignore_index=ignored, label_smoothing=smoothing)

    def imitation(self, scores: Tensor, taught: Tensor, temperature: float) -> Tensor:
        student, teacher = ((logits / temperature).log_softmax(1) for logits in (scores, taught))
        return temperature**2 * functional.kl_div(student, teacher, reduction="batchmean", log_target=True)

    def zeros(self) -> Tensor:
        return torch.zeros(3, dtype=torch.int64)

    def tally(self, scores: Tensor, targets: Tensor, is_bad: Tensor) -> Tensor:
        labels = targets if targets.ndim == 1 else targets.argmax(1)
        is_right = scores.argmax(1) == labels
        if self.ignored is None:
            return torch.stack([is_bad, is_right, torch.ones_like(is_bad)]).sum(1)
        counts = labels != self.ignored
        return torch.stack([is_bad, is_right & counts, counts]).sum(1)

    def figures(self, totals: list[Any]) -> dict[str, float]:
        right, counted = totals
        return {"accuracy": right / (counted or 1)}

    def predictions(self, output: Tensor) -> Tensor:
        return self.scores(output).argmax(1).view(self.positions(output))


class Tokens(Classes):
    """The same with the classes last, as in (N, tokens, classes)."""

    name = "tokens"
    axis = -1


class Labels(Task):
    """A yes or a no for each logit: several labels a row, or a mask."""

    name = "labels"
    complaint = "targets outside [0, 1], where each output is a yes or a no"

    def targets(self, output: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        y = shaped_like(output, y)
        return y, ~((y >= 0) & (y <= 1))

    def loss(self, scores: Tensor, targets: Tensor, smoothing: float) -> Tensor:
        return functional.binary_cross_entropy_with_logits(scores, targets)

    def imitation(self, scores: Tensor, taught: Tensor, temperature: float) -> Tensor:
        two = Classes()
        return two.imitation(two.scores(scores.flatten()), two.scores(taught.flatten()), temperature)

    def zeros(self) -> Tensor:
        return torch.zeros(4, dtype=torch.int64)

    def tally(self, scores: Tensor, targets: Tensor, is_bad: Tensor) -> Tensor:
        said, meant = scores > 0, targets > 0.5
        return torch.stack([is_bad, said & meant, said != meant, torch.ones_like(said)]).flatten(1).sum(1)

    def figures(self, totals: list[Any]) -> dict[str, float]:
        found, wrong, counted = totals
        return {"accuracy": 1 - wrong / counted, "f1": 2 * found / (2 * found + wrong) if wrong else 1.0}

    def predictions(self, output: Tensor) -> Tensor:
        return _without_lone_axis(self.scores(output) > 0).long()


@dataclass(frozen=True, eq=False)
class Regression(Task):
    """A number for each output. Errors are in units of each column's spread, so that prices and shares weigh alike.

    Attributes:
        mean: The targets', for each column or for all.
        spread: Their standard deviation, likewise.
    """

    name = "regression"
    complaint = "targets that are not finite (NaN or infinity)"

    mean: Any = None
    spread: Any = None

    def scores(self, output: Tensor) -> Tensor:
        return (output.float().reshape(-1, len(self.mean)) - self.mean) / self.spread

    def targets(self, output: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        targets = self.scores(shaped_like(output, y))
        return targets, ~targets.isfinite().all(1, keepdim=True)

    def loss(self, scores: Tensor, targets: Tensor, smoothing: float) -> Tensor:
        return functional.mse_loss(scores, targets)

    def imitation(self, scores: Tensor, taught: Tensor, temperature: float) -> Tensor:
        return functional.mse_loss(scores, taught)

    def zeros(self) -> Tensor:
        return self.mean.new_zeros(2 + 3 * len(self.mean))

    def tally(self, scores: Tensor, targets: Tensor, is_bad: Tensor) -> Tensor:
        columns = [is_bad, torch.ones_like(is_bad), (scores - targets).square(), targets, targets.square()]
        return torch.cat(columns, 1).sum(0)

    def figures(self, totals: list[Any]) -> dict[str, float]:
        """R² is the mean of the columns', and a column that does not vary has 0."""
        rows, (errors, sums, squares) = totals[0], np.reshape(totals[1:], (3, -1))
        variation = squares - sums**2 / rows
        unexplained = np.divide(errors, variation, out=np.ones_like(errors), where=variation > 1e-5 * squares)
        squared_error = np.mean(errors * np.square(self.spread.tolist())) / rows
        return {"r2": float(1 - unexplained.mean()), "rmse": math.sqrt(squared_error)}

    def predictions(self, output: Tensor) -> Tensor:
        return _without_lone_axis(output.float())


BY_NAME: dict[str, type[Task]] = {kind.name: kind for kind in (Classes, Tokens, Labels, Regression, Task)}


def are_alike(one: torch.Size, other: torch.Size) -> bool:
    """Whether two shapes differ only in axes of size one."""
    return one == other or [size for size in one if size != 1] == [size for size in other if size != 1]


def shaped_like(output: Tensor, y: Tensor) -> Tensor:
    """Targets (N,) for outputs (N, 1) would otherwise broadcast to (N, N)."""
    if not are_alike(output.shape, y.shape):
        raise ValueError(f"expected targets like the outputs, {shown_shape(output.shape)}, got {shown_shape(y.shape)}")
    return y.float().reshape(output.shape)


def shown_shape(shape: torch.Size) -> str:
    return f"(N, {', '.join(map(str, shape[1:]))})" if shape[1:] else "(N,)"


def _without_lone_axis(values: Tensor) -> Tensor:
    return values if values.ndim == 1 else values.squeeze(1 if values.shape[1] == 1 else -1)
