"""Layers that take many operators, whose intermediate results are no nodes of the float graph.

Such a layer is a *formula*: a function that computes with the methods of an `Arithmetic`. One arithmetic runs it in
float, to find the ranges and to estimate the noise, and another one writes its operators. Intermediate results have
names, and all those with one name share a scale. So the steps of a recurrent layer can share their weights and biases.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bittrue.conversion.calibration import Samples
from bittrue.conversion.float_graph import statistics
from bittrue.conversion.float_graph.graph import FloatGraph
from bittrue.conversion.float_graph.nodes import Node
from bittrue.conversion.tflite_micro.scales import Quantization, fixed_quantization
from bittrue.files import InputError
from bittrue.precision.noise import decibels, relative_noise

Value = Any  # a torch tensor with a batch axis in float, and a tensor of the file when writing. Constants are torch's

_ENOUGH_DECIBELS = 30  # of a layer's own noise in int8. Below that, int16 is tried
# The least gains for which these are taken
_DECIBELS_FOR_LATER_FORMULA = 1
_DECIBELS_FOR_INT16 = 3
_INT16_HEADROOM = 2
ONLY_REFERENCE_KERNELS = "Its results are known only for the device tflite-micro with the reference kernels"
_INT16_NOTE = f"it has int16 inside, since int8 leaves it less than {_ENOUGH_DECIBELS} dB. {ONLY_REFERENCE_KERNELS}"
_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "LOGISTIC": torch.sigmoid,
    "TANH": torch.tanh,
    "RELU": torch.relu,
    "RSQRT": torch.rsqrt,
    "L2_NORMALIZATION": lambda x: functional.normalize(x, dim=-1),
}
_ARITHMETIC: dict[str, Callable[[Tensor, Tensor], Tensor]] = {"ADD": torch.add, "SUB": torch.sub, "MUL": torch.mul}


class Arithmetic(ABC):
    """The operations of a formula. Each takes the name of its result first. All work along the last axis."""

    dtype: str  # the current type of operands and results, "int8" or "int16"

    @contextmanager
    def in_int8(self) -> Iterator[None]:
        """For an operator that has no kernel for int16."""
        dtype = self.dtype
        self.dtype = "int8"
        yield
        self.dtype = dtype

    @abstractmethod
    def binary(self, kind: str, name: str, left: Value, right: Value, limit: float = math.inf) -> Value:
        """ADD, SUB or MUL. The result may saturate at a magnitude of `limit`."""

    @abstractmethod
    def function(self, kind: str, name: str, x: Value) -> Value:
        """LOGISTIC, TANH, RELU, RSQRT or L2_NORMALIZATION."""

    @abstractmethod
    def linear(self, name: str, x: Value, weight: Tensor, bias: Tensor) -> Value: ...

    @abstractmethod
    def cast(self, name: str, x: Value) -> Value:
        """The same values in the current type."""

    @abstractmethod
    def softmax(self, name: str, x: Value, gain: float, hidden: Tensor | None) -> Value:
        """Of `gain * x`, without the positions that are `hidden`. Their results are exactly zero."""

    @abstractmethod
    def part(self, x: Value, axis: int, span: range) -> Value:
        """`axis` is counted from the end."""

    @abstractmethod
    def join(self, rows: Sequence[Value]) -> Value:
        """Along the last axis but one. The rows must have one name."""

    def add(self, name: str, left: Value, right: Value, limit: float = math.inf) -> Value:
        return self.binary("ADD", name, left, right, limit)

    def mul(self, name: str, left: Value, right: Value) -> Value:
        return self.binary("MUL", name, left, right)


Formula = Callable[..., Sequence[Value]]  # takes an `Arithmetic` and the layer's operands, and gives its results


@dataclass(frozen=True)
class Plan:
    """How a layer is written."""

    formula: Formula
    dtype: str
    quantizations: dict[str, Quantization]  # by name


@dataclass(eq=False)
class Recipe:
    """The ways in which a layer can be written."""

    kind: str  # for the report on each layer's noise
    formulas: Sequence[Formula]  # for int8, the cheapest first
    int16_formula: Formula  # it also defines the float results
    plan: Plan | None = field(default=None, repr=False)

    def compute(self, *operands: Tensor) -> Sequence[Tensor]:
        return self.int16_formula(InFloat("int16"), *operands)


@dataclass(eq=False, kw_only=True)
class Composite(Node):
    """One result of a layer that is written as a formula. The nodes of its other results have the same recipe."""

    recipe: Recipe
    result_index: int = 0

    def compute(self, *operands: Tensor) -> Tensor:
        return self.recipe.compute(*operands)[self.result_index]


class InFloat(Arithmetic):
    """Without any rounding. Subclasses see each named result through `_result`."""

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype

    def _result(self, name: str, values: Tensor, kind: str = "", limit: float = math.inf) -> Tensor:
        return values

    def binary(self, kind: str, name: str, left: Tensor, right: Tensor, limit: float = math.inf) -> Tensor:
        return self._result(name, _ARITHMETIC[kind](left, right), limit=limit)

    def function(self, kind: str, name: str, x: Tensor) -> Tensor:
        return self._result(name, _FUNCTIONS[kind](x), kind)

    def linear(self, name: str, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return self._result(name, functional.linear(x, weight, bias))

    def cast(self, name: str, x: Tensor) -> Tensor:
        return self._result(name, x)

    def softmax(self, name: str, x: Tensor, gain: float, hidden: Tensor | None) -> Tensor:
        if hidden is not None:
            x = x.masked_fill(hidden, -math.inf)
        return self._result(name, (x * gain).softmax(-1), "SOFTMAX")

    def part(self, x: Tensor, axis: int, span: range) -> Tensor:
        return x.narrow(axis, span.start, len(span))

    def join(self, rows: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(rows), -2)


@dataclass
class _Range:
    dtype: str
    kind: str  # of the operator, if that may fix the scale
    limit: float
    low: float = 0.0
    high: float = 0.0
    count: int = 0

    def quantization(self) -> Quantization:
        fixed = fixed_quantization(self.kind, self.dtype)
        if fixed is not None:
            return fixed
        headroom = statistics.headroom(self.count) if self.dtype == "int8" else _INT16_HEADROOM
        return Quantization.covering(
            max(self.low * headroom, -self.limit), min(self.high * headroom, self.limit), self.dtype
        )


class _Observing(InFloat):
    def __init__(self, dtype: str) -> None:
        super().__init__(dtype)
        self.ranges: dict[str, _Range] = {}

    def _result(self, name: str, values: Tensor, kind: str = "", limit: float = math.inf) -> Tensor:
        seen = self.ranges.setdefault(name, _Range(self.dtype, kind, limit))
        low, high = values.aminmax()
        seen.low = min(seen.low, float(low))
        seen.high = max(seen.high, float(high))
        seen.count += values.numel()
        return values

    def softmax(self, name: str, x: Tensor, gain: float, hidden: Tensor | None) -> Tensor:
        if hidden is not None:
            # Hidden scores saturate, so far below each row's highest that together they take less than half a step.
            highest = x.masked_fill(hidden, -math.inf).amax(-1)
            margin = math.log(2 * x.shape[-1] * 2 ** np.iinfo(self.dtype).bits) / gain
            self._result(masked_name(name), torch.cat([highest, highest - margin]))
        return super().softmax(name, x, gain, hidden)


class _Rounding(InFloat):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan.dtype)
        self._quantizations = plan.quantizations

    def _result(self, name: str, values: Tensor, kind: str = "", limit: float = math.inf) -> Tensor:
        scale, zero_point = self._quantizations[name]
        limits = np.iinfo(self.dtype)
        return (values / scale).round().clamp(limits.min - zero_point, limits.max - zero_point) * scale


def masked_name(softmax_name: str) -> str:
    return f"{softmax_name}, masked operand"


def _planned(node: Composite, formula: Formula, dtype: str, operands: Sequence[Tensor]) -> Plan:
    observing = _Observing(dtype)
    formula(observing, *operands)
    if not all(math.isfinite(seen.high - seen.low) for seen in observing.ranges.values()):
        raise InputError(f"{node.origin}: gives NaN or infinity on the calibration inputs. Check their scale.")
    return Plan(formula, dtype, {name: seen.quantization() for name, seen in observing.ranges.items()})


def _best_plan(graph: FloatGraph, node: Composite, operands: Sequence[Tensor]) -> Plan:
    """For a file with int8 activations. Each plan is judged by the noise of its own rounding."""
    recipe = node.recipe
    exact_results = recipe.compute(*operands)

    def ratio(plan: Plan) -> float:
        results = plan.formula(_Rounding(plan), *operands)
        return decibels(max(map(relative_noise, exact_results, results)))

    best, *others = [_planned(node, formula, "int8", operands) for formula in recipe.formulas]
    best_ratio = ratio(best)
    for plan in others:
        other_ratio = ratio(plan)
        if other_ratio > best_ratio + _DECIBELS_FOR_LATER_FORMULA:
            best, best_ratio = plan, other_ratio
    if best_ratio >= _ENOUGH_DECIBELS:
        return best
    in_int16 = _planned(node, recipe.int16_formula, "int16", operands)
    if ratio(in_int16) < best_ratio + _DECIBELS_FOR_INT16:
        return best
    graph.note(node.origin, _INT16_NOTE)
    return in_int16


def choose_plans(graph: FloatGraph, probe: Samples, dtype: str) -> None:
    """Give each recipe its plan. `dtype` is that of the file's activations."""
    pending = {node.recipe for node in graph.nodes if isinstance(node, Composite)}
    for node, operands, _ in graph.walk(probe):
        if not pending:
            return
        if not isinstance(node, Composite) or node.recipe not in pending:
            continue
        pending.remove(node.recipe)
        if dtype == "int8":
            node.recipe.plan = _best_plan(graph, node, operands)
        else:
            node.recipe.plan = _planned(node, node.recipe.int16_formula, dtype, operands)
