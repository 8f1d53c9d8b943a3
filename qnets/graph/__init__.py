"""The frozen form of a network: its nodes, their meaning in NumPy, and its file. None of it needs torch."""

from qnets.graph.network import Graph, stored_bytes
from qnets.graph.nodes import (
    Activation,
    Affine,
    Conv,
    Dense,
    Join,
    Node,
    Pool,
    Product,
    Reshape,
    Threshold,
    Value,
    Window,
)

__all__ = [
    "Activation",
    "Affine",
    "Conv",
    "Dense",
    "Graph",
    "Join",
    "Node",
    "Pool",
    "Product",
    "Reshape",
    "Threshold",
    "Value",
    "Window",
    "stored_bytes",
]
