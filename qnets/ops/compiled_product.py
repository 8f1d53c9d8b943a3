"""The product as an operation of torch.library, so that torch.compile keeps the CPU's kernels.

Its tensors are channels-last, (N, *size, C). Whether they hold signs shows only when it runs, so both passes fall back
on the definition.
"""

from typing import Any

import torch
from torch import Tensor

from qnets import torch_internals
from qnets.backends.cpu import operations as cpu
from qnets.backends.cpu.memory_order import channels_last, is_usual_order, new_choices
from qnets.ops.plain_product import plain_product
from qnets.window import Geometry, Window


def compiled_product(x: Tensor, weight: Tensor, geometry: Geometry, exact: bool) -> Tensor:
    """`plain_product`'s result. The changes of memory order stay outside, where the compiler fuses them."""
    window, pad_value, pool = geometry
    sizes = [*window.kernel, *window.stride, *window.dilation, *window.before, *window.after, *pool]
    sums = _product(channels_last(x), channels_last(weight), sizes, float(pad_value), exact)[0].movedim(-1, 1)
    return sums.contiguous() if is_usual_order(x) else sums


def _operands(x: Tensor, weight: Tensor, sizes: list[int], pad_value: float) -> tuple[Tensor, Tensor, Geometry]:
    dims = x.ndim - 2
    *window, pool = (tuple(sizes[part * dims : (part + 1) * dims]) for part in range(6))
    return x.movedim(-1, 1), weight.movedim(-1, 1), Geometry(Window(*window), pad_value, pool)


def _defined(x: Tensor, weight: Tensor, geometry: Geometry, exact: bool) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        return channels_last(plain_product(x, weight, geometry, exact))


@torch.library.custom_op("qnets::product", mutates_args=())
def _product(x: Tensor, weight: Tensor, sizes: list[int], pad_value: float, exact: bool) -> tuple[Tensor, Tensor]:
    """The pooled sums, and which window each pool chose."""
    x, weight, geometry = _operands(x, weight, sizes, pad_value)
    if prepared := cpu.prepare_product(x, weight, None, geometry):
        return prepared[0].forward(*prepared[1])
    sums = _defined(x, weight, geometry, exact)
    return sums, new_choices(sums, geometry).zero_()


@_product.register_fake
def _(x: Tensor, weight: Tensor, sizes: list[int], pad_value: float, exact: bool) -> tuple[Tensor, Tensor]:
    x, weight, geometry = _operands(x, weight, sizes, pad_value)
    sums = x.new_empty(x.shape[0], *geometry.output_size(x.shape[2:]), weight.shape[0])
    return sums, new_choices(sums, geometry)


@torch.library.custom_op("qnets::product_gradients", mutates_args=())
def _gradients(
    gradient: Tensor, choices: Tensor, x: Tensor, weight: Tensor, sizes: list[int], pad_value: float, wanted: list[bool]
) -> list[Tensor]:
    """The `wanted` ones of the input's and the weight's."""
    x, weight, geometry = _operands(x, weight, sizes, pad_value)
    if prepared := cpu.prepare_product(x, weight, None, geometry):
        found = prepared[0].backward(gradient.contiguous(), choices, wanted, *prepared[1])
        return [part.contiguous() for part in found if part is not None]
    with torch_internals.autograd_restored():
        x, weight = x.detach().requires_grad_(wanted[0]), weight.detach().requires_grad_(wanted[1])
        leaves = [leaf for leaf in (x, weight) if leaf.requires_grad]
        found = torch.autograd.grad(_defined(x, weight, geometry, False), leaves, gradient)
    return list(map(channels_last, found))


@_gradients.register_fake
def _(gradient: Tensor, choices: Tensor, x: Tensor, weight: Tensor, *settings: Any) -> list[Tensor]:
    return [part.new_empty(part.shape) for part, is_wanted in zip((x, weight), settings[-1], strict=True) if is_wanted]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1], *inputs[:2])
    ctx.settings = inputs[2:4]


def _backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    wanted = list(ctx.needs_input_grad[:2])
    found = iter(_gradients(gradient, *ctx.saved_tensors, *ctx.settings, wanted))
    return *(next(found) if is_wanted else None for is_wanted in wanted), None, None, None


_product.register_autograd(_backward, setup_context=_keep)
