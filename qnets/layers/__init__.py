"""Quantized layers, and the small float ones that go with them."""

from qnets.layers.base import QuantLayer
from qnets.layers.channelwise import Normalize, Normalized, ShiftedPReLU, unscaled_batchnorm
from qnets.layers.conv import QuantConv
from qnets.layers.conv_transpose import QuantConvTranspose
from qnets.layers.dense import QuantDense
from qnets.layers.features import FeatureQuantizer
from qnets.layers.sparsity import L0Gate, l0_penalty
from qnets.layers.targets import Denormalize
from qnets.ops import plain_torch

__all__ = [
    "Denormalize",
    "FeatureQuantizer",
    "L0Gate",
    "Normalize",
    "Normalized",
    "QuantConv",
    "QuantConvTranspose",
    "QuantDense",
    "QuantLayer",
    "ShiftedPReLU",
    "l0_penalty",
    "plain_torch",
    "unscaled_batchnorm",
]
