"""Tracing a torch model and folding it into a graph: the only bridge between the two."""

from qnets.freezing.model import freeze
from qnets.freezing.stages import FreezeError

__all__ = ["FreezeError", "freeze"]
