"""Optimizers for quantized networks, and the recipes."""

from qnets.optim.adabelief import AdaBelief
from qnets.optim.base import Combined
from qnets.optim.bop import Bop
from qnets.optim.muon import Muon
from qnets.optim.recipe import MuonRecipe, default_optimizer, smoothed_cross_entropy
from qnets.optim.schedule import default_schedule

__all__ = [
    "AdaBelief",
    "Bop",
    "Combined",
    "Muon",
    "MuonRecipe",
    "default_optimizer",
    "default_schedule",
    "smoothed_cross_entropy",
]
