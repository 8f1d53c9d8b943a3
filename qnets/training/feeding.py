"""From any iterable of (x, y) to checked batches on a device."""

import operator
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from qnets.data import Batches
from qnets.ops.choice import has_stock
from qnets.tensors import Tensors, as_tensors, check_rows, count_rows, leaves, mapped
from qnets.training.devices import best_form, device_for, seeded_generators, sent

Batch = tuple[Tensors, Tensors]
Data = Iterable[Any]


def batches(data: Data, device: torch.device | None) -> Iterator[Batch]:
    """The non-empty batches of `data` as tensors on a device, or else where each x is."""
    for batch in data:
        if not (isinstance(batch, tuple | list) and len(batch) == 2):
            raise TypeError(
                f"expected an iterable of (x, y) batches, but it gave a {type(batch).__name__}; for whole arrays use "
                "qnets.data.Batches(x, y), and put several inputs or targets in a tuple or a dictionary"
            )
        x, y = (as_tensors(tuple(part) if isinstance(part, list) else part) for part in batch)  # as loaders collate
        check_rows(x, y, "; a Dataset needs a DataLoader around it")
        if count_rows(x):
            yield sent((x, y), device)


def arranged(model: Any, data: Data) -> Iterator[Batch]:
    """The batches, where the model is and in the form that suits it."""
    arrange = None
    for x, y in batches(data, device_for(model)):
        arrange = arrange or best_form(model, x)
        yield arrange(x), y


class Feed:
    """A step's `inputs`, and how it `load`s a batch from them.

    For data in the device's memory they are only the rows' numbers, so that batching is a part of a replayed step.
    """

    def __init__(self, data: Any, device: torch.device) -> None:
        self.data, self.device = data, device
        self.is_drawn = has_stock(data, Batches, "__iter__")
        is_stock = self.is_drawn and has_stock(data, Batches, "draw", "take")
        self.is_resident = is_stock and all(part.device == device for part in leaves((data.x, data.y)))
        self._sources = self._sources_now()

    def inputs(self, count: int, least: int) -> Iterator[tuple[Tensors, ...]]:
        """One pass of about `count` steps. A last batch of under `least` rows joins the one before it."""
        if self.is_resident:
            return _with_last_merged(zip(self.data.draw(training=True)), count, least)
        data = map(self.data.take, self.data.draw(training=True)) if self.is_drawn else self.data
        return _with_last_merged(batches(data, self.device), count, least)

    def load(self, *inputs: Tensors) -> Any:
        return self.data.take(*inputs) if self.is_resident else inputs

    def has_changed(self) -> bool:
        """Whether `load` reads other tensors, or augments otherwise, than when this was last asked."""
        before, self._sources = self._sources, self._sources_now()
        return not all(map(operator.is_, before, self._sources))

    def _sources_now(self) -> tuple[Any, ...]:
        return (*leaves((self.data.x, self.data.y)), self.data.augment) if self.is_resident else ()


def _with_last_merged(stream: Iterator[Any], count: int, least: int) -> Iterator[tuple[Tensors, ...]]:
    """A batchnorm needs two rows."""
    for number, batch in enumerate(stream, 1):
        if number == count - 1:
            batch = mapped(Tensor.clone, batch)  # a loader may fill the same tensors again
            if last := next(stream, None):
                if count_rows(last) < least <= count_rows(batch) and _row_shapes(last) == _row_shapes(batch):
                    last = mapped(lambda *parts: torch.cat(parts), batch, last)
                else:
                    yield batch
                batch = last
        yield batch


def _row_shapes(batch: Tensors) -> Any:
    return mapped(lambda part: part.shape[1:], batch)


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

    def __iter__(self) -> Iterator[Batch]:
        seen = 0
        for batch in batches(self.data, None):
            if self.rows is not None and seen >= self.rows:
                self.capped = True
                return
            yield batch
            seen += count_rows(batch)
