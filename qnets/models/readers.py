"""Finding the layers whose weight is read by a module that holds them, as in `linear(x, self.qkv.weight)`.

A replacement for such a layer would never be called. `quantize` has no input to run, so it reads the holders' code.
A false alarm only keeps a layer in its class, so the search errs that way.
"""

import contextlib
import dis
import functools
import inspect
import re
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import nn

ANY = "*"  # the owner of a weight that the code reaches through a variable, an index or a call
GIVEN = "()"  # the owner of a weight that is an argument of `forward`, and so any layer that a caller can reach
DESCRIPTIONS = frozenset({"dtype", "device", "shape", "size", "ndim", "requires_grad"})  # which are no use of values
NAMELESS = {"getattr", "children", "named_children", "modules", "named_modules", "_modules"}  # ways to any child
SETTING_UP = re.compile(r"(^|_)(init|initialize|reset|set|load|tie)(_|$)")


def read_directly(model: nn.Module, ignored: frozenset[str] = DESCRIPTIONS) -> set[nn.Module]:
    """The modules whose `weight` the code of a module above them may use, other than for an `ignored` attribute."""
    found: set[nn.Module] = set()
    mentions = {module: _mentions(type(module), ignored) for module in model.modules()}  # type: ignore[arg-type]
    for holder, (owners, names) in mentions.items():
        if any(GIVEN in mentions[module][0] for module in holder.modules()):
            owners = owners | {ANY}
        for path, module in holder.named_modules(remove_duplicate=False) if owners else ():
            first, *rest = path.split(".")
            is_in_reach = ANY in owners and (first.isdigit() or first in names or not names.isdisjoint(NAMELESS))
            if path and (is_in_reach or [first, *rest][-1] in owners):
                found.add(module)
    return found


@functools.cache
def _mentions(kind: type, ignored: frozenset[str]) -> tuple[set[str], set[str]]:
    """The attributes whose weight a class's methods read, and all the names that its `forward` may come to use."""
    methods = {name for base in kind.__mro__ for name in vars(base) if not SETTING_UP.search(name)}
    everywhere = [code for name in methods for method in _methods(kind, name) for code in _codes(method.__code__)]
    running = _reached(kind)
    named = {owner for code in everywhere for owner in _owners(code, ignored)} - {ANY}
    names = {name for code in running for name in (*code.co_names, *code.co_consts) if isinstance(name, str)}
    return named | {owner for code in running for owner in _owners(code, ignored)}, names


def _reached(kind: type) -> set[CodeType]:
    """The code of `forward`, and of the methods and functions that it names, and so on."""
    reached: set[CodeType] = set()
    waiting = _methods(kind, "forward")
    while waiting:
        function = waiting.pop()
        for code in set(_codes(function.__code__)) - reached:
            reached.add(code)
            waiting += [method for name in code.co_names for method in _methods(kind, name)]
            waiting += [helper for member in _around(function, code) for helper in _functions(member)]
    return reached


def _around(function: FunctionType, code: CodeType) -> list[Any]:
    """What a function's code may name outside itself: globals, the members of modules and classes, and closures."""
    found = [function.__globals__.get(name) for name in code.co_names]
    spaces = [vars(space) for space in found if isinstance(space, ModuleType | type)]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # a variable that is not assigned yet
            found.append(cell.cell_contents)
    return found + [space.get(name) for space in spaces for name in code.co_names]


def _methods(kind: type, name: str) -> list[FunctionType]:
    return [function for base in kind.__mro__ for function in _functions(vars(base).get(name))]


def _functions(member: Any) -> list[FunctionType]:
    """The function behind a member, if it has one that is not torch's: `quantize` knows what torch's modules read."""
    member = member.fget if isinstance(member, property) else member
    if not isinstance(member, FunctionType | staticmethod | classmethod):
        return []
    function = inspect.unwrap(member)  # type: ignore[arg-type]
    is_foreign = isinstance(function, FunctionType) and str(function.__module__).split(".")[0] not in ("torch", "qnets")
    return [function] if is_foreign else []


def _codes(code: CodeType) -> Iterator[CodeType]:
    """A function's code, and that of its lambdas and comprehensions."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _owners(code: CodeType, ignored: frozenset[str]) -> Iterator[str]:
    """The name ahead of each `.weight`."""
    if "weight" not in (*code.co_names, *code.co_consts):
        return
    given = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] if code.co_name == "forward" else ()
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for before, step, after in zip(steps, steps[1:], steps[2:], strict=False):
        if step.argval != "weight" or step.opname not in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST"):
            continue
        owner = before.argval[-1] if isinstance(before.argval, tuple) and before.argval else before.argval
        if owner != "self" and not (after.opname.startswith("LOAD") and after.argval in ignored):
            yield owner if before.opname == "LOAD_ATTR" else GIVEN if owner in given else ANY
