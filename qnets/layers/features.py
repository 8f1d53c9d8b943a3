"""Turning real features into bits."""

from typing import Any

import torch
from torch import Tensor, nn

from qnets.checks import check_sizes
from qnets.quantizers import Estimator, Sign
from qnets.tensors import as_tensor


class FeatureQuantizer(nn.Module):
    """Compares each real feature with k learned thresholds: y[f·k + j] = sign((x[f] − threshold[f, j]) / spread[f]).

    Maps (N, features) to (N, out_features). NaN means missing: its k outputs are −1 and pass no gradient.

    Args:
        features: The number of real features.
        k: Thresholds for each feature.
        data: Rows (N, features) whose quantiles start the thresholds, and whose standard deviations are the
            spread. Without it they start evenly spaced in (−1, 1), with spread 1.
        missing_indicator: Adds one more output to each feature's k, which is +1 where it is missing, else −1.
        estimator: The sign's gradient. The default, `STE(2.5 / k)`, is about as wide as the gaps between thresholds,
            so that each moves on its own.
    """

    spread: Tensor
    levels = Sign.levels

    def __init__(
        self,
        features: int,
        k: int,
        data: Any = None,
        *,
        missing_indicator: bool = False,
        estimator: Estimator | float | None = None,
    ) -> None:
        super().__init__()
        check_sizes(features=features, k=k)
        self.features, self.k, self.missing_indicator = features, k, missing_indicator
        self.out_features = features * (k + missing_indicator)
        self.sign = Sign(2.5 / k if estimator is None else estimator)
        shares = torch.linspace(0, 1, k + 2)[1:-1]
        thresholds, spread = (2 * shares - 1).repeat(features, 1), torch.ones(features)
        if data is not None:
            data = as_tensor(data).detach().to(shares.device, torch.float32)
            self._check_shape(data)
            if not len(data) or data.isinf().any():
                raise ValueError("data must have at least one row, and no infinities")
            thresholds = torch.stack([_quantiles(column, shares) for column in data.T]).nan_to_num()
            spread = (data - data.nanmean(0)).square().nanmean(0).sqrt()
            spread = spread.where(spread > 0, 1)
        # Held in units of the spread, so that one learning rate suits features of any size.
        self.positions = nn.Parameter(thresholds / spread[:, None])
        self.register_buffer("spread", spread)

    @property
    def thresholds(self) -> Tensor:
        """The thresholds (features, k), in the features' own units."""
        return self.positions * self.spread[:, None]

    def _check_shape(self, x: Tensor) -> None:
        if x.ndim != 2 or x.shape[1] != self.features:
            raise ValueError(f"FeatureQuantizer expected rows shaped (N, {self.features}), got {tuple(x.shape)}")

    def forward(self, x: Tensor) -> Tensor:
        self._check_shape(x)
        x = x[:, :, None]
        missing = x.isnan()
        bits = self.sign((x.masked_fill(missing, 0) - self.thresholds) / self.spread[:, None]).masked_fill(missing, -1)
        if self.missing_indicator:
            bits = torch.cat([bits, 2 * missing.to(bits.dtype) - 1], dim=2)
        return bits.flatten(1)

    def extra_repr(self) -> str:
        return f"{self.features}, {self.k}, missing_indicator={self.missing_indicator}"


def _quantiles(column: Tensor, shares: Tensor) -> Tensor:
    """Those of a rare flag are all 0, where a threshold would part nothing, so they are kept between two values."""
    values, quantiles = column[~column.isnan()].unique(), column.nanquantile(shares)
    return quantiles.clamp(values[:2].mean(), values[-2:].mean()) if len(values) else quantiles
