"""Weights, thresholds and other numbers as the fields of a step."""

from typing import Any

import numpy as np

from qnets.backends.cpu.inference.choice import weight_planes
from qnets.backends.cpu.inference.fusion import Chain
from qnets.backends.cpu.kernels.bit_weights import bit_layout, weight_fields
from qnets.backends.cpu.kernels.steps import Tail
from qnets.backends.cpu.kernels.tiles import padded
from qnets.graph import Activation, Affine


def bit_fields(
    codes: np.ndarray, levels: tuple[float, ...], window: np.ndarray, input_levels: tuple[float, ...], pad_value: float
) -> dict[str, Any]:
    """For level indices (channel, input, tap)."""
    found = weight_planes(levels)
    assert found is not None
    (count, positive), by_tap = found, np.ascontiguousarray(codes.transpose(0, 2, 1))
    planes = np.stack([_packed(by_tap >= np.searchsorted(positive, plane + 1).item()) for plane in range(count)])
    channels, inputs, _ = codes.shape
    layout = bit_layout(len(planes), max(map(abs, levels)), channels, inputs, window, input_levels, pad_value)
    return weight_fields(layout, planes)


def threshold_fields(thresholds: np.ndarray, falling: np.ndarray) -> dict[str, Any]:
    """Spare lanes get NaN, so that their bits are clear whatever they hold."""
    spare = np.full((len(thresholds), -len(falling) % 16), np.nan)
    lanes = np.hstack([thresholds, spare]).astype(np.float32)
    return {"thresholds": lanes, "falling": _packed(falling[None]), "planes": len(thresholds), "channels": len(falling)}


def tail_fields(chain: Chain, channels: int, repeats: int = 1) -> dict[str, Any]:
    """For rows that hold the channels `repeats` times over."""
    numbers = np.zeros((4, channels), np.float32)
    for node in chain.nodes.values():
        if isinstance(node, Affine):
            numbers[:2] = node.scale, node.shift
        elif isinstance(node, Activation):
            numbers[2:] = node.parameters
    return {"tail": sum(Tail[stage.name] for stage in chain.nodes), "numbers": _by_vector(numbers, repeats)}


def division_fields(node: Activation, repeats: int) -> dict[str, Any]:
    """The same for a division, which is a step of its own."""
    return {"tail": Tail.DIVIDE, "numbers": _by_vector(node.parameters.repeat(4, 0), repeats)}


def _by_vector(numbers: np.ndarray, repeats: int) -> np.ndarray:
    return padded(np.tile(numbers, repeats), 1, 16).reshape(4, -1, 16).swapaxes(0, 1)


def _packed(bits: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(padded(np.packbits(bits, axis=-1, bitorder="little"), 1, 2))
