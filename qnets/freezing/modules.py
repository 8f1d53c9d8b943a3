"""How each module is lowered: qnets' own and a few of torch's directly, and any other by tracing its `forward`."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qnets.freezing import moves  # noqa: F401 (it adds to LOWERINGS)
from qnets.freezing.builder import Builder
from qnets.freezing.checking import check_agreement
from qnets.freezing.moving import moved, on_axis
from qnets.freezing.mutation import Trial, current, items_in, map_signals, paired
from qnets.freezing.operations import shifted
from qnets.freezing.products import product
from qnets.freezing.signals import Signal
from qnets.freezing.stages import FreezeError, Stage, affine, chained, division
from qnets.freezing.thresholds import fold
from qnets.freezing.tracing import FOR_PACK, Interpreter, child_name
from qnets.freezing.windows import dense, weight_fields
from qnets.graph import Conv, Threshold, Value
from qnets.layers import FeatureQuantizer, Normalize, QuantConv, QuantConvTranspose, QuantDense, ShiftedPReLU
from qnets.ops.choice import has_stock
from qnets.quantizers import AbsMax, Identity, LearnedSign, Quantizer
from qnets.quantizers.base import along
from qnets.torch_internals import BatchNorm


class Lowering:
    """Walks a model in evaluation mode. `takes_missing` tells whether a FeatureQuantizer read the input."""

    def __init__(self, builder: Builder) -> None:
        self.builder, self.takes_missing = builder, False

    def module(self, module: nn.Module, name: str, *arguments: Any, **options: Any) -> Any:
        """Lowers one call of a module, whose tensors that depend on the input are `Signal`s."""
        trial = Trial(self.builder, name, module, arguments, options)
        if trial.is_constant:
            self.builder.numbers += items_in((arguments, options), int | float)
            return trial.result
        result = self._lower(module, name, trial.arguments, trial.options)
        result = map_signals(lambda y: current(self.builder, y), result)
        for y, real in paired(result, trial.result):
            check_agreement(name, y.example, real, strays=0.01)
        return trial.finish(result)

    def _lower(self, module: Any, name: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        x = arguments[0] if arguments else None
        if not isinstance(x, Signal):
            return Interpreter(self.builder, self.module, module, name, (arguments, options)).lowered()
        if _runs_as(module, Identity, nn.Identity):
            return x
        if isinstance(module, nn.MultiheadAttention | nn.RNNBase | nn.RNNCellBase):
            raise FreezeError(name, FOR_PACK)
        if _runs_as(module, QuantDense):
            return on_axis(self.builder, name, x, -1, lambda x: self._layer(module, name, x))
        if _runs_as(module, QuantConv):
            return self._layer(module, name, x)
        if _runs_as(module, QuantConvTranspose):
            return self._layer(module.sized(x.shape[1:], *arguments[1:], **options), name, x)
        if _runs_as(module, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d):
            module, arguments, options = _sized(module, x, *arguments[1:], **options), (x,), {}
        if isinstance(module, Quantizer):
            if any(isinstance(part, AbsMax) for part in module.modules()):
                raise FreezeError(name, "AbsMax finds a scale for each row as it runs; use qnets.pack(model)")
            if not module.levels:
                raise FreezeError(name, f"{type(module).__name__} does not declare its `levels`")
            by_channel = isinstance(module, LearnedSign) or any(t.numel() > 1 for t in module.state_dict().values())
            return self.builder.then(x, Stage(name, module, levels=_levels(module), by_channel=by_channel))
        if _runs_as(module, BatchNorm, nn.SyncBatchNorm):
            return self.builder.then(x, _batchnorm(module, name))
        if _runs_as(module, Normalize):
            return self.builder.then(shifted(self.builder, name, x, -module.mean), division(name, module.std))
        if _runs_as(module, ShiftedPReLU):
            x = self.module(module.prelu, name, shifted(self.builder, name, x, -module.before))
            return shifted(self.builder, name, x, module.after)
        if _runs_as(module, FeatureQuantizer):
            return self._features(module, name, x)
        return Interpreter(self.builder, self.module, module, name, (arguments, options)).lowered()

    def _layer(self, layer: QuantDense | QuantConv, name: str, x: Signal) -> Signal:
        x = self.module(layer.input_quantizer, child_name(name, "input_quantizer"), x)
        weight, scale = layer.factored_weight()
        fields = weight_fields(name, weight, layer.weight_levels)
        if isinstance(layer, QuantConv):
            window = layer.window(x.shape[1:])
            node = Conv(name=name, window=window, groups=int(layer.groups), pad_value=float(layer.pad_value), **fields)
            y = product(
                self.builder, moved(self.builder, name, x, layer.spread), node, layer.product(x.example, weight)
            )
        else:
            y = dense(self.builder, name, x, fields, lambda rows: layer.product(rows, weight))
        if scale is not None:
            y = self.builder.then(y, affine(name, lambda sums: sums * along(scale, sums, 1), scale, 0.0))
        y = shifted(self.builder, name, y, layer.bias)
        for part in ("pool", "norm", "activation", "output_quantizer"):
            y = self.module(getattr(layer, part), child_name(name, part), y)
        return y

    def _features(self, module: FeatureQuantizer, name: str, x: Signal) -> Signal:
        """One threshold node that repeats each feature. Scaling ahead of it is folded in, so NaN reaches it whole."""
        if x.shape != self.builder.values[x.value].shape or not all(stage.is_linear for stage in x.stages):
            x = self.builder.settled(x)
        self.takes_missing |= x.value == 0
        each, ahead = module.out_features // module.features, chained(x.stages)

        single = FeatureQuantizer(module.out_features, 1).requires_grad_(
            False
        )  # one threshold for each of as many features
        single.positions.data = nn.functional.pad(module.positions, (0, each - module.k)).reshape(-1, 1)
        single.spread, single.sign = module.spread.repeat_interleave(each), module.sign

        def apply(repeated: Tensor) -> Tensor:
            """Output c for input c, where each feature is there once for each of its outputs."""
            rows = repeated.unflatten(1, (-1, each)).mT
            return single(ahead(rows.flatten(0, 1)).view(rows.shape).mT.flatten(1))

        example = self.builder.examples[x.value].repeat_interleave(each, 1)
        stage = Stage(name, apply, levels=module.levels, by_channel=True)
        found = fold((stage,), x.value, Value((module.out_features,)), example)
        thresholds, falling = found.thresholds.copy(), found.falling.copy()
        if module.missing_indicator:  # x ≥ −∞ fails only for NaN
            thresholds[:, module.k :: each], falling[module.k :: each] = -np.inf, True
        if found.falling.any():
            raise FreezeError(name, "the scaling ahead of a FeatureQuantizer must not turn a feature around")
        node = Threshold(
            name=name, inputs=(x.value,), thresholds=thresholds, falling=falling, levels=found.levels, repeat=each
        )
        return self.builder.emit(node, module(x.example))


def _runs_as(module: nn.Module, *kinds: type[nn.Module]) -> bool:
    """Whether it is one of these, with that class's own `forward`. A subclass with another is traced."""
    return any(has_stock(module, kind, "forward") for kind in kinds)


def _sized(layer: nn.Module, x: Signal, output_size: Any = None) -> nn.Module:
    """A transposed convolution with the `output_padding` that gives `output_size`, which torch.fx cannot trace."""
    if output_size is None:
        return layer
    twin, dims = copy.copy(layer), len(x.shape) - 1
    vars(twin).update(output_padding=(0,) * dims)
    least = twin.forward(x.example[:1]).shape[2:]
    vars(twin).update(output_padding=tuple(np.subtract(output_size[-dims:], least).tolist()))
    return twin


def _batchnorm(norm: BatchNorm, name: str) -> Stage:
    if norm.running_var is None:
        raise FreezeError(name, "a batchnorm without running statistics depends on the batch")

    def apply(x: Tensor) -> Tensor:  # at any rank, since a reshape may be waiting
        return nn.functional.batch_norm(x, norm.running_mean, norm.running_var, norm.weight, norm.bias, eps=norm.eps)

    # torch is asked for both numbers, so that the float form rounds exactly as it does.
    zeros = torch.zeros_like(norm.running_var)
    scale = nn.functional.batch_norm(zeros[None] + 1, zeros, norm.running_var, norm.weight, eps=norm.eps)
    return Stage(name, apply, "affine", (scale[0], apply(zeros[None])[0]), by_channel=True)


def _levels(quantizer: Quantizer) -> tuple[float, ...]:
    return tuple(sorted(map(float, quantizer.levels)))
