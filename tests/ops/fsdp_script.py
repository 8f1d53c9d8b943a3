"""Run by test_torch_tools.py, once for each of two ranks, which have the same batches."""

import copy
import sys

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from qnets import QuantConv, QuantDense, Scaled, Sign

torch.distributed.init_process_group("gloo", f"file://{sys.argv[1]}", world_size=2, rank=int(sys.argv[2]))
torch.manual_seed(0)
last = QuantDense(256, 10, weight_quantizer=Scaled(Sign()), output_quantizer=None, weight_lims=(-0.125, 0.125))
alone = nn.Sequential(Sign(), QuantConv(16, 16, 3, pool=2), nn.Flatten(), last)
sharded, mesh = copy.deepcopy(alone), init_device_mesh("cpu", (2,))
for part in (sharded[1], sharded[3], sharded):
    fully_shard(part, mesh=mesh)

batches = torch.randn(2, 32, 16, 10, 10)
for model in (alone, sharded):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x in batches:
        optimizer.zero_grad()
        model(x).sin().sum().backward()
        optimizer.step()
for ours, theirs in zip(sharded.parameters(), alone.parameters(), strict=True):
    torch.testing.assert_close(ours.full_tensor(), theirs, rtol=1e-3, atol=1e-3)
assert sharded[3].weight.full_tensor().abs().max() == 0.125
torch.distributed.destroy_process_group()
