"""Following a custom `forward` with torch.fx."""

import inspect
import math
import operator
import re
from collections.abc import Callable, Iterator
from functools import partialmethod
from typing import Any

import torch
from torch import Tensor, fx, nn

from qnets.freezing.builder import Builder
from qnets.freezing.checking import ROWS
from qnets.freezing.mutation import Trial, current, items_in, map_signals, paired
from qnets.freezing.operations import JOINS, LOWERINGS, Call
from qnets.freezing.signals import Signal
from qnets.freezing.stages import FreezeError

IN_PLACE = {"_assign": "copy", "iadd": "add", "isub": "sub", "imul": "mul", "itruediv": "truediv"}
# What may take a spatial length. If it is only added up or multiplied on its way, two sizes show how it acts at all.
SUMS_OF_LENGTHS = ("add", "sub", "mul", "neg", "iadd", "isub", "imul")
TAKES_LENGTHS = re.compile(r"getitem|view|reshape|unflatten|expand|narrow|pad|interpolate|.*_pool\dd")
FOR_PACK = "attention, layer norms, recurrent layers and loops are for qnets.pack(model), which takes any forward"


def child_name(parent: str, name: str) -> str:
    return f"{parent}.{name}" if parent else name


def _assign(target: Tensor, value: Any) -> Tensor:
    """x[key] = value, for target = x[key]."""
    return target.copy_(torch.as_tensor(value))


class _Proxy(fx.Proxy):
    def __len__(self) -> int:
        if self.node.target in ("size", getattr):
            raise TypeError("it asks for the length of a shape")
        return ROWS  # for x.view(len(x), -1); any other use shows in the check of the module's output

    def __setitem__(self, key: Any, value: Any) -> None:
        parts = key if isinstance(key, tuple) else (key,)
        if not all(part is ... or isinstance(part, slice | int | None) for part in parts):
            raise TypeError("it assigns to elements that are not a slice")  # x[key] would be a copy
        self.tracer.create_proxy("call_function", _assign, (self._applied(operator.getitem, key), value), {})

    def _applied(self, operation: Callable[..., Any], other: Any) -> fx.Proxy:
        """torch.fx would take `x += y` for `x = x + y`, which leaves other names for x as they were."""
        return self.tracer.create_proxy("call_function", operation, (self, other), {})

    __iadd__, __isub__ = partialmethod(_applied, operator.iadd), partialmethod(_applied, operator.isub)
    __imul__, __itruediv__ = partialmethod(_applied, operator.imul), partialmethod(_applied, operator.itruediv)


class _Tracer(fx.Tracer):
    """Traces one module's own `forward`: its children are lowered in their turn."""

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return True

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def iter(self, obj: Any) -> Iterator[Any]:
        """The pieces of a split can be looped over where its arguments tell their number."""
        match getattr(obj.node.target, "__name__", obj.node.target), obj.node.args[1:]:
            case "chunk", (int(count), *_):
                return (obj[index] for index in range(count))
            case "split", ([*sizes], *_):
                return (obj[index] for index in range(len(sizes)))
        return super().iter(obj)


def _absent(module: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> dict[str, None]:
    """The arguments that are None in this call, so that `if mask is None` can be traced."""
    given = inspect.signature(module.forward).bind(*arguments, **options)
    given.apply_defaults()
    return {name: None for name, value in given.arguments.items() if value is None}


class Interpreter(fx.Interpreter):
    """Runs a traced `forward` on `Signal`s, lowering each call. `call` is its arguments and its options."""

    def __init__(
        self, builder: Builder, lower_module: Callable[..., Any], module: nn.Module, name: str, call: Any
    ) -> None:
        self.arguments, self.options = call
        try:
            graph = _Tracer().trace(module, _absent(module, *call))
        except Exception as error:  # tracing runs the user's code on stand-ins, which can fail in any way
            raise FreezeError(
                name, f"torch.fx cannot trace {type(module).__name__}.forward ({error}); {FOR_PACK}"
            ) from error
        super().__init__(module, graph=graph)
        self.builder, self.lower_module, self.layer, self.extra_traceback = builder, lower_module, name, False
        self.does_arithmetic = False

    def lowered(self) -> Any:
        arguments, options = self.arguments, self.options
        by_name = {
            node: options[node.name] for node in self.graph.nodes if node.op == "placeholder" and node.name in options
        }
        result = self.run(*arguments, initial_env=by_name, enable_io_processing=False)
        result = map_signals(lambda x: current(self.builder, x), result)
        if self.does_arithmetic:
            # The batch's size has been taken for a constant, so make sure that it did not enter the numbers.
            twice = map_signals(lambda x: torch.cat([x.example] * 2), (arguments, options))
            for y, again in paired(result, self.module(*twice[0], **twice[1])):
                # Of the two random rows, rounding may tip a quantizer in one.
                if not torch.isclose(again[:ROWS], y.example, 1e-3, 1e-4, equal_nan=True).flatten(1).all(1)[-2:].any():
                    raise FreezeError(self.layer, "its output depends on the size of the batch")
        return result

    def run_node(self, node: fx.Node) -> Any:
        """A tensor with several readers becomes a value at once, so that what is waiting is not computed for each."""
        result = super().run_node(node)
        if not isinstance(result, Signal):
            return result
        if node.op == "call_method" and str(node.target).endswith("_"):
            self.env[node.all_input_nodes[0]] = result  # whose very shape `unsqueeze_` changes
        readers = [user for user in node.users if user.target not in ("size", "dim", getattr)]
        return (
            result if len(readers) < 2 or self.builder.must_wait(result) else self.builder.settled(result, self.layer)
        )

    def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
        return self.lower_module(self.fetch_attr(target), child_name(self.layer, target), *args, **kwargs)

    def call_method(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target == "numel" and isinstance(args[0], tuple):  # of a shape, which torch.fx has made a plain tuple
            return self._call(target, math.prod, args, kwargs)
        return self._call(target, lambda x, *rest, **options: getattr(x, target)(*rest, **options), args, kwargs)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return self._call(target.__name__, target, args, kwargs)

    def _call(self, function: str, target: Any, args: Any, kwargs: Any) -> Any:
        is_part = function in ("getitem", "getattr") and isinstance(args[0], tuple | list | dict)
        if is_part or (isinstance(target, type) and issubclass(target, tuple)):  # the latter makes a named tuple
            return target(*args)
        trial = Trial(self.builder, self.layer, target, args, kwargs)
        result, args = trial.result, trial.arguments
        if not (function in SUMS_OF_LENGTHS if trial.is_constant else TAKES_LENGTHS.fullmatch(function)):
            self.builder.numbers += items_in((args, kwargs), int | float)
        if trial.is_constant or function in ("size", "dim") or (function == "getattr" and not torch.is_tensor(result)):
            return result
        function = IN_PLACE.get(function, function.strip("_"))
        if function not in LOWERINGS or (isinstance(result, tuple) and "pool" in function):
            reason = f"{type(self.module).__name__} uses {function}, which has no frozen form; {FOR_PACK}"
            raise FreezeError(self.layer, reason)
        self.does_arithmetic |= function in JOINS and any(isinstance(n, int | float) for n in args)
        options = {name: value for name, value in trial.options.items() if name != "out"}
        call = Call(self.builder, self.layer, function, result, lambda x: target(x, *args[1:], **options))
        try:
            lowered = LOWERINGS[function](call, *args, **options)
        except TypeError as error:
            raise FreezeError(self.layer, f"{function} has arguments that are not supported ({error})") from error
        return tuple(map(trial.placed, lowered, result)) if isinstance(lowered, tuple) else trial.finish(lowered)
