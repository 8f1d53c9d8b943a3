"""Products of floats with a matrix of signs, by table: out[m] += Σ_k sign[k, m]·value[k], each value a vector.

Both gradients of a binary layer have this form. For each group of five or six k, all 32 or 64 signed sums of the
values are tabulated once, and then each m takes one addition where it would take five or six multiply-adds.
A pass covers 32 k. This is the method of the four Russians, and it is as exact as float32 addition.
"""

from itertools import accumulate

from qnets.backends.cpu.kernels.jit import I1, I16, I32, I64, Value, primitive, repeat, vector_of
from qnets.backends.cpu.kernels.vectors import FLOATS, LANES

GROUPS = (6, 6, 5, 5, 5, 5)
PASS = sum(GROUPS)
VECTOR = 4 * LANES
TABLE_BYTES = VECTOR * sum(2**size for size in GROUPS)
UNIT_BYTES = 4 * LANES  # for each of 16 m, a word with its signs in one pass

_FIRST_K = [0, *accumulate(GROUPS)]
_FIRST_ENTRY = [0, *accumulate(2**size for size in GROUPS)]


@primitive()
def tabulate(tables: Value, values: Value, low: Value, spacing: Value) -> None:
    """Fills the tables from 32 vectors, for signs that are `low` where the bit is clear and `low + spacing` if set."""
    for group, size in enumerate(GROUPS):
        terms = [(values + (_FIRST_K[group] + j) * VECTOR).load(FLOATS) for j in range(size)]
        table = tables + _FIRST_ENTRY[group] * VECTOR
        entries = [sum(terms[1:], terms[0]) * low.splat(LANES)]
        terms = [term * spacing.splat(LANES) for term in terms]
        for term in terms[:2]:
            entries += [entry + term for entry in entries]
        for index, entry in enumerate(entries):
            (table + index * VECTOR).store(entry)
        for j in range(2, size):
            for at in repeat(tables.constant(I64, VECTOR << j), 4 * VECTOR):
                for start in (table + at + i * VECTOR for i in range(4)):
                    (start + (VECTOR << j)).store(start.load(FLOATS) + terms[j])


@primitive()
def index_signs(target: Value, rows: Value, offset: Value) -> None:
    """Writes one unit: the transpose of the 16 bits at `offset` in each of the 32 rows whose addresses are given."""
    shorts = vector_of(I16, LANES)
    halves = [target.constant(shorts, 0)] * 2
    for k in range(PASS):
        bits = ((rows + 8 * k).load(I64) + offset).load(I16)
        halves[k // 16] |= bits.emit("sext", bits.emit("bitcast", bits, vector_of(I1, LANES)), shorts) & (1 << k % 16)
    target.store(halves[0].shuffle(halves[1], [m + half for m in range(LANES) for half in (0, LANES)]))


@primitive()
def add_signed(out: Value, tables: Value, signs: Value, units: Value) -> None:
    """Adds one pass to the vectors of `units` × 16 consecutive m."""
    for m in repeat(units * LANES):
        word, at = (signs + m * 4).load(I32).widen(I64), out + m * VECTOR
        total = at.load(FLOATS)
        for size, k, entry in zip(GROUPS, _FIRST_K, _FIRST_ENTRY, strict=False):
            total += (tables + entry * VECTOR + ((word >> k) & (2**size - 1)) * VECTOR).load(FLOATS)
        at.store(total)
