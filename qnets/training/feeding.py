"""From any iterable of (x, y) to checked batches on a device."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from qnets.data import Batches
from qnets.tensors import as_tensor
from qnets.training.devices import send

Batch = tuple[Tensor, Tensor]
Data = Iterable[Any]


def batches(data: Data, device: torch.device) -> Iterator[Batch]:
    """The non-empty batches of `data` as tensors on a device, with a column of labels made flat."""
    for batch in data:
        if not (isinstance(batch, tuple | list) and len(batch) == 2):
            raise TypeError(
                f"expected an iterable of (x, y) batches, but it gave a {type(batch).__name__}; "
                "for whole arrays use qnets.data.Batches(x, y)"
            )
        x, y = map(as_tensor, batch)
        if not x.ndim or not y.ndim or len(x) != len(y):
            raise ValueError(
                f"expected a batch with one label for each row, got shapes {tuple(x.shape)} and {tuple(y.shape)}; "
                "a Dataset needs a DataLoader around it"
            )
        if len(x):
            yield send(x, device), send(y[:, 0] if y.shape[1:] == (1,) else y, device)


def with_last_merged(stream: Iterator[Batch], count: int, least: int) -> Iterator[Batch]:
    """Joins the last of `count` batches to the one before it if it has under `least` rows: a batchnorm needs two."""
    for number, (x, y) in enumerate(stream, 1):
        if number == count - 1:
            x, y = x.clone(), y.clone()  # a loader may fill the same tensors again
            if last := next(stream, None):
                if len(last[0]) < least <= len(x) and last[0].shape[1:] == x.shape[1:]:
                    last = torch.cat([x, last[0]]), torch.cat([y, last[1]])
                else:
                    yield x, y
                x, y = last
        yield x, y


class Sample:
    """About `rows` rows of training data to measure on: a fixed unaugmented choice, or a loader's first batches."""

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
