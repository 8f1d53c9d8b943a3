"""Splitting rows so that each class keeps its share."""

import numpy as np
import torch
from torch import Tensor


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
