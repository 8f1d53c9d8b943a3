"""Products whose sums are as exact as the layer's (`ops.exact_sums`).

Where the input can only hold evenly spaced numbers, the product reads their whole codes, and its sums are scaled
afterwards. Where the input is float, a stage takes the rounding out of the sums on their way into thresholds.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from qnets.freezing.builder import Builder
from qnets.freezing.checking import check_agreement
from qnets.freezing.signals import Signal
from qnets.freezing.stages import TIES, Stage, affine, chained, division
from qnets.freezing.thresholds import evaluate
from qnets.graph import Conv, Join, Pool, Product, Remap, Reshape, Threshold
from qnets.levels import is_whole, unit_of
from qnets.ops.exact_sums import ROUNDING, denominators, gains, noise_of
from qnets.quantizers.base import along


@dataclass(frozen=True)
class Codes:
    """An input that is (step·code + offset) / denominator, for the whole codes in a value of the graph.

    `pad` is the padding's code. `is_exact` tells whether the layer, too, finds whole numbers in this input.
    """

    value: int
    pad: float
    step: float
    offset: float = 0.0
    denominator: int = 1
    is_exact: bool = True


def product(builder: Builder, signal: Signal, node: Product, expected: Tensor) -> Signal:
    """Adds a dense layer or a convolution that reads `signal`."""
    if not is_whole(node.levels):
        return builder.emit(replace(node, inputs=(builder.number(signal),)), expected)
    pad = node.pad_value if isinstance(node, Conv) and node.window.is_padded else None
    if not (codes := _pixel_codes(builder, signal, node.name, pad) or _level_codes(builder, signal, pad)):
        sums = builder.add(replace(node, inputs=(builder.number(signal),)), expected)
        if builder.values[sums].bound is not None:
            return Signal(sums, expected)
        return Signal(sums, expected, (_ties(node, signal.example, _likely_denominators(builder, signal, pad)),))
    node = replace(node, pad_value=codes.pad) if isinstance(node, Conv) else node
    sums = builder.add(replace(node, inputs=(codes.value,)))
    stages = _scaling(node, codes) + (() if codes.is_exact else (_ties(node, signal.example, {}),))
    check_agreement(node.name, chained(stages)(builder.examples[sums]), expected)
    return Signal(sums, expected, stages)


def _level_codes(builder: Builder, signal: Signal, pad: float | None) -> Codes | None:
    """For a quantized input whose levels and padding are multiples of one step."""
    number = builder.number(signal)
    if not (levels := builder.values[number].levels):
        return None
    numbers = (*levels, pad or 0.0)
    if denominator := _denominator(torch.tensor(numbers)):
        denominator //= math.gcd(denominator, *(round(x * denominator) for x in numbers))
        step = 1.0 if denominator == 1 else math.gcd(*(round(x * denominator) for x in numbers))
    elif (step := unit_of(numbers)) == 1:
        return None
    *codes, pad_code = (float(round(x * (denominator or 1) / step)) for x in numbers)
    if len(set(codes)) < len(codes):
        return None
    number = _with_levels(builder, number, tuple(codes))
    return Codes(number, pad_code, step, denominator=denominator or 1, is_exact=denominator > 0)


def _with_levels(builder: Builder, number: int, levels: tuple[float, ...]) -> int:
    """A quantized value made again, from its thresholds on, with other levels in the same order."""
    if builder.values[number].levels == levels:
        return number
    if (number, levels) not in builder.made:
        new = dict(zip(builder.values[number].levels, levels, strict=True))
        match node := builder.nodes[number - 1]:
            case Remap():  # whose fill may be a level that its input lacks
                fill = node.fill
                source = _with_levels(
                    builder, node.inputs[0], tuple(map(new.__getitem__, builder.values[node.inputs[0]].levels))
                )
                node = replace(node, inputs=(source,), fill=new[min(new, key=lambda level: abs(level - fill))])
            case Threshold():
                node = replace(node, levels=levels)
            case Pool() | Reshape() | Join():
                node = replace(node, inputs=tuple(_with_levels(builder, index, levels) for index in node.inputs))
            case _:
                raise TypeError(f"{node.operation} has no levels")
        # From the model's own example, in which rounding may have tipped an element the other way.
        cuts = torch.tensor(builder.values[number].levels).unfold(0, 2, 1).mean(1)
        made = builder.made[number, levels] = builder.add(node)
        builder.examples[made] = torch.tensor(levels)[torch.bucketize(builder.examples[number], cuts)]
    return builder.made[number, levels]


def _pixel_codes(builder: Builder, signal: Signal, name: str, pad: float | None) -> Codes | None:
    """For 8-bit pixels that were only scaled and shifted: Σ w·(a·pixel + b) = a·Σ w·pixel + b·Σ w."""
    is_pixels = builder.is_input(signal.value) and builder.values[0].bound is not None
    if not is_pixels or not all(stage.is_linear for stage in signal.stages):
        return None
    table = _scaled_pixels(builder, signal, 1).double()
    if denominator := _denominator(table.float(), pad):
        table, pad = (table * denominator).round(), pad and float(round(pad * denominator))
    steps, offsets = (table[-1] - table[0]) / 255, table[0]
    if denominator and not torch.equal(table, torch.arange(256)[:, None] * steps.round() + offsets):
        return None
    if (table == table[:, :1]).all() and (step := float(steps[0])):
        offset = float(offsets[0])
        pad_code = 0 if pad is None else (pad - offset) / step
        if abs(pad_code - round(pad_code)) < 1e-4:
            pixels = builder.number(Signal(signal.value, builder.examples[signal.value].reshape(signal.example.shape)))
            return Codes(pixels, float(round(pad_code)), step, offset, denominator or 1, is_exact=denominator > 0)
    if not denominator:
        return None
    # The channels differ, or the padding lies between two pixel values, so each pixel's code is computed first.
    stage = _linear(name, steps, offsets)
    coded = Signal(signal.value, stage.apply(builder.examples[signal.value]).reshape(signal.example.shape), (stage,))
    return Codes(builder.number(coded), pad or 0.0, 1, denominator=denominator)


def _scaled_pixels(builder: Builder, signal: Signal, divisor: float) -> Tensor:
    """(256, channels or 1): what a signal's stages make of an input of each pixel value over `divisor`."""
    x = builder.values[signal.value]
    channels = 1 if all(stage.is_uniform for stage in signal.stages) else x.channels
    return evaluate(chained(signal.stages), torch.arange(256.0)[:, None].repeat(1, channels) / divisor, x)


def _denominator(numbers: Tensor, pad: float | None = None) -> int:
    """The one that the layer finds for a row of these numbers and its padding, or 0."""
    row = torch.cat([numbers.flatten(), torch.tensor([pad or 0.0])])[None]
    return int(denominators(row, noise_of(row)))


def _likely_denominators(builder: Builder, signal: Signal, pad: float | None) -> dict[int, float]:
    """Those of the example's rows, and that of pixels / 255, which any input may be; each with its rows' size."""
    rows = [*signal.example, *([_scaled_pixels(builder, signal, 255)] if builder.is_input(signal.value) else [])]
    sizes = sorted((float(row.abs().max()), found) for row in rows if (found := _denominator(row, pad)))
    return {denominator: size for size, denominator in sizes}


def _scaling(node: Product, codes: Codes) -> tuple[Stage, ...]:
    """From the codes' sums to the layer's: (step·sum + offset·Σ w) / denominator, with only the division rounded."""
    stages: tuple[Stage, ...] = ()
    if codes.step != 1 or codes.offset:
        totals = torch.from_numpy(node.weight_values).flatten(1).double().sum(1)
        stages = (_linear(node.name, torch.full_like(totals, codes.step), codes.offset * totals),)
    return (*stages, division(node.name, codes.denominator)) if codes.denominator > 1 else stages


def _linear(name: str, scale: Tensor, shift: Tensor) -> Stage:
    """y·scale[c] + shift[c], for float64 numbers, rounded once."""
    return affine(name, lambda y: (y * along(scale, y, 1) + along(shift, y, 1)).float(), scale, shift)


def _ties(node: Product, example: Tensor, likely: dict[int, float]) -> Stage:
    """Moves a float sum onto a whole number over a likely denominator, or onto zero, if only rounding parts them."""
    gain = gains(torch.from_numpy(node.weight_values)).flatten()
    noise = noise_of(example.nan_to_num(0, 0, 0)).max()
    grids = [(float(denominator), ROUNDING * size * gain) for denominator, size in likely.items()]
    grids.append((2.0**-64, noise * gain))  # so coarse that zero is always nearest

    def apply(sums: Tensor) -> Tensor:
        for denominator, reach in grids:
            nearest = (sums * denominator).round() / denominator
            sums = nearest.where((nearest - sums).abs() <= along(reach, sums, 1), sums)
        return sums

    return Stage(node.name, apply, TIES, sum(grids, ()), by_channel=True)
