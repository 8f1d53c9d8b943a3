"""Lowering at two sizes, which proves a graph right for others. A large image can then be lowered as a small one."""

import contextlib
import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from qnets.engine import PackedModel
from qnets.freezing.lowering import lowered
from qnets.graph import Graph, Node, Threshold, resizing
from qnets.window import Shape

SMALL = 2**11, 2**14  # positions to try: a deep network shrinks the first to nothing
USUAL_STRIDE = 32  # a multiple of most networks' total stride
LEAST_GROWTH = 16  # to the second size: a small one would hide a pool or a split that grows in jumps
UNFIT = ValueError, RuntimeError, AssertionError  # what a model or a graph raises at a size that it does not take


def graph_at_any_size(model: nn.Module, example: Tensor) -> Graph:
    """The graph for the example's size, with its `size_step` if it has one."""
    size = tuple(example.shape[2:])
    for positions in SMALL if size else ():
        least = round(positions ** (1 / len(size)))
        small = tuple(min(length, least + (length - least) % USUAL_STRIDE) for length in size)
        if 4 * math.prod(small) <= math.prod(size):
            with contextlib.suppress(*UNFIT):
                return PackedModel(_with_step(model, _cut(example, small))).resized(size).graph
    return _with_step(model, example)


def _with_step(model: nn.Module, example: Tensor) -> Graph:
    graph, numbers = lowered(model, [example])
    if numbers is not None and (step := resizing.size_step(graph)):
        # Each axis grows by another number of steps, so that none can be taken for another.
        size = tuple(
            (graph.input_shape[1:] + (-(-LEAST_GROWTH // np.array(step)) + np.arange(len(step))) * step).tolist()
        )
        with contextlib.suppress(*UNFIT):
            guess, (truth, again) = resizing.resized(graph, size), lowered(model, [_cut(example, size)])
            is_guessed = len(guess.nodes) == len(truth.nodes) and all(map(_is_same, guess.nodes, truth.nodes))
            if is_guessed and numbers == again:  # n // 40 may be the same at both sizes, but the n in it is not
                return replace(graph, size_step=step)
    return graph


def _cut(example: Tensor, size: Shape) -> Tensor:
    """The middle of its first and last rows, tiled where they are too small."""
    x = example[[0, -1]].cpu()
    for axis, length in enumerate(size, 2):
        x = x.index_select(axis, (torch.arange(length) + (x.shape[axis] - length) // 2) % x.shape[axis])
    return x


def _is_same(one: Node, other: Node) -> bool:
    def equal(a: object, b: object) -> bool:
        if isinstance(one, Threshold) and isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
            return a.shape == b.shape and np.allclose(a, b, atol=1e-3)  # the example bears on how ties are placed
        return np.array_equal(a, b) if isinstance(a, np.ndarray) and isinstance(b, np.ndarray) else a == b

    return type(one) is type(other) and all(map(equal, one.stored.values(), other.stored.values()))
