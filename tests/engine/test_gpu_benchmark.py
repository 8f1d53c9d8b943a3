import runpy
from pathlib import Path

import gpu_cases
import pytest
import torch

import qnets

BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "benchmarks" / "inference_gpu.py"))


@pytest.mark.parametrize("case", BENCHMARK["CASES"])
def test_the_rival_computes_the_same_network(case):
    build, takes_pixels, _ = BENCHMARK["CASES"][case]
    x = gpu_cases.pixels(1, 3, 32, 32)
    x = x if takes_pixels else x / 255
    packed = qnets.freeze(build(), x)
    rival = BENCHMARK["in_torch"](packed.graph, x.device, torch.float32)
    torch.testing.assert_close(rival(x), packed(x), rtol=1e-3, atol=1e-3)
