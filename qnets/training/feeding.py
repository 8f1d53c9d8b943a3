"""From any iterable of (x, y) to checked batches on a device."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from qnets.data import Batches
from qnets.training.devices import send

Batch = tuple[Tensor, Tensor]
Data = Iterable[Any]


def batches(data: Data, device: torch.device) -> Iterator[Batch]:
    """The non-empty batches of `data` as tensors on a device, with class indices as int64 (N,)."""
    for batch in data:
        if not (isinstance(batch, tuple | list) and len(batch) == 2):
            raise TypeError(
                f"expected an iterable of (x, y) batches, but it gave a {type(batch).__name__}; "
                "for whole arrays use qnets.data.Batches(x, y)"
            )
        x, y = map(torch.as_tensor, batch)
        if not x.ndim or not y.ndim or len(x) != len(y):
            raise ValueError(
                f"expected a batch with one label for each row, got shapes {tuple(x.shape)} and {tuple(y.shape)}; "
                "a Dataset needs a DataLoader around it"
            )
        if len(x):
            # NumPy's default is float64, which few models want.
            x, y = (part.float() if part.dtype == torch.float64 else part for part in (x, y))
            yield send(x, device), send(y[:, 0] if y.shape[1:] == (1,) else y, device)


def with_last_merged(stream: Iterator[Batch], least: int) -> Iterator[Batch]:
    """Joins a last batch of under `least` rows to the one before it: a batchnorm cannot train on one row."""
    held = next(stream, None)
    following = next(stream, None)
    while held is not None:
        later = next(stream, None)
        if following and not later and len(following[0]) < least and following[0].shape[1:] == held[0].shape[1:]:
            held, following = (torch.cat([held[0], following[0]]), torch.cat([held[1], following[1]])), None
        yield held
        held, following = following, later


class Sample:
    """About `rows` rows of the training data, for measuring: a fixed unaugmented choice, or a loader's first batches."""

    def __init__(self, data: Data, rows: int | None) -> None:
        self.data, self.rows, self.capped = data, rows, False
        if isinstance(data, Batches):
            self.data = data.sample(rows)
            self.capped = self.data.rows < data.rows

    def __iter__(self) -> Iterator[Any]:
        seen = 0
        for batch in self.data:
            if self.rows is not None and seen >= self.rows:
                self.capped = True
                return
            yield batch  # its reader checks it before we go on
            seen += len(batch[0])
