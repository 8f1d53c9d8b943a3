"""Arrays through a packed model on a GPU, for the `--device` of the `qnets` command."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from qnets.engine import PackedModel


class OnGpu(PackedModel):
    """The same model, which sends each array to a CUDA device and brings the outputs back."""

    def __init__(self, packed: PackedModel, device: str) -> None:
        super().__init__(packed.graph)
        self.packed, self.device = packed, torch.device(device)
        if (self.device.index or 0) >= (count := torch.cuda.device_count()):
            raise ValueError(f"cannot run on {device}: torch finds {count} CUDA devices here")
        self.name = torch.cuda.get_device_name(self.device)

    def __call__(self, x: Any) -> np.ndarray:
        return self.packed(self.send(x)).numpy(force=True)

    def send(self, x: np.ndarray) -> Tensor:
        return torch.tensor(np.ascontiguousarray(x), device=self.device)

    def wait(self) -> None:
        torch.cuda.synchronize(self.device)
