"""What a model costs, layer by layer."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor, nn

from qnets.layers import FeatureQuantizer, QuantLayer
from qnets.layers.inspection import check_module, device_of, evaluating
from qnets.quantizers import Quantizer
from qnets.tensors import as_input, as_tensor
from qnets.torch_internals import BatchNorm, Convolution


@dataclass
class Row:
    """One layer. `parameters` and `macs` (multiply-accumulates for one example) are counts by bit width."""

    name: str
    input_bits: int | None = None
    output_shape: tuple[int, ...] | None = None
    parameters: Counter[int] = field(default_factory=Counter)
    macs: Counter[int] = field(default_factory=Counter)
    zero_share: float | None = None

    @property
    def nbytes(self) -> float:
        return sum(bits * count for bits, count in self.parameters.items()) / 8


@dataclass
class Summary:
    """The rows and their totals. It prints as a table."""

    rows: list[Row]

    @property
    def parameters(self) -> Counter[int]:
        """Parameters by bit width. A batchnorm counts as two floats a channel, which is what it folds to."""
        return sum((row.parameters for row in self.rows), Counter())

    @property
    def macs(self) -> Counter[int]:
        """Multiply-accumulates for one example, by the bit width of the wider operand."""
        return sum((row.macs for row in self.rows), Counter())

    @property
    def nbytes(self) -> float:
        """The parameters' memory at their own widths."""
        return sum(row.nbytes for row in self.rows)

    @property
    def float_nbytes(self) -> int:
        """The same as float32."""
        return 4 * self.parameters.total()

    @property
    def binary_mac_share(self) -> float:
        return self.macs[1] / max(1, self.macs.total())

    def __repr__(self) -> str:
        widths, mac_widths = sorted(self.parameters), sorted(self.macs)
        headers = ["layer", "input\nbits", "output", *(f"{bits}-bit\nparameters" for bits in widths), "KiB"]
        headers += [*(f"{bits}-bit\nMACs" for bits in mac_widths), "zero\nweights"]
        table = [
            [
                row.name,
                row.input_bits,
                row.output_shape,
                *(row.parameters[bits] for bits in widths),
                row.nbytes / 1024,
                *(row.macs[bits] for bits in mac_widths),
                None if row.zero_share is None else f"{row.zero_share:.1%}",
            ]
            for row in [*self.rows, Row("total", parameters=self.parameters, macs=self.macs)]
        ]
        return (
            f"{tabulate(table, headers, intfmt=',', floatfmt='.2f', disable_numparse=[0])}\n"
            f"{self.nbytes / 1024:.2f} KiB, against {self.float_nbytes / 2**20:.2f} MiB as float32. "
            f"Binary share of MACs: {self.binary_mac_share:.4f}."
        )


def summary(model: nn.Module, example: Any) -> Summary:
    """Runs any model on a batch (N, ...) and counts its parameters, MACs and memory. The model is left as it was.

    MACs are those of dense and convolutional modules. Ternary values count as 2 bits.
    """
    check_module(model)
    rows: dict[nn.Module, Row] = {}
    seen_levels: list[tuple[float, ...]] = []  # each quantizer's so far, to tell an input's precision by

    def note_levels(module: Any, *_: Any) -> None:
        seen_levels.append(module.levels)

    def note_input(module: nn.Module, inputs: tuple[Any, ...]) -> None:
        if inputs and isinstance(inputs[0], Tensor):
            quantizer = getattr(module, "input_quantizer", None)
            rows[module].input_bits = _bits(
                getattr(quantizer, "levels", ()) or _levels_of(inputs[0], seen_levels), inputs[0]
            )

    def note_output(module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        row = rows[module]
        row.output_shape = tuple(output.shape[1:]) if isinstance(output, Tensor) else None
        if isinstance(module, QuantLayer | nn.Linear | Convolution) and inputs:
            weight_bits = _bits(module.weight_quantizer.levels if isinstance(module, QuantLayer) else (), module.weight)
            row.macs[max(weight_bits, row.input_bits or 0)] += (
                _positions(module, inputs[0], output) * module.weight.numel()
            )

    hooks = [
        m.register_forward_hook(note_levels) for m in model.modules() if isinstance(m, Quantizer | FeatureQuantizer)
    ]
    counted: set[Tensor] = set()
    try:
        with evaluating(model):
            for name, module in _layers(model, ""):
                if module not in rows:
                    rows[module] = _row(f"{name} {type(module).__name__}".strip(), module, counted)
                    hooks += [module.register_forward_pre_hook(note_input), module.register_forward_hook(note_output)]
            model(as_input(as_tensor(example)[:1]).to(device_of(model)))
    finally:
        for hook in hooks:
            hook.remove()
    return Summary(list(rows.values()))


def _is_whole(module: nn.Module) -> bool:
    return isinstance(module, QuantLayer | Quantizer | FeatureQuantizer) or not any(True for _ in module.children())


def _layers(module: nn.Module, name: str) -> list[tuple[str, nn.Module]]:
    """The modules that get a row: whole layers, and containers with parameters of their own."""
    if _is_whole(module):
        return [(name, module)]
    own = [(name, module)] if list(module.parameters(recurse=False)) else []
    return own + [
        row for child, inner in module.named_children() for row in _layers(inner, f"{name}.{child}".lstrip("."))
    ]


def _row(name: str, layer: nn.Module, counted: set[Tensor]) -> Row:
    row = Row(name)
    if isinstance(layer, QuantLayer) and layer.weight not in counted:
        weight, scale = layer.factored_weight()
        row.parameters[_bits(layer.weight_levels, weight)] += weight.numel()
        row.parameters[32] += 0 if scale is None else len(scale)
        gates = layer.weight_sparsifier.parameters() if layer.weight_sparsifier else ()
        counted.update([layer.weight, *layer.weight_quantizer.parameters(), *gates])
    if isinstance(layer, QuantLayer | nn.Linear | Convolution):
        weight = layer.quantized_weight() if isinstance(layer, QuantLayer) else layer.weight
        row.zero_share = 1 - int(weight.count_nonzero()) / weight.numel()
    for module in layer.modules() if _is_whole(layer) else [layer]:
        if isinstance(module, BatchNorm):
            row.parameters[32] += 2 * module.num_features
            continue
        for parameter in set(module.parameters(recurse=False)) - counted:
            row.parameters[_bits((), parameter)] += parameter.numel()
            counted.add(parameter)
    return row


def _bits(levels: tuple[float, ...], tensor: Tensor) -> int:
    return (len(levels) - 1).bit_length() if levels else 8 * tensor.element_size()


def _levels_of(x: Tensor, seen: list[tuple[float, ...]]) -> tuple[float, ...]:
    """The latest quantizer's levels that hold all of `x`, which pools and reshapes may have passed on."""
    return next((levels for levels in reversed(seen) if levels and torch.isin(x, x.new_tensor(levels)).all()), ())


def _positions(layer: Any, x: Tensor, y: Tensor) -> int:
    """How many times each weight is used."""
    if getattr(layer, "transposed", False):
        return x.numel() // layer.in_channels
    if isinstance(layer, QuantLayer) and layer.weight.ndim > 2:
        y = layer.product(x, layer.weight)  # its output is pooled, and the sums before that count
    return y.numel() // len(layer.weight)
