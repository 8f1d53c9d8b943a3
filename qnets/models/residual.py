"""Binary residual networks with float shortcuts, in the manner of Bi-Real Net and ReActNet."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from qnets.layers import Normalize, QuantConv
from qnets.models.networks import FLOAT
from qnets.quantizers import PolynomialSTE, Sign


class Block(nn.Module):
    """prelu(x + norm(conv(sign(norm(x))))), with binary weights. To widen, the shortcut repeats its channels.

    The float twin has a ReLU in the sign's place.
    """

    def __init__(self, inputs: int, outputs: int, quantized: bool) -> None:
        super().__init__()
        if outputs % inputs:
            raise ValueError(f"each width must be a multiple of the one before, got {inputs} and then {outputs}")
        binary = {"input_quantizer": Sign(PolynomialSTE()), "weight_quantizer": Sign(1.0), "output_quantizer": None}
        self.copies = outputs // inputs
        self.centre = nn.BatchNorm2d(inputs) if quantized else nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU())
        self.conv = QuantConv(inputs, outputs, 3, padding=1, **binary if quantized else FLOAT)
        self.activation = nn.PReLU(outputs)

    def forward(self, x: Tensor) -> Tensor:
        shortcut = torch.cat([x] * self.copies, 1) if self.copies > 1 else x
        return self.activation(self.conv(self.centre(x)) + shortcut)


def resnet(
    quantized: bool = True, *, widths: Sequence[int] = (128, 256, 512), depth: int = 4, in_channels: int = 3, classes: int = 10
) -> nn.Sequential:
    """A float stem that halves the image, `depth` binary blocks at each width with a max-pool between, and a float head.

    It takes images of any size in [0, 1].
    """
    layers: list[nn.Module] = [
        Normalize([0.5] * in_channels, 0.25),
        nn.Conv2d(in_channels, widths[0], 4, stride=2, padding=1, bias=False),
        nn.BatchNorm2d(widths[0]),
    ]
    for stage, (inputs, width) in enumerate(zip([widths[0], *widths], widths, strict=False)):
        layers += [nn.MaxPool2d(2)] if stage else []
        layers += [Block(width if index else inputs, width, quantized) for index in range(depth)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.BatchNorm1d(widths[-1]), nn.Linear(widths[-1], classes))


def small_cifar(quantized: bool = True, *, in_channels: int = 3, classes: int = 10) -> nn.Sequential:
    """The `resnet` that learns CIFAR-10 best in half an hour on two cores."""
    return resnet(quantized, widths=(64, 128, 256), depth=2, in_channels=in_channels, classes=classes)
