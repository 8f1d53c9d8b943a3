"""A stand-in for CUDA graphs on the CPU, with their habits.

Capturing changes no memory and leaves its results unset. It may not read a value back. A replay repeats the same
operations on the same memory, with Python's values frozen.
"""

from contextlib import contextmanager

import torch
from torch.utils._pytree import tree_leaves

from qnets.backends.cpu.tape import Tape
from qnets.layers import plain_torch


class StandIn(Tape):
    def __init__(self):
        super().__init__()
        self.before, self.made = {}, {}

    def replay(self):
        with torch._C._AutoDispatchBelowADInplaceOrView():  # autograd does not hear of what a graph writes
            return super().replay()

    def pool(self):
        return None

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation is not torch.ops.aten._local_scalar_dense.default, "a capture read a value back"
        for storage in storages((args, kwargs)):
            if storage.data_ptr() not in self.made and storage.data_ptr() not in self.before:
                self.before[storage.data_ptr()] = storage, storage.clone()
        result = super().__torch_dispatch__(operation, types, args, kwargs)
        self.made |= {part.data_ptr(): part for part in storages(result) if part.data_ptr() not in self.before}
        return result


def storages(things):
    return [thing.untyped_storage() for thing in tree_leaves(things) if isinstance(thing, torch.Tensor)]


@contextmanager
def capturing(graph, *_, **__):
    randomness = torch.get_rng_state()
    with graph:
        yield
    torch.set_rng_state(randomness)
    for storage, values in graph.before.values():
        storage.copy_(values)
    for storage in graph.made.values():
        storage.fill_(255)


@contextmanager
def stand_in_for_cuda_graphs(monkeypatch):
    """Has `train_model` treat the CPU as it does a CUDA device, which has none of the CPU's kernels."""
    for user in ("replay", "stepping"):
        monkeypatch.setattr(f"qnets.training.{user}.is_graphed", lambda _: True)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", StandIn)
    monkeypatch.setattr(torch.cuda, "graph", capturing)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: None)
    with plain_torch():
        yield
