"""Times `packed(x)` on a GPU against the same network in float16, compiled and replayed as a CUDA graph."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from tabulate import tabulate
from torch.nn import functional

import qnets
from qnets import models
from qnets.graph import Activation, Affine, Conv, Dense, Join, Pool, Reshape, Threshold
from qnets.timing import take_turns

CASES = {  # builder, whether it takes 8-bit pixels, and for each batch size the lead that is aimed for
    "binarynet": (models.binarynet, True, {1: 1.5, 64: 1.5, 1024: 2.0}),
    "resnet": (models.resnet, False, {1024: 1.5}),
}
FIRST_CALL = """
import sys, time, torch, qnets
packed, x = qnets.load(sys.argv[1]), torch.load(sys.argv[2])
start = time.perf_counter()
packed(x).cpu()
print(time.perf_counter() - start)
"""


def in_torch(graph, device, dtype=torch.float16):
    """The graph on channels-last tensors, with its thresholds as comparisons."""

    def tensor(array, ndim=0):
        values = torch.tensor(array, device=device, dtype=dtype)
        if values.ndim == 4:
            return values.contiguous(memory_format=torch.channels_last)
        return values.view(-1, *[1] * (ndim - 1)) if ndim else values

    def layer(node, ndim):
        match node:
            case Conv(pad_value=0):
                weight, window = tensor(node.weight_values), node.window
                return lambda x: functional.conv2d(x, weight, None, window.stride, window.before)
            case Dense():
                weight = tensor(node.weight_values)
                return lambda x: functional.linear(x, weight)
            case Threshold(levels=(-1, 1)) if not node.falling.any():
                thresholds = tensor(node.thresholds, ndim)
                return lambda x: torch.where(x >= thresholds, 1, -1).to(dtype)
            case Affine():
                scale, shift = tensor(node.scale, ndim), tensor(node.shift, ndim)
                return lambda x: x * scale + shift
            case Activation(kind="prelu"):
                slopes = tensor(node.parameters[0])
                return lambda x: functional.prelu(x, slopes)
            case Activation(kind="divide"):
                divisors = tensor(node.parameters, ndim)
                return lambda x: x / divisors
            case Pool(kind="max"):
                kernel, stride = node.window.kernel, node.window.stride
                return lambda x: functional.max_pool2d(x, kernel, stride)
            case Reshape():
                return lambda x: x.flatten(1)
            case Join():
                return torch.add if node.kind == "add" else lambda *parts: torch.cat(parts, 1)
        raise NotImplementedError(node)

    layers = [(layer(node, len(y.shape)), node.inputs) for node, y in zip(graph.nodes, graph.values[1:], strict=True)]

    def forward(x):
        values = [x.to(dtype, memory_format=torch.channels_last)]
        for function, inputs in layers:
            values.append(function(*[values[index] for index in inputs]))
        return values[-1]

    return forward


def replayed(function, x):
    """Like `packed(x)`, a call copies its batch in and its result out."""
    static, stream, graph = x.clone(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            function(static)
    with torch.cuda.graph(graph, stream=stream):
        y = function(static)

    def call(function=function):  # keeps alive the weights that the graph reads
        static.copy_(x)
        graph.replay()
        return y.clone()

    return call


def first_calls(packed, x):
    """Seconds in a new process, with Triton's cache empty and then full."""
    with tempfile.TemporaryDirectory() as folder:
        paths = Path(folder, "net.qnet"), Path(folder, "x.pt")
        packed.save(paths[0])
        torch.save(x, paths[1])
        command, settings = [sys.executable, "-c", FIRST_CALL, *paths], os.environ | {"TRITON_CACHE_DIR": folder}
        return [float(subprocess.check_output(command, env=settings)) for _ in ("cold", "warm")]


def measure(case, batch, rounds):
    build, takes_pixels, targets = CASES[case]
    torch.manual_seed(0)
    torch.compiler.reset()
    x = torch.randint(256, (batch, 3, 32, 32), dtype=torch.uint8, device="cuda")
    x = x if takes_pixels else x / 255
    packed = qnets.freeze(build(), x)
    agree = (packed(x).argmax(1).cpu() == packed(x.cpu()).argmax(1)).float().mean().item()
    rival = replayed(torch.compile(in_torch(packed.graph, x.device), dynamic=False, fullgraph=True), x)
    times = take_turns({"qnets": lambda: packed(x), "float16": rival}, rounds, 0.1, torch.cuda.synchronize)
    lead = statistics.median(np.divide(times["float16"], times["qnets"]))
    microseconds = [1e6 * statistics.median(own) for own in times.values()]
    return case, batch, *microseconds, lead, targets[batch], agree, *first_calls(packed, x)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "This benchmark needs a CUDA device.\n")
    torch.backends.cudnn.benchmark = True
    rows = [measure(case, batch, args.rounds) for case in args.cases for batch in CASES[case][2]]
    print(torch.cuda.get_device_name())
    headers = ["case", "batch", "qnets, µs", "float16, µs", "lead", "target", "as on the CPU", "cold, s", "warm, s"]
    print(tabulate(rows, headers, floatfmt=".4g"))
