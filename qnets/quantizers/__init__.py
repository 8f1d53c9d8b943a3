"""Rounding rules, gradient estimators and clipped parameters."""

from qnets.quantizers.absmax import AbsMax
from qnets.quantizers.base import Identity, Quantizer
from qnets.quantizers.clipping import ClippedArray
from qnets.quantizers.estimators import STE, Estimator, PolynomialSTE, StochasticSTE, SwishSTE
from qnets.quantizers.rules import Binarize, DoReFa, Heaviside, LearnedSign, Sign, Ternary
from qnets.quantizers.weights import AbsMean, AdaptiveTernary, DoReFaWeights, Scaled, ScalingQuantizer

__all__ = [
    "STE",
    "AbsMax",
    "AbsMean",
    "AdaptiveTernary",
    "Binarize",
    "ClippedArray",
    "DoReFa",
    "DoReFaWeights",
    "Estimator",
    "Heaviside",
    "Identity",
    "LearnedSign",
    "PolynomialSTE",
    "Quantizer",
    "Scaled",
    "ScalingQuantizer",
    "Sign",
    "StochasticSTE",
    "SwishSTE",
    "Ternary",
]
