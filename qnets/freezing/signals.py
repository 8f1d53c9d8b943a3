"""What stands for a model's tensors while it is frozen."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qnets.freezing.stages import Stage


@dataclass(eq=False)
class Memory:
    """What a tensor shares with its views. `writes` has what each operation in place left there.

    An entry is a layer's name where that layer left something that has no frozen form.
    """

    writes: list["Signal | str"] = field(default_factory=list)
    updated: dict["Signal", "Signal"] = field(default_factory=dict)  # the latest known state of each older signal


class Place(NamedTuple):
    """Where a tensor lies in a memory of `size` elements."""

    size: int
    stride: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Place":
        return cls(tensor.untyped_storage().nbytes() // tensor.itemsize, tensor.stride(), int(tensor.storage_offset()))


@dataclass(frozen=True, eq=False)
class Signal:
    """A tensor of the model: a value of the graph, then stages that are not yet nodes, then perhaps a new shape.

    `example` is the tensor itself, as the model computed it for the example. It has the first `seen` of its memory's
    writes. With no `view` it is all of that memory, in order.
    """

    value: int
    example: Tensor
    stages: tuple[Stage, ...] = ()
    memory: Memory = field(default_factory=Memory)
    view: Place | None = None
    seen: int = 0

    @property
    def place(self) -> Place:
        return self.view or Place.of(torch.empty(self.example.shape, device="meta"))

    def addresses(self) -> np.ndarray:
        """Where each element of the first row lies in the memory."""
        size, stride, offset = self.place
        return torch.arange(size).as_strided(self.shape, stride[1:], offset).numpy()

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.example.shape[1:])
