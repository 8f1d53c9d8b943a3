"""How a matrix of few levels is held as codes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Coding:
    """Code c, of `bits` bits, is the weight low + step·c. A step of 0 means that the levels have no such form."""

    outputs: int
    inputs: int
    bits: int
    low: int
    step: int
