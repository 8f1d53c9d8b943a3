"""Following a custom `forward` with torch.fx."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn

from qnets.freezing.builder import Builder, Signal
from qnets.freezing.operations import ARITHMETIC, LOWERINGS, Call
from qnets.freezing.stages import FreezeError

ROWS = 3  # of the example, on which each node is checked


def child_name(parent: str, name: str) -> str:
    return f"{parent}.{name}" if parent else name


def examples_of(arguments: Any) -> Any:
    """Copies, since some operations work in place."""
    return fx.node.map_aggregate(arguments, lambda item: item.example.clone() if isinstance(item, Signal) else item)


def signals_in(arguments: Any) -> list[Signal]:
    found: list[Any] = []
    fx.node.map_aggregate(arguments, found.append)
    return [item for item in found if isinstance(item, Signal)]


class _Proxy(fx.Proxy):
    def __len__(self) -> int:
        if self.node.target in ("size", getattr):
            raise TypeError("it asks for the length of a shape")
        return ROWS  # for x.view(len(x), -1); any other use shows in the check of the module's output


class _Tracer(fx.Tracer):
    """Traces one module's own `forward`: its children are lowered in their turn."""

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return True

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)


class Interpreter(fx.Interpreter):
    """Runs a traced `forward` on `Signal`s, lowering each call."""

    def __init__(self, builder: Builder, lower_module: Callable[..., Any], module: nn.Module, name: str) -> None:
        try:
            graph = _Tracer().trace(module)
        except Exception as error:  # tracing runs the user's code on stand-ins, which can fail in any way
            raise FreezeError(name, f"torch.fx cannot trace {type(module).__name__}.forward ({error})") from error
        super().__init__(module, graph=graph)
        self.builder, self.lower_module, self.layer, self.extra_traceback = builder, lower_module, name, False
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
        return self.builder.settled(result, self.layer) if isinstance(result, Signal) and len(readers) > 1 else result

    def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
        return self.lower_module(self.fetch_attr(target), child_name(self.layer, target), *args, **kwargs)

    def call_method(self, target: Any, args: Any, kwargs: Any) -> Any:
        return self._call(target, lambda x, *rest, **options: getattr(x, target)(*rest, **options), args, kwargs)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return self._call(target.__name__, target, args, kwargs)

    def _call(self, function: str, target: Any, args: Any, kwargs: Any) -> Any:
        result = target(*examples_of(args), **examples_of(kwargs))
        if (
            not signals_in((args, kwargs))
            or function in ("size", "dim")
            or (function == "getattr" and not torch.is_tensor(result))
        ):
            return result
        function = function.strip("_")
        if function not in LOWERINGS or not isinstance(result, Tensor):
            raise FreezeError(self.layer, f"{type(self.module).__name__} uses {function}, which has no frozen form")
        self.does_arithmetic |= function in ARITHMETIC.split() and any(isinstance(n, int | float) for n in args)
        call = Call(self.builder, self.layer, function, result, lambda x: target(x, *args[1:], **kwargs))
        try:
            return LOWERINGS[function](call, *args, **kwargs)
        except TypeError as error:
            raise FreezeError(self.layer, f"{function} has arguments that are not supported ({error})") from error
