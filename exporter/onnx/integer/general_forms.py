"""A form of each operation that holds for any of its fields: widen to int64, compute, and narrow again.

Each function takes the builder, the operation, the value of its result, and its operands. Results are held plain.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from bittrue.exporter.onnx.builder import conv_attributes, pool_attributes
from bittrue.exporter.onnx.integer import pairs
from bittrue.exporter.onnx.integer import softmax as fixed_point_softmax
from bittrue.exporter.onnx.integer.int64 import Int64, multiply
from bittrue.exporter.onnx.integer.stored import IntegerBuilder, Stored
from bittrue.files import UnsupportedError
from bittrue.files.values import LOWEST
from bittrue.graph import ops
from bittrue.graph.ops import FLOAT32_EXACT, Value
from bittrue.graph.ops.value import INT32_RANGE, is_within
from bittrue.graph.passes import rewrites


def _widen(builder: IntegerBuilder, x: Stored) -> Int64:
    return Int64(builder, builder.convert(x, np.int64, x.offset)) - x.offset


def _narrow(x: Int64, bounds: ops.Range, result: Value, zero: int = 0) -> Stored:
    """`x + zero`, clamped to the result's range. `x` lies within the bounds. A wide result stays in int64."""
    builder = x.builder
    limits = (result.low - zero, result.high - zero)
    needs_clamp = not is_within(bounds, limits)
    if not result.is_byte:
        y = (x.clamp(*limits) if needs_clamp else x) + zero
        return Stored(y.name, result, np.int64)
    if not is_within(bounds, INT32_RANGE):
        x, needs_clamp = x.clamp(*limits), False
    name = builder.cast(x.name, np.int32)  # the rest is faster in int32
    if needs_clamp:
        name = builder.clip(name, *limits, np.int32)
    if zero:
        name = builder.node("Add", name, builder.constant(zero, np.int32))
    return Stored(builder.cast(name, result.dtype), result, result.dtype)


def _rescaled(
    op: ops.Rescale, x: Int64, bounds: ops.Range, result: Value, channel_shape: tuple[int, ...] = ()
) -> Stored:
    operand = (x - op.input_zero) * 2**op.left_shift
    low, high = ((end - op.input_zero) << op.left_shift for end in bounds)
    product = multiply(operand, (low, high), op.multiplier, channel_shape)
    if not op.absolute:
        return _narrow(product, op.multiplier.bounds((low, high)), result, op.output_zero)
    y = product + op.output_zero
    y = y.clamp(*op.clamp) if op.clamp else y
    return _narrow(y.at_least(-y), result.range, result)


def rescale(builder: IntegerBuilder, op: ops.Rescale, result: Value, x: Stored) -> Stored:
    return _rescaled(op, _widen(builder, x), x.value.range, result)


def _sums_of_products(builder: IntegerBuilder, op: ops.Conv | ops.Linear, x: Stored) -> str:
    """Without the bias. Products of two unsigned bytes are exact on every CPU, and those with a signed one are not."""
    if x.value.dtype != "int8":
        raise UnsupportedError(f"its input is {x.value.dtype}, and ONNX multiplies only bytes exactly.")
    positive, negative = op.signed_weight_sums()
    largest_input = max(x.value.high - op.input_zero, op.input_zero - x.value.low)
    bound = largest_input * int((positive - negative).max())
    if bound >= 2**31:
        raise UnsupportedError("its sums of products can overflow 32 bits.")

    attributes: dict[str, Any] = conv_attributes(op) if isinstance(op, ops.Conv) else {}
    weight = op.weight if isinstance(op, ops.Conv) else op.weight.T
    operator = "Conv" if isinstance(op, ops.Conv) else "MatMul"
    if builder.float_sums and bound <= FLOAT32_EXACT:
        # Not DequantizeLinear, after which some versions of ONNX Runtime quantize a convolution's weights again.
        stored_zero = builder.constant(op.input_zero + x.offset, np.float32)
        centred = builder.node("Sub", builder.cast(x.name, np.float32), stored_zero)
        float_weight = builder.cast(builder.constant(weight, weight.dtype, "weight"), np.float32)
        return builder.node(operator, centred, float_weight, **attributes)

    def sums_with(unsigned: np.ndarray, weight_zero: int) -> str:
        stored_weight = builder.constant(unsigned, np.uint8, "weight")
        zero_points = (builder.constant(op.input_zero + 128, np.uint8), builder.constant(weight_zero, np.uint8))
        unsigned_input = builder.convert(x, np.uint8, offset=128)
        return builder.node(f"{operator}Integer", unsigned_input, stored_weight, *zero_points, **attributes)

    if pairs.fits_unsigned(weight):
        weight_zero = pairs.unsigned_zero_point(weight)
        return sums_with(weight.astype(np.int16) + weight_zero, weight_zero)
    return builder.node("Sub", sums_with(np.maximum(weight, 0), 0), sums_with(np.maximum(-weight, 0), 0))


def _high_and_low_bytes(builder: IntegerBuilder, x: Stored) -> tuple[Stored, Stored]:
    """Two int8 for each int16, which is `256 * high + low + 128`."""
    unsigned = builder.convert(x, np.int32, offset=2**15)
    base = builder.constant(256, np.int32)
    high, low = (builder.cast(builder.node(operator, unsigned, base), np.uint8) for operator in ("Div", "Mod"))
    return Stored.unsigned(high, Value(x.value.shape)), Stored.unsigned(low, Value(x.value.shape))


def _products(builder: IntegerBuilder, op: ops.Conv | ops.Linear, x: Stored) -> Int64:
    """The sums without the bias. Those of an int16 input are taken for each of its bytes."""
    if x.value.is_byte or not is_within(x.value.range, ops.INT16_RANGE):
        return Int64(builder, builder.cast(_sums_of_products(builder, op, x), np.int64))
    high, low = _high_and_low_bytes(builder, x)
    high_zero, low_zero = divmod(op.input_zero, 256)
    high_sums = _products(builder, replace(op, input_zero=high_zero), high)
    return high_sums * 256 + _products(builder, replace(op, input_zero=low_zero - 128), low)


def weighted(builder: IntegerBuilder, op: ops.Conv | ops.Linear, result: Value, x: Stored) -> Stored:
    accumulators = _products(builder, op, x) + op.by_channel(op.offsets)
    bounds = op.accumulator_range(x.value)
    if op.rescale is None:
        return _narrow(accumulators, bounds, result)
    channel_shape = op.by_channel(op.rescale.multiplier.fractions).shape
    return _rescaled(op.rescale, accumulators, bounds, result, channel_shape)


def _bitwise(op: ops.Elementwise, first: Int64, second: Int64) -> Int64:
    return ((first + 128) * 256 + second + 128).look_up(rewrites.bitwise_table(op))


def elementwise(builder: IntegerBuilder, op: ops.Elementwise, result: Value, *operands: Stored) -> Stored:
    by_kind: dict[str, Callable[[Int64, Int64], Int64]] = {
        "add": Int64.__add__,
        "sub": Int64.__sub__,
        "mul": Int64.__mul__,
        "max": Int64.at_least,
        "min": Int64.at_most,
        "xor": functools.partial(_bitwise, op),
        "or": functools.partial(_bitwise, op),
    }
    centred = [_widen(builder, x) - zero for x, zero in zip(operands, op.zeros_for(len(operands)))]
    bounds = op.unclamped_bounds(*(x.value for x in operands))
    return _narrow(functools.reduce(by_kind[op.kind], centred), bounds, result)


def clamp(builder: IntegerBuilder, op: ops.Clamp, result: Value, x: Stored) -> Stored:
    return _narrow(_widen(builder, x), x.value.range, result)


def _window_sums(builder: IntegerBuilder, op: ops.Pool, x: Stored) -> Int64:
    """In float32. Where that might not hold the sums of an int16, they are taken for each of its bytes."""
    if x.value.magnitude * op.area > FLOAT32_EXACT:
        if x.value.dtype != "int16":
            raise UnsupportedError("its window's sums are too large for float32.")
        high, low = (_window_sums(builder, op, byte) for byte in _high_and_low_bytes(builder, x))
        return high * 256 + low + 128 * op.counts(x.value)
    image = builder.convert(x, np.float32)
    window = {**pool_attributes(op), "dilations": op.dilation}
    channels = x.value.shape[0]
    kernel_shape = builder.constant((channels, 1, *op.window), np.int64)
    ones = builder.node("Expand", builder.constant(1, np.float32), kernel_shape)
    return Int64(builder, builder.cast(builder.node("Conv", image, ones, group=channels, **window), np.int64))


def pool(builder: IntegerBuilder, op: ops.Pool, result: Value, x: Stored) -> Stored:
    if op.kind == "max":
        if x.value.magnitude > FLOAT32_EXACT:
            raise UnsupportedError("its values are too large for float32.")
        maxima = builder.node("MaxPool", builder.convert(x, np.float32), **pool_attributes(op), dilations=op.dilation)
        return Stored(builder.cast(maxima, result.dtype), result, result.dtype)
    sums = _window_sums(builder, op, x)
    counts = op.counts(x.value)
    averages = sums.divide_to_nearest(counts) if op.rounding else sums.divide_toward_zero(counts)
    return _narrow(averages, result.range, result)


def reduce(builder: IntegerBuilder, op: ops.Reduce, result: Value, x: Stored) -> Stored:
    total = _widen(builder, x).sum([axis + 1 for axis in op.axes])
    return _narrow(total - op.input_zero * op.count(x.value), result.range, result)


def bilinear(builder: IntegerBuilder, op: ops.Bilinear, result: Value, x: Stored) -> Stored:
    y = _widen(builder, x)
    for axis, (first, second, weight) in enumerate((op.rows, op.columns), start=1):
        near = y.apply("Gather", y, first, axis=axis)
        far = y.apply("Gather", y, second, axis=axis)
        y = near * 1024 + (far - near) * weight.reshape(-1, *[1] * (3 - axis))
    y = (y + 2**19).divide_down(2**20) if op.rounding == ops.Rounding.ONCE else y.divide_to_nearest(2**20)
    return _narrow(y, result.range, result)


def softmax(builder: IntegerBuilder, op: ops.Softmax, result: Value, x: Stored) -> Stored:
    largest = builder.node("ReduceMax", builder.convert(x, np.int32), axes=[-1])
    distance = Int64(builder, builder.cast(largest, np.int64)) - _widen(builder, x)
    return _narrow(fixed_point_softmax.softmax(op, distance), INT32_RANGE, result)


def table(builder: IntegerBuilder, op: ops.Table, result: Value, x: Stored) -> Stored:
    index = builder.convert(x, np.int32, offset=-op.first)
    return Stored(builder.node("Gather", builder.constant(op.values, result.dtype), index), result, result.dtype)


def thresholds(builder: IntegerBuilder, op: ops.Thresholds, result: Value, x: Stored) -> Stored:
    """A binary search, which settles one bit of the number of reached thresholds at a time."""
    operand = _widen(builder, x)
    count = operand.if_less(op.thresholds[127], 0, 128)
    for bit in (64, 32, 16, 8, 4, 2, 1):
        threshold = (count + (bit - 1)).look_up(op.thresholds)
        count = operand.if_less(threshold, count, count + bit)
    return _narrow(count, (0, 255), result, zero=LOWEST)


def quantize(builder: IntegerBuilder, op: ops.Quantize, result: Value, x: Stored) -> Stored:
    """A quotient that is taken in float64 and rounded to float32 is float32's own, and no optimizer can rewrite it."""
    quotient = builder.node("Div", builder.cast(x.name, np.float64), builder.constant(op.scale, np.float64))
    steps = builder.cast(quotient, np.float32)
    reach = op.reach
    if op.ties_to_even:
        nearest = builder.cast(builder.node("Round", builder.clip(steps, -reach, reach, np.float32)), np.int64)
        return _narrow(Int64(builder, nearest), (-reach, reach), result, op.zero_point)
    doubled = builder.node("Mul", steps, builder.constant(2, np.float32))
    half_steps = builder.cast(builder.clip(doubled, -2 * reach, 2 * reach, np.float32), np.int64)  # Cast truncates
    return _narrow(Int64(builder, half_steps).divide_to_nearest(2), (-reach, reach), result, op.zero_point)


def constant(builder: IntegerBuilder, op: ops.Constant, result: Value, x: Stored) -> Stored:
    return Stored(builder.constant_for_batch(op, x.name), result, result.dtype)
