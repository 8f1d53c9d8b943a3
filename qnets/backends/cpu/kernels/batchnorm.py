"""A batchnorm in training and the step quantizer behind it, on a matrix (rows, channels), in two passes each way.

Each kernel's tasks are: sums over each chunk of rows, one task that adds those up, then each chunk's results.
The chunks do not depend on the number of threads, so neither does the result.
`sums` is float64 workspace (chunks, channels, 2), and scratch takes two rows of `numbers`.
"""

import math
from typing import Any

import numpy as np

from qnets.backends.cpu.kernels.jit import inlined, routine
from qnets.backends.cpu.kernels.openmp import shared
from qnets.backends.cpu.kernels.quantizing import slope_at, stepped
from qnets.backends.cpu.kernels.steps import NORM_NUMBERS
from qnets.backends.cpu.kernels.threads import address, claim, complete, wait_for
from qnets.backends.cpu.kernels.vectors import LANES, clear, floats_at, load, load_first, splat, store, store_first
from qnets.rule import Rule

Array = np.ndarray
# The rows of `numbers`, whose channels are rounded up to whole vectors.
MEAN, GAIN, BIAS, INVERSE_STD, DRIFT, STRETCH = range(NORM_NUMBERS)


@inlined
def _chunk(task: int, chunks: int, rows: int) -> range:
    index = task % (chunks + 1)
    return range(index * rows // chunks, (index + 1) * rows // chunks)


@shared
def normalize(
    progress: int,
    scratch: int,
    source: int,
    target: int,
    weight: int,
    bias: int,
    rows: int,
    rule: Rule,
    quantizes: bool,
    numbers: Array,
    sums: Array,
    running_mean: Array,
    running_var: Array,
    momentum: float,
    eps: float,
) -> None:
    """rule((x − mean) / std · weight + bias). It fills `numbers` and moves the running statistics.

    A chunk sums its distances from its own first row, which keeps the variance exact when the mean is large.
    """
    chunks, channels, line, known = len(sums), len(running_mean), numbers.strides[0], address(numbers)
    task = claim(progress)
    while task < chunks:
        mine = _chunk(task, chunks, rows)
        first = source + 4 * channels * mine.start
        clear(scratch, 2 * line)
        for row in mine:
            for c in range(0, channels, LANES):
                x = load_first(source + 4 * (row * channels + c), channels - c)
                distance = x - load_first(first + 4 * c, channels - c)
                _add_pair(scratch + 4 * c, line, distance, distance * distance)
        count = mine.stop - mine.start
        for c in range(channels):  # as sums of distances from the very first row
            total, shift = floats_at(scratch)[c], np.float64(floats_at(first)[c]) - floats_at(source)[c]
            sums[task, c, 0] = total + count * shift
            sums[task, c, 1] = floats_at(scratch + line)[c] + shift * (2 * total + count * shift)
        task = complete(progress)
    if task == chunks:
        _add_up(progress, sums)
        numbers[:] = 0  # spare lanes must not hold subnormal numbers, which are slow
        for c in range(channels):
            shift = sums[0, c, 0] / rows
            mean, variance = floats_at(source)[c] + shift, abs(sums[0, c, 1] / rows - shift * shift)
            numbers[MEAN, c], numbers[INVERSE_STD, c] = mean, 1 / math.sqrt(variance + eps)
            numbers[GAIN, c], numbers[BIAS, c] = floats_at(weight)[c] * numbers[INVERSE_STD, c], floats_at(bias)[c]
            running_mean[c] += momentum * (mean - running_mean[c])
            running_var[c] += momentum * (variance * rows / (rows - 1) - running_var[c])
        task = complete(progress)
    wait_for(progress, chunks + 1)
    while task <= 2 * chunks:
        for row in _chunk(task, chunks, rows):
            for c in range(0, channels, LANES):
                at = 4 * (row * channels + c)
                _, z = _normalized(load_first(source + at, channels - c), known + 4 * c, line)
                store_first(target + at, stepped(z, rule) if quantizes else z, channels - c)
        task = complete(progress)
    wait_for(progress, 2 * chunks + 1)


@shared
def normalize_gradient(
    progress: int,
    scratch: int,
    source: int,
    gradient: int,
    target: int,
    rows: int,
    rule: Rule,
    quantizes: bool,
    numbers: Array,
    sums: Array,
    to_weight: Array,
    to_bias: Array,
) -> None:
    """With g = gradient·slope and n = (x − mean) / std: the input's is gain·(g − mean(g) − n·mean(g·n))."""
    chunks, channels, line, known = len(sums), len(to_bias), numbers.strides[0], address(numbers)
    task = claim(progress)
    while task < chunks:
        clear(scratch, 2 * line)
        for row in _chunk(task, chunks, rows):
            for c in range(0, channels, LANES):
                at = 4 * (row * channels + c)
                centred, z = _normalized(load_first(source + at, channels - c), known + 4 * c, line)
                g = load_first(gradient + at, channels - c) * (slope_at(z, rule) if quantizes else splat(1.0))
                _add_pair(scratch + 4 * c, line, g, g * centred)
        for c in range(channels):
            sums[task, c, 0], sums[task, c, 1] = floats_at(scratch)[c], floats_at(scratch + line)[c]
        task = complete(progress)
    if task == chunks:
        _add_up(progress, sums)
        for c in range(channels):
            to_bias[c], to_weight[c] = sums[0, c, 0], sums[0, c, 1] * numbers[INVERSE_STD, c]
            numbers[DRIFT, c], numbers[STRETCH, c] = to_bias[c] / rows, to_weight[c] * numbers[INVERSE_STD, c] / rows
        task = complete(progress)
    wait_for(progress, chunks + 1)
    while task <= 2 * chunks:
        for row in _chunk(task, chunks, rows):
            for c in range(0, channels, LANES):
                at, own = 4 * (row * channels + c), known + 4 * c
                centred, z = _normalized(load_first(source + at, channels - c), own, line)
                g = load_first(gradient + at, channels - c) * (slope_at(z, rule) if quantizes else splat(1.0))
                g = g - load(own + DRIFT * line) - centred * load(own + STRETCH * line)
                store_first(target + at, g * load(own + GAIN * line), channels - c)
        task = complete(progress)
    wait_for(progress, 2 * chunks + 1)


@routine
def _normalized(x: Any, numbers: int, line: int) -> tuple[Any, Any]:
    """x − mean, and the batchnorm's output."""
    centred = x - load(numbers + MEAN * line)
    return centred, centred * load(numbers + GAIN * line) + load(numbers + BIAS * line)


@routine
def _add_pair(at: int, line: int, first: Any, second: Any) -> None:
    store(at, load(at) + first)
    store(at + line, load(at + line) + second)


@routine
def _add_up(progress: int, sums: Array) -> None:
    """Waits for every chunk's sums, and adds them into the first's."""
    wait_for(progress, len(sums))
    for chunk in range(1, len(sums)):
        for c in range(sums.shape[1]):
            sums[0, c, 0] += sums[chunk, c, 0]
            sums[0, c, 1] += sums[chunk, c, 1]
