"""Small and fast forms for a graph that rescales in float32, as ONNX Runtime's own 8-bit kernels do.

Bytes are held as uint8 from layer to layer, with 128 added. Whole numbers within 2**24 may be held as float32.
Each function takes the builder, the operation, the value of its result, and its operands. It returns None if its form
does not apply.

The runtime's optimizer fuses most operators that stand between DequantizeLinear and QuantizeLinear into kernels that
round differently, and merges the two where they meet. No form here has such a pattern.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bittrue.exporter.onnx.builder import conv_attributes, pool_attributes
from bittrue.exporter.onnx.integer import float_sums, pairs
from bittrue.exporter.onnx.integer.stored import IntegerBuilder, Stored
from bittrue.graph import ops
from bittrue.graph.graph import Graph
from bittrue.graph.ops import FLOAT32_EXACT, INT8_RANGE, UNSIGNED_OFFSET, Value
from bittrue.graph.ops.value import INT32_RANGE, is_within

_FEWEST_PACKED = 1024  # weights of 4 bits. With fewer, the nodes that unpack them take more room than is saved


def _computes_in_float32(op: ops.Op) -> bool:
    match op:
        case ops.Weighted(rescale=ops.Rescale() as rescale):
            return _computes_in_float32(rescale)
        case ops.Rescale():
            return op.multiplier.rounding == ops.Rounding.FLOAT32
        case ops.Quantize():
            return op.ties_to_even
    return isinstance(op, ops.FloatSum | ops.FloatAverage | ops.FloatSoftmax | ops.Dequantize)


def suit(graph: Graph) -> bool:
    """Whether these forms are meant for the graph."""
    has_int16 = any(value.dtype == "int16" for value in graph.values.values())
    return not has_int16 and any(_computes_in_float32(node.op) for node in graph.nodes)


def _unsigned(builder: IntegerBuilder, x: Stored) -> str:
    return builder.convert(x, np.uint8, UNSIGNED_OFFSET)


def _scaling(builder: IntegerBuilder, scale: ArrayLike, unsigned_zero: int) -> tuple[str, str]:
    return builder.constant(scale, np.float32), builder.constant(unsigned_zero, np.uint8)


def _dequantized(builder: IntegerBuilder, x: Stored, scale: ArrayLike, unsigned_zero: int) -> str:
    return builder.node("DequantizeLinear", _unsigned(builder, x), *_scaling(builder, scale, unsigned_zero))


def _quantized(builder: IntegerBuilder, real: str, scale: ArrayLike, unsigned_zero: int) -> str:
    return builder.node("QuantizeLinear", real, *_scaling(builder, scale, unsigned_zero))


def _is_byte_with_zero(x: Stored, zero_point: int) -> bool:
    """Whether both the tensor and its zero point are int8."""
    return x.value.dtype == "int8" and is_within((zero_point, zero_point), INT8_RANGE)


def quantize(builder: IntegerBuilder, op: ops.Quantize, result: Value, x: Stored) -> Stored | None:
    if not (op.ties_to_even and op.dtype == "int8"):
        return None
    return Stored.unsigned(_quantized(builder, x.name, op.scale, op.zero_point + UNSIGNED_OFFSET), result)


def dequantize(builder: IntegerBuilder, op: ops.Dequantize, result: Value, x: Stored) -> Stored | None:
    if not (_is_byte_with_zero(x, op.zero_point) and op.scales.size == 1):
        return None
    return Stored(_dequantized(builder, x, op.scales.item(), op.zero_point + UNSIGNED_OFFSET), result, np.float32)


def _rescales_as_kernels_do(op: ops.Rescale) -> bool:
    """Whether it multiplies in float32 and saturates to a byte, with any offset being that byte's zero point."""
    return (
        op.multiplier.rounding == ops.Rounding.FLOAT32
        and op.multiplier.offset in (0, op.output_zero + UNSIGNED_OFFSET)
        and op == ops.Rescale(op.multiplier, output_zero=op.output_zero, clamp=op.clamp)
        and op.clamp is not None
        and is_within(op.clamp, INT8_RANGE)
        and is_within((op.output_zero, op.output_zero), INT8_RANGE)
    )


def clamped(builder: IntegerBuilder, unsigned: str, limits: ops.Range, result: Value) -> Stored:
    if limits != INT8_RANGE:
        unsigned = builder.clip(unsigned, limits[0] + UNSIGNED_OFFSET, limits[1] + UNSIGNED_OFFSET, np.uint8)
    return Stored.unsigned(unsigned, result)


def _rescaled(builder: IntegerBuilder, op: ops.Rescale, real: str, factors: np.ndarray, result: Value) -> Stored:
    y = builder.node("Mul", real, builder.constant(factors, np.float32))
    if op.multiplier.offset:
        y = builder.node("Add", y, builder.constant(op.multiplier.offset, np.float32))
    y = _quantized(builder, y, 1, op.output_zero + UNSIGNED_OFFSET - op.multiplier.offset)
    return clamped(builder, y, op.limits, result)


def rescale(builder: IntegerBuilder, op: ops.Rescale, result: Value, x: Stored) -> Stored | None:
    if not _rescales_as_kernels_do(op):
        return None
    # With a factor of a lower rank, the runtime is very slow on a tensor whose last size is 1.
    factor = op.multiplier.factors.reshape((1,) * (len(result.shape) + 1))
    return _rescaled(builder, op, builder.convert(x, np.float32), factor, result)


def _can_be_signed(builder: IntegerBuilder, op: ops.Conv | ops.Linear, x: Stored) -> bool:
    """Whether the kernels for int8 weights, which are the faster ones, are exact for this layer."""
    if op.weight.dtype != np.int8:
        return False
    groups = op.groups if isinstance(op, ops.Conv) else 0
    if groups > 1 and op.weight.shape[:2] == (groups, 1):  # x86's depthwise kernels add no pairs in 16 bits
        return not pairs.wraps_on_arm(op.weight, UNSIGNED_OFFSET)
    largest = max(x.value.high, op.input_zero) + UNSIGNED_OFFSET
    return not pairs.can_overflow(builder.saturating, op.weight, UNSIGNED_OFFSET, largest, is_dense=groups == 1)


def _from_nibbles(builder: IntegerBuilder, nibbles: np.ndarray) -> str:
    """Stored two to a byte: the first half of them in the high bits. The runtime unpacks them as it loads."""
    high, low = nibbles.reshape(2, -1)
    packed = builder.constant(high * 16 + low, np.uint8, "weight")
    first_half = builder.node("BitShift", packed, builder.constant(4, np.uint8), direction="RIGHT")
    second_half = builder.node("Mod", packed, builder.constant(16, np.uint8))
    return builder.reshape(builder.node("Concat", first_half, second_half, axis=0), nibbles.shape)


def _weights(builder: IntegerBuilder, op: ops.Weighted, is_signed: bool) -> tuple[str, str]:
    """The weights as bytes, in the layout of ONNX's operator, and their zero point."""
    is_transposed = isinstance(op, ops.Linear)
    lowest, highest = min(int(op.weight.min()), 0), int(op.weight.max())
    if is_signed and highest - lowest < 16 and op.weight.size >= _FEWEST_PACKED and op.weight.size % 2 == 0:
        nibbles = _from_nibbles(builder, op.weight.astype(np.int16) - lowest)
        weight = builder.node("Sub", builder.cast(nibbles, np.int8), builder.constant(-lowest, np.int8))
        return builder.transpose(weight, 1, 0) if is_transposed else weight, builder.constant(0, np.int8)
    zero_point = 0 if is_signed else pairs.unsigned_zero_point(op.weight)
    dtype = np.int8 if is_signed else np.uint8
    stored = op.weight.astype(np.int16) + zero_point
    return builder.constant(stored.T if is_transposed else stored, dtype, "weight"), builder.constant(zero_point, dtype)


def _suits_kernels(op: ops.Weighted, x: Stored) -> bool:
    return (
        _is_byte_with_zero(x, op.input_zero)
        and pairs.fits_unsigned(op.weight)
        and is_within(op.accumulator_range(x.value), INT32_RANGE)
        and (op.rescale is None or _rescales_as_kernels_do(op.rescale))
    )


def qlinear_conv_inputs(
    builder: IntegerBuilder, x: str, zero_points: tuple[int, int], weights: tuple[str, str], factors: np.ndarray
) -> list[str]:
    """The inputs of a QLinearConv. With the other scales at 1, the kernel's factors are the weights' scales."""
    input_zero, output_zero = zero_points
    weight, weight_zero = weights
    scales = builder.constant(factors if len(factors) > 1 else factors[0], np.float32)
    return [x, *_scaling(builder, 1, input_zero), weight, scales, weight_zero, *_scaling(builder, 1, output_zero)]


def _attributes(op: ops.Conv) -> dict[str, Any]:
    """Without those that have their default."""
    defaults = {"pads": 0, "strides": 1, "dilations": 1, "group": 1}
    return {key: value for key, value in conv_attributes(op).items() if np.any(np.array(value) != defaults.get(key))}


def conv(builder: IntegerBuilder, op: ops.Conv, result: Value, x: Stored) -> Stored | None:
    if op.rescale is None or op.rescale.multiplier.offset or not _suits_kernels(op, x):
        return None
    zero_points = (op.input_zero + UNSIGNED_OFFSET, op.rescale.output_zero + UNSIGNED_OFFSET)
    weights = _weights(builder, op, _can_be_signed(builder, op, x))
    inputs = qlinear_conv_inputs(builder, _unsigned(builder, x), zero_points, weights, op.rescale.multiplier.factors)
    if op.bias is not None:
        inputs.append(builder.constant(op.bias, np.int32, "bias"))
    return clamped(builder, builder.node("QLinearConv", *inputs, **_attributes(op)), op.rescale.limits, result)


def sums_then_rescale(builder: IntegerBuilder, op: ops.Conv | ops.Linear, result: Value, x: Stored) -> Stored | None:
    """For a wide layer, and for any linear one, since QLinearMatMul has no bias."""
    if not _suits_kernels(op, x):
        return None
    unsigned, input_zero = _unsigned(builder, x), builder.constant(op.input_zero + UNSIGNED_OFFSET, np.uint8)
    if isinstance(op, ops.Conv):
        weight, weight_zero = _weights(builder, op, is_signed=False)  # older runtimes have no other ConvInteger
        sums = builder.node("ConvInteger", unsigned, weight, input_zero, weight_zero, **_attributes(op))
    else:
        weight, weight_zero = _weights(builder, op, _can_be_signed(builder, op, x))
        sums = builder.node("MatMulInteger", unsigned, weight, input_zero, weight_zero)
    if op.bias is not None:
        sums = builder.node("Add", sums, builder.constant(op.by_channel(op.bias), np.int32, "bias"))
    if op.rescale is None:
        return Stored(sums, result, np.int32)
    factors = op.by_channel(op.rescale.multiplier.factors)
    return _rescaled(builder, op.rescale, builder.cast(sums, np.float32), factors, result)


def summed(builder: IntegerBuilder, form: float_sums.PlainSum, first: Stored, second: Stored) -> str:
    """With Sum, since the runtime would fuse an Add into a kernel that rounds differently on each family of CPU."""
    terms = (_dequantized(builder, *operand) for operand in zip((first, second), form.scales, form.zero_points))
    total = builder.node("Sum", *terms)
    if form.constant:
        total = builder.node("Add", total, builder.constant(form.constant, np.float32))
    return _quantized(builder, total, form.scales[2], form.zero_points[2])


def plain_sum(builder: IntegerBuilder, op: ops.FloatSum, result: Value, first: Stored, second: Stored) -> Stored | None:
    likely_zero_points = (first.value.zero_point + UNSIGNED_OFFSET, second.value.zero_point + UNSIGNED_OFFSET)
    form = float_sums.as_plain_sum(op, likely_zero_points)
    return None if form is None else Stored.unsigned(summed(builder, form, first, second), result)


def _multiplies_two_bytes(op: ops.Elementwise, operands: Sequence[Stored]) -> bool:
    is_product = op.kind == "mul" and op.clamp is None and len(operands) == 2
    return is_product and all(map(_is_byte_with_zero, operands, op.zeros_for(2)))


def product(builder: IntegerBuilder, op: ops.Elementwise, result: Value, *operands: Stored) -> Stored | None:
    if not _multiplies_two_bytes(op, operands):
        return None
    factors = (_dequantized(builder, x, 1, zero + UNSIGNED_OFFSET) for x, zero in zip(operands, op.zeros_for(2)))
    return Stored(builder.node("Mul", *factors), result, np.float32)


def matrix_product(builder: IntegerBuilder, op: ops.Reduce, result: Value, x: Stored) -> Stored | None:
    """The sums along the last axis of a product of (..., rows, 1, terms) and (..., 1, columns, terms)."""
    rank = len(result.shape)
    if not (isinstance(x.op, ops.Elementwise) and _multiplies_two_bytes(x.op, x.operands)):
        return None
    if rank < 3 or op != ops.Reduce((rank - 1,)) or not is_within(result.range, INT32_RANGE):
        return None
    left, right = x.operands
    *left_stack, rows, left_columns, terms = left.value.shape
    *right_stack, right_rows, columns, right_terms = right.value.shape
    if (left_columns, right_rows, right_terms) != (1, 1, terms):
        return None
    left_matrices = builder.reshape(_unsigned(builder, left), (-1, *left_stack, rows, terms))
    transposed = builder.reshape(_unsigned(builder, right), (-1, *right_stack, columns, terms))
    right_matrices = builder.transpose(transposed, *range(rank - 2), rank - 1, rank - 2)
    zero_points = (builder.constant(zero + UNSIGNED_OFFSET, np.uint8) for zero in x.op.zeros_for(2))
    sums = builder.node("MatMulInteger", left_matrices, right_matrices, *zero_points)
    return Stored(builder.reshape(sums, (-1, *result.shape)), result, np.int32)


def reduce(builder: IntegerBuilder, op: ops.Reduce, result: Value, x: Stored) -> Stored | None:
    if not _is_byte_with_zero(x, op.input_zero) or 255 * op.count(x.value) > FLOAT32_EXACT:
        return None
    centred = _dequantized(builder, x, 1, op.input_zero + UNSIGNED_OFFSET)
    axes = builder.constant([axis + 1 for axis in op.axes], np.int64)
    return Stored(builder.node("ReduceSum", centred, axes), result, np.float32)


def max_pool(builder: IntegerBuilder, op: ops.Pool, result: Value, x: Stored) -> Stored | None:
    if op.kind != "max" or x.value.dtype != "int8":
        return None
    y = builder.node("MaxPool", _unsigned(builder, x), **pool_attributes(op), dilations=op.dilation)
    return Stored.unsigned(y, result)


def clamp(builder: IntegerBuilder, op: ops.Clamp, result: Value, x: Stored) -> Stored | None:
    if x.value.dtype != "int8" or result.dtype != "int8":
        return None
    return clamped(builder, _unsigned(builder, x), result.range, result)
