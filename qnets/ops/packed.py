"""Weights as codes of a few bits, and the kernels' products with them.

The definition of such a product is a layer's own, on `unpack_codes`. It serves whatever the kernels do not take.
"""

import functools
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from qnets.backends.coding import Coding
from qnets.levels import is_whole
from qnets.ops.choice import backend_for

KERNEL_TYPES = (torch.float32, torch.bfloat16, torch.float16)


def coding_of(outputs: int, inputs: int, levels: Sequence[float]) -> Coding:
    """For a matrix of these ascending levels."""
    if len(levels) > 256:
        raise ValueError(f"packed weights may have up to 256 levels, got {len(levels)}")
    bits = next(bits for bits in (1, 2, 4, 8) if len(levels) <= 2**bits)
    steps = {after - before for before, after in pairwise(levels)}
    is_even = len(steps) == 1 and is_whole(levels) and max(map(abs, levels)) < 256
    return Coding(outputs, inputs, bits, int(levels[0]), int(steps.pop()) if is_even else 0)


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """uint8 (out, in) → uint8 (⌈out / 16⌉, ⌈in·bits / 32⌉, 64), the same on every device.

    Seen as (block, step, lane, j) of shape (·, ·, 16, 4), a byte holds 8 / bits fields, from its low bits up.
    Field f is the code of output 16·block + lane and input (32 / bits)·step + 4·f + j.
    """
    codes = functional.pad(codes, (0, -codes.shape[1] % (32 // bits), 0, -len(codes) % 16))
    fields = codes.reshape(len(codes) // 16, 16, -1, 8 // bits, 4) << _shifts(codes, bits)
    return fields.sum(3, dtype=torch.uint8).transpose(1, 2).flatten(2).contiguous()


def unpack_codes(packed: Tensor, coding: Coding) -> Tensor:
    """The codes (out, in) that `pack_codes` was given."""
    by_output = packed.unflatten(2, (16, 1, 4)).transpose(1, 2)
    codes = (by_output >> _shifts(packed, coding.bits)) & (2**coding.bits - 1)
    return codes.reshape(16 * len(packed), -1)[: coding.outputs, : coding.inputs]


def _shifts(like: Tensor, bits: int) -> Tensor:
    return torch.arange(0, 8, bits, dtype=torch.uint8, device=like.device)[:, None]


def takes_rows(x: Tensor, packed: Tensor, coding: Coding, bias: Tensor | None) -> bool:
    """Whether a kernel can multiply x (..., in). They give no gradient."""
    is_ordinary = type(x) is Tensor and x.layout is torch.strided and not x.is_nested and backend_for()
    if not (is_ordinary and coding.step and coding.bits <= 4 and x.dtype in KERNEL_TYPES):
        return False
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return False
    if not (x.ndim and x.shape[-1] == coding.inputs and x.numel()):
        return False
    return packed.is_cpu if x.is_cpu else x.is_cuda and x.device == packed.device and _has_cuda_kernels(x.device)


def multiply(
    x: Tensor, packed: Tensor, coding: Coding, absmax: int = 0, scale: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    """(x · weightsᵀ)·scale + bias, from (..., in) to (..., out) in the type of x, where `takes_rows` allows it.

    Unless `absmax` is 0, each row is first rounded to whole multiples of max|row| / absmax.
    """
    if torch.compiler.is_compiling():
        numbers = [coding.outputs, coding.inputs, coding.bits, coding.low, coding.step]
        return _operation(x, packed, numbers, absmax, scale, bias)
    return (_on_cpu if x.is_cpu else _on_cuda)(x, packed, coding, absmax, scale, bias)


def _on_cpu(
    x: Tensor, packed: Tensor, coding: Coding, absmax: int, scale: Tensor | None, bias: Tensor | None
) -> Tensor:
    kernel, launch = _cpu_kernel()
    floats = _floats(x.resolve_neg())
    rows = floats.reshape(-1, coding.inputs)
    weights = packed.numpy(), coding.outputs, coding.bits, coding.low, coding.step
    sums = kernel(rows, *weights, launch, absmax=absmax, scale=_floats(scale), bias=_floats(bias))
    y = torch.from_numpy(sums.reshape(*floats.shape[:-1], coding.outputs))
    return y if x.dtype == torch.float32 else y.to(x.dtype)


def _floats(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.float().numpy()


@functools.cache
def _cpu_kernel() -> tuple[Any, Any]:
    """Numba loads only when a kernel runs."""
    from qnets.backends.cpu import launch, packed_products

    return packed_products.multiply, launch.run_kernel


def _on_cuda(
    x: Tensor, packed: Tensor, coding: Coding, absmax: int, scale: Tensor | None, bias: Tensor | None
) -> Tensor:
    from qnets.backends.cuda import packed_products

    with torch.cuda.device(x.device):
        return packed_products.multiply(x, packed, coding, absmax, scale, bias, torch.cuda.get_device_capability()[0])


@torch.compiler.assume_constant_result
def _has_cuda_kernels(device: torch.device) -> bool:
    from qnets.backends.cuda.runner import has_kernels

    with torch.cuda.device(device):
        return has_kernels(device)


@torch.library.custom_op("qnets::packed_product", mutates_args=())
def _operation(
    x: Tensor, packed: Tensor, coding: list[int], absmax: int, scale: Tensor | None, bias: Tensor | None
) -> Tensor:
    """The same as one step that torch.compile leaves whole."""
    return (_on_cpu if x.is_cpu else _on_cuda)(x, packed, Coding(*coding), absmax, scale, bias)


_operation.register_fake(lambda x, _, coding, *__: x.new_empty(*x.shape[:-1], coding[0]))
