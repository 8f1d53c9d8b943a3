"""The Triton kernels with no GPU. With QNETS_TEST_GPUS=all, every kernel and tile is compiled for each architecture."""

import os
import subprocess
import sys
from pathlib import Path

import gpu_cases
import pytest
import torch

import qnets

pytest.importorskip("triton")

from qnets.backends.cuda.fused import FusedPlan
from qnets.backends.cuda.launches import Launch
from qnets.backends.cuda.layouts import Chip

EXTENT = os.environ.get("QNETS_TEST_GPUS", "sample")


def script(*arguments, interpret):
    command = [sys.executable, Path(__file__).with_name("triton_script.py"), *arguments]
    subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": str(int(interpret))}, check=True)


def test_interpreted_kernels_match_the_reference():
    script("interpret", os.environ.get("QNETS_TEST_SEEDS", "3"), interpret=True)


@pytest.mark.parametrize("architecture", ["80", "89", "90", "100"] if EXTENT == "all" else ["90"])
def test_kernels_compile_to_matrix_instructions_within_shared_memory(architecture):
    script("compile", architecture, EXTENT, interpret=False)


def steps_of(model, x):
    return FusedPlan(qnets.freeze(model, x).graph, x.device, Chip(132, 90)).steps


def test_each_binary_block_is_one_kernel_that_writes_the_next_ones_signs():
    steps = steps_of(qnets.models.resnet(widths=(32,), depth=3), torch.rand(2, 3, 8, 8))
    blocks = [step for step in steps if isinstance(step.function, Launch) and step.reads[0][1] == "codes"]
    assert [[form for _, form in step.writes] for step in blocks] == [["floats", "codes"]] * 2 + [["floats"]]
    assert all(block.function.write.affine and len(block.reads) == 2 for block in blocks)


def test_binarynet_on_pixels_is_one_int8_kernel_a_layer():
    conversion, *layers = steps_of(qnets.models.binarynet(width=8), gpu_cases.pixels(2, 3, 32, 32))
    assert conversion.writes == [(0, "codes")]
    assert [step.function.weights.dtype for step in layers] == [torch.int8] * 9
