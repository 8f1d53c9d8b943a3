"""`freeze`: from a trained model to a packed one."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from qnets.checks import class_names
from qnets.engine import PackedModel
from qnets.freezing.builder import Builder
from qnets.freezing.checking import check_predictions, probes
from qnets.freezing.modules import Lowering
from qnets.freezing.signals import Signal
from qnets.freezing.stages import FreezeError, division
from qnets.freezing.wrappers import working_copy
from qnets.graph import Graph, Node, Reshape, Threshold
from qnets.layers import plain_torch
from qnets.layers.inspection import check_finite, check_module, evaluating
from qnets.tensors import as_tensor


def freeze(
    model: nn.Module, example: Any, *, classes: Sequence[str] | None = None, features: Sequence[str] | None = None
) -> PackedModel:
    """Folds a model into bits and thresholds that predict as `model.eval()` does in float32. The model is untouched.

    Args:
        model: Any module that torch.fx can trace, on any device, with one input and one output. A wrapper
            (AveragedModel, DataParallel, DistributedDataParallel, torch.compile) stands for the model inside it.
        example: A batch (N, ...) of real inputs, which fixes the input's shape. If it is uint8, the packed model
            takes 8-bit pixels and stands for `model(pixels / 255)`, with the scaling folded into its first layer.
        classes: The names of the outputs, to be kept in the file. One logit stands for two classes.
        features: The names of the input's columns, by which `qnets predict` then finds them in a CSV file.

    Raises:
        FreezeError: A layer, which the message names, has no frozen form; or the predictions for the example differ.
        FloatingPointError: A weight or a statistic is not finite.
    """
    check_module(model)
    if isinstance(example, tuple | list) and len(example) and torch.is_tensor(example[0]):
        raise TypeError("the example must be a batch of inputs alone; from a pair (x, y), pass x")
    # Whatever the caller's default device is; and inference mode would hide which tensors are written to.
    with torch.device("cpu"), torch.inference_mode(False):
        example = as_tensor(example).detach()
        if example.ndim < 2 or not len(example) or not (example.dtype == torch.uint8 or example.is_floating_point()):
            raise ValueError(
                f"the example must be a float or uint8 batch (N, ...), got {example.dtype} {tuple(example.shape)}"
            )
        model = working_copy(model)
        check_finite(model)
        with evaluating(model), plain_torch():
            graph = _lowered(model, probes(example), pixels=example.dtype == torch.uint8)
            graph = replace(graph, classes=class_names(classes), features=class_names(features))
            packed = PackedModel(replace(graph, example_range=_range_of(example)))
            check_predictions(packed, model, example)
    return packed


def _lowered(model: nn.Module, rows: torch.Tensor, pixels: bool) -> Graph:
    builder = Builder(rows, pixels)
    lowering, x = Lowering(builder), Signal(0, rows)
    result = lowering.module(model, "", builder.then(x, division("pixels", 255)) if pixels else x)
    if not isinstance(result, Signal):
        raise FreezeError("", f"it must return one tensor that depends on its input, not a {type(result).__name__}")
    last = builder.number(result) or builder.add(Reshape(inputs=(0,), shape=result.shape))
    nodes = _needed(builder.nodes, last)
    missing = lowering.takes_missing and all(isinstance(node, Threshold) for node in nodes if 0 in node.inputs)
    return Graph(builder.values[0].shape, nodes, pixels, missing)


def _range_of(example: torch.Tensor) -> tuple[float, ...]:
    """The least and greatest number, or nothing for an example of zeros, which tells nothing."""
    ends = tuple(map(float, example.nan_to_num(0, 0, 0).aminmax()))
    return ends if any(ends) else ()


def _needed(nodes: list[Node], last: int) -> tuple[Node, ...]:
    """The nodes on which value `last` depends, numbered anew."""
    needed = {0, last}
    for number in range(last, 0, -1):
        if number in needed:
            needed.update(nodes[number - 1].inputs)
    new = {number: index for index, number in enumerate(sorted(needed))}
    return tuple(replace(nodes[n - 1], inputs=tuple(new[i] for i in nodes[n - 1].inputs)) for n in new if n)
