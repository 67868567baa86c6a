"""Arithmetic on int64 tensors of an ONNX graph, written as Python expressions that add its nodes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bittrue.exporter.onnx.builder import OnnxBuilder
from bittrue.graph import ops
from bittrue.graph.ops.value import INT32_RANGE, is_within

Operand = Any  # an `Int64`, a number, or an array


@dataclass(frozen=True, eq=False)
class Int64:
    builder: OnnxBuilder
    name: str

    def apply(self, op_type: str, *operands: Operand, **attributes: Any) -> "Int64":
        """A node on these operands, which need not include this tensor. Those that are no tensors become constants."""
        names = [x.name if isinstance(x, Int64) else self.builder.constant(x, np.int64) for x in operands]
        return Int64(self.builder, self.builder.node(op_type, *names, **attributes))

    def _apply_unless(self, neutral: int, op_type: str, other: Operand) -> "Int64":
        is_neutral = not isinstance(other, Int64) and np.size(other) == 1 and np.all(other == neutral)
        return self if is_neutral else self.apply(op_type, self, other)

    def __add__(self, other: Operand) -> "Int64":
        return self._apply_unless(0, "Add", other)

    def __sub__(self, other: Operand) -> "Int64":
        return self._apply_unless(0, "Sub", other)

    def __mul__(self, other: Operand) -> "Int64":
        return self._apply_unless(1, "Mul", other)

    def __neg__(self) -> "Int64":
        return self.apply("Sub", 0, self)

    def __mod__(self, divisor: Operand) -> "Int64":
        """With the sign of the divisor, as in Python."""
        return self.apply("Mod", self, divisor)

    def divide_toward_zero(self, divisor: Operand) -> "Int64":
        return self._apply_unless(1, "Div", divisor)

    def divide_down(self, divisor: Operand) -> "Int64":
        return (self - self % divisor).divide_toward_zero(divisor)

    def divide_to_nearest(self, divisor: Any) -> "Int64":
        """By a constant, with halves away from zero."""
        return (self + self.apply("Sign", self) * (divisor // 2)).divide_toward_zero(divisor)

    def if_less(self, bound: Operand, then: Operand, otherwise: Operand) -> "Int64":
        return self.apply("Where", self.apply("Less", self, bound), then, otherwise)

    def at_most(self, other: Operand) -> "Int64":
        """Through Where, as are `at_least` and `clamp`: not every runtime has Min, Max and Clip for int64."""
        return self.if_less(other, self, other)

    def at_least(self, other: Operand) -> "Int64":
        return self.if_less(other, other, self)

    def clamp(self, low: int, high: int) -> "Int64":
        return self.at_least(low).at_most(high)

    def look_up(self, table: Any) -> "Int64":
        return self.apply("Gather", table, self)

    def sum(self, axes: list[int]) -> "Int64":
        return self.apply("ReduceSum", self, axes)

    def rounded_high_half(self) -> "Int64":
        """A product of two int32, divided by 2**31 with halves up. The offset keeps it positive, so Div floors."""
        return (self + (2**62 + 2**30)).divide_toward_zero(2**31) - 2**31


def _multiply_in_float32(x: Int64, multiplier: ops.Multiplier, channel_shape: tuple[int, ...]) -> Int64:
    builder = x.builder
    factors = builder.constant(multiplier.factors.reshape(channel_shape), np.float32)
    product = builder.node("Mul", builder.cast(x.name, np.float32), factors)
    if multiplier.offset:
        product = builder.node("Add", product, builder.constant(multiplier.offset, np.float32))
    return Int64(builder, builder.cast(builder.node("Round", product), np.int64)) - multiplier.offset


def multiply(x: Int64, bounds: ops.Range, multiplier: ops.Multiplier, channel_shape: tuple[int, ...] = ()) -> Int64:
    """`x`, which lies within the bounds, times the multiplier in its rounding."""
    if multiplier.rounding == ops.Rounding.FLOAT32:
        return _multiply_in_float32(x, multiplier, channel_shape)
    exponent = multiplier.exponent
    if exponent is not None:
        return x * 2**exponent if exponent >= 0 else (x + 2 ** (-exponent - 1)).divide_down(2**-exponent)

    fraction = np.array(multiplier.fractions, np.int64).reshape(channel_shape)
    shift = np.array(multiplier.shifts, np.int64).reshape(channel_shape)
    if multiplier.rounding == ops.Rounding.ONCE:
        divisor = 2 ** (31 - shift)
        return (x * fraction + divisor // 2).divide_down(divisor)

    if multiplier.rounding == ops.Rounding.ONCE_IN_64_BITS:
        divisor = 2 ** (15 - shift)
        quotient = (x * (fraction // 2**16) + divisor // 2).divide_down(divisor)
        can_wrap = multiplier.bounds(bounds) == INT32_RANGE
        return (quotient + 2**31) % 2**32 - 2**31 if can_wrap else quotient

    gain = 2 ** np.maximum(shift, 0)
    largest_gain = int(np.max(gain))
    if is_within((bounds[0] * largest_gain, bounds[1] * largest_gain), INT32_RANGE):
        product = x * (fraction * gain)
    else:
        wrapped = (x % 2**32 * gain + 2**31) % 2**32 - 2**31
        product = wrapped * fraction
    high_half = product.rounded_high_half()
    return high_half.divide_to_nearest(2 ** np.maximum(-shift, 0)) if np.min(shift) < 0 else high_half
