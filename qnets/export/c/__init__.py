"""A graph as one C99 source and header, with no heap."""

from qnets.export.c.program import to_c

__all__ = ["to_c"]
