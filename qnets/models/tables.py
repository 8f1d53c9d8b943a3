"""A ready network for tables."""

from typing import Any

from torch import nn

from qnets.layers import Denormalize, FeatureQuantizer, Normalize, QuantDense
from qnets.layers.targets import mean_and_spread
from qnets.models.networks import check_flag
from qnets.tensors import as_tensor


def tabular(
    x: Any, y: Any, *, quantized: bool = True, hidden: int = 256, thresholds: int = 16, dropout: float = 0.3
) -> nn.Sequential:
    """Learned thresholds on each feature, then two ternary layers with a sign between. Features may be NaN.

    The float twin has standardized features, float weights and a ReLU, and takes no NaN.

    Args:
        x: The training rows (N, features).
        y: Their targets. Integers (N,) are classes, and floats (N,) or (N, C) are amounts, for a regression.
        quantized: False makes the twin.
        hidden: The number of hidden units.
        thresholds: For each feature.
        dropout: The share of the hidden layer's inputs that training drops.
    """
    check_flag(quantized)
    x, y = as_tensor(x).float(), as_tensor(y)
    if x.ndim != 2 or y.ndim not in ((1, 2) if y.is_floating_point() else (1,)):
        raise ValueError(
            f"expected rows (N, features), with classes or floats, got {tuple(x.shape)} and {tuple(y.shape)}"
        )
    outputs, tail = (y[0].numel(), [Denormalize(y)]) if y.is_floating_point() else (int(y.max()) + 1, [])
    if not quantized:
        if x.isnan().any():
            raise ValueError("the float twin takes no missing values; fill them in first")
        first = Normalize(*(part.tolist() for part in mean_and_spread(x)))
        layers = [nn.Linear(x.shape[1], hidden), nn.ReLU(), nn.Linear(hidden, outputs)]
        return nn.Sequential(first, nn.Dropout(dropout), *layers, *tail)
    bits = FeatureQuantizer(x.shape[1], thresholds, x, missing_indicator=bool(x.isnan().any()))
    layers = [QuantDense(bits.out_features, hidden), QuantDense(hidden, outputs, output_quantizer=None)]
    return nn.Sequential(bits, nn.Dropout(dropout), *layers, *tail)
