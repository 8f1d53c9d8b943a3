"""Data sets held as tensors, and batched by slicing."""

import copy
import math
from collections.abc import Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from qnets.checks import class_names, whole_number
from qnets.data.augment import Augment
from qnets.tensors import as_input, as_tensor


class Batches:
    """(x, y) batches from arrays or tensors in memory. It can be iterated again and again.

    Args:
        x: Inputs (N, ...), served as float32. Images of dtype uint8 are kept as bytes and served in [0, 1].
        y: Labels: indices (N,) or one-hot rows (N, classes).
        batch_size: Rows in a batch; the last may have fewer.
        shuffle: Whether each pass draws a new order from torch's random generator.
        classes: The class names, by label.
    """

    def __init__(
        self, x: Any, y: Any, batch_size: int = 256, *, shuffle: bool = False, classes: Sequence[str] | None = None
    ) -> None:
        x, y = as_tensor(x).detach(), as_tensor(y).detach()
        if not x.ndim or not y.ndim or len(x) != len(y):
            raise ValueError(f"expected one label for each row, got shapes {tuple(x.shape)} and {tuple(y.shape)}")
        if x.dtype == torch.uint8 and x.ndim <= 2:
            raise TypeError("flat uint8 rows may or may not be pixels; pass x / 255 if they are, and floats if not")
        self.x, self.y = x if x.dtype == torch.uint8 else x.float(), y
        self.batch_size, self.shuffle = whole_number("batch_size", batch_size), shuffle
        self.classes = None if classes is None else list(class_names(classes))
        self.augment: Augment | None = None
        self.epoch = 0

    @property
    def rows(self) -> int:
        """The number of examples."""
        return len(self.x)

    def __len__(self) -> int:
        return math.ceil(self.rows / self.batch_size)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        return map(self.take, self.draw())

    def draw(self) -> tuple[Tensor, ...]:
        """Begins a pass. For each batch it gives (rows, 2): their indices, and numbers that are odd for a flip."""
        epoch, self.epoch = self.epoch, self.epoch + 1
        order = (torch.randperm if self.shuffle else torch.arange)(self.rows, device="cpu")
        return torch.stack([order, order + epoch], 1).to(self.x.device).split(self.batch_size)[: len(self)]

    def take(self, drawn: Tensor) -> tuple[Tensor, Tensor]:
        """One of `draw`'s batches. It stays on the device, so it can be part of a replayed step."""
        rows, turns = drawn.unbind(1)
        x, y = self.x.index_select(0, rows), self.y.index_select(0, rows)
        if self.augment:
            x, y = self.augment(x, y, turns)
        return as_input(x), y

    def set_epoch(self, epoch: int) -> None:
        """Numbers the next pass, on which the alternating flips depend."""
        self.epoch = epoch

    def augmented(self, *, flip: bool = True, shift: int = 2) -> Self:
        """The same images, mirrored left to right in every other pass and moved by up to `shift` pixels.

        Labels that are masks, (N, H, W) or (N, C, H, W), move with them.
        """
        if self.x.ndim != 4 or not 0 <= shift < min(self.x.shape[2:]):
            raise ValueError(f"expected images (N, C, H, W) larger than {shift=}, got {tuple(self.x.shape)}")
        if self.y.ndim > 2 and self.y.shape[-2:] != self.x.shape[2:]:
            raise ValueError(f"labels {tuple(self.y.shape)} cannot move with images {tuple(self.x.shape)}, as masks do")
        return self._with(augment=Augment(flip, shift))

    def split(self, share: float = 0.2, *, seed: int = 0) -> tuple[Self, Self]:
        """(train, validation): a seeded random `share` of the rows is held out, unshuffled and unaugmented."""
        held = round(share * self.rows)
        if not 0 < held < self.rows:
            raise ValueError(f"a share of {share} of {self.rows} rows leaves one side empty")
        order = fixed_order(self.rows, seed)
        return self._rows(order[held:]), self._rows(order[:held]).sample()

    def sample(self, rows: int | None = None) -> Self:
        """At most `rows` rows in a fixed random order, or else all as they stand. It is unaugmented."""
        plain = self._with(shuffle=False, augment=None)
        if rows is None:
            return plain
        return plain._rows(fixed_order(self.rows)[: whole_number("rows", rows)])

    def to(self, device: torch.device | str) -> Self:
        """The same data, held on a device."""
        return self._with(x=self.x.to(device), y=self.y.to(device))

    def _rows(self, rows: Tensor) -> Self:
        return self._with(x=self.x[rows], y=self.y[rows])

    def _with(self, **changes: Any) -> Self:
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed

    def __repr__(self) -> str:
        return f"Batches({self.rows} rows of {tuple(self.x.shape[1:])}, batch_size={self.batch_size})"


def fixed_order(rows: int, seed: int = 0) -> Tensor:
    """A random order that depends on the seed alone."""
    return torch.randperm(rows, generator=torch.Generator("cpu").manual_seed(seed), device="cpu")
