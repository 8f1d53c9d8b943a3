"""Replaying a small dense network's passes from a tape, as a CUDA graph would.

In such a network the Python around each kernel costs more than the kernel does. One step is recorded, with the memory
that it used, and later steps only make its calls again. They give the same numbers as the network itself.
"""

import itertools
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from qnets.backends.cpu.memory_order import ordered_like, readable_gradient
from qnets.backends.cpu.tape import Tape
from qnets.layers import Normalize, Normalized, QuantDense
from qnets.ops.choice import backend_for, may_pass_over
from qnets.quantizers import STE, Binarize, Heaviside, Identity, PolynomialSTE, Quantizer, Sign, Ternary

HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")

# What these compute depends only on their tensors and their attributes.
PREDICTABLE = {
    *(nn.Sequential, nn.Flatten, nn.Identity, nn.Dropout, nn.BatchNorm1d, nn.Linear, nn.ReLU, nn.Hardtanh),
    *(QuantDense, Normalize, Normalized, Binarize, Heaviside, Identity, Sign, Ternary, STE, PolynomialSTE),
}
MOST_ELEMENTS = 2**20  # in a batch, an activation or a weight: beyond this, Python is a small share of a step


class Replayed:
    """Stands for a model in training, and calls it whenever the tapes might not do as it would.

    `direct` suits a loss of the logits alone and an optimizer that keeps no gradient. Autograd then stops at the
    logits, and the parameters' gradients are the tape's own memory.
    """

    def __init__(self, model: nn.Module, direct: bool = False) -> None:
        self.model, self.parameters = model, [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._is_usable, self._direct = True, direct
        self._tensors = [*model.parameters(), *model.buffers()]
        self._forward: Any = None
        self._backward: Any = None

    def __call__(self, x: Tensor) -> Tensor:
        self._is_usable = self._is_usable and self._fill_logits(x)
        if not self._is_usable:
            return self.model(x)
        if not self._direct:
            return _Passes.apply(self, *self.parameters)
        self._leaf = self.logits.detach().clone().requires_grad_()
        return self._leaf

    def backward(self, loss: Tensor) -> None:
        """Fills the parameters' gradients, for a loss of the last call's logits."""
        loss.backward()
        if self._is_usable and self._direct and self._leaf.grad is not None:
            for parameter, gradient in zip(self.parameters, self.gradients(self._leaf.grad), strict=True):
                parameter.grad = gradient

    def _fill_logits(self, x: Tensor) -> bool:
        """Records or replays the forward pass, and tells whether it could."""
        if self._forward:
            return bool(self._backward) and self._is_as_recorded(x) and self._replay_forward(x)
        if can_record := _is_predictable(self.model) and self._suits(x):
            self._record_forward(x)
        return can_record

    def _suits(self, x: Tensor) -> bool:
        weights = [layer.weight for layer in self.model.modules() if isinstance(layer, QuantDense)]
        largest = max((max(len(x), min(weight.shape)) * max(weight.shape) for weight in weights), default=0)
        is_ordinary = backend_for(x, *self._tensors) and x.dtype == torch.float32 and not x.requires_grad
        return is_ordinary and not torch.is_autocast_enabled("cpu") and 0 < largest <= MOST_ELEMENTS

    def _record_forward(self, x: Tensor) -> None:
        self._x, self._recorded = x.clone(), self._situation(x)
        self._tables = _tables_of_settings(self.model)
        self._settings = _values_in(self._tables)
        norms = [module for module in self.model.modules() if isinstance(module, nn.BatchNorm1d)]
        self._statistics = [(buffer.numpy(), buffer.numpy().copy()) for norm in norms for buffer in norm.buffers()]
        self._forward = Tape()
        self.logits = self._forward.record(lambda: self.model(self._x))

    def _situation(self, x: Tensor) -> list[Any]:
        return [x.shape, x.dtype, x.requires_grad, *((t.data_ptr(), t.requires_grad) for t in self._tensors)]

    def _is_as_recorded(self, x: Tensor) -> bool:
        """A scheduler or a loss may change the model between steps, as progressive schemes do to an estimator."""
        settings = _values_in(self._tables)
        is_unchanged = len(settings) == len(self._settings) and all(map(operator.is_, settings, self._settings))
        return is_unchanged and self._situation(x) == self._recorded

    def _replay_forward(self, x: Tensor) -> bool:
        """False, with the model as it was, if the values call for other kernels: a first zero among signs, say."""
        self._x.copy_(x)
        randomness = torch.get_rng_state()
        for statistic, before in self._statistics:
            before[...] = statistic
        if _replay(self._forward):
            return True
        for statistic, before in self._statistics:
            statistic[...] = before
        torch.set_rng_state(randomness)
        return False

    def gradients(self, to_logits: Tensor) -> Iterable[Tensor | None]:
        """The parameters', for the last forward pass."""
        if not self._backward:
            self._to_logits = to_logits.clone()
            self._backward = Tape()

            def backward() -> None:
                found = torch.autograd.grad(self.logits, self.parameters, self._to_logits, allow_unused=True)
                self._gradients = [  # a fused optimizer reads each in its parameter's order
                    part if part is None else ordered_like(part, parameter.stride())
                    for part, parameter in zip(found, self.parameters, strict=True)
                ]

            self._backward.record(backward)
        else:
            self._to_logits.copy_(to_logits)
            _replay(self._backward)
        return self._gradients


class _Passes(torch.autograd.Function):
    """Joins the tapes to autograd, so that the loss may be any function of the logits and the parameters."""

    @staticmethod
    def forward(ctx: Any, replayed: Replayed, *parameters: Tensor) -> Tensor:
        ctx.replayed = replayed
        return replayed.logits.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        found = ctx.replayed.gradients(readable_gradient(gradient))
        return None, *(part if part is None else part.clone() for part in found)


def _replay(tape: Tape) -> bool:
    return tape.replay()


def _parts(model: nn.Module) -> list[Any]:
    return [*model.modules(), *(module.estimator for module in model.modules() if isinstance(module, Quantizer))]


def _is_predictable(model: nn.Module) -> bool:
    return (
        all(type(part) in PREDICTABLE and getattr(part, "momentum", 0) is not None for part in _parts(model))
        and not any(callable(value) for part in _parts(model) for value in vars(part).values())
        and all(may_pass_over(module, type(module)) for module in model.modules())
        and not any(weight._backward_hooks or weight._post_accumulate_grad_hooks for weight in model.parameters())
    )


def _tables_of_settings(model: nn.Module) -> list[dict[Any, Any]]:
    """The attributes of each part, and the dictionaries among them, which hold its children, tensors and hooks."""
    attributes = [vars(part) for part in _parts(model)]
    watched = ("_modules", "_parameters", "_buffers", *HOOKS)
    return attributes + [table[name] for table in attributes for name in watched if name in table]


def _values_in(tables: list[dict[Any, Any]]) -> list[Any]:
    return list(itertools.chain.from_iterable(map(dict.values, tables)))
