"""Fast forms on ONNX's 8-bit operators, for operations that only shift and operands that are held offset.

Each function takes the builder, the operation, the value of its result, and its operands. It returns None if its form
does not apply. Every choice rests on a bound that holds for all inputs.
"""

from dataclasses import fields, replace

import numpy as np
from numpy.typing import DTypeLike

from bittrue.exporter.onnx.builder import conv_attributes
from bittrue.exporter.onnx.integer.pairs import SAFE_OFFSET, can_overflow
from bittrue.exporter.onnx.integer.stored import IntegerBuilder, Stored, natural_offset
from bittrue.files import UnsupportedError
from bittrue.graph import ops
from bittrue.graph.ops import Value
from bittrue.graph.passes import rewrites

# QLinearConv rounds half to even. Taking this off a whole divisor moves each tie away from zero, and moves no
# quotient below 256 by more than half of the way to the next.
_NUDGE = 2.0**-9
MOST_DROPPED_BITS = 14  # past this, the nudge is too small for float32
_MOST_NUDGED_AREA = 16  # past this, a runtime that adds the zero point before it rounds could lose the nudge


def _is_in_shift_form(x: Stored) -> bool:
    """Whether it is held as the results of these forms are: offset, or wide in int32."""
    return x.is_offset or np.dtype(x.dtype) == np.int32


def _applies_to(op: ops.Weighted) -> bool:
    return op.only_shifts and op.weight.dtype == np.int8


def _offset_result(name: str, value: Value, offset: int) -> Stored:
    return Stored(name, value, np.uint8, offset)


def _unsigned_weights(builder: IntegerBuilder, weight: np.ndarray) -> tuple[str, str]:
    """The weights as uint8, and their zero point."""
    return builder.constant(weight.astype(np.int16) + 128, np.uint8, "weight"), builder.constant(128, np.uint8)


def _weights(
    builder: IntegerBuilder, x: Stored, weight: np.ndarray, is_dense: bool = False, transpose: bool = False
) -> tuple[str, str]:
    """The weights and their zero point. They are signed wherever that kernel is exact, since it is the faster one."""
    laid_out = weight.T if transpose else weight
    largest_stored = max(x.value.high, 0) + x.offset
    if can_overflow(builder.saturating, weight, x.offset, largest_stored, is_dense):
        return _unsigned_weights(builder, laid_out)
    return builder.constant(laid_out, np.int8, "weight"), builder.constant(0, np.int8)


def _qlinear_conv(
    builder: IntegerBuilder, x: Stored, op: ops.Conv, bias: ops.Int64Array, divisor: float, zero: int
) -> str:
    """`(sums + bias) / divisor`, rounded half to even, plus `zero`, saturated to uint8.

    The other scales are 1, so that the sums are whole numbers in a runtime that dequantizes first, too.
    """
    one = builder.constant(1, np.float32)
    weight, weight_zero = _weights(builder, x, op.weight, is_dense=op.groups == 1)
    return builder.node(
        "QLinearConv",
        *(x.name, one, builder.constant(x.offset, np.uint8)),
        *(weight, one, weight_zero),
        *(builder.constant(divisor, np.float32), builder.constant(zero, np.uint8)),
        builder.constant(bias, np.int32, "bias"),
        **conv_attributes(op),
    )


def _saturate(builder: IntegerBuilder, y: Stored, unclamped: ops.Range) -> Stored:
    """`y` is saturated to uint8 already. With an offset of 128 that is the saturation to int8, and nothing is left."""
    low, high = unclamped
    if y.offset == 128 or (low >= 0 and high <= 127):
        return y
    return replace(y, name=builder.clip(y.name, y.offset, y.offset + 127, np.uint8))


def _conv_with_shift(builder: IntegerBuilder, op: ops.Conv, result: Value, x: Stored) -> Stored:
    """The sums and the shift in one QLinearConv."""
    shift = op.rescale
    assert shift is not None
    offset = 128 if shift.absolute else natural_offset(result)
    divisor = 2.0**shift.dropped_bits
    if shift.dropped_bits > 0:  # the offset goes in ahead of the division, since only positive ties are nudged up
        y = _qlinear_conv(builder, x, op, op.offsets + (offset << shift.dropped_bits), divisor - _NUDGE, 0)
    else:
        y = _qlinear_conv(builder, x, op, op.offsets, divisor, offset)
    if shift.absolute:
        magnitude = builder.node("Sub", builder.clip(y, 128, 255, np.uint8), builder.clip(y, 1, 128, np.uint8))
        name = builder.convert(_offset_result(magnitude, result, 0), np.uint8, SAFE_OFFSET)
        return _offset_result(name, result, SAFE_OFFSET)
    return _saturate(builder, _offset_result(y, result, offset), shift.unclamped_bounds(op.accumulator_range(x.value)))


def _bias_and_shift(builder: IntegerBuilder, sums: str, dtype: DTypeLike, op: ops.Weighted, result: Value) -> Stored:
    """The slower way to finish a layer: add the bias, and shift in float64, which holds any accumulator."""
    shift = op.rescale
    offsets = op.offsets + (shift.half if shift else 0)
    if offsets.any():
        sums = builder.node("Add", sums, builder.constant(op.by_channel(offsets), dtype, "bias"))
    if shift is None:
        return builder.store_offset(sums, dtype, result)
    y = sums if dtype == np.float64 else builder.cast(sums, np.float64)
    y = builder.node("Floor", builder.node("Mul", y, builder.constant(2.0**-shift.dropped_bits, np.float64)))
    y = builder.clip(y, *shift.limits, np.float64)
    if shift.absolute:
        y = builder.node("Abs", y)
    return builder.store_offset(y, np.float64, result)


def _shifts_within_kernel(op: ops.Weighted) -> bool:
    return op.rescale is not None and op.rescale.bits == 8 and op.rescale.dropped_bits <= MOST_DROPPED_BITS


def _require_int32_sums(op: ops.Weighted, x: Stored) -> None:
    if op.accumulator_bound(x.value.magnitude) >= 2**31 - 2**22:  # with room for the offset and the half
        raise UnsupportedError("its sums can overflow 32 bits. Use mode 'full'.")


def conv(builder: IntegerBuilder, op: ops.Conv, result: Value, x: Stored) -> Stored | None:
    if not (_applies_to(op) and x.is_offset):
        return None
    _require_int32_sums(op, x)
    if _shifts_within_kernel(op):
        return _conv_with_shift(builder, op, result, x)
    weight, weight_zero = _unsigned_weights(builder, op.weight)  # older ONNX Runtimes have no other ConvInteger
    input_zero = builder.constant(x.offset, np.uint8)
    sums = builder.node("ConvInteger", x.name, weight, input_zero, weight_zero, **conv_attributes(op))
    return _bias_and_shift(builder, sums, np.int32, op, result)


def _linear_as_conv(builder: IntegerBuilder, op: ops.Linear, result: Value, x: Stored) -> Stored:
    """QLinearMatMul has no bias. As a 1D convolution along the batch, the layer is still one matrix product."""
    shared = {field.name: getattr(op, field.name) for field in fields(ops.Weighted)}
    shared["weight"] = op.weight[..., None]
    pointwise = ops.Conv(**shared, stride=(1,), padding=((0, 0),), dilation=(1,))
    features = op.weight.shape[1]
    columns = builder.transposed_rows.get(x.name)
    if columns is None:
        columns = builder.transpose(builder.reshape(x.name, (1, -1, features)), 0, 2, 1)
    y = _conv_with_shift(builder, pointwise, result, replace(x, name=columns, value=x.value.reshaped((features, 1))))
    name = builder.reshape(builder.transpose(y.name, 0, 2, 1), (-1, *result.shape))
    builder.transposed_rows[name] = y.name
    return replace(y, name=name)


def linear(builder: IntegerBuilder, op: ops.Linear, result: Value, x: Stored) -> Stored | None:
    if not (_applies_to(op) and _is_in_shift_form(x)):
        return None
    if not x.value.is_byte:
        weight = builder.cast(builder.constant(op.weight.T, np.int8, "weight"), np.float64)
        sums = builder.node("MatMul", builder.convert(x, np.float64), weight)
        return _bias_and_shift(builder, sums, np.float64, op, result)
    _require_int32_sums(op, x)
    if _shifts_within_kernel(op):
        return _linear_as_conv(builder, op, result, x)
    weight, weight_zero = _weights(builder, x, op.weight, transpose=True)
    sums = builder.node("MatMulInteger", x.name, weight, builder.constant(x.offset, np.uint8), weight_zero)
    return _bias_and_shift(builder, sums, np.int32, op, result)


def _average(builder: IntegerBuilder, op: ops.Pool, result: Value, x: Stored) -> Stored:
    """As a depthwise QLinearConv whose weights are all alike."""
    channels, area = result.shape[0], op.area

    def scaled_sums(factor: int, bias: int, divisor: float, zero: int) -> str:
        summing = ops.Conv(
            weight=np.full((channels, 1, *op.window), factor, np.int8),
            bias=None,
            weight_bits=8,
            rescale=None,
            groups=channels,
            stride=op.stride,
            padding=op.widths,
            dilation=op.dilation,
        )
        return _qlinear_conv(builder, x, summing, np.full(channels, bias), divisor, zero)

    if op.rounding and area <= _MOST_NUDGED_AREA:
        return _offset_result(scaled_sums(1, 0, area - _NUDGE, x.offset), result, x.offset)
    # (4 * sum + bias) / (4 * area) is never a tie, and its nearest integer is the right average if that is positive.
    bias = 1 if op.rounding else 2 * (1 - area)
    if x.value.low >= 0:
        return _offset_result(scaled_sums(4, bias, 4 * area, x.offset), result, x.offset)
    # With no offset, whatever is negative saturates to 0. So the two signs of the weights give the two signs' averages.
    positive = scaled_sums(4, bias, 4 * area, 0)
    negative = scaled_sums(-4, bias, 4 * area, 0)
    raised = builder.node("Add", positive, builder.constant(128, np.uint8))
    return _offset_result(builder.node("Sub", raised, negative), result, 128)


def pool(builder: IntegerBuilder, op: ops.Pool, result: Value, x: Stored) -> Stored | None:
    if op.padding or not x.is_offset:
        return None
    if op.kind == "avg":
        return _average(builder, op, result, x)
    y = builder.node("MaxPool", x.name, kernel_shape=op.window, strides=op.stride, dilations=op.dilation)
    return _offset_result(y, result, x.offset)


def _sum(builder: IntegerBuilder, op: ops.Elementwise, result: Value, operands: tuple[Stored, ...]) -> Stored:
    """Every value is whole and every scale is 1, so nothing is rounded, whether or not a runtime fuses these nodes."""
    one = builder.constant(1, np.float32)
    terms = [(x.name, x.offset) for x in operands]
    if op.kind == "sub":  # as a sum of negated terms, since OpenCV gets a Sub of dequantized values wrong
        top = builder.constant(255, np.uint8)
        terms[1:] = [(builder.node("Sub", top, name), 255 - zero) for name, zero in terms[1:]]
    total, *others = (builder.node("DequantizeLinear", x, one, builder.constant(zero, np.uint8)) for x, zero in terms)
    for other in others:
        total = builder.node("Add", total, other)
    offset = natural_offset(result)
    y = builder.node("QuantizeLinear", total, one, builder.constant(offset, np.uint8))
    return _saturate(builder, _offset_result(y, result, offset), op.unclamped_bounds(*(x.value for x in operands)))


def _bitwise(builder: IntegerBuilder, op: ops.Elementwise, result: Value, operands: tuple[Stored, ...]) -> Stored:
    table = builder.constant(rewrites.bitwise_table(op).astype(np.int16) + 128, np.uint8)
    y = operands[0]
    for operand in operands[1:]:
        row = builder.node("Mul", builder.convert(y, np.int32, 128), builder.constant(256, np.int32))
        index = builder.node("Add", row, builder.convert(operand, np.int32, 128))
        y = _offset_result(builder.node("Gather", table, index), Value(result.shape), 128)
    offset = natural_offset(result)
    return _offset_result(builder.convert(y, np.uint8, offset), result, offset)


def elementwise(builder: IntegerBuilder, op: ops.Elementwise, result: Value, *operands: Stored) -> Stored | None:
    if op != ops.Elementwise.saturating(op.kind) or not all(x.is_offset for x in operands):
        return None
    if op.kind in ("add", "sub"):
        return _sum(builder, op, result, operands)
    return _bitwise(builder, op, result, operands) if op.kind in ("xor", "or") else None


def clamp(builder: IntegerBuilder, op: ops.Clamp, result: Value, x: Stored) -> Stored | None:
    if not _is_in_shift_form(x):
        return None
    return builder.store_offset(builder.clip(builder.convert(x, np.int32), op.low, op.high, np.int32), np.int32, result)


def left_shift(builder: IntegerBuilder, op: ops.Rescale, result: Value, x: Stored) -> Stored | None:
    if not (op.is_left_shift and _is_in_shift_form(x)) or result.dtype == "int64":
        return None
    product = builder.node("Mul", builder.convert(x, np.int32), builder.constant(1 << op.left_shift, np.int32))
    return builder.store_offset(product, np.int32, result)
