"""What the CPU can do for `ops`, and when it pays. The kernels load, with Numba, only once one of them does."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from qnets.backends.cpu.kernels.steps import MAX_POOLED
from qnets.backends.cpu.memory_order import channels_last, channels_second, is_usual_order, readable_gradient
from qnets.levels import is_signs
from qnets.rule import Rule
from qnets.window import Geometry

# Below these, torch's own kernels are as quick.
LEAST_MACS, LEAST_ROWS, LEAST_CHANNELS = 2**15, 12, 8
LEAST_QUANTIZED, LEAST_NORMALIZED, LEAST_STEM_MACS = 2**13, 2**8, 2**24
MOST_STEM_CHANNELS = 4


def gains_from_reordering(x: Tensor) -> bool:
    """Whether to move images to channels-last once for a whole layer, and not for each of its kernels."""
    return x.ndim == 4 and x.dtype == torch.float32 and x.numel() >= LEAST_QUANTIZED and is_usual_order(x)


def quantize(x: Tensor, rule: Rule) -> Tensor | None:
    """The rule's values, with its slope as their gradient."""
    learns = x.requires_grad and torch.is_grad_enabled()
    if x.dtype != torch.float32 or x.numel() < LEAST_QUANTIZED or (learns and rule.fall):
        return None
    from qnets.backends.cpu.quantize import StraightThrough, step

    return StraightThrough.apply(x, rule) if learns else step(x, rule)


def takes_norm(x: Tensor, tensors: tuple[Tensor, ...]) -> bool:
    """`tensors` are a batchnorm's weight, bias, running mean, running variance and count."""
    if x.dtype != torch.float32 or x.numel() < max(LEAST_NORMALIZED, 2 * x.shape[1]):
        return False
    channels = x.shape[1:2]
    if any(tensor.dtype != torch.float32 or tensor.shape != channels for tensor in tensors[:4]):
        return False
    return torch.compiler.is_compiling() or (x.movedim(1, -1) if x.ndim > 2 else x).is_contiguous()


def norm_quantize(x: Tensor, tensors: tuple[Tensor, ...], momentum: float, eps: float, rule: Rule | None) -> Tensor:
    """rule(batchnorm(x)) in training, for what `takes_norm` allows."""
    return norm_kernels().NormThenStep.apply(x, *tensors[:2], tensors[2:], (momentum, eps, rule))


@functools.cache
def norm_kernels() -> Any:
    from qnets.backends.cpu import norm

    return norm


def takes_product(x: Tensor, weight: Tensor, geometry: Geometry, has_signs: bool, may_reorder: bool) -> bool:
    """Whether the types and sizes suit a kernel.

    `has_signs` says that the weights are −1, 0 or 1, and `may_reorder` that floats may be added in any order.
    """
    is_float32 = x.dtype == torch.float32 or (x.dtype == torch.bfloat16 and torch.is_autocast_enabled("cpu"))
    (outputs, inputs), pooled = weight.shape[:2], math.prod(geometry.pool)
    if not is_float32 or weight.dtype != torch.float32 or x.shape[1] != inputs or pooled > MAX_POOLED:
        return False
    positions = math.prod([max(0, length) for length in geometry.output_size(x.shape[2:])])
    macs = x.shape[0] * positions * pooled * weight.numel()
    if _is_stem(x, geometry):
        return may_reorder and macs >= LEAST_STEM_MACS and not x.requires_grad
    is_large = macs >= LEAST_MACS and x.shape[0] >= LEAST_ROWS and min(outputs, inputs) >= LEAST_CHANNELS
    return has_signs and is_large and not geometry.pad_value % 1


def _is_stem(x: Tensor, geometry: Geometry) -> bool:
    """With so few inputs, writing the sums before the pool would cost more than computing them."""
    return x.shape[1] <= MOST_STEM_CHANNELS and math.prod(geometry.pool) > 1


def product(x: Tensor, weight: Tensor, rule: Rule | None, geometry: Geometry) -> Tensor | None:
    """max_pool(x ⋆ rule(weight)), for what `takes_product` allows, if the values suit a kernel too."""
    prepared = prepare_product(x, weight, rule, geometry)
    return prepared and _Product.apply(x, weight, *prepared)


def prepare_product(x: Tensor, weight: Tensor, rule: Rule | None, geometry: Geometry) -> Any:
    """A plan, which has the methods `forward` and `backward`, and the operands that they take; or None."""
    if _is_stem(x, geometry):
        from qnets.backends.cpu import pooled_stem

        return pooled_stem.prepare(x, weight, rule, geometry)
    if not (_begins_with_signs(x) and (rule or _begins_with_signs(weight))):
        return None
    from qnets.backends.cpu import bit_product

    return bit_product.prepare(x, weight, rule, geometry)


def _begins_with_signs(tensor: Tensor) -> bool:
    """A glance that spares float layers the cost of an attempt."""
    return is_signs(tensor.detach().as_strided([min(16, tensor.shape[1])], [tensor.stride(1)]).tolist())


class _Product(torch.autograd.Function):
    """A plan's two passes, which work channels-last. The result keeps the input's memory order, as torch's would."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, plan: Any, operands: tuple[Tensor | None, ...]) -> Tensor:
        sums, choices = plan.forward(*operands)
        ctx.save_for_backward(choices, *operands)
        ctx.plan, ctx.usual_order = plan, is_usual_order(x)
        return channels_second(sums, ctx.usual_order)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gradient, (choices, *operands) = channels_last(readable_gradient(gradient)), ctx.saved_tensors
        to_x, to_weight = ctx.plan.backward(gradient, choices, ctx.needs_input_grad, *operands)
        to_x = None if to_x is None else channels_second(to_x, ctx.usual_order)
        return to_x, None if to_weight is None else channels_second(to_weight, True), None, None
