"""From a graph to the steps that the kernels run, in the graph's order."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from qnets.backends.cpu.inference import weights
from qnets.backends.cpu.inference.arena import Buffer, place
from qnets.backends.cpu.inference.choice import byte_zero, is_depthwise, kernel_for, with_wider_groups
from qnets.backends.cpu.inference.forms import Forms, bits_for, floats_for, indices, rows_of
from qnets.backends.cpu.inference.fusion import ON_VECTORS, Chain, steps_of, tail_of
from qnets.backends.cpu.kernels.depthwise import depthwise_fields
from qnets.backends.cpu.kernels.product import float_fields, scratch_bytes
from qnets.backends.cpu.kernels.steps import Kind, make_step
from qnets.graph import Activation, Constant, Conv, Graph, Join, Node, Pool, Product, Remap, Reshape, Threshold
from qnets.window import Geometry

CACHE_BYTES = 2**18  # images run together while their values fit in this
MOST_AT_ONCE = 32
PRODUCTS_A_MICROSECOND = {"bits": 600_000, "int8": 150_000, "lookup": 40_000, "float": 30_000}


class Plan(Forms):
    """The steps, and the memory that they need.

    Attributes:
        steps: STEP records, whose addresses point into arrays that this plan keeps.
        at_once: The most images that go through the steps together.
        microseconds: A rough cost of one image, for choosing how many threads are worth waking.
    """

    def __init__(self, graph: Graph) -> None:
        graph = replace(graph, nodes=tuple(with_wider_groups(n, graph.values[n.inputs[0]]) for n in graph.nodes))
        super().__init__(graph)
        self._fused: set[int] = set()
        for number, node in enumerate(graph.nodes, 1):
            if not isinstance(node, Threshold | Reshape | Remap) and number not in self._fused:
                self._plan(number, node)
        result = graph.values[-1]
        flat = self._reshaped(self.floats(len(graph.nodes)), result.shape, (result.size,))
        self._add(Kind.MAP, flat, Buffer(1, 4 * result.size), source_stride=4 * result.size)
        self._finish()

    def _finish(self) -> None:
        ends = [draft[end] for draft in self._drafts for end in ("source", "other", "target")]
        buffers = list(dict.fromkeys(buffer for buffer, _ in ends[2:-1]))  # all but the caller's input and output
        self.at_once = max(1, min(MOST_AT_ONCE, CACHE_BYTES // place(buffers, 1)))
        self.arena_bytes = place(buffers, self.at_once) + 384  # for aligning the start, and for vectors that overrun
        self.scratch_bytes = max(
            scratch_bytes(draft.get("patch_stride", 0), draft["kind"] <= Kind.MASKED_PRODUCT) for draft in self._drafts
        )
        for draft in self._drafts:
            draft.update({end: draft[end][0].start + draft[end][1] for end in ("source", "other", "target")})
        self._arrays: list[np.ndarray] = []
        self.steps = np.concatenate([make_step(draft, self._arrays) for draft in self._drafts])
        self._drafts.clear()

    def _plan(self, number: int, node: Node) -> None:
        y = self.graph.values[number]
        match node:
            case Product():
                self._product(number, node)
            case Pool(kind="max" | "mean"):
                self._pool(number, node)
            case Constant():
                numbers, target = np.moveaxis(node.numbers, 0, -1), Buffer(1, 4 * y.size)
                self._floats[number] = self._add(Kind.CONSTANT, target, target, weights=numbers)
            case Join(kind="multiply" | "divide"):
                self._combine(number, node)
            case Join(kind="concat"):
                self._concatenate(number, node)
            case Activation(kind="divide"):
                self._map(node, Chain(number), partial(weights.division_fields, node))
            case Activation() if node.kind in ON_VECTORS:
                self._map(node, Chain(number), lambda _: {}, Kind[node.kind.upper()])
            case Activation() if not tail_of(node):
                source = self.floats(node.inputs[0])
                self._floats[number] = self._add(Kind[node.kind.upper()], source, floats_for(y), **rows_of(y))
            case _ if tail_of(node):
                chain = self._chain(node.inputs[0], number, number)
                fields_for, kind = partial(weights.tail_fields, chain, y.channels), Kind.MAP
                if (last := self.fusion.activation_after(chain.end)) and isinstance(
                    after := self.fusion.maker(last), Activation
                ):
                    chain.end, kind = last, Kind[after.kind.upper()]
                    self._fused.add(last)
                self._map(node, chain, fields_for, kind)
            case _:
                raise ValueError(f"the engine does not know {node.operation}")

    def _concatenate(self, number: int, node: Join) -> None:
        target, written = floats_for(self.graph.values[number]), 0
        for index in node.inputs:
            part = self.graph.values[index]
            self._add(Kind.MAP, self.floats(index), target, write=written, channels=part.channels, **rows_of(part))
            written += part.channels
        self._floats[number] = target

    def _map(
        self, node: Node, chain: Chain, fields_for: Callable[[int], dict[str, Any]], kind: Kind = Kind.MAP
    ) -> None:
        """A chain of pointwise nodes. Several rows are taken as one where that fills the vectors."""
        y = self.graph.values[chain.end]
        merged = 1 if y.channels % 16 == 0 else math.gcd(y.positions, 16)
        target = Buffer(y.positions // merged, 4 * y.channels * merged)
        source, other = self.floats(node.inputs[0]), None if chain.added is None else self.floats(chain.added)
        fields, target.overwrites = fields_for(merged), source
        self._floats[chain.end] = self._add(kind, source, target, other, source_stride=target.stride, **fields)

    def _combine(self, number: int, node: Join) -> None:
        """A second value that is neither whole nor one number for each channel is first expanded."""
        y, second = self.graph.values[number], self.graph.values[node.inputs[1]]
        if second.channels == y.channels and second.positions in (1, y.positions):
            other, positions = self.floats(node.inputs[1]), second.positions
        else:
            other, positions = (
                self._gathered(node.inputs[1], np.broadcast_to(indices(second.shape), y.shape)),
                y.positions,
            )
        kind, source = Kind[node.kind.upper()], self.floats(node.inputs[0])
        target = replace(floats_for(y), overwrites=source)
        self._floats[number] = self._add(kind, source, target, other, other_positions=positions, **rows_of(y))

    def _pool(self, number: int, node: Pool) -> None:
        x, y = self.graph.values[node.inputs[0]], self.graph.values[number]
        table, is_max = node.window.table(x.shape[1:]), node.kind == "max"
        self.microseconds += y.size * table.shape[-1] / 10_000
        fields = {"window": table, "taps": table.shape[-1], "divisor": 1 if is_max else table.shape[-1]}
        fields |= {
            "padding": np.full(y.channels, -np.inf if is_max else 0, np.float32),
            "source_positions": x.positions,
        }
        kind, source = Kind.MAX_POOL if is_max else Kind.MEAN_POOL, self.floats(node.inputs[0])
        self._floats[number] = self._add(kind, source, floats_for(y), **fields | rows_of(y))

    def _product(self, number: int, node: Product) -> None:
        index, groups, pad_value = self.fusion.read_by(node), steps_of(node), getattr(node, "pad_value", 0)
        x, kernel = self.graph.values[index], kernel_for(self.graph, node)
        made, pool = self.fusion.pool_after(number)
        if isinstance(node, Conv):
            table = Geometry(node.window, pool=pool).table(x.shape[1:])
        else:  # one window over all of the positions that were flattened for it
            table = np.arange(x.positions, dtype=np.int32)[None, None]
        packed = self.fusion.threshold_after(made) if groups == 1 else None
        chain = self._chain(made, None, number) if groups == 1 else Chain(made)
        other = None if chain.added is None else self.floats(chain.added)
        y, inputs = self.graph.values[packed or made], x.channels // groups
        target = bits_for(y, y.channels) if packed else floats_for(y)
        target.overwrites = other if kernel == "bits" else None  # adding in place keeps a large image in the cache

        parts = node.weight_values if kernel == "float" or is_depthwise(node) else node.weight
        for group, part in enumerate(
            parts.reshape(groups, y.channels // groups, 1 if is_depthwise(node) else inputs, -1)
        ):
            if is_depthwise(node):
                source = self.bits(index, 0, inputs) if kernel == "bits" else self._repeated(index, len(part) // inputs)
                fields = depthwise_fields(part[:, 0], table, pad_value, x.levels if kernel == "bits" else ())
                fields.update({} if kernel == "bits" else rows_of(y), source_positions=x.positions)
            elif kernel == "bits":
                source = self.bits(index, group * inputs, (group + 1) * inputs)
                fields = weights.bit_fields(part, node.levels, table, x.levels, pad_value)
            else:
                zero = byte_zero(self.graph, node) if kernel == "int8" else None
                source, size = (self.floats(index), 4) if zero is None else (self.bytes(index, zero), 1)
                if kernel == "float":
                    fields = float_fields(part, table, pad_value)
                else:
                    fields = weights.packed_fields(part, node.levels, table, pad_value, zero)
                fields.update(read=size * group * inputs, source_stride=size * x.channels, source_positions=x.positions)
            if isinstance(node, Conv) and groups == node.window.dilation[-1] == 1:
                fields["adjacent"] = node.window.kernel[-1]
            if packed and isinstance(threshold := self.fusion.maker(packed), Threshold):
                fields |= weights.threshold_fields(threshold.thresholds, threshold.falling)
            fields |= weights.tail_fields(chain, y.channels)
            self._add(fields.pop("kind"), source, target, other, write=group * len(part), **fields)
        if packed:
            self._bits[packed, 0, y.channels] = target
        else:
            self._floats[chain.end] = target
        self._fused.add(made)
        self.microseconds += len(table) * table.shape[1] * node.weight.size / PRODUCTS_A_MICROSECOND[kernel]

    def _chain(self, source: int, first: int | None, planning: int) -> Chain:
        chain = self.fusion.chain(source, first, lambda other: other < planning or other in self._floats)
        self._fused.update(chain.numbers)
        return chain
