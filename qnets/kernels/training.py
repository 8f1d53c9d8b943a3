"""The forward pass of a layer in training whose inputs and weights are all −1, 0 or 1.

Rows of signs are stored as two planes of bits: where the value is 1, then where it is at least 0.
"""

import numpy as np

from qnets.kernels.jit import kernel
from qnets.kernels.product import multiply
from qnets.kernels.threads import address, aligned, claim, complete, wait_for
from qnets.kernels.vectors import LANES, equal, load_first, masks_at, splat  # fmt: skip

Array = np.ndarray
MINUS_ONE, ZERO, OTHER = range(3)  # what `pack_signs` has seen


@kernel
def pack_signs(progress: Array, _: Array, values: Array, bits: Array, seen: Array) -> None:
    """Floats (rows, channels) → bits (rows, 2, bytes). It gives up on meeting any other value."""
    rows, channels = values.shape
    chunk = 1 + 2**16 // channels
    tasks, task = -(-rows // chunk), claim(address(progress))
    while task < tasks:
        minus_ones = zeros = others = 0
        for row in range(task * chunk, min(rows, (task + 1) * chunk)):
            if others or seen[OTHER]:
                break
            to = masks_at(address(bits) + row * bits.strides[0])
            for c in range(0, channels, LANES):
                x = load_first(address(values) + 4 * (row * channels + c), channels - c)
                used = (1 << min(LANES, channels - c)) - 1
                one, zero, minus_one = equal(x, splat(1.0)), equal(x, splat(0.0)) & used, equal(x, splat(-1.0))
                to[c // LANES], to[bits.shape[2] // 2 + c // LANES] = one, one | zero
                minus_ones, zeros, others = (
                    minus_ones | minus_one,
                    zeros | zero,
                    others | (one | zero | minus_one) ^ used,
                )
        for kind, found in enumerate((minus_ones, zeros, others)):
            if found:
                seen[kind] = True
        task = complete(address(progress))
    wait_for(address(progress), tasks)


@kernel
def forward(progress: Array, scratch: Array, steps: Array, bits: Array, out: Array, choices: Array) -> None:
    """The pooled sums (rows, channels), and the choice that each pool made."""
    step, rows = steps[0], len(out)
    tasks, task = -(-rows // step.chunk), claim(address(progress))
    while task < tasks:
        first = task * step.chunk
        multiply(
            step,
            address(bits),
            address(choices),
            address(out),
            first,
            min(step.chunk, rows - first),
            aligned(address(scratch)),
        )
        task = complete(address(progress))
    wait_for(address(progress), tasks)
