"""The operations that layers are made of. Each has a definition in plain torch, which a back end may stand in for."""

from qnets.ops.choice import plain_torch
from qnets.ops.memory_order import in_best_order
from qnets.ops.products import Weights, product
from qnets.ops.quantizing import norm_quantize, quantize

__all__ = ["Weights", "in_best_order", "norm_quantize", "plain_torch", "product", "quantize"]
