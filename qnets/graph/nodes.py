"""The operations of a frozen network. Shapes leave out the batch axis, and have the channels first.

Each node's `output` checks it against its inputs, so that nothing which reads a graph has to.
"""

import math
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from qnets.window import Shape, Window

MAX_ELEMENTS = 2**27  # in one value, and in the windows of one convolution or pool
EXACT = 2**24  # float32 holds every whole number up to this


def require(condition: Any, message: str) -> None:
    if not condition:
        raise ValueError(message)


def are_whole(numbers: Any, least: int) -> bool:
    return isinstance(numbers, tuple) and all(type(n) is int and least <= n <= MAX_ELEMENTS for n in numbers)


def is_number(number: Any) -> bool:
    return type(number) in (int, float) and abs(number) < (1e30 if type(number) is float else 2**53)


def check_levels(levels: Any) -> None:
    valid = isinstance(levels, tuple) and 2 <= len(levels) <= 256 and all(map(is_number, levels))
    require(valid and (np.diff(np.float32(levels)) > 0).all(), "levels must be 2 to 256 ascending numbers")


def check_floats(array: Any, shape: Shape, what: str) -> None:
    valid = isinstance(array, np.ndarray) and array.dtype == np.float32 and array.shape == shape
    require(valid, f"its {what} must be float32 of shape {shape}")
    require(np.isfinite(array).all(), f"its {what} must be finite")


def bound_of(numbers: Any) -> int | None:
    """The largest magnitude, if all are whole."""
    numbers = np.asarray(numbers, np.float64)
    return int(np.abs(numbers).max()) if (numbers % 1 == 0).all() else None


@dataclass(frozen=True)
class Value:
    """What flows between nodes.

    Attributes:
        shape: That of one example.
        levels: The only numbers that it holds, if it is quantized.
        bound: The largest magnitude that it can have, if it holds only whole numbers and float32 holds them exactly.
    """

    shape: Shape
    levels: tuple[float, ...] = ()
    bound: int | None = None

    def __post_init__(self) -> None:
        require(are_whole(self.shape, 1) and 1 <= len(self.shape) <= 5, f"cannot hold the shape {self.shape}")
        require(self.size <= MAX_ELEMENTS, f"the shape {self.shape} is past the limit of {MAX_ELEMENTS} elements")
        if self.bound is not None and self.bound > EXACT:
            object.__setattr__(self, "bound", None)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def channels(self) -> int:
        return self.shape[0]

    @property
    def positions(self) -> int:
        return math.prod(self.shape[1:])


def _checked_size(window: Window, x: Value) -> Shape:
    """The number of windows along each axis of `x`."""
    parts = window.kernel, window.stride, window.dilation, window.before, window.after
    valid = all(are_whole(part, index < 3) and len(part) == len(x.shape) - 1 for index, part in enumerate(parts))
    require(valid and 1 <= len(window.kernel) <= 3, f"{window} does not suit the shape {x.shape}")
    size = window.output_size(x.shape[1:])
    require(min(size) > 0, f"its window is larger than its input of shape {x.shape}")
    padded = math.prod(n + a + b for n, (a, b) in zip(x.shape[1:], window.margins, strict=True))
    require(
        max(math.prod(size + window.kernel), x.channels * padded) <= MAX_ELEMENTS, "its windows are past the size limit"
    )
    return size


@dataclass(frozen=True, eq=False, kw_only=True)
class Node:
    """`inputs` are numbers of values: 0 is the graph's input, and i + 1 is node i's output."""

    name: str = ""
    inputs: tuple[int, ...] = ()

    @property
    def operation(self) -> str:
        """Such as "Dense" or "Pool max"."""
        return f"{type(self).__name__} {getattr(self, 'kind', '')}".strip()

    @property
    def stored(self) -> dict[str, Any]:
        """The fields that it is made from."""
        return {field.name: getattr(self, field.name) for field in fields(self) if field.init}

    def output(self, x: Value, /) -> Value:
        raise NotImplementedError


@dataclass(frozen=True, eq=False, kw_only=True)
class Product(Node):
    """Weighted sums. `weight` (out, in, *kernel) is float32, or, if there are `levels`, uint8 indices into them."""

    weight: np.ndarray
    levels: tuple[float, ...] = ()

    @property
    def weight_values(self) -> np.ndarray:
        """The weights as float32."""
        return np.array(self.levels, np.float32)[self.weight] if self.levels else self.weight

    @property
    def weight_bits(self) -> int:
        return (len(self.levels) - 1).bit_length() if self.levels else 32

    def _sums(self, x: Value, size: Shape, pad_value: float) -> Value:
        if self.levels != ():
            check_levels(self.levels)
            require(
                self.weight.dtype == np.uint8 and self.weight.max() < len(self.levels),
                "a weight is not one of its levels",
            )
        else:
            check_floats(self.weight, self.weight.shape, "weights")
        largest, pad = bound_of(self.levels or 0.5), bound_of(pad_value)
        if largest is None or pad is None or x.bound is None:
            return Value((len(self.weight), *size))
        gain, reach = self.weight[0].size * largest, max(x.bound, pad)
        if gain * reach > EXACT:  # only then is it worth a look at the weights
            gain = int(np.abs(self.weight_values).reshape(len(self.weight), -1).sum(1, np.float64).max())
        return Value((len(self.weight), *size), bound=gain * reach)


@dataclass(frozen=True, eq=False, kw_only=True)
class Dense(Product):
    """y = W·x"""

    def output(self, x: Value) -> Value:
        require(self.weight.shape[1:] == x.shape and len(x.shape) == 1, f"its weights do not suit the shape {x.shape}")
        return self._sums(x, (), 0)


@dataclass(frozen=True, eq=False, kw_only=True)
class Conv(Product):
    """y = W ⋆ x, on x padded with `pad_value`."""

    window: Window
    groups: int = 1
    pad_value: float = 0.0

    def output(self, x: Value) -> Value:
        size = _checked_size(self.window, x)
        require(are_whole((self.groups,), 1) and is_number(self.pad_value), "its groups or pad value are not valid")
        fits = (
            self.weight.shape[1:] == (x.channels / self.groups, *self.window.kernel)
            and len(self.weight) % self.groups == 0
        )
        require(fits, f"its weights do not suit the shape {x.shape}")
        return self._sums(x, size, self.pad_value)


@dataclass(frozen=True, eq=False, kw_only=True)
class Threshold(Node):
    """y[c] = levels[Σ_k (x[c // repeat] ≥ thresholds[k, c]) xor falling[c]]

    A threshold of ±infinity makes its comparison constant. With NaN, every comparison is false.
    """

    thresholds: np.ndarray
    falling: np.ndarray
    levels: tuple[float, ...]
    repeat: int = 1

    def output(self, x: Value) -> Value:
        check_levels(self.levels)
        require(are_whole((self.repeat,), 1), "its repeat is not valid")
        channels = x.channels * self.repeat
        check_floats(np.clip(self.thresholds, -1, 1), (len(self.levels) - 1, channels), "thresholds")
        require(
            self.falling.dtype == bool and self.falling.shape == (channels,), "it needs a direction for each channel"
        )
        return Value((channels, *x.shape[1:]), self.levels, bound_of(self.levels))


@dataclass(frozen=True, eq=False, kw_only=True)
class Affine(Node):
    """y[c] = scale[c]·x[c] + shift[c], rounded once."""

    scale: np.ndarray
    shift: np.ndarray

    def output(self, x: Value) -> Value:
        check_floats(self.scale, (x.channels,), "scale")
        check_floats(self.shift, (x.channels,), "shift")
        scale, shift = bound_of(self.scale), bound_of(self.shift)
        return Value(
            x.shape, bound=None if x.bound is None or scale is None or shift is None else scale * x.bound + shift
        )


SMOOTH = ("tanh", "sigmoid", "silu", "gelu", "softmax", "log_softmax")
ACTIVATIONS = {"clip": 2, "prelu": 1, "divide": 1, "hardsigmoid": 0, "hardswish": 0} | dict.fromkeys(SMOOTH, 0)


@dataclass(frozen=True, eq=False, kw_only=True)
class Activation(Node):
    """A float function from `ACTIVATIONS`, which gives each one's number of parameters.

    `parameters` (count, channels) are a clip's ends, a PReLU's slopes, or divisors. A division is correctly rounded,
    which an `Affine` by the reciprocal is not.
    """

    kind: str
    parameters: np.ndarray

    def output(self, x: Value) -> Value:
        require(self.kind in ACTIVATIONS, f"there is no activation {self.kind!r}")
        check_floats(self.parameters, (ACTIVATIONS[self.kind], x.channels), "parameters")
        require(self.kind != "divide" or self.parameters.all(), "it divides by zero")
        return Value(x.shape)


@dataclass(frozen=True, eq=False, kw_only=True)
class Pool(Node):
    """The "max" of each window, ignoring padding, or its "mean", counting padding as zeros."""

    kind: str
    window: Window

    def output(self, x: Value) -> Value:
        require(self.kind in ("max", "mean"), f"there is no pool {self.kind!r}")
        window, size = self.window, _checked_size(self.window, x)
        for length, count, k, step, gap, before in zip(
            x.shape[1:], size, window.kernel, window.stride, window.dilation, window.before, strict=True
        ):
            reads = np.arange(count)[:, None] * step - before + gap * np.arange(k)
            require(((reads >= 0) & (reads < length)).any(1).all(), "one of its windows holds only padding")
        shape = (x.channels, *size)
        return Value(shape, x.levels, x.bound) if self.kind == "max" else Value(shape)
