"""What the exporters share."""

from collections.abc import Sequence

import numpy as np

from qnets.engine import PackedModel
from qnets.graph import Activation, Affine, Graph, Node, Threshold


class ExportError(ValueError):
    """The target cannot express a layer, which the message names."""


def refusal(node: Node, target: str, reason: str) -> ExportError:
    return ExportError(f"cannot export layer {node.name!r} as {target}: {reason}")


def unknown(node: Node, target: str) -> ExportError:
    return refusal(node, target, f"this exporter does not know {node.operation}")


def is_scaling(node: Node) -> bool:
    """Whether it only multiplies, divides and shifts each channel by constants."""
    return isinstance(node, Affine) or (isinstance(node, Activation) and node.kind == "divide")


def composed(scaling: Sequence[Node], channels: int) -> tuple[np.ndarray, np.ndarray]:
    """The scale and shift, in float64, that such nodes come to."""
    scale, shift = np.ones(channels), np.zeros(channels)
    for node in scaling:
        if isinstance(node, Affine):
            scale, shift = scale * node.scale, shift * node.scale + node.shift
        else:
            assert isinstance(node, Activation)
            scale, shift = scale / node.parameters[0], shift / node.parameters[0]
    return scale, shift


def graph_of(packed: PackedModel) -> Graph:
    if not isinstance(packed, PackedModel):
        raise TypeError(
            f"expected a packed model, got a {type(packed).__name__}; use qnets.freeze(model, example) first"
        )
    return packed.graph


def whole_thresholds(node: Threshold, bound: int) -> np.ndarray:
    """The thresholds as integers that do the same to every whole number within ±bound."""
    return np.ceil(node.thresholds.astype(np.float64)).clip(-bound - 1, bound + 1).astype(np.int64)


def spacing(levels: tuple[float, ...]) -> float | None:
    """The step between levels, if it is even."""
    steps = np.diff(levels)
    return float(steps.mean()) if np.allclose(steps, steps[0]) else None
