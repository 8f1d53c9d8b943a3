import itertools
import subprocess
import sys
from functools import partial

import pytest
import torch

from qnets.precision import full_float32
from qnets.torch_internals import get_precision, set_precision

PARENTS = [("generic", "all"), ("cuda", "all"), ("mkldnn", "all")]
LEAVES = list(itertools.product(("cuda", "mkldnn"), ("matmul", "conv", "rnn")))
OLD_FLAGS = [torch.backends.cudnn, torch.backends.cuda.matmul]
CHANGES = [
    *(partial(setattr, flags, "allow_tf32", value) for flags in OLD_FLAGS for value in (False, True)),
    *(partial(torch.set_float32_matmul_precision, value) for value in ("highest", "high", "medium")),
    *(
        partial(set_precision, *key, value)
        for key in PARENTS + LEAVES
        for value in ("none", "ieee", "tf32", "bf16")
        if (key[0], value) != ("cuda", "bf16")
    ),
]


@pytest.fixture(autouse=True)
def reset():
    def to_defaults():
        torch.set_float32_matmul_precision("highest")
        for key in PARENTS + LEAVES:
            set_precision(*key, "none")
        torch.backends.cudnn.allow_tf32 = True

    yield to_defaults
    to_defaults()


def readings():
    found = [get_precision(*key) for key in PARENTS + LEAVES]
    for read in (torch.get_float32_matmul_precision, *(partial(getattr, flags, "allow_tf32") for flags in OLD_FLAGS)):
        try:
            found.append(read())
        except RuntimeError:
            found.append("mixed")
    return found


def behaviour():
    """The readings now and as the parents change, which tells a setting that inherits from one that is the same."""
    found = [readings()]
    for key, value in itertools.product(PARENTS, ("ieee", "tf32", "none")):
        set_precision(*key, value)
        found.append(readings())
    return found


def test_every_pair_of_settings_is_switched_off_and_comes_back(reset):
    for changes in itertools.product(CHANGES, repeat=2):
        found = []
        for enters in (False, True):
            reset()
            for change in changes:
                change()
            if enters:
                with full_float32():
                    assert {get_precision(*key) for key in LEAVES} == {"ieee"}, changes
                    assert not any(flags.allow_tf32 for flags in OLD_FLAGS)
            found.append(behaviour())
        assert found[0] == found[1], changes


def test_the_defaults_of_a_new_process_come_back_where_there_is_a_gpu():
    code = """
import torch
from qnets.precision import full_float32

def under(precision):
    torch.backends.fp32_precision = precision
    return torch.backends.cudnn.conv.fp32_precision

torch.cuda.is_available = lambda: True
before = under("ieee"), under("none")
with full_float32():
    assert torch.backends.cudnn.conv.fp32_precision == "ieee"
assert (under("ieee"), under("none")) == before

torch.cuda.is_available = lambda: False
with full_float32(), torch.backends.cudnn.flags(enabled=False):  # which reads the old flag, as some models do
    pass
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_blocks_may_overlap_as_in_two_threads_and_may_fail():
    torch.set_float32_matmul_precision("medium")
    before, first = readings(), full_float32()
    first.__enter__()
    with pytest.raises(KeyError), full_float32():
        first.__exit__(None, None, None)
        assert torch.get_float32_matmul_precision() == "highest"
        raise KeyError
    assert readings() == before
