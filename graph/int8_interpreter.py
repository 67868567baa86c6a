"""Standard int8 as tflite-micro computes it, in NumPy int64. This is the reference for that target."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from bittrue.graph import fixed_point, int8_ops, ops, sums
from bittrue.graph.int8_ops import Multiplier
from bittrue.graph.ops import Int64Array

Rescale = Callable[[Int64Array, Any, Any], Int64Array]


def clamped(op: int8_ops.Typed, x: Int64Array) -> Int64Array:
    return np.clip(x, op.result.low, op.result.high)


def _scaled(x: Int64Array, multiplier: Multiplier, rescale: Rescale = fixed_point.rescaled) -> Int64Array:
    return rescale(x, multiplier.fraction, multiplier.shift)


def accumulators(op: int8_ops.ScaledSums, x: Int64Array) -> Int64Array:
    return fixed_point.wrapped(sums.accumulate(op.sums, x - op.input_zero))


def requantized(op: int8_ops.ScaledSums, totals: Int64Array, rescale: Rescale = fixed_point.rescaled) -> Int64Array:
    return (
        rescale(totals, op.by_channel(op.multiplier.fraction), op.by_channel(op.multiplier.shift))
        + op.result.zero_point
    )


def combined(op: int8_ops.Binary, a: Int64Array, b: Int64Array, rescale: Rescale = fixed_point.rescaled) -> Int64Array:
    """Ahead of the clamp."""
    if op.kind in ("max", "min"):  # of the stored values, whatever their scales
        return np.maximum(a, b) if op.kind == "max" else np.minimum(a, b)
    a, b, (*own, last) = a - op.zeros[0], b - op.zeros[1], op.multipliers
    if op.kind == "prelu":
        return np.where(a >= 0, _scaled(a, own[0], rescale), _scaled(a * b, last, rescale)) + op.result.zero_point
    if op.kind == "mul":
        return _scaled(a * b, last, rescale) + op.result.zero_point
    a, b = _scaled(a << 20, own[0], rescale), _scaled(b << 20, own[1], rescale)
    return _scaled(a + b if op.kind == "add" else a - b, last, rescale) + op.result.zero_point


def averaged(op: int8_ops.Mean, x: Int64Array, rescale: Rescale = fixed_point.rescaled) -> Int64Array:
    totals = (x - op.input_zero).sum(tuple(axis + 1 for axis in op.axes), keepdims=True)
    return _scaled(totals, op.multiplier, rescale) + op.result.zero_point


def _quantize(op: int8_ops.Quantize, x: Any) -> Int64Array:
    with np.errstate(over="ignore"):
        steps = (x.astype(np.float32) / np.float32(op.result.scale)).astype(np.float64).clip(-1000, 1000)
    return clamped(op, np.trunc(steps + np.copysign(0.5, steps)).astype(np.int64) + op.result.zero_point)


def _nearest(totals: Int64Array, count: Any) -> Int64Array:
    return np.sign(totals) * ((np.abs(totals) + count // 2) // count)


def _pool(op: int8_ops.PaddedPool, x: Int64Array) -> Int64Array:
    def slid(combine: np.ufunc, values: Int64Array, neutral: int) -> Int64Array:
        padded = np.pad(values, ((0, 0), (0, 0), *op.padding), constant_values=neutral)
        return functools.reduce(combine, (view for _, view in sums.taps(padded, *op.pool.sizes)))

    if op.pool.kind == "max":
        return clamped(op, slid(np.maximum, x, -128))
    return clamped(op, _nearest(slid(np.add, x, 0), slid(np.add, np.ones_like(x[:1, :1]), 0)))


def _bilinear(op: int8_ops.Bilinear, x: Int64Array) -> Int64Array:
    for axis, (first, second, weight) in ((1, op.rows), (2, op.columns)):
        weight = weight.reshape(-1, *[1] * (3 - axis))
        x = x.take(first, axis) * (1024 - weight) + x.take(second, axis) * weight
    return _nearest(x, 2**20)


def _softmax(op: int8_ops.Softmax, x: Int64Array) -> Int64Array:
    distance, reach = x.max(-1, keepdims=True) - x, len(op.exponents)
    exponents, exponentials = (np.pad(table, (0, 256 - reach))[distance] for table in (op.exponents, op.exponentials))
    total = fixed_point.halved(exponentials, 12).sum(-1, keepdims=True)
    if op.inverse is None:
        return clamped(op, fixed_point.softmax(exponentials, total) - 128)
    logarithm = fixed_point.logarithm(total)
    is_near = distance < np.minimum(reach, -_scaled(logarithm - 2**31, op.inverse))
    return np.where(is_near, clamped(op, fixed_point.halved(exponents - logarithm, 22) + 127), -128)


RULES: dict[type[ops.Op], Callable[..., Any]] = {
    int8_ops.Constant: lambda op, x: np.broadcast_to(op.values.astype(np.int64), (len(x), *op.values.shape)),
    int8_ops.Retype: lambda op, x: x.reshape(len(x), *op.result.shape),
    int8_ops.Quantize: _quantize,
    int8_ops.Table: lambda op, x: op.values[x - op.first],
    int8_ops.ScaledSums: lambda op, x: clamped(op, requantized(op, accumulators(op, x))),
    int8_ops.Binary: lambda op, a, b: clamped(op, combined(op, a, b)),
    int8_ops.PaddedPool: _pool,
    int8_ops.Mean: lambda op, x: clamped(op, averaged(op, x)),
    int8_ops.Bilinear: _bilinear,
    int8_ops.Softmax: _softmax,
    int8_ops.Fill: lambda op, x: np.pad(x, ((0, 0), *op.widths), constant_values=op.value),
}
