"""The record of a run."""

import csv
import io
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from qnets.files import StrPath, replacing


@dataclass
class History:
    """One value for each epoch, measured in evaluation mode. Index 0 is before training.

    Attributes:
        train_acc: Accuracy on the training data, from 0 to 1; empty if the task has none.
        test_acc: Accuracy on the test data; empty if there is none.
        losses: Mean loss on the training data.
        test_losses: Mean loss on the test data; empty if there is none.
        times: Seconds that each epoch took, its evaluation included.
        flips: By layer, the share of quantized weights that changed in each epoch, with `record_flips=True`.
        train_rows: The number of rows behind `train_acc` and `losses` if they were capped, else `None`.
        interrupted: Whether Ctrl-C ended the run.
        train_metrics: By name, the task's other figures and the user's metrics, on the training data.
        test_metrics: The same on the test data.
        best_epoch: The epoch whose weights `patience=` left in the model, else `None`.
    """

    train_acc: list[float] = field(default_factory=list)
    test_acc: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    test_losses: list[float] = field(default_factory=list)
    times: list[float] = field(default_factory=list)
    flips: dict[str, list[float]] = field(default_factory=dict)
    train_rows: int | None = None
    interrupted: bool = False
    train_metrics: dict[str, list[float]] = field(default_factory=dict)
    test_metrics: dict[str, list[float]] = field(default_factory=dict)
    best_epoch: int | None = None

    @property
    def epochs(self) -> int:
        """The number of finished epochs."""
        return max(0, len(self.times) - 1)

    def curves(self, split: Literal["train", "test"]) -> dict[str, list[float]]:
        """All that was measured on one side, by name: the task's headline first, and "loss" last."""
        accuracy, metrics, losses = {
            "train": (self.train_acc, self.train_metrics, self.losses),
            "test": (self.test_acc, self.test_metrics, self.test_losses),
        }[split]
        return {
            name: values for name, values in ({"accuracy": accuracy} | metrics | {"loss": losses}).items() if values
        }

    @property
    def headline(self) -> str:
        """The name of the figure that sums the run up, such as "accuracy" or "r2"."""
        return next(iter(self.curves("train")), "loss")

    def save(self, path: StrPath) -> None:
        """Writes JSON, or CSV with a row for each epoch, by the file's suffix."""
        suffix = Path(path).suffix.lower()
        if suffix not in (".csv", ".json"):
            raise ValueError(f"a history is saved as .csv or .json, got {path}")
        with replacing(path) as file:
            file.write((self._csv() if suffix == ".csv" else json.dumps(asdict(self), indent=1)).encode())

    def _csv(self) -> str:
        columns = {name: values for name, values in vars(self).items() if isinstance(values, list) and values}
        for prefix, table in ("train", self.train_metrics), ("test", self.test_metrics), ("flips", self.flips):
            columns |= {f"{prefix} {name}": values for name, values in table.items()}
        if self.train_rows:
            columns["train_rows"] = [self.train_rows] * len(self.times)
        text = io.StringIO()
        csv.writer(text).writerows([["epoch", *columns], *zip(range(len(self.times)), *columns.values(), strict=True)])
        return text.getvalue()


def is_share(name: str) -> bool:
    """Whether a figure is shown as a percentage."""
    return name.rpartition(" ")[2] == "accuracy"


def shown(name: str, value: float) -> str:
    return format(value, ".2%" if is_share(name) else ",.0f" if abs(value) >= 1000 else "#.4g")
