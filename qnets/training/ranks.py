"""Sharing a run among the processes that `torchrun` starts. With one process, all of this does nothing."""

import os
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

from qnets.data.batches import fixed_order
from qnets.tensors import Tensors, mapped


@dataclass(frozen=True)
class Ranks:
    """This process's place among `count`."""

    rank: int = 0
    count: int = 1

    @classmethod
    def join(cls, device: torch.device) -> "Ranks":
        if not dist.is_available() or not (dist.is_initialized() or int(os.environ.get("WORLD_SIZE", 1)) > 1):
            return cls()
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if not dist.is_initialized():
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        return cls(dist.get_rank(), dist.get_world_size())

    def share(self, batch: Tensors) -> Tensors:
        """This rank's rows of a batch that all ranks have."""
        return mapped(lambda rows: rows[self.rank :: self.count], batch)

    def wrap(self, model: nn.Module) -> nn.Module:
        return nn.parallel.DistributedDataParallel(model) if self.count > 1 else model

    def total(self, values: Tensor) -> Tensor:
        """The sum over ranks."""
        if self.count > 1:
            dist.all_reduce(values := values.clone())
        return values

    def first(self, value: Any) -> Any:
        """The first rank's value."""
        box = [value]
        if self.count > 1:
            dist.broadcast_object_list(box)
        return box[0]

    def align_buffers(self, model: nn.Module) -> None:
        """Gives all ranks the first one's batchnorm statistics, so that they evaluate one model."""
        for buffer in model.buffers() if self.count > 1 else ():
            dist.broadcast(buffer, 0)


ALONE = Ranks()


def shards_itself(data: Any) -> bool:
    """Whether a loader already gives each rank rows of its own."""
    return isinstance(getattr(data, "sampler", None), DistributedSampler)


def whole(data: Any) -> Any:
    """All of the rows, once each. A DistributedSampler repeats some to even the shares, which would skew metrics."""
    if not shards_itself(data):
        return data
    # Mixed, since batchnorms settle on these batches and a data set is often sorted by class.
    order = fixed_order(len(data.dataset)).tolist()
    return DataLoader(
        data.dataset, data.batch_size, sampler=order, num_workers=data.num_workers, collate_fn=data.collate_fn
    )
