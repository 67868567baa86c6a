"""General forms of the operations whose kernels compute in floating point.

Each step of the definition is one ONNX operator that IEEE 754 specifies to the last bit. Byte results are held as
uint8, with 128 added.
"""

import functools

import numpy as np
from numpy.typing import DTypeLike

from bittrue.exporter.onnx.integer import float_sums
from bittrue.exporter.onnx.integer.stored import IntegerBuilder, Stored
from bittrue.graph import ops
from bittrue.graph.ops import UNSIGNED_OFFSET, Value


def _rounded_to_byte(builder: IntegerBuilder, real: str, dtype: DTypeLike, zero: int, result: Value) -> Stored:
    """Round half to even, add `zero`, and saturate to an unsigned byte."""
    y = builder.node("Round", real)
    if zero:
        y = builder.node("Add", y, builder.constant(zero, dtype))
    return Stored.unsigned(builder.cast(builder.clip(y, 0, 255, dtype), np.uint8), result)


def _centred(builder: IntegerBuilder, x: Stored, zero_point: int) -> str:
    """`float32(x - zero_point)`."""
    zero = zero_point + x.offset
    if not zero:
        return builder.cast(x.name, np.float32)
    if x.value.is_byte:
        return builder.node("Sub", builder.cast(x.name, np.float32), builder.constant(zero, np.float32))
    difference = builder.node("Sub", builder.convert(x, np.int64, x.offset), builder.constant(zero, np.int64))
    return builder.cast(difference, np.float32)


def dequantize(builder: IntegerBuilder, op: ops.Dequantize, result: Value, x: Stored) -> Stored:
    real = builder.node("Mul", _centred(builder, x, op.zero_point), builder.constant(op.scales, np.float32))
    return Stored(real, result, np.float32)


def sum_in_float64(
    builder: IntegerBuilder, op: ops.FloatSum, result: Value, first: Stored, second: Stored
) -> Stored | None:
    """ONNX has no fused multiply-add. One in float64 rounds twice, which hardly ever changes a result."""
    if not float_sums.holds_in_float64(op):
        return None

    def multiply_add(x: Stored, factor: float, addend: str) -> str:
        unsigned = builder.cast(builder.convert(x, np.uint8, UNSIGNED_OFFSET), np.float64)
        product = builder.node("Mul", unsigned, builder.constant(factor, np.float64))
        return builder.cast(builder.node("Add", product, addend), np.float32)

    inner = multiply_add(second, op.factors[1], builder.constant(op.offset, np.float64))
    outer = multiply_add(first, op.factors[0], builder.cast(inner, np.float64))
    return _rounded_to_byte(builder, outer, np.float32, 0, result)


def sum_by_table(builder: IntegerBuilder, op: ops.FloatSum, result: Value, first: Stored, second: Stored) -> Stored:
    row = builder.node("Mul", builder.convert(first, np.int32, UNSIGNED_OFFSET), builder.constant(256, np.int32))
    index = builder.node("Add", row, builder.convert(second, np.int32, UNSIGNED_OFFSET))
    table = builder.constant(float_sums.results(op).ravel(), np.uint8)
    return Stored.unsigned(builder.node("Gather", table, index), result)


def float_average(builder: IntegerBuilder, op: ops.FloatAverage, result: Value, x: Stored) -> Stored:
    """A slice for each tap of the window, since AveragePool leaves the order of its additions open."""
    real = builder.node("Mul", _centred(builder, x, op.input_zero), builder.constant(op.input_scale, np.float32))
    if np.any(op.padding):
        real = builder.move(ops.Pad(((0, 0), *op.padding)), real, dtype=np.float32)
    axes = builder.constant(range(2, 2 + len(op.window)), np.int64)
    steps = builder.constant(op.stride, np.int64)
    reach = (np.array(result.shape[1:]) - 1) * op.stride + 1
    taps = (
        builder.node(
            "Slice", real, builder.constant(tap, np.int64), builder.constant(reach + tap, np.int64), axes, steps
        )
        for tap in np.ndindex(op.window)
    )
    total = functools.reduce(functools.partial(builder.node, "Add"), taps)
    counts = op.counts(x.value)
    divisors = counts.flat[0] if (counts == counts.flat[0]).all() else counts
    average = builder.node("Div", total, builder.constant(divisors, np.float32))
    y = builder.node("Div", average, builder.constant(op.output_scale, np.float32))
    y = builder.node("Add", y, builder.constant(op.output_zero + UNSIGNED_OFFSET, np.float32))
    return _rounded_to_byte(builder, y, np.float32, 0, result)


def float_softmax(builder: IntegerBuilder, op: ops.FloatSoftmax, result: Value, x: Stored) -> Stored:
    """The total is the last of CumSum's, which adds in order. ReduceSum does not."""
    values = builder.cast(x.name, np.int32)
    distance = builder.node("Sub", builder.node("ReduceMax", values, axes=[-1]), values)
    exponentials = builder.node("Gather", builder.constant(op.exponentials, np.float32), distance)
    running_totals = builder.node("CumSum", exponentials, builder.constant(-1, np.int64))
    total = builder.node("Gather", running_totals, builder.constant([-1], np.int64), axis=-1)
    scaled = builder.node("Mul", builder.cast(exponentials, np.float64), builder.constant(op.factor, np.float64))
    shares = builder.node("Div", scaled, builder.cast(total, np.float64))
    return _rounded_to_byte(builder, shares, np.float64, op.output_zero + UNSIGNED_OFFSET, result)
