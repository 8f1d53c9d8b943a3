"""The plan for a GPU that Triton can target. A kernel does a product or a max-pool, a tail and a threshold at once."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor

from qnets.backends.cuda import codes
from qnets.backends.cuda.launches import Launch, writing
from qnets.backends.cuda.layouts import Chip, Reading, reading
from qnets.backends.cuda.operations import upload
from qnets.backends.cuda.plan import INPUT, Key, Plan
from qnets.fusion import Chain, Fusion, tail_of
from qnets.graph import Conv, Dense, Graph, Node, Pool, Product, Threshold
from qnets.window import Geometry

MOST_POOLED = 16


class FusedPlan(Plan):
    """Values are held as floats, as int8 codes, or as both. Nodes that no kernel does stay torch operations."""

    def __init__(self, graph: Graph, device: torch.device, chip: Chip) -> None:
        self.chip, self.fusion, self.zeros = chip, Fusion(graph, MOST_POOLED), codes.zeros_of(graph)
        self._fused: set[int] = set()
        super().__init__(graph, device)

    def _plan(self, number: int, node: Node) -> None:
        if number in self._fused:
            return
        source = node.inputs[0]
        x = self.graph.values[source]
        match node:
            case Dense() if self._is_whole(number, node):
                self._dense(number, node)
            case Conv() if node.groups == 1 or node.weight.shape[1] > 1:  # a depthwise one would fill no tile
                self._conv(number, node)
            case Pool(kind="max"):
                read = reading(Geometry(node.window, -math.inf), x.shape[1:], x.channels, x.channels)
                self._launch(self._floats(source), read, self._chain(number))
            case _ if tail_of(node) or self._counts_codes(number):
                read = reading(Geometry(), (), x.channels, x.channels)
                if tail_of(node):
                    self._launch(self._floats(source), read, self._chain(source, number))
                else:
                    self._launch(self._floats(source), read, Chain(source), threshold=number)
            case _:
                super()._plan(number, node)

    def _is_whole(self, number: int, node: Product) -> bool:
        return codes.multiplies_codes(node, self.zeros[node.inputs[0]], self.graph.values[number].bound)

    def _counts_codes(self, number: int) -> bool:
        node = self.fusion.maker(number)
        return isinstance(node, Threshold) and codes.counts_codes(node, self.zeros[number])

    def _dense(self, number: int, node: Dense) -> None:
        """It reads through a flatten, with its weights in the order in which the codes are stored."""
        source = self.fusion.before_reshapes(node.inputs[0])
        channels = self.graph.values[source].channels
        weights = _by_tap(node.weight_values.reshape(len(node.weight), channels, -1), codes.pitch_of(channels))
        read = reading(Geometry(), (), weights[0].size, weights[0].size)
        self._on_codes(source, read, weights, self._chain(number))

    def _conv(self, number: int, node: Conv) -> None:
        source, (made, pool) = node.inputs[0], self.fusion.pool_after(number)
        if math.prod(pool).bit_count() > 1:  # a tile's rows must divide among the cells
            made, pool = number, ()
        self._fused.add(made)
        x, weights = self.graph.values[source], node.weight_values.reshape(*node.weight.shape[:2], -1)
        if self._is_whole(number, node):
            pitch = codes.pitch_of(x.channels)
            channels = pitch if node.groups == 1 else weights.shape[1]
            geometry = Geometry(node.window, int(node.pad_value) - self._zero(source), pool)
            read = reading(geometry, x.shape[1:], channels, pitch, node.groups)
            self._on_codes(source, read, _by_tap(weights, channels), self._chain(made))
        else:
            geometry = Geometry(node.window, node.pad_value, pool)
            read = reading(geometry, x.shape[1:], weights.shape[1], x.channels, node.groups)
            self._launch(self._floats(source), read, self._chain(made), upload(weights.swapaxes(1, 2), self.device))

    def _on_codes(self, source: int, read: Reading, weights: np.ndarray, chain: Chain) -> None:
        """Σ w·x = Σ w·code + zero·Σ w"""
        offsets = self._zero(source) * weights.sum((1, 2), np.int64)
        self._launch(self._codes(source), read, chain, upload(weights, self.device, np.int8), offsets)

    def _chain(self, source: int, first: int | None = None) -> Chain:
        chain = self.fusion.chain(source, first, lambda other: bool({(other, "floats"), (other, "codes")} & self._made))
        self._fused.update(chain.numbers)
        return chain

    def _launch(
        self,
        source: Key,
        read: Reading,
        chain: Chain,
        weights: Tensor | None = None,
        offsets: np.ndarray | int = 0,
        threshold: int = 0,
    ) -> None:
        """Adds a kernel's step, with the chain's first threshold fused in, or with nothing but the one given."""
        y, readers = self.graph.values[chain.end], self.fusion.readers[chain.end]
        is_alone, threshold = bool(threshold), threshold or next(filter(self._counts_codes, readers), 0)
        keeps_floats = not is_alone and readers != [threshold]
        node = self.fusion.maker(threshold)
        assert node is None or isinstance(node, Threshold)
        write, numbers = writing(chain, np.broadcast_to(offsets, y.channels), node, self._zero(threshold))
        launch = Launch(read, write, weights, upload(numbers, self.device), y.shape[1:], keeps_floats, self.chip)
        reads = [source] if chain.added is None else [source, self._floats(chain.added)]
        writes = [(chain.end, "floats")] * keeps_floats + [(threshold, "codes")] * bool(threshold)
        self._add(launch, reads, writes, y.positions * max(4 * y.channels * keeps_floats, write.pitch, read.corners))
        self._fused.add(threshold)

    def _zero(self, number: int) -> int:
        return self.zeros[number] or 0

    def _floats(self, number: int) -> Key:
        if (key := (number, "floats")) not in self._made:
            value = self.graph.values[number]
            convert = partial(codes.to_floats, zero=self._zero(number), channels=value.channels)
            self._add(convert, [(number, "codes")], [key], 4 * value.size)
        return key

    def _codes(self, number: int) -> Key:
        if (key := (number, "codes")) not in self._made:
            source = (number, "floats") if number else INPUT
            convert = partial(codes.to_codes, zero=self._zero(number))
            self._add(convert, [source], [key], 4 * self.graph.values[number].size)
        return key


def _by_tap(weights: np.ndarray, channels: int) -> np.ndarray:
    """Whole (out, in, taps) as int8 (out, taps, channels), with zeros for the spare channels."""
    return np.pad(weights.astype(np.int8).swapaxes(1, 2), [(0, 0), (0, 0), (0, channels - weights.shape[1])])
