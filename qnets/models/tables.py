"""A ready network for tables."""

from typing import Any

from torch import Tensor, nn

from qnets.checks import FEW
from qnets.layers import Denormalize, FeatureQuantizer, Normalize, QuantDense
from qnets.layers.targets import mean_and_spread
from qnets.models.networks import check_flag
from qnets.tensors import as_labels, as_tensor


def tabular(
    x: Any,
    y: Any,
    *,
    task: str | None = None,
    quantized: bool = True,
    hidden: int = 512,
    thresholds: int = 16,
    dropout: float = 0.1,
) -> nn.Sequential:
    """Learned thresholds on each feature, then two ternary layers with a sign between. Features may be NaN.

    The float twin has standardized features, float weights and a ReLU, and takes no NaN.

    Args:
        x: The training rows (N, features).
        y: Their targets. Indices or text (N,) are classes, and floats (N,) or (N, C) are amounts.
        task: "classes" or "regression", where whole numbers leave that in doubt.
        quantized: False makes the twin.
        hidden: The number of hidden units.
        thresholds: For each feature.
        dropout: The share of the hidden layer's inputs that training drops.
    """
    check_flag(quantized)
    x, (y, names) = as_tensor(x).float(), as_labels(y, None)
    task = "classes" if names else task
    if x.ndim != 2 or y.ndim > 2 or task not in (None, "classes", "regression"):
        raise ValueError(f"expected a table of classes or amounts, got {tuple(x.shape)}, {tuple(y.shape)} and {task=}")
    are_classes = task == "classes" if task else _are_classes(y)
    outputs, tail = (int(y.max()) + 1, []) if are_classes else (y[0].numel(), [Denormalize(y)])
    if not quantized:
        if x.isnan().any():
            raise ValueError("the float twin takes no missing values; fill them in first")
        first = Normalize(*(part.tolist() for part in mean_and_spread(x)))
        layers = [nn.Linear(x.shape[1], hidden), nn.ReLU(), nn.Linear(hidden, outputs)]
        return nn.Sequential(first, nn.Dropout(dropout), *layers, *tail)
    bits = FeatureQuantizer(x.shape[1], thresholds, x, missing_indicator=bool(x.isnan().any()))
    layers = [QuantDense(bits.out_features, hidden), QuantDense(hidden, outputs, output_quantizer=None)]
    return nn.Sequential(bits, nn.Dropout(dropout), *layers, *tail)


def _are_classes(y: Tensor) -> bool:
    count = len(y.unique())
    if y.is_floating_point() and (count > FEW or (y % 1).any()):
        return False
    if not y.is_floating_point() and y[0].numel() == 1 and int(y.max()) < max(FEW, min(2 * count, len(y) / 5)):
        return True
    raise ValueError(
        'the targets are whole numbers that may be classes or amounts; pass task="classes" or "regression"'
    )
