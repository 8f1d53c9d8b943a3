"""A layer's weights as bits."""

import json
from typing import Any

import torch
from torch import Tensor, nn

from qnets.ops import packed
from qnets.ops.exact_sums import exact_sums, gains
from qnets.quantizers import AbsMax, ScalingQuantizer
from qnets.quantizers.base import along
from qnets.torch_internals import buffer_table, member_tables


class PackedWeight(ScalingQuantizer):
    """The weight quantizer of a packed layer. It holds the quantized weights, so the layer needs no latent ones.

    Args:
        values: (out, ...), all from `levels`.
        scale: (out,), if there is one.
        levels: Ascending.
        exact: Whether `packed_linear` gives `exact_sums` of floats, as a `QuantLayer` does. They take longer.
    """

    codes: Tensor
    header: Tensor  # the shape and the levels as JSON, without which saved codes mean nothing
    scale: Tensor | None
    gains: Tensor | None

    def __init__(self, values: Tensor, scale: Tensor | None, levels: tuple[float, ...], exact: bool = False) -> None:
        super().__init__()
        self.shape = values.shape
        self._set_levels(levels)
        text = json.dumps([self.shape, [float(level) for level in levels]]).encode()
        self.register_buffer("header", values.new_tensor(list(text), dtype=torch.uint8))
        self.register_buffer("codes", packed.pack_codes(_codes(values.flatten(1), levels), self.coding.bits))
        self.register_buffer("scale", None if scale is None else scale.detach().contiguous().clone())
        self.register_buffer("gains", gains(values.flatten(1).int()).int()[:, None] if exact else None)
        self.register_load_state_dict_pre_hook(PackedWeight._follow_header)

    def _set_levels(self, levels: tuple[float, ...]) -> None:
        self.levels = levels
        self.coding = packed.coding_of(self.shape[0], self.shape[1:].numel(), levels)

    def _follow_header(self, state: dict[str, Any], prefix: str, *_: Any) -> None:
        """Takes on the saved levels, which may not be those of a new model: pruning adds a zero."""
        header, codes = state.get(f"{prefix}header"), state.get(f"{prefix}codes")
        if header is None or codes is None or header.is_meta:
            return
        shape, levels = json.loads(bytes(header.tolist()))
        if tuple(shape) != self.shape:
            raise RuntimeError(f"size mismatch for {prefix}codes: they hold {shape}, and the model {list(self.shape)}")
        if tuple(levels) != self.levels:
            self._set_levels(tuple(levels))
            self.header, self.codes = self.header.new_empty(header.shape), self.codes.new_empty(codes.shape)

    def factor(self, weight: Tensor) -> tuple[Tensor, Tensor | None]:  # type: ignore[override]
        """The values that it holds, in the type of `weight`, and their scale."""
        codes = packed.unpack_codes(self.codes, self.coding)
        if self.coding.step:
            values = (codes.short() * self.coding.step + self.coding.low).to(weight.dtype)
        else:
            values = codes.new_tensor(self.levels, dtype=weight.dtype)[codes.int()]
        return values.reshape(self.shape), self.scale

    def forward(self, x: Tensor) -> Tensor:
        values, scale = self.factor(x)
        return values if scale is None else values * along(scale, values, 0)

    def extra_repr(self) -> str:
        return f"{tuple(self.shape)}, bits={self.coding.bits}"


def packed_linear(layer: nn.Module, x: Tensor) -> Tensor | None:
    """input_quantizer(x) · weightsᵀ + bias on (..., in), if the layer is packed and a kernel takes this input.

    It reads the modules' tables, since for one row their attributes would cost as much as the kernel.
    """
    children, parameters, _ = member_tables(layer)
    if not isinstance(bits := children["weight_quantizer"], PackedWeight):
        return None
    held, quantizer = buffer_table(bits), children.get("input_quantizer")
    codes, scale = held["codes"], held["scale"]
    bias = parameters["bias"] if "bias" in parameters else getattr(layer, "bias", None)
    if not packed.takes_rows(x, codes, bits.coding, bias):
        return None
    absmax = quantizer.steps if type(quantizer) is AbsMax else 0
    if quantizer is not None and not absmax:
        x = quantizer(x.reshape(-1, x.shape[-1])).reshape(x.shape)
        if x.requires_grad and torch.is_grad_enabled():  # for a quantizer that was set to learn again
            return None
    if torch.is_autocast_enabled(device := "cpu" if x.is_cpu else "cuda"):
        x = x.to(torch.get_autocast_dtype(device))
    if absmax or held["gains"] is None or x.dtype != torch.float32:
        return packed.multiply(x, codes, bits.coding, absmax, scale, bias)
    y = exact_sums(lambda rows: packed.multiply(rows, codes, bits.coding), x.reshape(-1, x.shape[-1]), held["gains"])
    y = y if scale is None else y * scale
    return (y if bias is None else y + bias).reshape(*x.shape[:-1], -1)


def _codes(values: Tensor, levels: tuple[float, ...]) -> Tensor:
    """Each value's place among the levels, as uint8."""
    table = values.new_tensor(levels)
    codes = torch.bucketize(values.contiguous(), table[:-1].lerp(table[1:], 0.5), out_int32=True, right=True)
    if not (values.is_meta or torch.allclose(table[codes], values)):
        raise ValueError(f"its weights are not all among its quantizer's levels, {levels}")
    return codes.to(torch.uint8)
