"""Replaying a function of a batch as CUDA graphs, for any batch size, thread and stream."""

import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, cuda

Function = Callable[[Tensor], list[Tensor]]
_capturing = threading.Lock()  # torch allows one capture at a time in a process
_lanes: dict[torch.device, "Lane"] = {}


def graph_sizes(most: int) -> list[int]:
    """1, 2, 3, 4, 6, 8, 12, …: few graphs serve all batches, and under a third of a graph's rows are spare."""
    return sorted({size << shift for size in (1, 3) for shift in range(most.bit_length()) if size << shift <= most})


class Lane:
    """The order in which a device's graphs replay. They go one at a time, since they share their working memory."""

    def __init__(self) -> None:
        self.capture_stream = cuda.Stream(priority=-1)  # torch hands out few streams, and users seldom take these
        self.finished = cuda.Event()
        self._lock, self._last_stream = threading.Lock(), self.capture_stream

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Work that is queued in this block starts after that of all earlier turns, whatever their streams."""
        stream = cuda.current_stream()
        with self._lock:
            if stream != self._last_stream:
                stream.wait_event(self.finished)
                self._last_stream = stream
            try:
                yield
            finally:
                self.finished.record(stream)


class Captured(NamedTuple):
    graph: Any
    x: Tensor
    results: list[Tensor]


class Replays:
    """A function in which each row of each result depends on that row of the batch alone.

    Make and call it with its device as the current one.
    """

    def __init__(self, function: Function, most_rows: int, device: torch.device) -> None:
        self.function, self.sizes = function, graph_sizes(most_rows)
        self.lane = _lanes.get(device) or _lanes.setdefault(device, Lane())
        self.captured: dict[tuple[int, torch.dtype], Captured] = {}
        # Freed memory goes back to the stream that allocated it, which knows nothing of a replay on another.
        weakref.finalize(self, self.lane.finished.synchronize).atexit = False

    def __call__(self, x: Tensor, dtype: torch.dtype) -> list[Tensor]:
        """The results for `x` as `dtype`, in new tensors."""
        if len(x) > self.sizes[-1]:
            pieces = [self(piece, dtype) for piece in x.split(self.sizes[-1])]
            return [torch.cat(parts) for parts in zip(*pieces, strict=True)]
        rows = len(x)
        key = next(size for size in self.sizes if size >= rows), dtype
        with self.lane.turn():
            if key not in self.captured:
                self.captured[key] = self._capture((key[0], *x.shape[1:]), dtype, x.device)
            captured = self.captured[key]
            captured.x[:rows].copy_(x)
            captured.graph.replay()
            return [result[:rows].clone() for result in captured.results]

    @torch.inference_mode(False)  # or later calls outside that mode could not write to the graph's input
    def _capture(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Captured:
        x, stream = torch.zeros(shape, dtype=dtype, device=device), self.lane.capture_stream
        stream.wait_stream(cuda.current_stream())
        with cuda.stream(stream):
            self.function(x)  # compiles the kernels and sets up cuBLAS, which a capture may not do
        graph, pool = cuda.CUDAGraph(), next((earlier.graph.pool() for earlier in self.captured.values()), None)
        with capturing(graph, pool, stream):
            results = self.function(x)
        return Captured(graph, x, results)


@contextmanager
def capturing(graph: Any, pool: Any, stream: Any) -> Iterator[None]:
    """Other threads stay free to pin memory. Garbage waits, since destroying some other graph would end the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        with _capturing, cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            yield
    finally:
        if was_enabled:
            gc.enable()
