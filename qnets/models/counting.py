"""What a model costs, layer by layer."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from qnets.layers import FeatureQuantizer, L0Gate, QuantLayer
from qnets.layers.in_place import QuantizedInPlace, in_place_weights
from qnets.layers.inspection import as_taken, check_module, device_of, evaluating
from qnets.models.products import watching_products
from qnets.quantizers import Quantizer
from qnets.tensors import as_input, as_tensors, called, mapped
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

    MACs are those of every matrix product and convolution, whatever makes it. Ternary values count as 2 bits.
    """
    check_module(model)
    x = as_taken(model, mapped(lambda part: as_input(part[:1]).to(device_of(model)), as_tensors(example)))
    tally, rows = _Tally(), {}
    counted: set[Tensor] = set()
    stored: set[Tensor] = set()
    with evaluating(model), ExitStack() as stack:
        for name, module in _layers(model, ""):
            if module not in rows:
                rows[module] = _row(f"{name} {type(module).__name__}".strip(), module, counted, stored)
                tally.watch(module, rows[module], stack)
        for module in model.modules():
            if isinstance(module, Quantizer | FeatureQuantizer):
                stack.enter_context(module.register_forward_hook(tally.note_levels))
            elif isinstance(module, ParametrizationList):  # making a weight is no cost of an example
                tally.watch(module, Row(""), stack)
        with watching_products(tally.note_product):
            called(model, x)
    return Summary([row for module, row in rows.items() if _is_whole(module) or row.parameters or row.macs])


class _Tally:
    """Gives each product to the row of the module that is running, by the width of its operands."""

    def __init__(self) -> None:
        self.running: list[tuple[nn.Module, Row]] = []
        self.levels: list[tuple[float, ...]] = []  # each quantizer's so far, to tell an operand's precision by
        self.weight_bits: dict[int, int] = {}  # of weights that are quantized in place, by the address of their memory

    def watch(self, module: Any, row: Row, stack: ExitStack) -> None:
        def enter(_: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
            self.running.append((module, row))
            if isinstance(x := next(iter((*arguments, *options.values())), None), Tensor):
                declared = getattr(getattr(module, "input_quantizer", None), "levels", ())
                row.input_bits = _bits(declared, x) if declared else self._bits_of(x)

        def leave(_: nn.Module, __: Any, output: Any) -> None:
            self.running.pop()
            row.output_shape = tuple(output.shape[1:]) if isinstance(output, Tensor) else None

        stack.enter_context(module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True))
        stack.enter_context(module.register_forward_hook(leave))
        if parts := in_place_weights(module):
            module.held = module.quantized_weights()
            stack.callback(setattr, module, "held", None)
            for part in parts:
                weight = module.held[part.name]
                self.weight_bits[weight.untyped_storage().data_ptr()] = _bits(part.weight_levels, weight)

    def note_levels(self, quantizer: Any, *_: Any) -> None:
        self.levels = [*(levels for levels in self.levels if levels != quantizer.levels), quantizer.levels]

    def note_product(self, macs: int, operands: Sequence[Tensor]) -> None:
        module, row = self.running[-1]
        if isinstance(module, QuantLayer):  # its operands may be scaled to whole numbers by now
            row.macs[max(_bits(module.weight_levels, operands[-1]), row.input_bits or 0)] += macs
        else:
            row.macs[max(map(self._bits_of, operands))] += macs

    def _bits_of(self, x: Tensor) -> int:
        """By the latest quantizer whose levels hold all of `x`, which pools and reshapes may have passed on."""
        if x.layout is not torch.strided:
            return _bits((), x)
        if bits := self.weight_bits.get(x.untyped_storage().data_ptr()):
            return bits
        candidates = reversed(self.levels) if x.is_floating_point() and not isinstance(x, nn.Parameter) else ()
        return _bits(
            next((levels for levels in candidates if levels and torch.isin(x, x.new_tensor(levels)).all()), ()), x
        )


def _parts(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """The children that are layers in their own right."""
    if isinstance(module, QuantLayer | Quantizer | FeatureQuantizer):
        return []
    children = [(name, child) for name, child in module.named_children() if name != "parametrizations"]
    is_converted = isinstance(module, QuantizedInPlace)
    return [(name, child) for name, child in children if not (is_converted and isinstance(child, Quantizer))]


def _is_whole(module: nn.Module) -> bool:
    return not _parts(module)


def _layers(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    yield name, module
    for child, part in _parts(module):
        yield from _layers(part, f"{name}.{child}".lstrip("."))


def _row(name: str, layer: nn.Module, counted: set[Tensor], stored: set[Tensor]) -> Row:
    """`counted` holds the parameters not to count as floats, and `stored` the quantized weights that have a row."""
    row = Row(name)
    parts: list[Any] = [layer] if isinstance(layer, QuantLayer) else in_place_weights(layer)
    for part in parts:
        if (latent := next(iter(part.latent_weights()), part.weight)) not in stored:
            weight, scale = part.factored_weight()
            row.parameters[_bits(part.weight_levels, weight)] += weight.numel()
            row.parameters[32] += 0 if scale is None else len(scale)
            stored.add(latent)
        counted.update([*part.latent_weights(), *part.weight_quantizer.parameters()])
    weights = [part.quantized_weight() for part in parts]
    if weights := weights or ([layer.weight] if isinstance(layer, nn.Linear | Convolution) else []):
        row.zero_share = 1 - sum(int(w.count_nonzero()) for w in weights) / sum(w.numel() for w in weights)
    elsewhere = {module for _, part in _parts(layer) for module in part.modules()}
    for module in (module for module in layer.modules() if module not in elsewhere):
        if isinstance(module, BatchNorm):
            row.parameters[32] += 2 * module.num_features
        elif not isinstance(module, L0Gate):
            for parameter in set(module.parameters(recurse=False)) - counted:
                row.parameters[_bits((), parameter)] += parameter.numel()
                counted.add(parameter)
    return row


def _bits(levels: tuple[float, ...], tensor: Tensor) -> int:
    return (len(levels) - 1).bit_length() if levels else 8 * tensor.element_size()
