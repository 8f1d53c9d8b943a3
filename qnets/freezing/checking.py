"""The nets under all lowering: a model that does something unforeseen gives an error, and never another result."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qnets.engine import PackedModel
from qnets.freezing.stages import FreezeError
from qnets.graph import Graph, Product, Threshold

ROWS = 4  # on which each node is checked
MOST_ROWS, MOST_MACS, MOST_ELEMENTS = 2048, 2**33, 2**24  # on which the whole is
TIPPED_ROWS = 3  # among so many elements, rounding in a float layer may tip a quantizer in a few rows


def probes(example: Tensor, seed: int) -> Tensor:
    """Two rows of the example and two random ones of its kind, since an example of zeros would hide most mistakes."""
    rows, generator = example[[0, -1]].cpu().float(), torch.Generator().manual_seed(seed)
    if example.dtype == torch.uint8:
        return torch.cat([rows, torch.randint(256, rows.shape, generator=generator)]).contiguous()
    size = float(rows.nan_to_num(0, 0, 0).abs().max()) or 1.0
    positive, signed = torch.rand(rows.shape, generator=generator)
    return torch.cat([rows, size * torch.stack([positive, 2 * signed - 1])])


def check_agreement(name: str, found: Tensor, expected: Tensor, strays: float = 0) -> None:
    """`strays` is the share of elements that may differ outright, where rounding can tip a quantizer."""
    if found.shape == expected.shape:
        if torch.equal(found, expected):
            return
        tolerance = 1e-4 * float(expected.nan_to_num().abs().max()) + 1e-5
        if 1 - np.isclose(found, expected, rtol=0, atol=tolerance, equal_nan=True).mean() <= strays:
            return
    raise FreezeError(name, "its frozen form does not give its output; it may have a hook or a custom forward")


def check_predictions(packed: PackedModel, model: nn.Module, examples: Sequence[Tensor]) -> None:
    """Runs both on rows from all over the example, as many as cost a fraction of a second."""
    graph = packed.graph
    count = min(len(examples[0]), _affordable_rows(graph))
    inputs = [x[torch.arange(count) * len(x) // count].cpu() for x in examples]
    is_valid = [(x.isfinite() | (x.isnan() & graph.missing)).flatten(1).all(1) for x in inputs]
    inputs = [x[torch.stack(is_valid).all(0)] for x in inputs]  # the packed model refuses the others
    if not (count := len(inputs[0])):
        return
    expected = model(*(x / 255 if x.dtype == torch.uint8 else x.float().clone() for x in inputs))
    pairs = zip(_outputs(packed(*inputs)), _outputs(expected), strict=True)
    changed = int(torch.stack([_differs(*pair, graph.decision_boundary) for pair in pairs]).any(0).sum())
    if changed > count // 100 + TIPPED_ROWS * _may_tip(graph):
        raise FreezeError(
            "",
            f"its frozen form predicts otherwise for {changed} of {count} rows of the example; either it does what "
            "tracing cannot see, or its float sums lie on a quantizer's threshold, which a bias or a batchnorm mends",
        )


def _outputs(result: Any) -> list[Tensor]:
    return [
        y.flatten(1)
        for y in ([result] if torch.is_tensor(result) else result.values() if isinstance(result, dict) else result)
    ]


def _affordable_rows(graph: Graph) -> int:
    made = zip(graph.nodes, graph.values[1:], strict=True)
    macs = sum(node.weight.size * y.positions for node, y in made if isinstance(node, Product))
    elements = sum(value.size for value in graph.values)
    return max(ROWS, min(MOST_ROWS, MOST_MACS // max(1, macs), MOST_ELEMENTS // elements))


def _may_tip(graph: Graph) -> bool:
    sources = [node.inputs[0] for node in graph.nodes if isinstance(node, Threshold)]
    return any(source and graph.values[source].bound is None for source in sources)


def _differs(found: Tensor, expected: Tensor, boundary: float) -> Tensor:
    """For each row, whether its class changes by more than rounding, or its outputs by a tenth of their usual size."""
    error, size = (found - expected).abs(), expected.nan_to_num().abs().mean()
    one, other = (y.argmax(1) if y.shape[1] > 1 else y[:, 0] > boundary for y in (found, expected))
    return ((one != other) & (error.amax(1) > 1e-3 * size + 1e-5)) | (error.mean(1) > 0.1 * size + 1e-5)
