"""Every private name of torch that qnets uses, so that a new release of torch has one place to break."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as _modules
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.modules.conv import _ConvNd as Convolution
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["BatchNorm", "Convolution", "TorchDispatchMode"]

_HAS_EXPORTING_FLAG = hasattr(torch.compiler, "_is_exporting_flag")
FLAT_WEIGHTS = "_flat_weights"
LIBRARY_PATH = torch._C.__file__
dispatch_modes = torch._C._len_torch_dispatch_stack
cpu_has_bfloat16 = torch.cpu._is_avx512_bf16_supported
GLOBAL_HOOK_TABLES = [
    _modules._global_forward_pre_hooks,
    _modules._global_forward_hooks,
    _modules._global_backward_pre_hooks,
    _modules._global_backward_hooks,
]
OPTIMIZER_HOOK_TABLES: list[dict[int, Any]] = [_global_optimizer_pre_hooks, _global_optimizer_post_hooks]
foreach_lerp_, foreach_mul_, foreach_sub_ = torch._foreach_lerp_, torch._foreach_mul_, torch._foreach_sub_


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """The dictionary in which a module keeps its own parameters, whichever objects they are at the time."""
    return module._parameters


def buffer_table(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def member_tables(module: nn.Module) -> list[dict[str, Any]]:
    """The dictionaries of a module's own children, parameters and buffers."""
    return [module._modules, module._parameters, module._buffers]


def forward_hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    return [module._forward_pre_hooks, module._forward_hooks]


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    return [*forward_hook_tables(module), module._backward_pre_hooks, module._backward_hooks]


def has_hooks(module: nn.Module) -> bool:
    """Whether calling it would run a hook, its own or one for all modules."""
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or any(GLOBAL_HOOK_TABLES)
    )


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def is_observed() -> bool:
    """Whether something wants to see each operation or each saved tensor."""
    saves = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return bool(saves or dispatch_modes() or torch.is_anomaly_enabled())


def is_transforming() -> bool:
    """Whether torch.func or forward-mode differentiation is at work."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def is_exporting() -> bool:
    """In the older releases, which have this flag, the public function is true under torch.compile too."""
    return torch.compiler._is_exporting_flag if _HAS_EXPORTING_FLAG else torch.compiler.is_exporting()


@functools.cache
def overload_with_out(operation: Any) -> Any:
    """The form of an operation that takes the same arguments and writes to `out`, if it has one."""
    packet, arguments = operation.overloadpacket, [(item.name, str(item.type)) for item in operation._schema.arguments]
    if ("reduction", "int") in arguments:  # a loss would resize `out` to hold its terms
        return None
    for other in (getattr(packet, name) for name in packet.overloads()):
        if [(item.name, str(item.type)) for item in other._schema.arguments] == [*arguments, ("out", "Tensor")]:
            return other._op
    return None


def with_storage(gradient: Tensor) -> Tensor | None:
    """A gradient in memory of its own, or None for a batched one, which has none."""
    if not torch._C._has_storage(gradient := gradient.to_dense()):
        return None
    return gradient.clone() if gradient._is_zerotensor() else gradient


@contextmanager
def autograd_restored() -> Iterator[None]:
    """Autograd is switched off inside an operation of torch.library, whatever the gradient mode."""
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False), torch.enable_grad():
        yield


# By back end and operation. The public `mkldnn.fp32_precision` reads one setting and writes another.
get_precision, set_precision = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter


def version_of(tensor: Tensor) -> int:
    """A count that rises with each write to the tensor or to a view of it."""
    return tensor._version


def compiled_original(module: nn.Module) -> nn.Module | None:
    """The module that torch.compile wrapped in this one, if it did."""
    return module._modules.get("_orig_mod")


set_cudnn_tf32 = torch._C._set_cudnn_allow_tf32  # the public flag can be frozen against writing


def state_hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    return [module._state_dict_hooks, module._load_state_dict_pre_hooks]


def pruned_name(method: Any) -> str:
    """The name of the tensor that a method of torch.nn.utils.prune masks."""
    return method._tensor_name


def flat_weights(rnn: Any) -> list[Tensor]:
    """The list that an RNN keeps under the name `FLAT_WEIGHTS`, made anew."""
    return [getattr(rnn, name, None) for name in rnn._flat_weights_names]  # type: ignore[misc]
