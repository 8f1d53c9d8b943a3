"""What tells one run from another, as plain data that a checkpoint can keep and compare."""

import contextlib
import dataclasses
import functools
import math
import operator
import types
import zlib
from collections.abc import Iterator
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from qnets.data import Batches
from qnets.layers.inspection import device_of, evaluating
from qnets.quantizers import Quantizer
from qnets.training.devices import seeded_generators
from qnets.training.feeding import Sample, batches, seeded_pass

Fields = dict[str, dict[str, Any]]

CPU = torch.device("cpu")
SAMPLED_ROWS, LOADED_ROWS, PROBED_ROWS = 4096, 512, 16
# How a step is computed, and not what it computes.
INCIDENTAL = {"training", "inplace", "params", "param_names", "fused", "foreach", "capturable", "differentiable"}


def described(thing: Any, depth: int = 3) -> Any:
    """Numbers and text as they are, a tensor by a checksum, and a function by the names and numbers that it uses."""
    inner = functools.partial(described, depth=depth - 1)
    match thing:
        case None | bool() | str():
            return thing
        case Real():
            return int(thing) if isinstance(thing, Integral) else float(thing)
        case Tensor():
            return [list(thing.shape), _checksum(thing)]
        case _ if depth <= 0:
            return type(thing).__name__
        case list() | tuple():
            return list(map(inner, thing))
        case functools.partial():
            return [described(thing.func, depth), inner(thing.args), [*map(inner, thing.keywords.values())]]
        case types.FunctionType() if not _is_from_a_library(thing):
            return [sorted(thing.__code__.co_names), *map(inner, _constants_of(thing))]
        case nn.Module():
            return [*map(described, dict(settings(thing)).values()), *map(described, thing.state_dict().values())]
        case _ if dataclasses.is_dataclass(thing):
            return [type(thing).__name__, *(inner(getattr(thing, field.name)) for field in dataclasses.fields(thing))]
    return getattr(thing, "__name__", type(thing).__name__)


def _is_from_a_library(thing: Any) -> bool:
    return (thing.__module__ or "").startswith(("torch.", "qnets."))


def _constants_of(function: types.FunctionType) -> list[Any]:
    """Its literals and defaults, and the numbers and fixed tensors that it reads from around it."""
    around = [function.__globals__.get(name) for name in sorted(function.__code__.co_names)]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # a variable that is not assigned yet
            around.append(cell.cell_contents)
    own = [value for value in function.__code__.co_consts if isinstance(value, Real)]
    fixed = [value for value in around if isinstance(value, Real | nn.CrossEntropyLoss) or type(value) is Tensor]
    return [*sorted(set(own)), *(function.__defaults__ or ()), *fixed]


def _holders(model: nn.Module) -> Iterator[tuple[str, Any, dict[str, Any]]]:
    """Each module and estimator, with its name and its settings. A user's module, which may count calls, has none."""
    for name, module in model.named_modules():
        is_quantizer = isinstance(module, Quantizer)
        yield name, module, _public(vars(module)) if is_quantizer or _is_from_a_library(type(module)) else {}
        if is_quantizer:
            yield f"{name}.estimator", module.estimator, _public(vars(module.estimator))


def _public(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if not name.startswith("_") and name not in INCIDENTAL}


def settings(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """By name, the kinds of a model's parts, and their attributes that are numbers, words, tuples or functions."""
    for name, holder, attributes in _holders(model):
        yield name, type(holder).__name__
        for field, value in attributes.items():
            if value is None or isinstance(value, Real | str | tuple) or callable(value):
                yield f"{name}.{field}", value


def fields(model: nn.Module) -> Fields:
    """The numbers among those, and tuples of them, which a callback may anneal."""
    return {
        name: {field: value for field, value in attributes.items() if _is_numeric(value)}
        for name, _, attributes in _holders(model)
    }


def _is_numeric(value: Any) -> bool:
    return all(map(_is_numeric, value)) if type(value) is tuple else isinstance(value, int | float | np.number)


def set_fields(model: nn.Module, numbers: Fields) -> None:
    for name, holder, attributes in _holders(model):
        for field, value in numbers.get(name, {}).items():
            if attributes.get(field) != value:
                setattr(holder, field, value)


def optimizer_settings(optimizer: Optimizer, scheduler: Any, skipped: tuple[str, ...]) -> dict[str, Any]:
    groups = [(f"optimizer's {{}} in group {number}", group) for number, group in enumerate(optimizer.param_groups)]
    return {
        title.format(name): value
        for title, table in [*groups, ("scheduler's {}", vars(scheduler) if scheduler else {})]
        for name, value in _public(table).items()
        if name not in skipped and isinstance(value, Real | str | tuple | list)
    }


def describe_data(data: Any) -> Any:
    """Data in memory by a sample of its rows and all its labels, and a loader by its length and its first rows.

    What a loader gives differently each time, whatever torch's seed, is left out.
    """
    if data is None:
        return None
    if isinstance(data, Batches):
        sums = [_checksum(data.sample(SAMPLED_ROWS).x), _checksum(data.y)]
        return [list(data.x.shape), data.batch_size, bool(data.shuffle), described(data.augment), *sums]
    first, again = ([*map(_checksum, first_rows(data, LOADED_ROWS))] for _ in range(2))
    return [operator.length_hint(data), *(one if one == two else None for one, two in zip(first, again, strict=True))]


def first_rows(data: Any, rows: int) -> list[Tensor]:
    """The inputs and labels of the first batch; or, flat, of as many as make up these rows."""
    with seeded_pass(0, 0, data, CPU):
        found = [[part.clone() for part in batch] for batch in batches(Sample(data, rows), CPU)]
    return (
        found[0] if len(found) == 1 else [torch.cat([*map(torch.flatten, parts)]) for parts in zip(*found, strict=True)]
    )


def _checksum(values: Tensor) -> Any:
    """Exact for whole numbers. Floats may round otherwise on another machine, so they give two weighted sums."""
    values = values.detach().cpu().flatten()
    if not values.is_floating_point():
        return zlib.crc32(values.numpy().tobytes())
    values, weights = values.double().nan_to_num(), torch.arange(len(values), device=CPU) % 251 + 1
    return [float((part * weights).sum()) for part in (values.relu(), (-values).relu())]


def probe(model: nn.Module, like: Tensor) -> Tensor:
    """The model's outputs for some fixed rows of noise, which show a change to its code."""
    with seeded_generators(0, device_of(model)), evaluating(model):
        noise = torch.rand(PROBED_ROWS, *like.shape[1:], device=CPU).to(device_of(model), like.dtype)
        return model(noise).float().reshape(PROBED_ROWS, -1).cpu()


def is_alike(one: Any, other: Any) -> bool:
    """Equal, but for the rounding of floats."""
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(is_alike, one, other))
    return (
        math.isclose(one, other, rel_tol=1e-6) if isinstance(one, float) and isinstance(other, float) else one == other
    )
