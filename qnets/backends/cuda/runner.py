"""Running a graph on CUDA tensors."""

import importlib.util
import math
import warnings
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor, cuda

from qnets.backends.cuda.layouts import Chip
from qnets.backends.cuda.plan import Plan
from qnets.backends.cuda.replay import Replays
from qnets.checks import PIXEL_TOLERANCE
from qnets.graph import Dense, Graph


class Runner:
    """A graph's plan on one device, and its CUDA graphs."""

    def __init__(self, graph: Graph, device: torch.device) -> None:
        self.graph = graph
        with cuda.device(device):
            self.plan = _fused_plan(graph, device) if has_kernels(device) else Plan(graph, device)
            self.replays = Replays(partial(_checked, self.plan), self.plan.most_rows, device)

    def __call__(self, x: Tensor) -> Tensor | None:
        """The outputs, or None if the model does not take such input. Only floats make it wait for the device."""
        is_bytes = self.graph.pixels and x.dtype == torch.uint8
        if x.shape[1:] != self.graph.input_shape or not (is_bytes or x.is_floating_point()):
            return None
        if not len(x):
            return x.new_empty((0, *self.graph.values[-1].shape), dtype=torch.float32)
        x, dtype = x.detach().movedim(1, -1), torch.uint8 if is_bytes else torch.float32
        with cuda.device(x.device):
            if cuda.is_current_stream_capturing():
                return torch.cat([self._in_callers_graph(piece.to(dtype)) for piece in x.split(self.plan.most_rows)])
            y, *is_valid = self.replays(x, dtype)
        return None if is_valid and not is_valid[0].cpu().all() else y

    def _in_callers_graph(self, x: Tensor) -> Tensor:
        """A replay cannot raise, so a row that would be refused gives NaN."""
        y, *is_valid = _checked(self.plan, x)
        return y.where(is_valid[0].view(-1, *[1] * (y.ndim - 1)), math.nan) if is_valid else y


def _checked(plan: Plan, x: Tensor) -> list[Tensor]:
    """The outputs and, for floats, whether each row is one that the model takes."""
    if x.dtype == torch.uint8:
        return [plan(x)]
    if plan.graph.pixels:
        scaled = x * 255
        pixels = scaled.round().clamp(0, 255)
        x, is_valid = pixels.to(torch.uint8), (pixels - scaled).abs() < PIXEL_TOLERANCE
    else:
        is_valid = x.abs() != math.inf if plan.graph.missing else x.abs() < math.inf
    return [plan(x), is_valid.flatten(1).all(1)]


def _fused_plan(graph: Graph, device: torch.device) -> Plan:
    from qnets.backends.cuda.fused import FusedPlan  # here, since it needs Triton

    card = cuda.get_device_properties(device)
    return FusedPlan(graph, device, Chip(card.multi_processor_count, 10 * card.major + card.minor))


@cache
def has_kernels(device: torch.device) -> bool:
    """Whether Triton runs an int8 product there. It needs a C compiler, and a release that knows the card."""
    if torch.version.hip or not importlib.util.find_spec("triton") or cuda.get_device_capability(device) < (8, 0):
        return False
    total = Dense(inputs=(0,), weight=np.ones((1, 64), np.uint8), levels=(-1.0, 1.0))
    try:
        _fused_plan(Graph((64,), (total,), pixels=True), device)(torch.ones(1, 64, dtype=torch.uint8, device=device))
    except cuda.OutOfMemoryError:
        raise
    except Exception as error:
        warnings.warn(f"packed models run through torch on {device}, since Triton failed: {error!r}", stacklevel=2)
        return False
    return True
