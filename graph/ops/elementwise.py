"""The operations that treat each position by itself."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from bittrue.files import InputError
from bittrue.files.values import HIGHEST, LOWEST, Array, Shape
from bittrue.graph.ops.value import INT8_RANGE, Op, Range, Value, clamp_range

ElementwiseKind = Literal["add", "sub", "mul", "max", "min", "xor", "or"]

MOST_OPERANDS = 16


@dataclass(frozen=True)
class Elementwise(Op):
    """Combines its operands from left to right, exactly, and then clamps. `xor` and `or` take only int8."""

    kind: ElementwiseKind
    input_zeros: tuple[int, ...] = ()  # one to subtract from each operand, or none at all
    clamp: Range | None = None
    broadcasts: bool = False  # whether an axis of size 1 may meet a longer one. Operands always have one rank

    @classmethod
    def saturating(cls, kind: ElementwiseKind) -> "Elementwise":
        """On operands of one shape, and saturated to int8 once, at the end. This is the MAX7800x's form."""
        return cls(kind, clamp=INT8_RANGE)

    def zeros_for(self, count: int) -> tuple[int, ...]:
        return self.input_zeros or (0,) * count

    def unclamped_bounds(self, *inputs: Value) -> Range:
        if self.kind in ("xor", "or"):
            return (0 if all(x.low >= 0 for x in inputs) else LOWEST), HIGHEST
        ranges = [(x.low - zero, x.high - zero) for x, zero in zip(inputs, self.zeros_for(len(inputs)))]
        result = ranges[0]
        for operand in ranges[1:]:
            result = _combined_range(self.kind, result, operand)
        return result

    def _shape(self, shapes: list[Shape]) -> Shape:
        if len(set(shapes)) == 1:
            return shapes[0]
        if not self.broadcasts:
            raise InputError(f"its operands have shapes {shapes}, and the chip does not broadcast.")
        has_one_rank = len({len(shape) for shape in shapes}) == 1
        if not has_one_rank or any(len(set(sizes) - {1}) > 1 for sizes in zip(*shapes)):
            raise InputError(f"its operands have shapes {shapes}, which do not broadcast.")
        return np.broadcast_shapes(*shapes)

    def infer(self, *inputs: Value) -> Value:
        if not 2 <= len(inputs) <= MOST_OPERANDS:
            raise InputError(f"has {len(inputs)} operands, and an element-wise operation takes 2 to {MOST_OPERANDS}.")
        shape = self._shape([x.shape for x in inputs])
        return Value(shape, *clamp_range(self.unclamped_bounds(*inputs), self.clamp))


def _combined_range(kind: str, first: Range, second: Range) -> Range:
    if kind == "add":
        return first[0] + second[0], first[1] + second[1]
    if kind == "sub":
        return first[0] - second[1], first[1] - second[0]
    if kind == "mul":
        products = [a * b for a in first for b in second]
        return min(products), max(products)
    choose = max if kind == "max" else min
    return choose(first[0], second[0]), choose(first[1], second[1])


@dataclass(frozen=True)
class Clamp(Op):
    low: int
    high: int
    dtype: str = ""  # of the result, if that is not to be the narrowest that holds it. This is how int16 comes about

    def infer(self, *inputs: Value) -> Value:
        (x,) = inputs
        return Value(x.shape, *clamp_range(x.range, (self.low, self.high)), dtype=self.dtype)


@dataclass(frozen=True, eq=False)
class Table(Op):
    """Any function of a small integer: the result for x is `values[x - first]`, in the type of `values`."""

    values: Array
    first: int

    def infer(self, *inputs: Value) -> Value:
        (x,) = inputs
        return _value_holding(self.values, x.shape)


@dataclass(frozen=True, eq=False)
class Thresholds(Op):
    """Any rising function from an integer to int8: the result is -128 plus the number of thresholds that x reaches."""

    thresholds: Array  # 255 integers, in rising order, among which there may be equal ones

    def infer(self, *inputs: Value) -> Value:
        (x,) = inputs
        if self.thresholds.shape != (HIGHEST - LOWEST,) or (np.diff(self.thresholds) < 0).any():
            raise InputError("it needs 255 thresholds, in rising order.")
        return Value(x.shape)


@dataclass(frozen=True)
class Quantize(Op):
    """From float32 to 8 or 16 bits: divide by the scale in float32, round to the nearest, add the zero point, clamp."""

    scale: float
    zero_point: int
    dtype: str = "int8"
    ties_to_even: bool = False  # or else away from zero

    @property
    def reach(self) -> int:
        """A number of steps beyond which the result saturates, whatever the zero point is."""
        return 100_000 if self.dtype == "int16" else 1000

    def infer(self, *inputs: Value) -> Value:
        (x,) = inputs
        limits = np.iinfo(self.dtype)
        return Value(x.shape, int(limits.min), int(limits.max), self.scale, self.zero_point, self.dtype)


@dataclass(frozen=True, eq=False)
class Constant(Op):
    """The same values for each input of a batch. Its one operand only tells the size of the batch."""

    values: Array
    is_initial: bool = False  # whether it starts a state, so that the range must hold for all later values too

    def infer(self, *inputs: Value) -> Value:
        if self.is_initial and self.values.dtype.kind != "f":
            limits = np.iinfo(self.values.dtype)
            return Value(self.values.shape, int(limits.min), int(limits.max), dtype=self.values.dtype.name)
        return _value_holding(self.values, self.values.shape)


def _value_holding(values: Array, shape: Shape) -> Value:
    if values.dtype.kind == "f":
        return Value(shape, dtype=values.dtype.name)
    return Value(shape, int(values.min()), int(values.max()), dtype=values.dtype.name)
