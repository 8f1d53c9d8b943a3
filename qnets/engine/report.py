"""What printing a packed model shows."""

from tabulate import tabulate

from qnets.backends.cpu.inference.choice import kernel_for
from qnets.graph import Activation, Graph, Join, Node, Pool, Product, Threshold, stored_bytes


def report(graph: Graph) -> str:
    """A row for each node, then the totals and the layers that stay float."""
    rows, floats = [], []
    for node, y in zip(graph.nodes, graph.values[1:], strict=True):
        rows.append((_printable(node.name), _operation(node), _kernel(graph, node), y.shape, stored_bytes(node)))
        if isinstance(node, Product) and kernel_for(graph, node) in ("lookup", "float"):
            floats.append(_printable(node.name) or "the model itself")
    kind = "8-bit pixels" if graph.pixels else "float32"
    nbytes = sum(row[-1] for row in rows)
    inputs, outputs = graph.input_parts or graph.input_shape, graph.output_parts or graph.values[-1].shape
    title = f"PackedModel: {kind} {inputs} -> {outputs}, {nbytes:,} bytes"
    table = tabulate(rows, ["layer", "operation", "kernel", "output", "bytes"], intfmt=",", disable_numparse=[0])
    return f"{title}\n{table}\nLayers that multiply in float: {', '.join(floats) or 'none'}"


def _printable(name: str) -> str:
    return name if name.isprintable() else repr(name)


def _operation(node: Node) -> str:
    return f"{type(node).__name__} {node.kind}" if isinstance(node, Activation | Pool | Join) else type(node).__name__


def _precision(levels: tuple[float, ...], bound: int | None = None) -> str:
    return {0: "whole" if bound else "float", 2: "binary", 3: "ternary"}.get(len(levels), f"{len(levels)}-level")


def _kernel(graph: Graph, node: Node) -> str:
    if isinstance(node, Product):
        kernel, x = kernel_for(graph, node), graph.values[node.inputs[0]]
        return f"{kernel}: {_precision(node.levels)} weights, {_precision(x.levels, x.bound)} input"
    return f"to {_precision(node.levels)}" if isinstance(node, Threshold) else ""
