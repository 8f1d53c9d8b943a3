"""The copy of a model that is frozen: on the CPU, in float32, out of its wrappers, and with harmless hooks."""

import copy
import functools
from typing import Any

from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from qnets.freezing.mutation import items_in
from qnets.freezing.stages import FreezeError
from qnets.ops.choice import has_stock
from qnets.torch_internals import compiled_original, forward_hook_tables, version_of

WRAPPERS = AveragedModel, nn.DataParallel, nn.parallel.DistributedDataParallel


def working_copy(model: nn.Module) -> nn.Module:
    """A hook of the copy may watch, but may not change anything."""
    modules = list(model.modules())
    # deepcopy refuses computed tensors, such as a pruned weight or a feature map that the model kept.
    kept = [value for module in modules for value in vars(module).values() if isinstance(value, Tensor)]
    copies: dict[int, Any] = {id(tensor): tensor.detach().cpu().clone() for tensor in kept}
    for module in reversed(modules):  # inner wrappers first; none is ever copied itself
        if (inner := _wrapped_by(module)) is not None:
            inner = copies[id(module)] = copy.deepcopy(inner, copies)
            for table, hooks in zip(forward_hook_tables(inner), forward_hook_tables(module), strict=True):
                table.update(hooks)
    model = copy.deepcopy(model, copies)
    for name, module in model.named_modules():
        for hooks in forward_hook_tables(module):
            hooks.update({key: functools.partial(_only_watching, name, hook) for key, hook in hooks.items()})
    return model.cpu().float().requires_grad_(False)


def _wrapped_by(module: Any) -> nn.Module | None:
    return module.module if any(has_stock(module, kind, "forward") for kind in WRAPPERS) else compiled_original(module)


def _only_watching(name: str, hook: Any, *arguments: Any) -> None:
    """A write shows in a tensor's version, or, if it went through `data` or NumPy, in its values."""
    before = [(tensor, version_of(tensor), tensor.clone()) for tensor in items_in(arguments, Tensor)]
    if hook(*arguments) is not None:
        raise FreezeError(name, "it has a hook that replaces its input or output; remove the hook")
    for tensor, version, values in before:
        if version_of(tensor) != version or not tensor.allclose(values, 0, 0, equal_nan=True):
            raise FreezeError(name, "it has a hook that changes its input or output in place; do that in `forward`")
