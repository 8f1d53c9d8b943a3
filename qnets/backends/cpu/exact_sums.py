"""Exact sums on the CPU, which looks at the rows and makes only the passes that they need."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from qnets.backends.cpu.kernels.whole_rows import find_denominators, remove_noise
from qnets.backends.cpu.tape import recorded

_NO_GAINS = np.empty(0, np.float32)


def exact_sums(
    multiply: Callable[[Tensor], Tensor],
    x: Tensor,
    noise: Tensor,
    candidates: tuple[int, ...],
    gains: Callable[[], Tensor],
) -> Tensor:
    """As `ops.exact_sums` defines them. The kernels round in place, unseen by autograd, so their gradient is 1."""
    x, denominator, noises = _dense(x), torch.empty_like(noise), noise.view(-1).numpy()
    find = partial(find_denominators, _rows(x), np.array(candidates, np.float32), noises, denominator.view(-1).numpy())
    any_whole, any_scaled, any_float = recorded(find)
    if any_whole:
        x = x.clone().mul_(denominator) if any_scaled else x.clone()
        recorded(partial(remove_noise, _rows(x), noises, _NO_GAINS))
    sums = _dense(multiply(x))
    by_element = _rows(torch.empty_like(sums[:1]).copy_(gains()))[0] if any_float else _NO_GAINS
    recorded(partial(remove_noise, _rows(sums), noises, by_element))
    return sums.div_(denominator) if any_scaled else sums


def _dense(x: Tensor) -> Tensor:
    return x if x.movedim(1, -1).is_contiguous() else x.contiguous()


def _rows(x: Tensor) -> np.ndarray:
    """A dense tensor's own memory, as (N, elements)."""
    return (x if x.is_contiguous() else x.movedim(1, -1)).detach().view(len(x), -1).numpy()
