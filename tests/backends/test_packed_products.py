"""Packed weights times int8 and floats, against NumPy in float64."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from qnets.backends.cpu.kernels.packed_tiles import block_sums
from qnets.backends.cpu.launch import run_kernel
from qnets.backends.cpu.packed_products import multiply, pack_codes

SIZES = [(1, 1, 1), (1, 70, 577), (7, 16, 32), (13, 131, 95), (107, 200, 333), (0, 5, 9), (3, 0, 9), (3, 5, 0)]
each_width = pytest.mark.parametrize("bits", [1, 2, 4])


def random_codes(out, inputs, bits):
    return np.random.default_rng(inputs).integers(0, 2**bits, (out, inputs), np.uint8)


@each_width
def test_the_layout_is_the_documented_one(bits):
    codes = random_codes(37, 71, bits)
    packed = pack_codes(codes, bits)
    out, column = np.indices(codes.shape)
    step, within = np.divmod(column, 32 // bits)
    assert packed.shape == (3, step.max() + 1, 64)
    assert np.array_equal(packed[out // 16, step, out % 16 * 4 + within % 4] >> within // 4 * bits & 2**bits - 1, codes)


@each_width
@pytest.mark.parametrize("dtype", [np.int8, np.float32])
@pytest.mark.parametrize(("low", "step"), [(-1, 1), (-15, 2), (-0.75, 0.5)])
def test_packed_sums_of_whole_numbers_are_exact(bits, dtype, low, step):
    for rows, out, inputs in SIZES:
        codes, x = random_codes(out, inputs, bits), np.random.randint(-128, 128, (rows, inputs)).astype(dtype)
        found = multiply(x, pack_codes(codes, bits), out, bits, low, step)
        assert found.dtype == np.float32
        assert np.array_equal(found, x @ (low + step * codes.T.astype(float)))


@each_width
@pytest.mark.parametrize("rows", [1, 9])
def test_the_largest_packed_sums_do_not_overflow(bits, rows):
    codes, x = np.full((20, 70_001), 2**bits - 1, np.uint8), np.full((rows, 70_001), -128, np.int8)
    assert (multiply(x, pack_codes(codes, bits), 20, bits, 0, 1) == np.float32(-128 * 70_001 * (2**bits - 1))).all()


@pytest.mark.parametrize("absmax", [0, 7, 127])
@pytest.mark.parametrize("step", [1, 0.5])
def test_packed_sums_of_floats_are_rounded_scaled_and_shifted(absmax, step):
    codes, (scale, bias) = random_codes(75, 301, 2), np.random.randn(2, 75).astype(np.float32)
    x = np.random.randn(59, 301).astype(np.float32)
    x[0] = np.random.randint(-absmax, absmax + 1, 301).clip(max=absmax - 1) + 0.5  # ties, in units of 1
    x[0, 0], x[1], x[2, -1] = absmax, 0, np.nan
    rounded = x.astype(float)
    if absmax:
        unit = np.abs(x).max(1, keepdims=True).clip(1e-30) / np.float32(absmax)
        rounded = np.rint(x / unit).astype(float) * unit
    found = multiply(x, pack_codes(codes, 2), 75, 2, -1, step, absmax=absmax, scale=scale, bias=bias)
    np.testing.assert_allclose(found, rounded @ (step * codes.T.astype(float) - 1) * scale + bias, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("rows", [1, 150])
def test_threads_share_rows_and_channels(rows):
    packed, x = pack_codes(random_codes(1500, 1100, 2), 2), np.random.randn(rows, 1100)
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    found = multiply(x, packed, 1500, 2, -1, 1, run_kernel, absmax=127)
    torch.set_num_threads(before)
    assert np.array_equal(found, multiply(x, packed, 1500, 2, -1, 1, absmax=127))


def test_arrays_of_the_wrong_size_are_refused():
    packed, x = pack_codes(random_codes(16, 32, 2), 2), np.ones((1, 32), np.int8)
    with pytest.raises(ValueError, match="is not 17 × 32 packed codes"):
        multiply(x, packed, 17, 2, -1, 1)
    with pytest.raises(ValueError, match=r"a bias of shape \(16,\)"):
        multiply(x, packed, 16, 2, -1, 1, bias=np.ones(15, np.float32))


def test_a_new_process_finds_the_tiles_in_the_cache():
    block_sums(2, True)
    code = "from qnets.backends.cpu.kernels import jit, packed_tiles; packed_tiles.block_sums(2, True)"
    subprocess.run([sys.executable, "-c", code + "; assert jit._ENTRY_POINTS[0].stats.cache_hits"], check=True)
