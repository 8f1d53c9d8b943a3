"""From any iterable of (x, y) to checked batches on a device."""

import operator
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from qnets.data import Batches
from qnets.ops.choice import has_stock
from qnets.tensors import as_tensor
from qnets.training.devices import seeded_generators, send

Batch = tuple[Tensor, Tensor]
Data = Iterable[Any]


def batches(data: Data, device: torch.device | None) -> Iterator[Batch]:
    """The non-empty batches of `data` as tensors on a device, or else where each x is."""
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
            yield send(x, device or x.device), send(y, device or x.device)


class Feed:
    """A step's `inputs`, and how it `load`s a batch from them.

    For data in the device's memory they are only the rows' numbers, so that batching is a part of a replayed step.
    """

    def __init__(self, data: Any, device: torch.device) -> None:
        self.data, self.device = data, device
        is_stock = has_stock(data, Batches, "__iter__", "draw", "take")
        self.is_resident = is_stock and data.x.device == data.y.device == device
        self._sources = self._sources_now()

    def inputs(self, count: int, least: int) -> Iterator[tuple[Tensor, ...]]:
        """One pass of about `count` steps. A last batch of under `least` rows joins the one before it."""
        stream = zip(self.data.draw()) if self.is_resident else batches(self.data, self.device)
        return _with_last_merged(stream, count, least)

    def load(self, *inputs: Tensor) -> Any:
        return self.data.take(*inputs) if self.is_resident else inputs

    def has_changed(self) -> bool:
        """Whether `load` reads other tensors, or augments otherwise, than when this was last asked."""
        before, self._sources = self._sources, self._sources_now()
        return not all(map(operator.is_, before, self._sources))

    def _sources_now(self) -> tuple[Any, ...]:
        return (self.data.x, self.data.y, self.data.augment) if self.is_resident else ()


def _with_last_merged(stream: Iterator[Any], count: int, least: int) -> Iterator[tuple[Tensor, ...]]:
    """A batchnorm needs two rows."""
    for number, batch in enumerate(stream, 1):
        if number == count - 1:
            batch = tuple(part.clone() for part in batch)  # a loader may fill the same tensors again
            if last := next(stream, None):
                if len(last[0]) < least <= len(batch[0]) and last[0].shape[1:] == batch[0].shape[1:]:
                    last = tuple(map(torch.cat, zip(batch, last, strict=True)))
                else:
                    yield batch
                batch = last
        yield batch


@contextmanager
def seeded_pass(seed: int, epoch: int, train: Any, device: torch.device) -> Iterator[None]:
    """Makes an epoch depend on (seed, epoch) alone: on every rank, and whether or not the run was resumed."""
    with seeded_generators(epoch_seed := hash((seed, epoch)), device):
        for source in (train, getattr(train, "sampler", None)):
            if set_epoch := getattr(source, "set_epoch", None):
                set_epoch(epoch)
            if isinstance(generator := getattr(source, "generator", None), torch.Generator):
                generator.manual_seed(epoch_seed)
        yield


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
