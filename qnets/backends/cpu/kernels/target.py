"""The instruction set that the kernels are built for, and the register tiles that suit it."""

import os
import platform
from dataclasses import dataclass

from llvmlite import binding
from numba.core import codegen, config


@dataclass(frozen=True)
class Target:
    name: str
    vector_bytes: int
    counter: str  # how mismatches are counted: popcount of "pairs" of words or of "bytes", or by "table"
    bit_tile: tuple[int, int]  # rows × vectors
    float_tile: tuple[int, int]  # rows × groups of 16 floats
    byte_tile: tuple[int, int]  # rows × vectors, for packed weights times int8
    lookup_tile: tuple[int, int]  # and times floats


TARGETS = {
    "avx512": Target("avx512", 64, "pairs", (4, 4), (8, 2), (8, 2), (6, 4)),
    "avx2": Target("avx2", 32, "table", (4, 2), (6, 1), (4, 2), (4, 2)),
    "neon": Target("neon", 16, "bytes", (4, 4), (4, 1), (4, 4), (4, 4)),
    "portable": Target("portable", 16, "bytes", (2, 4), (2, 1), (4, 2), (4, 2)),
}


CPU = config.CPU_NAME or binding.get_host_cpu_name()
FEATURES = (codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")
# LLVM reports no features on Apple's chips. Every 64-bit ARM has NEON, and Apple's M series its dot product.
FEATURES += ["+neon"] if platform.machine().lower() in ("arm64", "aarch64") else []
FEATURES += ["+dotprod"] if CPU.startswith("apple-m") else []


def _detect() -> Target:
    needs = {"avx512": "+avx512vpopcntdq", "avx2": "+avx2", "neon": "+neon"}
    best = next((name for name, feature in needs.items() if feature in FEATURES), "portable")
    # All but AVX2's can be built from generic vectors, so tests can run their logic on any processor.
    allowed = [name for name in TARGETS if name != "avx2" or "+avx2" in FEATURES]
    name = os.environ.get("QNETS_KERNELS") or best
    if name not in allowed:
        raise ValueError(f"QNETS_KERNELS is {name!r}; on this processor it can be one of {allowed}")
    return TARGETS[name]


def _best(*choices: tuple[str, str, str]) -> str:
    """The first of these (target, feature, intrinsic) that can run, or "" for generic vectors."""
    return next((f"llvm.{name}" for target, needs, name in choices if target == TARGET.name and needs in FEATURES), "")


TARGET = _detect()
DOT = _best(  # multiplies bytes, and adds neighbours
    ("avx512", "+avx512vnni", "x86.avx512.vpdpbusd.512"),
    ("avx2", "+avx512vnni", "x86.avx512.vpdpbusd.256"),
    ("avx2", "+avxvnni", "x86.avx512.vpdpbusd.256"),
    ("avx2", "+avx2", "x86.avx2.pmadd.ub.sw"),
    ("neon", "+dotprod", "aarch64.neon.sdot.v4i32.v16i8"),
)
LOOKUP = _best(("avx512", "+avx512f", "x86.avx512.permvar.sf.512"), ("avx2", "+avx2", "x86.avx2.permps"))
