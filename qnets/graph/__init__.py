"""The frozen form of a network: its nodes, their meaning in NumPy, and its file. None of it needs torch."""

from qnets.graph.network import Graph, stored_bytes
from qnets.graph.nodes import Activation, Affine, Conv, Dense, Node, Pool, Product, Threshold, Value, Window
from qnets.graph.rounding import Rounding
from qnets.graph.structure import Constant, Join, Remap, Reshape

__all__ = [
    "Activation",
    "Affine",
    "Constant",
    "Conv",
    "Dense",
    "Graph",
    "Join",
    "Node",
    "Pool",
    "Product",
    "Remap",
    "Reshape",
    "Rounding",
    "Threshold",
    "Value",
    "Window",
    "stored_bytes",
]
