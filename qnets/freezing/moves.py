"""How pads, slices, shuffles, upsampling and `cat` are lowered. Importing this adds them to `LOWERINGS`."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qnets.freezing.moving import as_signal, concatenated, indices_like, joined, moved, picked
from qnets.freezing.mutation import items_in
from qnets.freezing.operations import Call, lowers
from qnets.freezing.signals import Signal

TAPS = {"linear": 2, "bilinear": 2, "trilinear": 2, "bicubic": 4}  # inputs behind one output, along one axis


@lowers("pad narrow select index_select flip roll repeat tile expand expand_as repeat_interleave")
@lowers("transpose swapaxes permute movedim moveaxis pixel_shuffle pixel_unshuffle channel_shuffle")
def _move(call: Call, x: Signal, *arguments: Any, **options: Any) -> Signal:
    if call.function == "expand_as":
        return moved(call.builder, call.name, x, lambda y: y.expand(call.result.shape))
    call.require(not items_in((arguments, options), Signal), f"the indices of {call.function} must be constants")
    return call.checked(moved(call.builder, call.name, x, call.apply))


@lowers("getitem")
def _index(call: Call, x: Signal, key: Any) -> Signal:
    parts = [part for part in (key if isinstance(key, tuple) else (key,)) if part is not None]
    call.require(parts and (parts[0] is ... or _is_all(parts[0])), "it must take the whole batch, as in x[:, 2:]")
    skipped = 0
    for axis, part in enumerate(parts):
        if part is ...:
            skipped = x.example.ndim - len(parts)
        elif isinstance(part, slice) and axis + skipped > 0:  # an end that is out of range may not be so in a larger x
            reach = max(abs(part.start or 0), abs(part.stop or 0))
            call.builder.fits_other_sizes &= reach <= x.example.shape[axis + skipped]
    return _move(call, x, key)


def _is_all(part: Any) -> bool:
    return isinstance(part, slice) and part == slice(None)


@lowers("split chunk tensor_split unbind")
def _split(call: Call, x: Signal, *_: Any, **__: Any) -> tuple[Signal, ...]:
    x = x if call.builder.must_wait(x) else call.builder.settled(x, call.name)
    pieces = call.apply(indices_like(x))
    call.builder.fits_other_sizes &= pieces[0].shape[2:] == x.shape[1:] and len(pieces) > 1
    return tuple(picked(call.builder, call.name, x, piece) for piece in pieces)


@lowers("cat concat concatenate stack")
def _concatenate(call: Call, tensors: Sequence[Any], dim: int = 0, axis: int = 0) -> Signal:
    axis, is_stack = (dim or axis) % call.result.ndim, call.function == "stack"
    call.require(axis, "tensors cannot be joined along the batch")
    parts = [as_signal(call.builder, call.name, part, call.result.ndim - is_stack) for part in tensors]
    parts = [Signal(part.value, part.example.unsqueeze(axis), part.stages) for part in parts] if is_stack else parts
    return call.checked(concatenated(call.builder, call.name, parts, axis))


@lowers("interpolate")
def _interpolate(
    call: Call, x: Signal, size: Any = None, scale_factor: Any = None, mode: str = "nearest", *_: Any, **options: Any
) -> Signal:
    if mode.startswith("nearest"):
        # Only whole factors repeat alike at every size: one of 1.01 changes nothing in a small input.
        factors = np.divide(call.result.shape[2:], x.shape[1:]) if scale_factor is None else np.array(scale_factor)
        call.builder.fits_other_sizes &= not (np.maximum(factors, 1 / factors) % 1).any()
        return _move(call, x)
    call.require(mode in TAPS and not options.get("antialias"), "it may neither average over areas nor antialias")
    y = x
    for axis in range(2, x.example.ndim):
        y, terms = call.builder.settled(y, call.name), []
        for reads, weights in _taps(call, x, axis, TAPS[mode]):
            tap = moved(call.builder, call.name, y, partial(torch.index_select, dim=axis, index=reads))
            share = as_signal(call.builder, call.name, weights, x.example.ndim)
            terms.append(joined(call.builder, call.name, "multiply", tap, share))
        y = reduce(partial(joined, call.builder, call.name, "add"), terms)
    return call.checked(y)


def _taps(call: Call, x: Signal, axis: int, count: int) -> list[tuple[Tensor, Tensor]]:
    """For each tap along an axis, the position that each output reads, and its weight.

    A comb with a tooth at every `count`th position meets one tap of each output. Interpolating it gives that tap's
    weight, and interpolating it times a ramp tells where the tap is.
    """
    ramp = torch.arange(x.example.shape[axis])
    combs = (ramp % count == torch.arange(count)[:, None]).float()
    trailing = [1] * (x.example.ndim - axis - 1)
    probes = torch.cat([combs, combs * ramp]).view(1, 2 * count, *[1] * (axis - 2), -1, *trailing)
    lines = call.apply(probes.expand(-1, -1, *x.shape[1:]).contiguous())[0].movedim(axis - 1, 1)
    weights, moments = lines.reshape(2, count, lines.shape[1], -1)[..., 0]
    reads = (moments / weights).nan_to_num(0, 0, 0).round().clamp(0, len(ramp) - 1).long()
    return [(read, weight.view(-1, *trailing)) for read, weight in zip(reads, weights, strict=True)]
