"""Replaying a step, as a CUDA graph or from the CPU's tape, where the Python around each kernel costs more than it.

One step is recorded, with the memory that it used, and later steps only make its calls again. They give the same
numbers as the Python would. Whenever that is not certain, the Python runs.
"""

import gc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from qnets.backends.cpu.tape import Tape
from qnets.backends.cuda.replay import capturing
from qnets.ops.choice import backend_for
from qnets.tensors import Tensors, leaves, mapped
from qnets.training.predictable import Snapshot

MOST_TAPED = 2**20  # elements in a batch, an activation or a weight: beyond this, Python is a small share of a step
FIRST = "begin"
REPAYING = 8  # replays that make up for a recording


class _Recorded(NamedTuple):
    recording: Any
    inputs: tuple[Tensors, ...]
    result: Any

    def replay(self, inputs: tuple[Tensors, ...]) -> bool:
        mapped(Tensor.copy_, self.inputs, inputs)
        return self.recording.replay()


class Replay:
    """The stages of a step. Each step calls `begin`, and then `stage` for each later one that may be replayed.

    A replayed stage fills the tensors that it returned when it was recorded.

    Attributes:
        snapshot: That of the modules that the stages call, as of the last `begin`.
        is_allowed: Whether steps may be recorded at all.
        is_on: Whether the present step is being recorded or replayed.
    """

    def __init__(self, *modules: nn.Module) -> None:
        self.modules, self.snapshot = modules, Snapshot(*modules)
        self.is_allowed, self.is_on = True, False
        self._stages: dict[str, _Recorded] = {}
        self._patience, self._replays = 1, 0
        self.forget()

    def forget(self) -> None:
        """Drops the recordings. If they did not pay, the next ones wait for more steps that are alike."""
        if self._stages:
            self._patience = 1 if self._replays >= REPAYING else 2 * self._patience
        self._stages, self._replays, self._streak = {}, 0, 0
        self._recorded_kind: Any = None
        self._last_kind: Any = None

    def begin(self, work: Callable[..., Any], *inputs: Tensors) -> Any:
        """work(*inputs), the first stage, which settles how the step runs."""
        if not self.snapshot.is_current():
            self.snapshot = Snapshot(*self.modules)
            self.forget()
        kind = mapped(lambda x: (x.shape, x.stride(), x.dtype, x.device, x.requires_grad), inputs)
        self._streak, self._last_kind = self._streak + 1 if kind == self._last_kind else 0, kind
        if kind == self._recorded_kind and self.is_allowed:
            if self._stages[FIRST].replay(inputs):
                self.is_on, self._replays = True, self._replays + 1
                return self._stages[FIRST].result
            self.forget()
        # A recording always follows a step like it, which has loaded, compiled and allocated all that it needs.
        self.is_on = self._streak >= self._patience and self._may_record(leaves(inputs))
        if self.is_on:
            self.forget()
            self._recorded_kind = kind
        return self.stage(FIRST, work, *inputs)

    def stage(self, name: str, work: Callable[..., Any], *inputs: Tensors) -> Any:
        """work(*inputs). It may also read earlier stages' results, and tensors that are only changed in place."""
        if not self.is_on:
            return work(*inputs)
        if name in self._stages:
            self._stages[name].replay(inputs)
        else:
            kept, recording = mapped(Tensor.clone, inputs), self._new_recording(name, leaves(inputs))
            self._stages[name] = _Recorded(recording, kept, recording.record(lambda: work(*kept)))
        return self._stages[name].result

    def _may_record(self, inputs: Sequence[Tensor]) -> bool:
        if not (self.is_allowed and self.snapshot.is_predictable) or any(x.requires_grad for x in inputs):
            return False
        x = inputs[0]
        return _has_room(x.device) if is_graphed(x.device) else _suits_a_tape(x, self.snapshot.tensors)

    def _new_recording(self, name: str, inputs: Sequence[Tensor]) -> Any:
        if name != FIRST:
            return self._stages[FIRST].recording.sequel()
        if is_graphed(inputs[0].device):
            return Graph()
        return Tape(undoes=[buffer for module in self.modules for buffer in module.buffers()])


def is_graphed(device: torch.device) -> bool:
    return device.type == "cuda"


def _has_room(device: torch.device) -> bool:
    """A graph keeps as much memory as an eager step has just freed, and the last batch will need that again."""
    if device.type != "cuda":
        return True
    return torch.cuda.mem_get_info(device)[0] > torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def has_living_graph(model: nn.Module) -> bool:
    """Whether someone holds an earlier output. Autograd would then wait for that one's stream, which ends a capture."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def notes(parameter: Tensor) -> Any:
        return get_gradient_edge(parameter).node.metadata

    def is_marked() -> bool:
        return any("qnets" in notes(parameter) for parameter in trained)

    for parameter in trained:  # a node that nothing else holds dies with its mark
        notes(parameter)["qnets"] = True
    if is_marked():
        gc.collect()  # it may be the garbage of an earlier run
    return is_marked()


def _suits_a_tape(x: Tensor, tensors: list[Tensor]) -> bool:
    """Whether this is a small dense network on the CPU."""
    if not backend_for(x, *tensors) or any(tensor.ndim > 2 for tensor in tensors):
        return False
    sizes = [max(len(x), min(tensor.shape)) * max(tensor.shape) for tensor in tensors if tensor.ndim == 2]
    return 0 < max(sizes, default=0) <= MOST_TAPED


class Graph:
    """A CUDA graph with a tape's methods. The current stream must not be the default one."""

    def __init__(self, pool: Any = None) -> None:
        self.graph, self.pool = torch.cuda.CUDAGraph(), pool

    def sequel(self) -> "Graph":
        """One that is always replayed after this one, and so can share its memory."""
        return Graph(self.graph.pool())

    def record(self, work: Callable[[], Any]) -> Any:
        with capturing(self.graph, self.pool, torch.cuda.current_stream()):
            result = work()
        self.replay()  # capturing computes nothing
        return result

    def replay(self) -> bool:
        self.graph.replay()
        return True
