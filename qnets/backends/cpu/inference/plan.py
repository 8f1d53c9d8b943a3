"""From a graph to the steps that the kernels run.

Planning goes in the graph's order, but a threshold becomes a step only when something reads it, as bits or as floats.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from qnets.backends.cpu.inference import weights
from qnets.backends.cpu.inference.arena import Buffer, place
from qnets.backends.cpu.inference.choice import byte_zero, is_depthwise, kernel_for
from qnets.backends.cpu.inference.fusion import Chain, Fusion, tail_of
from qnets.backends.cpu.kernels.product import CHUNK, float_fields, scratch_bytes
from qnets.backends.cpu.kernels.steps import Kind, bit_bytes, make_step
from qnets.graph import Activation, Conv, Graph, Join, Node, Pool, Product, Reshape, Threshold, Value, Window
from qnets.window import Geometry

CACHE_BYTES = 2**18  # images run together while their values fit in this
MOST_AT_ONCE = 32
CHUNK_ELEMENTS = 2**13
PRODUCTS_A_MICROSECOND = {"bits": 600_000, "int8": 150_000, "lookup": 40_000, "float": 30_000}


class Plan:
    """The steps, and the memory that they need.

    Attributes:
        steps: STEP records, whose addresses point into arrays that this plan keeps.
        at_once: The most images that go through the steps together.
        microseconds: A rough cost of one image, for choosing how many threads are worth waking.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph, self.fusion = graph, Fusion(graph)
        self._fused: set[int] = set()
        self.microseconds = 0.0
        self._drafts: list[dict[str, Any]] = []
        self._floats: dict[int, Buffer] = {}
        self._bits: dict[tuple[int, int, int], Buffer] = {}
        self._bytes: dict[tuple[int, int], Buffer] = {}

        size = graph.values[0].size
        self._flat_input = self._add(Kind.INPUT, Buffer(size, 4), Buffer(size, 4), chunk=2**16)
        for number, node in enumerate(graph.nodes, 1):
            if not isinstance(node, Threshold | Reshape) and number not in self._fused:
                self._plan(number, node)
        result = graph.values[-1]
        flat = self._reshaped(self.floats(len(graph.nodes)), result.shape, (result.size,))
        self._add(Kind.MAP, flat, Buffer(1, 4 * result.size), source_stride=4 * result.size)
        self._finish()

    def _finish(self) -> None:
        ends = [draft[end] for draft in self._drafts for end in ("source", "other", "target")]
        buffers = list(dict.fromkeys(buffer for buffer, _ in ends[2:-1]))  # all but the caller's input and output
        self.at_once = max(1, min(MOST_AT_ONCE, CACHE_BYTES // place(buffers, 1)))
        self.arena_bytes = place(buffers, self.at_once) + 128  # for aligning the start, and for vectors that overrun
        self.scratch_bytes = max(
            scratch_bytes(draft.get("patch_stride", 0), draft["kind"] <= Kind.MASKED_PRODUCT) for draft in self._drafts
        )
        for draft in self._drafts:
            draft.update({end: draft[end][0].start + draft[end][1] for end in ("source", "other", "target")})
        self._arrays: list[np.ndarray] = []
        self.steps = np.concatenate([make_step(draft, self._arrays) for draft in self._drafts])
        self._drafts.clear()

    def _add(
        self,
        kind: Kind,
        source: Buffer,
        target: Buffer,
        other: Buffer | None = None,
        *,
        read: int = 0,
        write: int = 0,
        **fields: Any,
    ) -> Buffer:
        """Adds a step that begins at byte `read` of each source row and at float `write` of each target row."""
        for buffer in (source, other or source, target):
            buffer.touch(len(self._drafts))
        channels = fields.get("channels", target.stride // 4)
        usual: dict[str, Any] = {"kind": kind, "channels": channels, "chunk": max(1, CHUNK_ELEMENTS // channels)}
        usual.update(source=(source, read), source_stride=source.stride, source_positions=source.positions)
        usual.update(target=(target, 4 * write), target_stride=target.stride, positions=target.positions)
        usual.update(other=(other or source, 0), pooled=1)
        self._drafts.append(usual | fields)
        self.microseconds += target.positions * channels / 5000
        return target

    def floats(self, number: int) -> Buffer:
        """A value as floats, channels last. Only its size is certain: its rows may be those of another shape."""
        if number not in self._floats:
            value, node = self.graph.values[number], self.fusion.maker(number)
            if isinstance(node, Threshold):
                fields = weights.level_fields(node) | _rows_of(value)
                made = self._add(Kind.LEVELS, self._compared(node), _floats_for(value), **fields)
            elif node and (source := self.fusion.before_reshapes(number)):
                made = self._reshaped(self.floats(source), self.graph.values[source].shape, value.shape)
            else:
                made = self._reshaped(self._flat_input, (value.size,), value.shape)
            self._floats[number] = made
        return self._floats[number]

    def bits(self, number: int, start: int, stop: int) -> Buffer:
        """Some channels of a quantized value as planes of bits."""
        if (number, start, stop) not in self._bits:
            value, node = self.graph.values[number], self.fusion.maker(number)
            if isinstance(node, Threshold):
                source, thresholds, falling = self._compared(node), node.thresholds, node.falling
            else:
                source, falling = self.floats(number), np.zeros(value.channels, bool)
                thresholds = np.repeat(np.array(value.levels[1:], np.float32)[:, None], value.channels, 1)
            fields = weights.threshold_fields(thresholds[:, start:stop], falling[start:stop]) | _rows_of(value)
            target = _bits_for(value, stop - start)
            fields.update(read=4 * start, chunk=CHUNK)
            self._bits[number, start, stop] = self._add(Kind.PACK, source, target, **fields)
        return self._bits[number, start, stop]

    def bytes(self, number: int, zero: int) -> Buffer:
        """A value of whole numbers, less `zero`, as int8."""
        if (number, zero) not in self._bytes:
            target = Buffer(self.graph.values[number].size, 1)
            self._bytes[number, zero] = self._add(Kind.BYTES, self.floats(number), target, channels=1, low=zero)
        return self._bytes[number, zero]

    def _compared(self, node: Threshold) -> Buffer:
        return self._repeated(node.inputs[0], node.repeat)

    def _repeated(self, number: int, times: int) -> Buffer:
        """A value with each channel `times` times over."""
        if times == 1:  # the usual case, which need not build a table only to find that it changes nothing
            return self.floats(number)
        return self._shuffled(self.floats(number), np.arange(self.graph.values[number].size).repeat(times))

    def _reshaped(self, source: Buffer, old: tuple[int, ...], new: tuple[int, ...]) -> Buffer:
        stored_at = np.arange(math.prod(old)).reshape(-1, old[0]).T
        return self._shuffled(source, stored_at.reshape(new[0], -1).T.ravel())

    def _shuffled(self, source: Buffer, order: np.ndarray) -> Buffer:
        size = source.positions * source.stride // 4
        if np.array_equal(order, np.arange(size)):
            return source
        return self._add(
            Kind.SHUFFLE, source, Buffer(len(order), 4), window=order.astype(np.int32), source_positions=size
        )

    def _plan(self, number: int, node: Node) -> None:
        x, y = self.graph.values[node.inputs[0]], self.graph.values[number]
        match node:
            case Conv() if is_depthwise(node):
                source = self._repeated(node.inputs[0], y.channels // x.channels)
                taps = node.weight_values.reshape(y.channels, -1).T
                self._pool(number, Kind.WEIGHTED_POOL, source, node.window, node.pad_value, weights=taps, divisor=1)
            case Product():
                self._product(number, node)
            case Pool(kind="max"):
                self._pool(number, Kind.MAX_POOL, self.floats(node.inputs[0]), node.window, -np.inf, divisor=1)
            case Pool(kind="mean"):
                count = math.prod(node.window.kernel)
                self._pool(number, Kind.WEIGHTED_POOL, self.floats(node.inputs[0]), node.window, 0, divisor=count)
            case Join(kind="concat"):
                self._concatenate(number, node)
            case Activation(kind="divide"):
                self._map(node, Chain(number), partial(weights.division_fields, node))
            case Activation() if not tail_of(node):
                source = self.floats(node.inputs[0])
                self._floats[number] = self._add(Kind[node.kind.upper()], source, _floats_for(y), **_rows_of(y))
            case _ if tail_of(node):
                chain = self._chain(node.inputs[0], number, number)
                self._map(node, chain, partial(weights.tail_fields, chain, y.channels))
            case _:
                raise ValueError(f"the engine does not know {node.operation}")

    def _concatenate(self, number: int, node: Join) -> None:
        target, written = _floats_for(self.graph.values[number]), 0
        for index in node.inputs:
            part = self.graph.values[index]
            self._add(Kind.MAP, self.floats(index), target, write=written, channels=part.channels, **_rows_of(part))
            written += part.channels
        self._floats[number] = target

    def _map(self, node: Node, chain: Chain, fields_for: Callable[[int], dict[str, Any]]) -> None:
        """A chain of pointwise nodes. Several rows are taken as one where that fills the vectors."""
        y = self.graph.values[chain.end]
        merged = 1 if y.channels % 16 == 0 else math.gcd(y.positions, 16)
        target = Buffer(y.positions // merged, 4 * y.channels * merged)
        source, other = self.floats(node.inputs[0]), None if chain.added is None else self.floats(chain.added)
        fields = fields_for(merged)
        self._floats[chain.end] = self._add(Kind.MAP, source, target, other, source_stride=target.stride, **fields)

    def _pool(self, number: int, kind: Kind, source: Buffer, window: Window, fill: float, **fields: Any) -> None:
        x, y = self.graph.values[self.graph.nodes[number - 1].inputs[0]], self.graph.values[number]
        table = window.table(x.shape[1:])
        self.microseconds += y.size * table.shape[-1] / 10_000
        fields.update(window=table, taps=table.shape[-1], padding=np.full(y.channels, fill, np.float32))
        fields.update(source_positions=x.positions, **_rows_of(y))
        self._floats[number] = self._add(kind, source, _floats_for(y), **fields)

    def _product(self, number: int, node: Product) -> None:
        index, groups, pad_value = self.fusion.read_by(node), getattr(node, "groups", 1), getattr(node, "pad_value", 0)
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
        target = _bits_for(y, y.channels) if packed else _floats_for(y)
        target.overwrites = other if kernel == "bits" else None  # adding in place keeps a large image in the cache

        parts = node.weight_values if kernel == "float" else node.weight
        for group, part in enumerate(parts.reshape(groups, y.channels // groups, inputs, -1)):
            if kernel == "bits":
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


def _floats_for(value: Value) -> Buffer:
    return Buffer(value.positions, 4 * value.channels)


def _bits_for(value: Value, channels: int) -> Buffer:
    return Buffer(value.positions, (len(value.levels) - 1) * bit_bytes(channels))


def _rows_of(value: Value) -> dict[str, Any]:
    """Reads floats as this value's rows, whichever shape they were written in."""
    return {"source_stride": 4 * value.channels}
