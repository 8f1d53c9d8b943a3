"""Folding by evaluation: a channel's tail is a step function of one number, and bisection finds its steps.

The real modules are asked, so negative and zero scales, ties and users' own quantizers need no code of their own.
"""

import contextlib
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from qnets.freezing.stages import TIES, FreezeError, Function, Stage, chained
from qnets.graph import Rounding, Threshold, Value, reference

FLOAT_LIMIT = 2.0**60  # far enough out for any real value, and short of overflow in a batchnorm
MOST_THRESHOLDS = 16  # in a channel, past which a rounding is smaller and quicker
PROBES = 2**17


def evaluate(function: Function, rows: Tensor, x: Value) -> Tensor:
    """A function of (N, C, ...) on numbers (probes, C), shaped as it expects. This one layout defines all ties."""
    return function(rows.reshape(*rows.shape, *[1] * (len(x.shape) - 1))).reshape(len(rows), -1)


def falling_channels(function: Function, x: Value) -> Tensor:
    limit = FLOAT_LIMIT if x.bound is None else float(x.bound)
    low, high = evaluate(function, torch.tensor([[-limit], [limit]]).repeat(1, x.channels), x)
    return high < low


def fold(stages: tuple[Stage, ...], source: int, x: Value, example: Tensor) -> Threshold:
    """The node for monotone stages that end in a quantizer. `example` is a real input of theirs.

    The node is then tested on about `PROBES` numbers from all over the range.
    """
    if x.channels > PROBES and len(stages[-1].levels) <= MOST_THRESHOLDS and all(stage.is_uniform for stage in stages):
        one = fold(stages, source, replace(x, shape=(1, *x.shape[1:])), example)
        return replace(one, thresholds=one.thresholds.repeat(x.channels, 1), falling=one.falling.repeat(x.channels))
    name, levels, function = stages[-1].name, stages[-1].levels, chained(stages)
    whole = x.bound is not None
    midpoints = torch.tensor(levels).unfold(0, 2, 1).mean(1, keepdim=True)
    falling = falling_channels(function, x)

    # `low` is always before a step and `high` at or after it. One past either end stands for "never".
    limit = x.bound if x.bound is not None else int(np.float32(FLOAT_LIMIT).view(np.int32))
    low = torch.full((len(midpoints), x.channels), -limit - 1)
    high = -low
    for _ in range((2 * limit + 2).bit_length()):
        middle = (low + high + 1) // 2
        stepped = (evaluate(function, _numbers(middle, whole), x) > midpoints) != falling
        low, high = low.where(stepped, middle), middle.where(stepped, high)
    thresholds = _numbers(high, whole).masked_fill(high <= -limit, -torch.inf).masked_fill(high > limit, torch.inf)
    # "Above zero" must not rest on a subnormal number, which -ffast-math and some hardware read as zero.
    thresholds = thresholds.where(thresholds <= 0, thresholds.clamp(min=torch.finfo().tiny))
    node = Threshold(name=name, inputs=(source,), thresholds=thresholds.numpy(), falling=falling.numpy(), levels=levels)

    reach = float(x.bound if x.bound is not None else 2 * example.nan_to_num().abs().max() + 4)
    spread = torch.linspace(-reach, reach, max(33, PROBES // x.channels // len(midpoints)))
    for piece in (spread.round() if whole else spread).split(max(1, 8 * PROBES // x.channels)):
        rows = piece[:, None].repeat(1, x.channels)
        if not np.allclose(reference.apply(node, rows.numpy()), evaluate(function, rows, x), rtol=1e-6, atol=0):
            reason = f"a quantizer of activations must map each element on its own, in order, to its levels {levels}"
            raise FreezeError(name, reason)
    return (len(midpoints) > MOST_THRESHOLDS and _as_rounding(node, stages, x)) or node


def _as_rounding(node: Threshold, stages: tuple[Stage, ...], x: Value) -> Rounding | None:
    """The linear stages and then a rounding to the levels' spacing, if that gives what the stages do for every input.

    Both are step functions, so they agree everywhere if they do at the ends and on both sides of each threshold.
    """
    limit = FLOAT_LIMIT if x.bound is None else x.bound
    before = np.nextafter(node.thresholds, -np.inf) if x.bound is None else node.thresholds - 1
    ends = np.full((2, x.channels), [[-limit], [limit]], np.float32)
    probes = np.vstack([before, node.thresholds, ends]).clip(-limit, limit)
    expected = evaluate(chained(stages), torch.from_numpy(probes), x)

    ahead = [(row, stage.kind == TIES) for stage in stages for row in _rows_of(stage)]
    linear, ties = [row for row, _ in ahead], tuple(index for index, (_, is_tie) in enumerate(ahead) if is_tie)
    spacing = (node.levels[-1] - node.levels[0]) / (len(node.levels) - 1)
    lowest = round(node.levels[0] / spacing)
    for last in (1 / spacing, 0, 1), (1, 0, spacing):
        rows = [torch.as_tensor(n).detach().float().flatten().expand(x.channels) for s in (*linear, last) for n in s]
        table = torch.stack(rows).view(-1, 3, x.channels).numpy()
        found = Rounding(name=node.name, inputs=node.inputs, levels=node.levels, stages=table, ties=ties, lowest=lowest)
        with contextlib.suppress(ValueError):  # numbers that the node cannot hold
            found.output(x)
            if np.allclose(np.take(node.levels, found.indices(probes)), expected, rtol=1e-6, atol=0):
                return found
    return None


def _rows_of(stage: Stage) -> list[tuple[Tensor | float, ...]]:
    """As stages of a `Rounding`. An activation has none, which is right if the rounding's clip hides it."""
    numbers = stage.parameters
    if stage.kind == TIES:
        return [(scale, reach, scale) for scale, reach in zip(numbers[::2], numbers[1::2], strict=True)]
    return {"affine": [(*numbers, 1)], "divide": [(1, 0, *numbers)]}.get(stage.kind, [])


def _numbers(keys: Tensor, whole: bool) -> Tensor:
    """The keys as floats; or the floats whose bits they are, which ascend as the keys do."""
    return keys.float() if whole else keys.abs().int().view(torch.float32) * keys.sign()
