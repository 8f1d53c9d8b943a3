"""A stand-in for `torch.cuda` on the CPU. Like a CUDA graph, its graph repeats operations on the same memory."""

import threading
import time
from contextlib import contextmanager, nullcontext

import torch

from qnets.precision import full_float32
from qnets.torch_internals import TorchDispatchMode


class OnFakeGpu(torch.Tensor):
    """A CPU tensor that a packed model takes for a CUDA one."""

    is_cuda = True


class Stream:
    """`seen` holds the replays that are sure to end before whatever is queued next."""

    def __init__(self, priority=0):
        self.seen = set()

    def wait_event(self, event):
        self.seen |= event.seen

    wait_stream = wait_event


class Event:
    seen = frozenset()

    def record(self, stream):
        self.seen = frozenset(stream.seen)

    def synchronize(self):
        pass


class Graph(TorchDispatchMode):
    def __init__(self, cuda):
        super().__init__()
        self.cuda, self.operations, self.own_pool = cuda, [], None

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert torch.Tag.data_dependent_output not in function.tags, f"{function} would wait for the device"
        result = function(*args, **kwargs or {})
        if not function.is_view:
            self.operations.append((function, args, kwargs or {}, result))
        return result

    def pool(self):
        return self.own_pool

    def replay(self):
        stream = self.cuda.current_stream()
        assert len(stream.seen) == self.cuda.replays, "an earlier replay may still be running"
        self.cuda.replays += 1
        stream.seen.add(self.cuda.replays)
        with torch.autocast("cpu", enabled=False), full_float32():  # the caller's modes do not reach into a graph
            for function, args, kwargs, result in self.operations:
                result.copy_(function(*args, **kwargs))
                time.sleep(0)  # lets another thread in


class FakeCuda:
    Stream, Event = Stream, Event

    def __init__(self):
        self.default_stream, self.local = Stream(), threading.local()
        self.graphs, self.replays = [], 0

    def CUDAGraph(self):
        self.graphs.append(Graph(self))
        return self.graphs[-1]

    def device(self, device):
        return nullcontext()

    def current_stream(self):
        return getattr(self.local, "stream", self.default_stream)

    def is_current_stream_capturing(self):
        return getattr(self.local, "is_capturing", False)

    def synchronize(self):
        pass

    @contextmanager
    def stream(self, stream):
        earlier, self.local.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self.local.stream = earlier

    @contextmanager
    def graph(self, graph, pool=None, stream=None, capture_error_mode="global"):
        graph.own_pool, self.local.is_capturing = pool or object(), True
        try:
            with graph:
                yield
        finally:
            self.local.is_capturing = False
