"""Which kernel runs a product."""

import math
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from qnets.backends.cpu.kernels.steps import round_up
from qnets.backends.cpu.kernels.target import CPU, TARGET
from qnets.graph import Conv, Graph, Node, Product, Reshape, Value
from qnets.levels import is_signs, is_whole

MOST_PASSES = 16  # input planes × weight planes, past which floats are quicker
MOST_BITS = 2**22  # in all passes over a patch: a tile's partial sums reach four times this, and must stay exact
PASSES_OF_INT8 = 8  # on bits, that take as long as one on int8
TILE_CHANNELS = 64
MANY_WEIGHTS = 2**16  # a dense layer of this many floats waits on memory
# Time by bits of a weight, where floats take 1. AMD's cores permute and add beside their multipliers.
LOOKUP_TIME = {1: 0.55, 2: 0.8} if TARGET.name == "avx512" and CPU.startswith("znver") else {}


class Grid(NamedTuple):
    """Whole levels as low + spacing·codes, with codes of this many bits."""

    low: int
    spacing: int
    codes: np.ndarray
    bits: int


def kernel_for(graph: Graph, node: Product) -> Literal["bits", "int8", "lookup", "float"]:
    """Bits times bits, packed weights times int8, packed weights times floats, or floats times floats."""
    x, grid = graph.values[node.inputs[0]], None if is_depthwise(node) else grid_of(node.levels)
    depth, channels = node.weight[0].size, len(node.weight) // getattr(node, "groups", 1)
    padded = round_up(depth, 32 // grid.bits) if grid else 0
    takes_int8 = grid and byte_zero(graph, node) is not None and padded / 4 + 8 < depth  # 8 for a row's fixed costs
    if is_depthwise(node) and _sums_in_bytes(node, x):
        return "bits"
    if runs_on_bits(node, x) and not (takes_int8 and _passes(node, x) > PASSES_OF_INT8):
        return "bits"
    if takes_int8:
        return "int8"
    if grid is None:
        return "float"
    is_quicker = LOOKUP_TIME.get(grid.bits, math.inf) * (padded + 8) * round_up(channels, 64) < depth * channels
    return "lookup" if is_quicker or (not isinstance(node, Conv) and node.weight.size >= MANY_WEIGHTS) else "float"


def grid_of(levels: tuple[float, ...]) -> Grid | None:
    """For levels that are small whole numbers, and need four bits at most."""
    if not is_whole(levels) or max(map(abs, levels)) > 127:
        return None
    above = np.array(levels, int) - int(levels[0])
    codes = (above // (spacing := math.gcd(*above))).astype(np.uint8)
    return next((Grid(int(levels[0]), spacing, codes, bits) for bits in (1, 2, 4) if codes[-1] < 2**bits), None)


def byte_zero(graph: Graph, node: Product) -> int | None:
    """A number to take from a product's input and its padding that leaves int8, if there is one and the sums fit."""
    number = node.inputs[0]
    while number and isinstance(maker := graph.nodes[number - 1], Reshape):
        number = maker.inputs[0]
    held = (0, 255) if graph.pixels and not number else graph.values[number].levels
    numbers = (*held, getattr(node, "pad_value", 0))
    largest_sum = max(map(abs, numbers)) * max(map(abs, node.levels)) * node.weight[0].size
    fits = held and is_whole(numbers) and max(numbers) - min(numbers) <= 255 and largest_sum < 2**31
    return int(min(numbers)) + 128 if fits else None


def weight_planes(levels: tuple[float, ...]) -> tuple[int, np.ndarray] | None:
    """A weight is the largest magnitude times the mean of planes of ±1: their number, and how many are +1 by level."""
    shares = (np.array(levels) / np.abs(levels).max() + 1) / 2
    for planes in range(1, MOST_PASSES + 1):
        if np.allclose(shares * planes, np.round(shares * planes), rtol=0, atol=1e-7):
            return planes, np.round(shares * planes)
    return None


def runs_on_bits(node: Product, x: Value) -> bool:
    """Whether both the weights and the inputs have few enough evenly spaced levels."""
    if is_depthwise(node) or not (node.levels and x.levels):
        return False
    even = np.allclose(x.levels, np.linspace(x.levels[0], x.levels[-1], len(x.levels)), rtol=1e-7, atol=0)
    passes = _passes(node, x)
    return even and passes <= MOST_PASSES and passes * node.weight[0].size <= MOST_BITS


def _passes(node: Product, x: Value) -> float:
    planes = weight_planes(node.levels)
    return planes[0] * (len(x.levels) - 1) if planes else math.inf


def _sums_in_bytes(node: Product, x: Value) -> bool:
    """Whether a depthwise layer can read one plane of bits, and hold its sums in int8."""
    are_signs = is_signs(node.levels) and is_signs((*x.levels, getattr(node, "pad_value", 0)))
    return are_signs and len(x.levels) == 2 and len(node.weight) == x.channels and node.weight[0].size <= 127


def is_depthwise(node: Product) -> bool:
    """Such a layer has no channels to fill a word with, so it has a kernel of its own."""
    return isinstance(node, Conv) and node.groups > 1 and node.weight.shape[1] == 1


def with_wider_groups(node: Node, x: Value) -> Node:
    """A convolution on bits whose narrow groups are merged, with zeros between them, until they fill a tile."""
    if not (isinstance(node, Conv) and is_signs(node.levels) and runs_on_bits(node, x)):
        return node
    inputs, outputs = node.weight.shape[1], len(node.weight) // node.groups
    merged = max(n for n in range(1, max(1, TILE_CHANNELS // max(inputs, outputs)) + 1) if node.groups % n == 0)
    if merged == 1:
        return node
    is_own = np.arange(len(node.weight))[:, None] // outputs % merged == np.arange(merged * inputs) // inputs
    ones = [1] * len(node.window.kernel)
    values = np.tile(node.weight_values, (1, merged, *ones)) * is_own.reshape(*is_own.shape, *ones)
    return replace(node, weight=(values + 1).astype(np.uint8), levels=(-1.0, 0.0, 1.0), groups=node.groups // merged)
