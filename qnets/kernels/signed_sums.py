"""Products of floats with a matrix of signs, by table: out[m] += Σ_k sign[k, m]·value[k], each value a vector.

Both gradients of a binary layer have this form. For each group of five or six k, all 32 or 64 signed sums of the
values are tabulated once, and then each m takes one addition where it would take five or six multiply-adds.
A pass covers 32 k. This is the method of the four Russians, and it is as exact as float32 addition.
"""

from itertools import accumulate

from qnets.kernels.jit import I1, I16, I64, Value, primitive, repeat, vector_of
from qnets.kernels.vectors import FLOATS, LANES

GROUPS = (6, 6, 5, 5, 5, 5)
PASS = sum(GROUPS)
VECTOR = 4 * LANES
TABLE_BYTES = VECTOR * sum(2**size for size in GROUPS)
UNIT_BYTES = 2 * LANES * len(GROUPS)  # the table offsets of 16 m, for one pass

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
    """Writes one unit of table offsets, from the 16 bits at `offset` in each of the 32 rows whose addresses are given."""
    shorts = vector_of(I16, LANES)
    for group, size in enumerate(GROUPS):
        offsets = target.constant(shorts, _FIRST_ENTRY[group] * VECTOR)
        for j in range(size):
            bits = ((rows + 8 * (_FIRST_K[group] + j)).load(I64) + offset).load(I16)
            offsets += bits.emit("sext", bits.emit("bitcast", bits, vector_of(I1, LANES)), shorts) & (VECTOR << j)
        (target + group * 2 * LANES).store(offsets)


@primitive()
def add_signed(out: Value, tables: Value, offsets: Value, units: Value) -> None:
    """Adds one pass to the vectors of `units` × 16 consecutive m."""
    for unit in repeat(units):
        for m in repeat(units.constant(I64, LANES)):
            at, total = offsets + unit * UNIT_BYTES + m * 2, out + (unit * LANES + m) * VECTOR
            found = [(tables + (at + group * 2 * LANES).load(I16).widen(I64)).load(FLOATS) for group in range(len(GROUPS))]
            total.store(sum(found, total.load(FLOATS)))
