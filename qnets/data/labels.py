"""Text labels as indices, and splitting rows so that each class keeps its share."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from qnets.tensors import Tensors, are_several, as_tensors, mapped


def as_labels(y: Any, classes: list[str] | None) -> tuple[Tensors, list[str] | None]:
    """The targets as tensors, and the class names: as given, or else those among text labels, sorted."""
    if isinstance(y, Tensor) or are_several(y) or not _holds_text(y):
        return mapped(Tensor.detach, as_tensors(y)), classes
    labels = np.asarray(y, object)
    if strays := [(place, label) for place, label in enumerate(labels.flat) if not isinstance(label, str)]:
        raise ValueError("label {} is {!r}, where others are text; drop the rows that have none".format(*strays[0]))
    classes = sorted(set(map(str, labels.flat))) if classes is None else classes
    indices = {name: index for index, name in enumerate(classes)}
    if unknown := set(labels.flat) - indices.keys():
        raise ValueError(f"the label {min(unknown)!r} is not among the classes, which are {classes}")
    return torch.tensor([indices[label] for label in labels.flat], device="cpu").view(labels.shape), classes


def _holds_text(y: Any) -> bool:
    array = np.asarray(y if hasattr(y, "__array__") or isinstance(y, list | tuple) else 0)
    return array.dtype.kind in "UOT" and any(isinstance(label, str) for label in array.flat)


def split_by_class(y: Tensor, order: Tensor, held: int) -> tuple[Tensor, Tensor]:
    """The rows in a random `order`, parted into the rest and `held` that have each class's share to within one.

    The classes are laid end to end as they first turn up, and rows are taken at even steps. Where all targets differ,
    that is a plain random split.
    """
    labels = y.flatten(1).float().argmax(1) if y.shape[1:].numel() > 1 else y.flatten()
    _, firsts, groups = np.unique(labels.cpu().double()[order].numpy(), return_index=True, return_inverse=True)
    steps = (2 * np.arange(held) + 1) * len(order) // (2 * held)
    is_held = np.zeros(len(order), bool)
    is_held[firsts[groups].argsort(kind="stable")[steps]] = True
    return order[torch.from_numpy(~is_held)], order[torch.from_numpy(is_held)]
