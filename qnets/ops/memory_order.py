"""Running a layer in the memory order that suits a back end, whatever its caller's is."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from qnets.ops.choice import backend_for, is_library_code
from qnets.torch_internals import has_hooks


def in_best_order(layer: nn.Module, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """forward(x), in x's memory order. In training it may work channels-last, if no user's code would see that."""
    backend = backend_for(x) if layer.training and not torch.compiler.is_compiling() else None
    if not (backend and backend.gains_from_reordering(x)):
        return forward(x)
    if not all(is_library_code(part) and not has_hooks(part) for child in layer.children() for part in child.modules()):
        return forward(x)
    return forward(x.contiguous(memory_format=torch.channels_last)).contiguous()
