"""Ready networks. A builder that takes `quantized=False` then makes the network's float twin.

All take images in [0, 1], channels first, and return logits.
"""

from itertools import pairwise
from typing import Any

from torch import nn

from qnets.layers import Normalize, QuantConv, QuantDense, unscaled_batchnorm
from qnets.quantizers import Binarize, Sign, Ternary

FLOAT: dict[str, Any] = {"weight_quantizer": None, "output_quantizer": None, "weight_lims": None}


def check_flag(quantized: Any) -> None:
    """A size given by position would pass for True."""
    if not isinstance(quantized, bool):
        raise TypeError(f"the first argument is `quantized`, True or False, got {quantized!r}; give sizes by name")


def mlp(
    quantized: bool = True, *, inputs: int = 784, hidden: int = 256, classes: int = 10, published: bool = False
) -> nn.Sequential:
    """QuantizedNetworks.jl's MNIST network: binarized pixels, ternary weights and a sign between the two layers.

    With `published=True` it also has the original's hardtanh, its Glorot init, and a sign on the logits.
    """
    check_flag(quantized)
    if not quantized:
        return nn.Sequential(nn.Flatten(), nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, classes))
    init = nn.init.xavier_uniform_ if published else None
    return nn.Sequential(
        nn.Flatten(),
        Binarize(),
        QuantDense(inputs, hidden, nn.Hardtanh() if published else None, init=init, weight_quantizer=Ternary(0.05)),
        QuantDense(
            hidden, classes, weight_quantizer=Ternary(0.05), init=init, output_quantizer=Sign() if published else None
        ),
    )


def _stack(quantized: bool, convolutions: list[tuple[int, int, int, int | None]], widths: list[int]) -> nn.Sequential:
    """Larq's conventions: binary weights, STE(1), batchnorms without a scale, and signs between all layers."""
    check_flag(quantized)

    def options(channels: int, dims: int, last: bool = False) -> dict[str, Any]:
        if not quantized:
            return FLOAT | {"activation": None if last else nn.ReLU()}
        norm = unscaled_batchnorm(channels, dims)
        return {"weight_quantizer": Sign(1.0), "output_quantizer": None if last else Sign(1.0), "batchnorm": norm}

    return nn.Sequential(
        Normalize([0.5] * convolutions[0][0]),
        *(QuantConv(a, b, 3, padding=padding, pool=pool, **options(b, 2)) for a, b, padding, pool in convolutions),
        nn.Flatten(),
        *(QuantDense(a, b, **options(b, 0)) for a, b in pairwise(widths[:-1])),
        QuantDense(widths[-2], widths[-1], **options(widths[-1], 0, last=True)),
    )


def mnist_cnn(quantized: bool = True, *, classes: int = 10) -> nn.Sequential:
    """A Larq notebook's network for (1, 28, 28): three convolutions of 64 channels, then dense 120, 84 and 10."""
    return _stack(quantized, [(1, 64, 0, 2), (64, 64, 0, 2), (64, 64, 0, None)], [576, 120, 84, classes])


def binarynet(quantized: bool = True, *, width: int = 128, classes: int = 10) -> nn.Sequential:
    """BinaryNet (Courbariaux et al., 2016) as in Larq's tutorial, for (3, 32, 32): six convolutions and three dense."""
    a, b, c = width, 2 * width, 4 * width
    convolutions = [(3, a, 0, None), (a, a, 1, 2), (a, b, 1, None), (b, b, 1, 2), (b, c, 1, None), (c, c, 1, 2)]
    return _stack(quantized, convolutions, [9 * c, 8 * width, 8 * width, classes])


def _baseline(product: nn.Module, norm: nn.Module, dropout: float = 0) -> list[nn.Module]:
    return [product, nn.ReLU(), norm, *([nn.Dropout(dropout)] if dropout else [])]


def _names_the_layout() -> nn.Module:
    """Changes no value, but refuses channels-last images, which would otherwise just lose accuracy."""
    return Normalize([0.0] * 3, 1.0)


def baseline_mlp(*, classes: int = 10) -> nn.Sequential:
    """An Axon notebook's float MLP for (3, 32, 32): dense 1200, 500 and 200, each with a ReLU and then a batchnorm."""
    sizes = [(3072, 1200), (1200, 500), (500, 200)]
    hidden = [layer for a, b in sizes for layer in _baseline(nn.Linear(a, b), nn.BatchNorm1d(b))]
    return nn.Sequential(_names_the_layout(), nn.Flatten(), *hidden, nn.Linear(200, classes))


def baseline_cnn(*, classes: int = 10) -> nn.Sequential:
    """The same notebook's float CNN: convolutions of 16 and 32 channels, dense 1000 and 512, and dropout of 0.5."""
    return nn.Sequential(
        _names_the_layout(),
        *_baseline(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), 0.5),
        *_baseline(nn.Conv2d(16, 32, 3), nn.BatchNorm2d(32), 0.5),
        nn.Flatten(),
        *_baseline(nn.Linear(25088, 1000), nn.BatchNorm1d(1000), 0.5),
        *_baseline(nn.Linear(1000, 512), nn.BatchNorm1d(512), 0.5),
        nn.Linear(512, classes),
    )
