"""What printing a packed model shows."""

from tabulate import tabulate

from qnets.backends.cpu.inference.choice import runs_on_bits
from qnets.graph import Activation, Graph, Join, Node, Pool, Product, Threshold, Value, stored_bytes


def report(graph: Graph) -> str:
    """A row for each node, then the totals and the layers that stay float."""
    rows, floats = [], []
    for node, y in zip(graph.nodes, graph.values[1:], strict=True):
        x = graph.values[node.inputs[0]]
        rows.append((_printable(node.name), _operation(node), _kernel(node, x), y.shape, stored_bytes(node)))
        if isinstance(node, Product) and not runs_on_bits(node, x):
            floats.append(_printable(node.name))
    kind = "8-bit pixels" if graph.pixels else "float32"
    nbytes = sum(row[-1] for row in rows)
    title = f"PackedModel: {kind} {graph.input_shape} -> {graph.values[-1].shape}, {nbytes:,} bytes"
    table = tabulate(rows, ["layer", "operation", "kernel", "output", "bytes"], intfmt=",", disable_numparse=[0])
    return f"{title}\n{table}\nLayers that multiply in float: {', '.join(floats) or 'none'}"


def _printable(name: str) -> str:
    return name if name.isprintable() else repr(name)


def _operation(node: Node) -> str:
    return f"{type(node).__name__} {node.kind}" if isinstance(node, Activation | Pool | Join) else type(node).__name__


def _precision(levels: tuple[float, ...]) -> str:
    return {0: "float", 2: "binary", 3: "ternary"}.get(len(levels), f"{len(levels)}-level")


def _kernel(node: Node, x: Value) -> str:
    if isinstance(node, Product):
        kernel = "bits" if runs_on_bits(node, x) else "float"
        return f"{kernel}: {_precision(node.levels)} weights, {_precision(x.levels)} input"
    return f"to {_precision(node.levels)}" if isinstance(node, Threshold) else ""
