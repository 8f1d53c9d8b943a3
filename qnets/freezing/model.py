"""`freeze`: from a trained model to a packed one."""

import inspect
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from qnets.checks import Feature, check_task, class_names, feature_names
from qnets.engine import PackedModel
from qnets.freezing.checking import check_predictions
from qnets.freezing.lowering import lowered
from qnets.freezing.sizes import graph_at_any_size
from qnets.freezing.wrappers import working_copy
from qnets.layers import plain_torch
from qnets.layers.inspection import as_taken, check_finite, check_module, evaluating
from qnets.layers.targets import known_features, known_task
from qnets.tensors import as_tensor

LARGE_ROW = 2**20  # elements, from which the layers' own kernels repay loading them


def freeze(
    model: nn.Module,
    example: Any,
    *,
    classes: Sequence[str] | None = None,
    features: Sequence[Feature] | None = None,
    task: str | None = None,
) -> PackedModel:
    """Folds a model into bits and thresholds that predict as `model.eval()` does in float32. The model is untouched.

    Args:
        model: Any module that torch.fx can trace, on any device. It may return a tuple, list or dict. A wrapper
            (AveragedModel, DataParallel, DistributedDataParallel, torch.compile) stands for the model inside it.
        example: A batch (N, ...) of real inputs, which fixes the input's shape. If it is uint8, the packed model
            takes 8-bit pixels and stands for `model(pixels / 255)`, with the scaling folded into its first layer.
            For several inputs, give a tuple of batches.
        classes: The names of the outputs, to be kept in the file. One logit stands for two classes.
        features: The names of the input's columns, by which `qnets predict` then finds them in a CSV file. A
            (column, category) pair stands for a 0 or a 1. The default is the `features` of the data that trained it.
        task: What the outputs mean, as in `train_model`, whose task is the default.

    Raises:
        FreezeError: A layer, which the message names, has no frozen form; or the predictions for the example differ.
        FloatingPointError: A weight or a statistic is not finite.
    """
    check_module(model)
    if task is not None:
        check_task(task)
    # Whatever the caller's default device is; and inference mode would hide which tensors are written to.
    with torch.device("cpu"), torch.inference_mode(False):
        given, model = model, working_copy(model)
        task = task or known_task(given) or known_task(model)
        features = feature_names(known_features(given) or known_features(model) if features is None else features)
        examples = _examples(model, example)
        check_finite(model)
        is_large = max(x[0].numel() for x in examples) >= LARGE_ROW
        with evaluating(model), nullcontext() if is_large else plain_torch():
            graph = graph_at_any_size(model, examples[0]) if len(examples) == 1 else lowered(model, examples)[0]
            graph = replace(graph, classes=class_names(classes), features=features)
            graph = replace(graph, task=task if isinstance(task, str) else "")  # not one for each of several outputs
            packed = PackedModel(replace(graph, example_range=_range_of(examples[0])))
            check_predictions(packed, model, examples)
    return packed


def _examples(model: nn.Module, example: Any) -> list[torch.Tensor]:
    """A batch for each of the model's inputs."""
    first = example[0] if isinstance(example, tuple | list) and example else None
    is_several = torch.is_tensor(first) or (isinstance(example, tuple) and isinstance(first, np.ndarray))
    batches = [as_tensor(x).detach() for x in (example if is_several else [example])]
    try:
        inspect.signature(model.forward).bind(*batches)
    except TypeError as error:
        reason = "the example must be a batch of inputs alone, or a tuple with one for each argument of `forward`"
        raise TypeError(f"{reason}; from a pair (x, y), pass x ({error})") from None
    batches[0] = as_taken(model, batches[0].cpu()) if len(batches) == 1 else batches[0]
    for x in batches:
        if x.ndim < 2 or not 0 < len(x) == len(batches[0]) or not (x.dtype == torch.uint8 or x.is_floating_point()):
            raise ValueError(f"the example must be a float or uint8 batch (N, ...), got {x.dtype} {tuple(x.shape)}")
    return batches


def _range_of(example: torch.Tensor) -> tuple[float, ...]:
    """The least and greatest number, or nothing for an example of zeros, which tells nothing."""
    ends = tuple(map(float, example.nan_to_num(0, 0, 0).aminmax()))
    return ends if any(ends) else ()
