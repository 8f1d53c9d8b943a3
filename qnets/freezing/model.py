"""`freeze`: from a trained model to a packed one."""

import copy
import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from qnets.checks import class_names
from qnets.engine import PackedModel
from qnets.freezing.builder import Builder, Signal
from qnets.freezing.modules import Lowering
from qnets.freezing.stages import FreezeError, affine
from qnets.freezing.tracing import ROWS
from qnets.graph import Graph, Node, Reshape, Threshold
from qnets.layers import plain_torch
from qnets.layers.inspection import check_finite, check_module, evaluating
from qnets.tensors import as_tensor


def freeze(
    model: nn.Module, example: Any, *, classes: Sequence[str] | None = None, features: Sequence[str] | None = None
) -> PackedModel:
    """Folds a model into bits and thresholds that predict as `model.eval()` does in float32. The model is untouched.

    Args:
        model: Any module that torch.fx can trace, on any device, with one input and one output.
        example: A batch (N, ...) of real inputs, which fixes the input's shape. If it is uint8, the packed model
            takes 8-bit pixels and stands for `model(pixels / 255)`, with the scaling folded into its first layer.
        classes: The names of the outputs, to be kept in the file. One logit stands for two classes.
        features: The names of the input's columns, by which `qnets predict` then finds them in a CSV file.

    Raises:
        FreezeError: A layer has no frozen form. The message names it.
        FloatingPointError: A weight or a statistic is not finite.
    """
    check_module(model)
    if isinstance(example, tuple | list) and len(example) and torch.is_tensor(example[0]):
        raise TypeError("the example must be a batch of inputs alone; from a pair (x, y), pass x")
    example = as_tensor(example).detach()
    pixels = example.dtype == torch.uint8
    if example.ndim < 2 or not len(example) or not (pixels or example.is_floating_point()):
        raise ValueError(
            f"the example must be a float or uint8 batch (N, ...), got {example.dtype} {tuple(example.shape)}"
        )
    example = example[torch.arange(ROWS) % len(example)].cpu().float().contiguous()
    model = _working_copy(getattr(model, "_orig_mod", model))  # which is there if it was compiled
    check_finite(model)

    builder = Builder(example, pixels)
    lowering, x = Lowering(builder), Signal(0, example)
    with evaluating(model), plain_torch():
        if pixels:
            x = builder.then(x, affine("pixels", lambda values: values / 255, 1 / 255, 0.0))
        result = lowering.module(model, "", x)
        if not isinstance(result, Signal):
            raise FreezeError("", f"it must return one tensor that depends on its input, not a {type(result).__name__}")
        last = builder.number(result) or builder.add(Reshape(inputs=(0,), shape=result.shape))
    nodes = _needed(builder.nodes, last)
    missing = lowering.takes_missing and all(isinstance(node, Threshold) for node in nodes if 0 in node.inputs)
    return PackedModel(
        Graph(builder.values[0].shape, nodes, pixels, missing, class_names(classes), class_names(features))
    )


def _working_copy(model: nn.Module) -> nn.Module:
    """A float32 copy on the CPU, in which a hook may watch but may not change anything."""
    # deepcopy refuses computed tensors, such as a pruned weight or a feature map that the model kept.
    kept = [value for module in model.modules() for value in vars(module).values() if isinstance(value, torch.Tensor)]
    model = copy.deepcopy(model, {id(tensor): tensor.detach().cpu().clone() for tensor in kept})
    for name, module in model.named_modules():
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            hooks.update({key: functools.partial(_only_watching, name, hook) for key, hook in hooks.items()})
    return model.cpu().float().requires_grad_(False)


def _only_watching(name: str, hook: Any, *arguments: Any) -> None:
    if hook(*arguments) is not None:
        raise FreezeError(name, "it has a hook that replaces its input or output; remove the hook")


def _needed(nodes: list[Node], last: int) -> tuple[Node, ...]:
    """The nodes on which value `last` depends, numbered anew."""
    needed = {0, last}
    for number in range(last, 0, -1):
        if number in needed:
            needed.update(nodes[number - 1].inputs)
    new = {number: index for index, number in enumerate(sorted(needed))}
    return tuple(replace(nodes[n - 1], inputs=tuple(new[i] for i in nodes[n - 1].inputs)) for n in new if n)
