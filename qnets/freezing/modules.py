"""How each module is lowered: qnets' own and a few of torch's directly, and any other by tracing its `forward`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.nn.modules.batchnorm import _BatchNorm

from qnets.freezing.builder import Builder, Signal, check_agreement
from qnets.freezing.operations import LOWERINGS, Call, shifted, weight_fields
from qnets.freezing.stages import FreezeError, Stage, affine, chained
from qnets.freezing.thresholds import fold
from qnets.graph import Conv, Dense, Product, Threshold, Value, Window
from qnets.layers import FeatureQuantizer, Normalize, QuantConv, QuantDense, ShiftedPReLU
from qnets.quantizers import Identity, LearnedSign, Quantizer
from qnets.quantizers.base import along

ROWS = 3  # of the example, on which each node is checked


class Lowering:
    """Walks a model in evaluation mode. `takes_missing` tells whether a FeatureQuantizer read the input."""

    def __init__(self, builder: Builder) -> None:
        self.builder, self.takes_missing = builder, False

    def module(self, module: nn.Module, name: str, *arguments: Any, **options: Any) -> Any:
        """Lowers one call of a module, whose tensors that depend on the input are `Signal`s."""
        expected = module(*_examples(arguments), **_examples(options))
        if not _signals((arguments, options)):
            return expected
        result = self._lower(module, name, arguments, options)
        if isinstance(result, Signal):
            check_agreement(name, result.example, expected, strays=0.01)
        return result

    def _lower(self, module: nn.Module, name: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        x = arguments[0] if arguments else None
        if not isinstance(x, Signal):
            return _Interpreter(self, module, name).run_on(arguments, options)
        if isinstance(module, Identity | nn.Identity):
            return x
        if isinstance(module, QuantDense | QuantConv):
            return self._layer(module, name, x)
        if isinstance(module, Quantizer):
            if not module.levels:
                raise FreezeError(name, f"{type(module).__name__} does not declare its `levels`")
            by_channel = isinstance(module, LearnedSign) or any(t.numel() > 1 for t in module.state_dict().values())
            return self.builder.then(x, Stage(name, module, levels=_levels(module), by_channel=by_channel))
        if isinstance(module, _BatchNorm):
            return self.builder.then(x, _batchnorm(module, name))
        if isinstance(module, Normalize):
            return self.builder.then(x, affine(name, module, 1 / module.std, -module.mean / module.std))
        if isinstance(module, ShiftedPReLU):
            x = self.module(module.prelu, name, shifted(self.builder, name, x, -module.before))
            return shifted(self.builder, name, x, module.after)
        if isinstance(module, FeatureQuantizer):
            return self._features(module, name, x)
        return _Interpreter(self, module, name).run_on(arguments, options)

    def _layer(self, layer: QuantDense | QuantConv, name: str, x: Signal) -> Signal:
        x = self.module(layer.input_quantizer, _child(name, "input_quantizer"), x)
        weight, scale = layer.factored_weight()
        levels = _levels(layer.weight_quantizer)
        if levels and layer.weight_sparsifier:
            levels = tuple(sorted({*levels, 0.0}))
        fields = weight_fields(name, weight, levels)
        node: Product
        if isinstance(layer, QuantConv):
            before, after = zip(*layer.margins(x.shape[1:]), strict=True)
            window = Window(layer.kernel_size, layer.stride, layer.dilation, before, after)
            node = Conv(name=name, window=window, groups=int(layer.groups), pad_value=float(layer.pad_value), **fields)
        elif len(x.shape) == 1:
            node = Dense(name=name, **fields)
        else:
            raise FreezeError(name, f"a dense layer freezes only on flat rows, not on the shape {x.shape}")
        y = self.builder.product(x, node, layer.product(x.example, weight, nn.Identity()))
        if scale is not None:
            y = self.builder.then(y, affine(name, lambda sums: sums * along(scale, sums, 1), scale, 0.0))
        y = shifted(self.builder, name, y, layer.bias)
        for part in ("pool", "norm", "activation", "output_quantizer"):
            y = self.module(getattr(layer, part), _child(name, part), y)
        return y

    def _features(self, module: FeatureQuantizer, name: str, x: Signal) -> Signal:
        """One threshold node that repeats each feature. Scaling ahead of it is folded in, so NaN reaches it whole."""
        if x.shape != self.builder.values[x.value].shape or any(s.kind != "affine" for s in x.stages):
            x = self.builder.settled(x)
        self.takes_missing |= x.value == 0
        each, ahead = module.out_features // module.features, chained(x.stages)

        def apply(repeated: Tensor) -> Tensor:
            """Output c for input c: probe j of each feature makes a row, and its own output is on the diagonal."""
            rows = repeated.unflatten(1, (-1, each)).transpose(1, 2)
            outputs = module(ahead(rows.flatten(0, 1))).view(len(rows), each, -1, each)
            return outputs.diagonal(dim1=1, dim2=3).flatten(1)

        example = self.builder.examples[x.value].repeat_interleave(each, 1)
        found = fold(
            (Stage(name, apply, levels=module.levels),), x.value, Value((module.out_features,)), example, probes=1
        )
        thresholds, falling = found.thresholds.copy(), found.falling.copy()
        if module.missing_indicator:  # x ≥ −∞ fails only for NaN
            thresholds[:, module.k :: each], falling[module.k :: each] = -np.inf, True
        if found.falling.any():
            raise FreezeError(name, "the scaling ahead of a FeatureQuantizer must not turn a feature around")
        node = Threshold(
            name=name, inputs=(x.value,), thresholds=thresholds, falling=falling, levels=found.levels, repeat=each
        )
        return self.builder.emit(node, module(x.example))


def _batchnorm(norm: _BatchNorm, name: str) -> Stage:
    if norm.running_var is None:
        raise FreezeError(name, "a batchnorm without running statistics depends on the batch")

    def apply(x: Tensor) -> Tensor:  # at any rank, since a reshape may be waiting
        return nn.functional.batch_norm(x, norm.running_mean, norm.running_var, norm.weight, norm.bias, eps=norm.eps)

    # torch is asked for both numbers, so that the float form rounds exactly as it does.
    zeros = torch.zeros_like(norm.running_var)
    scale = nn.functional.batch_norm(zeros[None] + 1, zeros, norm.running_var, norm.weight, eps=norm.eps)
    return affine(name, apply, scale[0], apply(zeros[None])[0])


def _levels(quantizer: Quantizer) -> tuple[float, ...]:
    return tuple(sorted(map(float, quantizer.levels)))


def _child(parent: str, name: str) -> str:
    return f"{parent}.{name}" if parent else name


def _examples(arguments: Any) -> Any:
    """Copies, since some operations work in place."""
    return fx.node.map_aggregate(arguments, lambda item: item.example.clone() if isinstance(item, Signal) else item)


def _signals(arguments: Any) -> list[Signal]:
    found: list[Any] = []
    fx.node.map_aggregate(arguments, found.append)
    return [item for item in found if isinstance(item, Signal)]


class _Proxy(fx.Proxy):
    def __len__(self) -> int:
        return ROWS  # for x.view(len(x), -1); any other use shows in the check of the module's output


class _Tracer(fx.Tracer):
    """Traces one module's own `forward`: its children are lowered in their turn."""

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return True

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)


class _Interpreter(fx.Interpreter):
    def __init__(self, lowering: Lowering, module: nn.Module, name: str) -> None:
        try:
            graph = _Tracer().trace(module)
        except Exception as error:  # tracing runs the user's code on stand-ins, which can fail in any way
            raise FreezeError(name, f"torch.fx cannot trace {type(module).__name__}.forward ({error})") from error
        super().__init__(module, graph=graph)
        self.lowering, self.layer, self.extra_traceback = lowering, name, False
        self.does_arithmetic = False

    def run_on(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        by_name = {
            node: options[node.name] for node in self.graph.nodes if node.op == "placeholder" and node.name in options
        }
        result = self.run(*arguments, initial_env=by_name, enable_io_processing=False)
        if isinstance(result, Signal) and self.does_arithmetic:
            # The batch's size has been taken for a constant, so make sure that it did not enter the numbers.
            twice: Any = fx.node.map_aggregate(
                (arguments, options), lambda x: torch.cat([x.example] * 2) if isinstance(x, Signal) else x
            )
            again = self.module(*twice[0], **twice[1])[:ROWS]
            if not torch.isclose(again, result.example, 1e-3, 1e-4, equal_nan=True).flatten(1).all(1).any():
                raise FreezeError(self.layer, "its output depends on the size of the batch")
        return result

    def run_node(self, node: fx.Node) -> Any:
        """A tensor with several readers becomes a value at once, so that what is waiting is not computed for each."""
        result = super().run_node(node)
        readers = [user for user in node.users if user.target not in ("size", "dim", getattr)]
        return (
            self.lowering.builder.settled(result, self.layer)
            if isinstance(result, Signal) and len(readers) > 1
            else result
        )

    def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
        return self.lowering.module(self.fetch_attr(target), _child(self.layer, target), *args, **kwargs)

    def call_method(self, target: Any, args: Any, kwargs: Any) -> Any:
        return self._call(target, lambda x, *rest, **options: getattr(x, target)(*rest, **options), args, kwargs)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return self._call(target.__name__, target, args, kwargs)

    def _call(self, function: str, target: Any, args: Any, kwargs: Any) -> Any:
        result = target(*_examples(args), **_examples(kwargs))
        if (
            not _signals((args, kwargs))
            or function in ("size", "dim")
            or (function == "getattr" and not torch.is_tensor(result))
        ):
            return result
        function = function.strip("_")
        if function not in LOWERINGS or not isinstance(result, Tensor):
            raise FreezeError(self.layer, f"{type(self.module).__name__} uses {function}, which has no frozen form")
        self.does_arithmetic |= LOWERINGS[function] is LOWERINGS["add"] and any(
            isinstance(n, int | float) for n in args
        )
        call = Call(self.lowering.builder, self.layer, function, result, lambda x: target(x, *args[1:], **kwargs))
        try:
            return LOWERINGS[function](call, *args, **kwargs)
        except TypeError as error:
            raise FreezeError(self.layer, f"{function} has arguments that are not supported ({error})") from error
