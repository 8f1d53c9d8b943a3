"""What stands for a model's tensors while it is frozen."""

from dataclasses import dataclass, field

from torch import Tensor

from qnets.freezing.stages import Stage


@dataclass(eq=False)
class Memory:
    """What a tensor shares with its views. `writes` has what each operation in place left there.

    An entry is a layer's name where that layer left something that has no frozen form.
    """

    writes: list["Signal | str"] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Signal:
    """A tensor of the model: a value of the graph, then stages that are not yet nodes, then perhaps a new shape.

    `example` is the tensor itself, as the model computed it for the example.
    """

    value: int
    example: Tensor
    stages: tuple[Stage, ...] = ()
    memory: Memory = field(default_factory=Memory)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.example.shape[1:])
