"""The float calls that the host makes on a model's output, such as a softmax, with their NumPy definitions.

Each call takes float32 values and its options rounded to float32, computes in float64, and rounds its result to
float32 once. Sums go through their axis in order. So C's `double` and its math library can give the same bits. The
names and options are those of torch's functions, except that `axis` leaves out the batch axis.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from bittrue.files import values
from bittrue.files.values import Array, Shape

Option = bool | int | float | str | None
Part = tuple[
    tuple[int, int], ...
]  # of a tensor: for each axis, the index at which it starts and the one at which it stops

_SELU_SCALE = 1.0507009873554805
_SELU_ALPHA = 1.6732632423543772
_erf = np.vectorize(math.erf, otypes=[np.float64])


def _sum(x: Array, axis: int) -> Array:
    """In order, unlike `np.sum`."""
    return np.cumsum(x, axis + 1).take([-1], axis + 1)


def _softmax(x: Array, axis: int) -> Array:
    powers = np.exp(x - x.max(axis + 1, keepdims=True))
    return powers / _sum(powers, axis)


def _log_softmax(x: Array, axis: int) -> Array:
    lowered = x - x.max(axis + 1, keepdims=True)
    return lowered - np.log(_sum(np.exp(lowered), axis))


def _normalize(x: Array, p: float, axis: int, eps: float) -> Array:
    norm = np.sqrt(_sum(x * x, axis)) if p == 2 else _sum(np.abs(x) ** p, axis) ** (1 / p)
    return x / np.maximum(norm, eps)


def _sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def _hardsigmoid(x: Array) -> Array:
    return np.clip(x + 3, 0, 6) / 6


def _softplus(x: Array, beta: float = 1.0, threshold: float = 20.0) -> Array:
    return np.where(x * beta > threshold, x, np.log1p(np.exp(x * beta)) / beta)


def _gelu(x: Array, approximate: str) -> Array:
    if approximate == "tanh":
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + _erf(x / math.sqrt(2)))


def _elu(x: Array, alpha: float) -> Array:
    return np.where(x > 0, x, alpha * np.expm1(x))


def _divide(x: Array, other: float, rounding_mode: str | None) -> Array:
    if rounding_mode is None:
        return x / other
    if rounding_mode == "floor":
        return np.floor_divide(x, other)
    return np.trunc((x / other).astype(np.float32)) if x.dtype.kind == "f" else np.fix(x / other).astype(x.dtype)


class Definition(NamedTuple):
    compute: Callable[..., Array]
    defaults: Mapping[str, Option] = {}  # every option, in the order of torch's arguments


DEFINITIONS = {
    "softmax": Definition(_softmax, {"axis": None}),
    "log_softmax": Definition(_log_softmax, {"axis": None}),
    "normalize": Definition(_normalize, {"p": 2.0, "axis": 0, "eps": 1e-12}),
    "argmax": Definition(
        lambda x, axis, keepdim: x.argmax(axis + 1, keepdims=keepdim), {"axis": None, "keepdim": False}
    ),
    "sigmoid": Definition(_sigmoid),
    "logsigmoid": Definition(lambda x: np.minimum(x, 0) - np.log1p(np.exp(-np.abs(x)))),
    "tanh": Definition(np.tanh),
    "hardsigmoid": Definition(_hardsigmoid),
    "hardswish": Definition(lambda x: x * _hardsigmoid(x)),
    "silu": Definition(lambda x: x * _sigmoid(x)),
    "gelu": Definition(_gelu, {"approximate": "none"}),
    "elu": Definition(_elu, {"alpha": 1.0}),
    "selu": Definition(lambda x: _SELU_SCALE * _elu(x, _SELU_ALPHA)),
    "celu": Definition(lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x / alpha)), {"alpha": 1.0}),
    "mish": Definition(lambda x: x * np.tanh(_softplus(x))),
    "leaky_relu": Definition(
        lambda x, negative_slope: np.where(x > 0, x, x * negative_slope), {"negative_slope": 0.01}
    ),
    "softplus": Definition(_softplus, {"beta": 1.0, "threshold": 20.0}),
    "softsign": Definition(lambda x: x / (1 + np.abs(x))),
    "exp": Definition(np.exp),
    "log": Definition(np.log),
    "add": Definition(lambda x, other, alpha: x + other * alpha, {"other": None, "alpha": 1}),
    "sub": Definition(lambda x, other, alpha: x - other * alpha, {"other": None, "alpha": 1}),
    "rsub": Definition(lambda x, other, alpha: other - x * alpha, {"other": None, "alpha": 1}),
    "mul": Definition(lambda x, other: x * other, {"other": None}),
    "div": Definition(_divide, {"other": None, "rounding_mode": None}),
    "neg": Definition(np.negative),
    "clamp": Definition(lambda x, min, max: np.clip(x, min, max), {"min": None, "max": None}),
}


def slices_of(part: Part) -> tuple[slice, ...]:
    return tuple(slice(start, stop) for start, stop in part)


@dataclass(frozen=True)
class HostCall:
    name: str  # a key of `DEFINITIONS`
    options: Mapping[str, Option] = field(default_factory=dict)  # all that its definition has
    part: Part = ()  # if given, the call is made on this part alone, and the other values stay as they are

    def result_shape(self, shape: Shape) -> Shape:
        if self.name not in DEFINITIONS or set(self.options) != set(DEFINITIONS[self.name].defaults):
            raise ValueError(f"the host has no call {self}")
        if "axis" in self.options and self.options["axis"] not in range(len(shape)):
            raise ValueError(f"{shape} has no axis {self.options['axis']}")
        is_inside = all(0 <= start < stop <= size for (start, stop), size in zip(self.part, shape))
        if self.part and (len(self.part) != len(shape) or not is_inside or self.name == "argmax"):
            raise ValueError(f"{self} cannot be applied to {shape}")
        return self(np.ones((1, *shape), np.float32)).shape[1:]

    def __call__(self, batch: Any) -> Array:
        """The result is float32, except for the int64 of an `argmax`, and of integer arithmetic on that."""
        operand = values.as_array(batch)
        if self.part:
            index = (slice(None), *slices_of(self.part))
            whole = operand.astype(np.float32)
            whole[index] = HostCall(self.name, self.options)(whole[index])
            return whole
        if operand.dtype.kind == "f":
            operand = operand.astype(np.float64)
        options = {name: float(np.float32(x)) if isinstance(x, float) else x for name, x in self.options.items()}
        with np.errstate(all="ignore"):
            result = DEFINITIONS[self.name].compute(operand, **options)
            return result.astype(np.float32 if result.dtype.kind == "f" else np.int64)

    def __str__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in self.options.items())
        text = f"{self.name}({options})" if options else self.name
        ranges = ", ".join(f"{start}:{stop}" for start, stop in self.part)
        return f"{text} on [{ranges}]" if self.part else text
