"""The instruction set that the kernels are built for, and the register tiles that suit it."""

import os
from dataclasses import dataclass

from numba.core import codegen, config


@dataclass(frozen=True)
class Target:
    name: str
    vector_bytes: int
    counter: str  # how mismatches are counted: popcount of "pairs" of words or of "bytes", or by "table"
    bit_tile: tuple[int, int]  # rows × vectors
    float_tile: tuple[int, int]  # rows × groups of 16 floats


TARGETS = {
    "avx512": Target("avx512", 64, "pairs", (4, 4), (8, 2)),
    "avx2": Target("avx2", 32, "table", (4, 2), (6, 1)),
    "neon": Target("neon", 16, "bytes", (4, 4), (4, 1)),
    "portable": Target("portable", 16, "bytes", (2, 4), (2, 1)),
}


FEATURES = (codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")


def _detect() -> Target:
    needs = {"avx512": "+avx512vpopcntdq", "avx2": "+avx2", "neon": "+neon"}
    best = next((name for name, feature in needs.items() if feature in FEATURES), "portable")
    # All but AVX2's can be built from generic vectors, so tests can run their logic on any processor.
    allowed = [name for name in TARGETS if name != "avx2" or "+avx2" in FEATURES]
    name = os.environ.get("QNETS_KERNELS") or best
    if name not in allowed:
        raise ValueError(f"QNETS_KERNELS is {name!r}; on this processor it can be one of {allowed}")
    return TARGETS[name]


TARGET = _detect()
