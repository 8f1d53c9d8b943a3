"""Running a frozen graph fast, without torch."""

from qnets.engine.packed import PackedModel, load

__all__ = ["PackedModel", "load"]
