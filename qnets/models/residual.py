"""Binary residual networks with float shortcuts, in the manner of Bi-Real Net and ReActNet."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qnets.checks import whole_number
from qnets.layers import Normalize, Normalized, QuantConv
from qnets.models.networks import FLOAT, check_flag
from qnets.quantizers import PolynomialSTE, Sign


class Block(nn.Module):
    """activation(x + norm(conv(sign(norm(x))))), with binary weights. To widen, the shortcut repeats its channels.

    The float twin has a ReLU in the sign's place.
    """

    def __init__(self, inputs: int, outputs: int, activation: nn.Module, quantized: bool) -> None:
        super().__init__()
        if outputs % inputs:
            raise ValueError(f"each width must be a multiple of the one before, got {inputs} and then {outputs}")
        sign = Normalized(Sign(PolynomialSTE()), inputs, dims=2)
        binary = {"input_quantizer": sign, "weight_quantizer": Sign(1.0), "output_quantizer": None}
        self.copies = outputs // inputs
        self.centre = nn.Identity() if quantized else nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU())
        self.conv = QuantConv(inputs, outputs, 3, padding=1, **binary if quantized else FLOAT)
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        shortcut = torch.cat([x] * self.copies, 1) if self.copies > 1 else x
        return self.activation(self.conv(self.centre(x)) + shortcut)


def resnet(
    quantized: bool = True,
    *,
    widths: Sequence[int] = (128, 256, 512),
    depth: int | Sequence[int] = 4,
    activation: Callable[[int], nn.Module] = nn.PReLU,
    pooled_stem: bool = False,
    in_channels: int = 3,
    classes: int = 10,
) -> nn.Sequential:
    """A float stem that halves the image, binary blocks at each width with a max-pool between, and a float head.

    It takes images of any size in [0, 1]. `depth` is the number of blocks at every width, or at each.
    `activation` makes a block's from its number of channels. The stem is a 4×4 convolution of stride 2, or with
    `pooled_stem` a 3×3 one and a max-pool, which is more accurate and takes over twice the multiplications.
    """
    check_flag(quantized)
    if getattr(activation, "__module__", "").startswith("torch.") and activation is not nn.PReLU:
        raise TypeError(f"activation must take a number of channels, as lambda _: nn.ReLU() does, got {activation}")
    depths = depth if isinstance(depth, Sequence) else [depth] * len(widths)
    if not 0 < len(widths) == len(depths):
        raise ValueError(f"expected at least one width, and a depth for each, got {widths} and {depth}")
    stem: dict[str, Any] = {"kernel_size": 3, "pool": 2} if pooled_stem else {"kernel_size": 4, "stride": 2}
    layers: list[nn.Module] = [
        Normalize([0.5] * in_channels, 0.25),
        QuantConv(in_channels, widths[0], padding=1, **stem, **FLOAT),
    ]
    inputs = widths[0]
    for stage, (width, blocks) in enumerate(zip(widths, depths, strict=True)):
        layers += [nn.MaxPool2d(2)] if stage else []
        for _ in range(whole_number("depth", blocks, least=0)):
            layers.append(Block(inputs, width, activation(width), quantized))
            inputs = width
    return nn.Sequential(
        *layers, nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.BatchNorm1d(inputs), nn.Linear(inputs, classes)
    )


def small_cifar(quantized: bool = True, *, in_channels: int = 3, classes: int = 10) -> nn.Sequential:
    """A `resnet` of five blocks, sized to learn CIFAR-10 in half an hour on two cores."""
    sizes: dict[str, Any] = {
        "widths": (96, 192, 384),
        "depth": (1, 2, 2),
        "in_channels": in_channels,
        "classes": classes,
    }
    # A leaky ReLU is as accurate here as a PReLU, and quicker to train.
    return resnet(quantized, activation=lambda _: nn.LeakyReLU(0.2, inplace=True), pooled_stem=True, **sizes)
