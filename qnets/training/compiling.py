"""Handing a model to torch.compile once a run has shown that it will repay the wait."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from qnets.tensors import Tensors, called, mapped

# Compiling takes up to 45 s and saves at least about a third of each step.
SECONDS_THAT_REPAY = 150
FIRST_TIMED, LAST_TIMED = 8, 24  # steps: those before are slowed by loading and recording


class Compiling:
    """Stands for a model in training.

    Args:
        model: The model, which is not changed.
        choice: True to compile from the first step, False never to, and None to let a CUDA run's length decide.
        agree: Gives all ranks the first one's answer.

    Attributes:
        note: What the progress bar says of it.
    """

    def __init__(self, model: nn.Module, choice: bool | None, agree: Callable[[bool], bool]) -> None:
        self.model, self.choice, self.agree = model, choice, agree
        self.note = "compiling" if choice else ""
        self._compiled: Callable[..., Any] | None = None
        self._shapes: Any = None
        self._steps, self._started = 0, 0.0

    def consider(self, device: torch.device, steps_left: int) -> bool:
        """Call it before each step. It tells whether the model is to be compiled from this step on."""
        self._steps += 1
        if self.choice is not None or not gains_from_compiling(device) or self._steps not in (FIRST_TIMED, LAST_TIMED):
            return False
        torch.get_device_module(device).synchronize(device)
        if self._steps == FIRST_TIMED:
            self._started = time.perf_counter()
            return False
        seconds_left = (time.perf_counter() - self._started) / (LAST_TIMED - FIRST_TIMED) * steps_left
        self.choice = self.agree(seconds_left > SECONDS_THAT_REPAY)
        self.note = "compiling" if self.choice else ""
        return self.choice

    def __call__(self, x: Tensors, has_hooks: bool) -> Any:
        """Compiled code would miss a hook that is added later, and another shape is not worth a second wait."""
        shapes = mapped(Tensor.size, x)
        self._shapes = self._shapes or shapes
        if not self.choice or has_hooks or shapes != self._shapes:
            self.note = "not compiled, for its hooks" if self.choice and has_hooks else self.note
            return called(self.model, x)
        try:
            self._compiled = self._compiled or torch.compile(self.model, dynamic=False)
            outputs, self.note = called(self._compiled, x), "compiled"
        except Exception:  # no compiler, or code that it cannot take; a fault of the model's own shows again below
            self.choice, self.note = False, "could not compile"
            return called(self.model, x)
        return outputs


def gains_from_compiling(device: torch.device) -> bool:
    """On a CPU the layers' kernels already do most of the work, and a run does not depend on how fast it goes."""
    return device.type == "cuda"
