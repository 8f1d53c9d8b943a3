"""The operations as those of torch.library, so that torch.compile keeps the CPU's kernels.

Their tensors are channels-last, (N, *size, C), and the changes of order stay outside, where the compiler fuses them.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qnets import torch_internals
from qnets.backends.cpu import operations as cpu
from qnets.backends.cpu.memory_order import channels_last, is_usual_order, new_choices, new_norm_numbers
from qnets.ops.plain_product import plain_product
from qnets.rule import Rule
from qnets.window import Geometry, Window

# What a product packed, for as long as its choices live. Its gradients would otherwise pack it again.
_prepared: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def product(x: Tensor, weight: Tensor, rule: Rule | None, geometry: Geometry, exact: bool) -> Tensor:
    """Whether the factors hold signs shows only when it runs, so both passes can fall back on the definition."""
    window, pad_value, pool = geometry
    sizes = [*window.kernel, *window.stride, *window.dilation, *window.before, *window.after, *pool]
    sums, _ = torch.ops.qnets.product(channels_last(x), weight, list(rule or ()), sizes, float(pad_value), exact)
    return _in_order_of(x, sums)


def norm_quantize(x: Tensor, tensors: tuple[Tensor, ...], momentum: float, eps: float, rule: Rule | None) -> Tensor:
    """An operation with a gradient may not change its arguments, so it returns the new running statistics."""
    y, _, mean, variance = torch.ops.qnets.norm(channels_last(x), *tensors[:4], momentum, eps, list(rule or ()))
    tensors[2].copy_(mean.detach())
    tensors[3].copy_(variance.detach())
    tensors[4].add_(1)
    return _in_order_of(x, y)


def _in_order_of(x: Tensor, y: Tensor) -> Tensor:
    return y.movedim(-1, 1).contiguous() if is_usual_order(x) else y.movedim(-1, 1)


def _operation(name: str, shapes: Callable[..., Any]) -> Callable[[Callable[..., Any]], None]:
    """Defines qnets::name by a function's annotations. Each call of a `custom_op` costs as much as a small kernel."""

    def define(function: Callable[..., Any]) -> None:
        schema = torch.library.infer_schema(function, mutates_args=())
        torch.library.define(f"qnets::{name}", schema, tags=(torch.Tag.needs_exact_strides,))
        torch.library.impl(f"qnets::{name}", "cpu", function)
        torch.library.register_fake(f"qnets::{name}", shapes)

    return define


def _rule(numbers: list[float]) -> Rule | None:
    return Rule(*numbers) if numbers else None


def _geometry(x: Tensor, sizes: list[int], pad_value: float) -> Geometry:
    *window, pool = (tuple(sizes[part * (x.ndim - 2) : (part + 1) * (x.ndim - 2)]) for part in range(6))
    return Geometry(Window(*window), pad_value, pool)


def _defined(x: Tensor, weight: Tensor, geometry: Geometry, exact: bool) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        return channels_last(plain_product(x.movedim(-1, 1), weight, geometry, exact))


def _product_shapes(x: Tensor, weight: Tensor, rule: Any, sizes: list[int], pad_value: float, exact: bool) -> Any:
    geometry = _geometry(x, sizes, pad_value)
    sums = x.new_empty(x.shape[0], *geometry.output_size(x.shape[1:-1]), weight.shape[0])
    return sums, new_choices(sums, geometry)


@_operation("product", _product_shapes)
def _product(
    x: Tensor, weight: Tensor, numbers: list[float], sizes: list[int], pad_value: float, exact: bool
) -> tuple[Tensor, Tensor]:
    """The pooled sums, and which window each pool chose."""
    rule, geometry = _rule(numbers), _geometry(x, sizes, pad_value)
    if prepared := cpu.prepare_product(x.movedim(-1, 1), weight, rule, geometry):
        sums, choices = prepared[0].forward(*prepared[1])
        _prepared[choices.untyped_storage()] = prepared
        return sums, choices
    sums = _defined(x, rule.values(weight) if rule else weight, geometry, exact)
    return sums, new_choices(sums, geometry).zero_()


def _gradient_shapes(gradient: Tensor, choices: Tensor, x: Tensor, weight: Tensor, *settings: Any) -> Any:
    return tuple(
        part.new_empty(part.shape if is_wanted else 0)
        for part, is_wanted in zip((x, weight), settings[-1], strict=True)
    )


@_operation("product_gradients", _gradient_shapes)
def _product_gradients(
    gradient: Tensor,
    choices: Tensor,
    x: Tensor,
    weight: Tensor,
    numbers: list[float],
    sizes: list[int],
    pad_value: float,
    wanted: list[bool],
) -> tuple[Tensor, Tensor]:
    """The input's and the weight's. One that is not `wanted` is empty."""
    rule, geometry = _rule(numbers), _geometry(x, sizes, pad_value)
    prepared = _prepared.get(choices.untyped_storage()) or cpu.prepare_product(x.movedim(-1, 1), weight, rule, geometry)
    if prepared:
        to_x, to_weight = prepared[0].backward(gradient, choices, wanted, *prepared[1])
        to_weight = to_weight.movedim(-1, 1) if wanted[1] else None
    else:
        with torch_internals.autograd_restored():
            x, values = x.detach().requires_grad_(wanted[0]), rule.values(weight.detach()) if rule else weight.detach()
            _defined(x, values.requires_grad_(wanted[1]), geometry, False).backward(gradient)
        to_x, to_weight = x.grad, values.grad * rule.slope(weight) if rule and wanted[1] else values.grad
    return to_x.contiguous() if wanted[0] else x.new_empty(0), to_weight.contiguous() if wanted[1] else x.new_empty(0)


def _keep_for_product(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(output[1], *inputs[:2])
    ctx.settings = inputs[2:5]


def _product_backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    wanted = list(ctx.needs_input_grad[:2])
    found = torch.ops.qnets.product_gradients(gradient.contiguous(), *ctx.saved_tensors, *ctx.settings, wanted)
    return *(part if is_wanted else None for part, is_wanted in zip(found, wanted, strict=True)), *[None] * 4


def _norm_shapes(x: Tensor, weight: Tensor, *_: Any) -> Any:
    return torch.empty_like(x), new_norm_numbers(weight), torch.empty_like(weight), torch.empty_like(weight)


@_operation("norm", _norm_shapes)
def _norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    momentum: float,
    eps: float,
    rule: list[float],
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The result, the numbers that its gradients need, and the new running statistics."""
    mean, variance = mean.clone(), variance.clone()
    y, numbers = cpu.norm_kernels().forward(x, (weight, bias, mean, variance), momentum, eps, _rule(rule))
    return y, numbers, mean, variance


@_operation("norm_gradients", lambda x, *_: (torch.empty_like(x), x.new_empty(x.shape[-1]), x.new_empty(x.shape[-1])))
def _norm_gradients(x: Tensor, numbers: Tensor, gradient: Tensor, rule: list[float]) -> tuple[Tensor, Tensor, Tensor]:
    return cpu.norm_kernels().backward(x, numbers, gradient, _rule(rule))


def _keep_for_norm(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(inputs[0], output[1])
    ctx.rule = inputs[-1]


def _norm_backward(ctx: Any, gradient: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    return *torch.ops.qnets.norm_gradients(*ctx.saved_tensors, gradient.contiguous(), ctx.rule), *[None] * 5


torch.library.register_autograd("qnets::product", _product_backward, setup_context=_keep_for_product)
torch.library.register_autograd("qnets::norm", _norm_backward, setup_context=_keep_for_norm)
