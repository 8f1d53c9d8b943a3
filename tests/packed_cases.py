"""Products with packed weights, for every back end, against sums in float64."""

import itertools
from typing import NamedTuple

import torch

from qnets import AbsMax
from qnets.ops.packed import coding_of, pack_codes

LEVELS = {1: (-1, 1), 2: (-1, 0, 1), 4: tuple(range(-15, 16, 2))}


class Case(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    bits: int
    absmax: int
    dtype: torch.dtype = torch.float32
    is_affine: bool = True


KINDS = list(itertools.product(LEVELS, (0, 127)))
CASES = [
    *(Case(rows, 37, 150, bits, absmax) for rows in (1, 19) for bits, absmax in KINDS),
    *(Case(1, 20, 4500, 2, absmax, is_affine=False) for absmax in (0, 127)),
    Case(2, 1, 1, 2, 7),
    Case(130, 40, 300, 1, 127),
    Case(3, 40, 1100, 2, 127, torch.float16),
    *(Case(130, 135, 300, 2, absmax, torch.float16, is_affine=False) for absmax in (0, 127)),
    *(Case(rows, 64, 256, 2, absmax, torch.bfloat16) for rows in (1, 5) for absmax in (0, 127)),
]


def to_compile(everything):
    if not everything:
        return [Case(rows, 64, 4096, 2, 127, torch.bfloat16) for rows in (1, 16)]
    types = (torch.float32, torch.bfloat16)
    return [Case(rows, 64, 4096, *kind, dtype) for rows in (1, 16, 256) for kind in KINDS for dtype in types] + CASES


def arguments(case, device):
    """Those of `multiply`, and the weights."""
    generator, levels = torch.Generator().manual_seed(case.inputs), LEVELS[case.bits]
    codes = torch.randint(len(levels), (case.outputs, case.inputs), generator=generator, dtype=torch.uint8)
    x = torch.randn(case.inputs, case.rows, generator=generator).T.to(device, case.dtype)
    if case.rows > 10:
        x[3], x[7, -1] = 0, torch.nan
    affine = torch.rand(2, case.outputs, generator=generator).to(device) if case.is_affine else (None, None)
    packed, coding = pack_codes(codes.to(device), case.bits), coding_of(case.outputs, case.inputs, levels)
    return (x, packed, coding, case.absmax, *affine), torch.tensor(levels, dtype=torch.float64)[codes.long()]


def check(multiply, case, device):
    given, weights = arguments(case, device)
    x, *_, scale, bias = given
    rows = AbsMax(case.absmax.bit_length() + 1)(x.float()) if case.absmax else x
    expected = rows.cpu().double() @ weights.T
    expected = expected * scale.cpu() + bias.cpu() if case.is_affine else expected
    y, noise = multiply(*given), 1e-6 * float(expected.nan_to_num().abs().max()) + 1e-5
    assert y.dtype == case.dtype
    tolerance = torch.finfo(case.dtype).eps
    torch.testing.assert_close(y.cpu().double(), expected, rtol=tolerance, atol=noise, equal_nan=True)
