"""What the exporters share."""

import numpy as np

from qnets.engine import PackedModel
from qnets.graph import Graph, Node, Threshold


class ExportError(ValueError):
    """The target cannot express a layer, which the message names."""


def refusal(node: Node, target: str, reason: str) -> ExportError:
    return ExportError(f"cannot export layer {node.name!r} as {target}: {reason}")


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
