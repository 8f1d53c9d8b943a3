"""Optimizers for quantized networks, and the default recipe."""

from qnets.optim.adabelief import AdaBelief
from qnets.optim.base import Combined
from qnets.optim.bop import Bop
from qnets.optim.muon import Muon
from qnets.optim.recipe import default_optimizer, default_schedule, smoothed_cross_entropy

__all__ = ["AdaBelief", "Bop", "Combined", "Muon", "default_optimizer", "default_schedule", "smoothed_cross_entropy"]
