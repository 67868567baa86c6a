"""The interpreter's float32 arithmetic: the rounding FLOAT32, and the operations in `ops/floating.py`."""

import functools

import numpy as np
from numpy.typing import ArrayLike

from bittrue.files.values import HIGHEST, LOWEST, Array
from bittrue.graph import ops
from bittrue.graph.ops import UNSIGNED_OFFSET, Int64Array
from bittrue.graph.sums import taps


def fused_multiply_add(a: ArrayLike, b: ArrayLike, c: ArrayLike) -> Array:
    """`a * b + c` for float32 numbers, with one rounding to float32.

    float64 holds the product. The sum is rounded to odd there, which makes the second rounding harmless.
    """
    product = np.multiply(a, b, dtype=np.float64)
    addend = np.asarray(c, np.float64)
    total = np.asarray(product + addend)
    addend_in_total = total - product
    lost = (product - (total - addend_in_total)) + (addend - addend_in_total)
    is_even = total.view(np.int64) % 2 == 0
    toward_exact = np.nextafter(total, np.copysign(np.inf, lost))
    return np.where((lost != 0) & is_even, toward_exact, total).astype(np.float32)


def multiply(x: Int64Array, multiplier: ops.Multiplier, channel_shape: tuple[int, ...] = ()) -> Int64Array:
    """For the rounding FLOAT32. `channel_shape` makes a factor for each channel broadcast against `x`."""
    product = x.astype(np.float32) * multiplier.factors.reshape(channel_shape)
    return np.rint(product + np.float32(multiplier.offset)).astype(np.int64) - multiplier.offset


def from_unsigned(real: Array) -> Int64Array:
    """Round half to even and saturate to an unsigned byte. The result is the int8 that stands for that."""
    return np.rint(np.clip(real, 0, 255)).astype(np.int64) - UNSIGNED_OFFSET


@functools.lru_cache(maxsize=256)
def every_sum(op: ops.FloatSum) -> Array:
    """The results for all 65,536 pairs of operands, indexed by their unsigned bytes."""
    every_byte = np.arange(256)
    inner = fused_multiply_add(every_byte[None, :], op.factors[1], op.offset)
    return from_unsigned(fused_multiply_add(every_byte[:, None], op.factors[0], inner)).astype(np.int8)


def float_sum(op: ops.FloatSum, first: Int64Array, second: Int64Array) -> Int64Array:
    return every_sum(op)[first + UNSIGNED_OFFSET, second + UNSIGNED_OFFSET].astype(np.int64)


def float_average(op: ops.FloatAverage, x: Int64Array) -> Int64Array:
    real = (x - op.input_zero).astype(np.float32) * np.float32(op.input_scale)
    padded = np.pad(real, ((0, 0), (0, 0), *op.geometry.widths))
    total = functools.reduce(np.add, (view for _, view in taps(padded, *op.geometry.sizes)))
    average = total / op.counts(ops.Value(x.shape[1:])).astype(np.float32)
    return from_unsigned(average / np.float32(op.output_scale) + np.float32(op.output_zero + UNSIGNED_OFFSET))


def float_softmax(op: ops.FloatSoftmax, x: Int64Array) -> Int64Array:
    exponentials = op.exponentials[x.max(-1, keepdims=True) - x]
    total = np.cumsum(exponentials, -1, dtype=np.float32)[..., -1:]  # unlike `sum`, this adds in order
    shares = exponentials.astype(np.float64) * op.factor / total
    return np.clip(np.rint(shares) + op.output_zero, LOWEST, HIGHEST).astype(np.int64)


def dequantize(op: ops.Dequantize, x: Int64Array) -> Array:
    return (x - op.zero_point).astype(np.float32) * op.scales
