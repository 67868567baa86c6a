"""Convolutions and linear layers whose requantization is exact on every set of TFLite kernels.

The graph divides an accumulator by a power of two and rounds half up. TFLite's kernels round in three ways:

- by a 31-bit fraction and then a shift, rounding after each (the reference kernels, gemmlowp, tflite-micro);
- by both at once, rounding half up (ruy);
- in float32, rounding half to even (XNNPACK).

They agree with the graph, and with each other, only if no accumulator lies on a tie or next to one. A *form* is one
way to write a layer so that this holds. There are four, from the fastest to the most general, and each has bounds
within which it is exact for every input. `emit_weighted` takes the first whose bounds the layer meets.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bittrue.exporter.tflite.builder import TFLiteBuilder, held_as
from bittrue.files import UnsupportedError
from bittrue.files.tflite.model import Tensor
from bittrue.files.values import Array, Shape
from bittrue.graph import ops
from bittrue.graph.ops import Value
from bittrue.graph.passes import rewrites

# The int8 form multiplies its scale by this, the float32 number next below 1. A scale that is exactly a power of two
# becomes the fraction 1/2, and rounding that product would move odd numbers onto ties. The fraction 1 - 2**-24 leaves
# numbers below 2**23 as they are, and there float32 also errs by less than 1. That range is enough: a doubled
# accumulator whose result does not saturate is below 129 * 2**(dropped bits + 1).
_NUDGE = 1 - 2.0**-24
_INT8_DROPPED_BITS = range(-7, 15)  # XNNPACK takes scales below 256
_INT16_DROPPED_BITS = range(-6, 23)  # the 16-bit kernels take scales below 128
_MOST_COPIED_WEIGHTS = 2**14  # bytes that a layer may grow by, to stay on the int8 kernels
_LARGEST_INT8_WEIGHT = 127
_INT32_MAX = 2**31 - 1


@dataclass(frozen=True)
class WeightedOperator:
    """CONV_2D, DEPTHWISE_CONV_2D or FULLY_CONNECTED, set up for one layer but still without its operands.

    Weights are given with the graph's axes: (outputs, inputs of one group, *kernel).
    """

    kind: str
    result_shape: Shape
    options: dict[str, Any]

    @property
    def is_depthwise(self) -> bool:
        return self.kind == "DEPTHWISE_CONV_2D"

    def _weight_tensor(self, builder: TFLiteBuilder, weight: Array, scale: float) -> Tensor:
        in_file_order = weight.transpose(1, 2, 3, 0) if self.is_depthwise else np.moveaxis(weight, 1, -1)
        return builder.constant(in_file_order, np.int8, "weight", scale)

    def emit_quantized(
        self, builder: TFLiteBuilder, tensor: Tensor, weight: Array, bias: Array, *, scale: float, relu: bool
    ) -> Tensor:
        """Compute `(sum(weight * (stored input - zero point)) + bias) * scale` on the integer kernels.

        Each kernel rounds in its own way. The result saturates to the input's type.
        """
        assert tensor.scale is not None
        weight_tensor = self._weight_tensor(builder, weight, scale / tensor.scale)
        bias_type = np.int32 if tensor.dtype == "int8" else np.int64
        bias_tensor = builder.constant(bias, bias_type, "bias", scale)
        options: dict[str, Any] = self.options | {"fusedActivationFunction": "RELU" if relu else "NONE"}
        return builder.op(self.kind, tensor, weight_tensor, bias_tensor, shape=self.result_shape, **options)

    def emit_float(self, builder: TFLiteBuilder, tensor: Tensor, weight: Array, bias: Array) -> Tensor:
        """Compute the accumulators in float32. The file still stores the weights as int8."""
        weight_tensor = builder.convert(self._weight_tensor(builder, weight, scale=1.0), np.float32)
        bias_tensor = builder.constant(bias, np.float32, "bias")
        return builder.op(self.kind, tensor, weight_tensor, bias_tensor, shape=self.result_shape, **self.options)


# A form takes the input's tensor and its range. If the layer is out of its bounds, it adds nothing and returns None.
_Form = Callable[[TFLiteBuilder, WeightedOperator, ops.Weighted, Tensor, Value], Tensor | None]


def _fits_integer_kernels(op: ops.Weighted, operand: Value, allowed_dropped_bits: range) -> bool:
    """Whether the layer goes from 8 bits to 8 bits by an allowed shift, and cannot overflow a kernel's 32 bits."""
    rescale = op.rescale
    if rescale is None or rescale.bits != 8 or not operand.is_byte:
        return False
    if rescale.dropped_bits not in allowed_dropped_bits:
        return False
    largest_accumulator = 4 * (op.accumulator_bound() + 1)  # a form multiplies it by up to four
    left_shift = max(-rescale.dropped_bits, 0)  # which is how kernels apply a scale above 1
    return largest_accumulator << left_shift <= _INT32_MAX


def _absolute_if_asked(builder: TFLiteBuilder, tensor: Tensor, rescale: ops.Rescale) -> Tensor:
    return builder.op("ABS", tensor) if rescale.absolute else tensor


def _saturate_and_activate(builder: TFLiteBuilder, rounded: Tensor, rescale: ops.Rescale) -> Tensor:
    return _absolute_if_asked(builder, builder.clip(rounded, *rescale.limits), rescale)


def _int8_factors(
    builder: TFLiteBuilder, operator: WeightedOperator, weight: Array, tensor: Tensor, operand: Value, doubled: bool
) -> tuple[Array, Tensor] | None:
    """Weights and an input for the int8 kernels, whose sums of products are the layer's, or twice those if `doubled`.

    No weight of -128 may meet an input of -128, since Arm kernels without dot products add two products in 16 bits.
    Returns None if that cannot be arranged cheaply.
    """
    wanted_weight = weight.astype(np.int16) * (2 if doubled else 1)
    largest = int(np.abs(wanted_weight).max())
    if largest <= _LARGEST_INT8_WEIGHT:
        return wanted_weight, tensor

    if operand.low >= 0:  # so the input can be doubled instead: 0..254 is stored as -127..127
        if doubled:
            tensor = builder.op("QUANTIZE", tensor, scale=0.5, zero=-127)
        return weight, tensor

    # Feed in several copies of the input, and split each weight into that many shares.
    copies = math.ceil(largest / _LARGEST_INT8_WEIGHT)
    if operator.is_depthwise or (copies - 1) * weight.size > _MOST_COPIED_WEIGHTS:
        return None
    shares = [(wanted_weight + copy) // copies for copy in range(copies)]
    channel_axis = len(tensor.shape) - 1
    return np.concatenate(shares, axis=1), builder.concatenate([tensor] * copies, channel_axis)


def _on_int8(
    builder: TFLiteBuilder, operator: WeightedOperator, op: ops.Weighted, tensor: Tensor, operand: Value
) -> Tensor | None:
    """The fastest form. If the layer rounds, it computes `2 * accumulator + 1`, which is odd, while ties are even."""
    rescale = op.rescale
    if rescale is None or not _fits_integer_kernels(op, operand, _INT8_DROPPED_BITS):
        return None
    rounds = rescale.dropped_bits > 0
    factors = _int8_factors(builder, operator, op.weight, tensor, operand, doubled=rounds)
    if factors is None:
        return None
    weight, tensor = factors
    bias = op.offsets
    scale = 2.0**-rescale.dropped_bits
    if rounds:
        bias = 2 * bias + 1
        scale = scale / 2 * _NUDGE
    result = operator.emit_quantized(builder, tensor, weight, bias, scale=scale, relu=rescale.activation == "relu")
    return _absolute_if_asked(builder, result, rescale)


def _on_int16(
    builder: TFLiteBuilder, operator: WeightedOperator, op: ops.Weighted, tensor: Tensor, operand: Value
) -> Tensor | None:
    """16-bit activations have room for `4 * accumulator + 2`. That is still odd, and so no tie, when it is halved."""
    rescale = op.rescale
    if rescale is None or not _fits_integer_kernels(op, operand, _INT16_DROPPED_BITS):
        return None
    rounds = rescale.dropped_bits > 0
    factor = 4 if rounds else 1
    bias = 4 * op.offsets + 2 if rounds else op.offsets
    scale = 2.0**-rescale.dropped_bits / factor
    widened = builder.op("QUANTIZE", tensor, dtype=np.int16, scale=1 / factor)
    result = operator.emit_quantized(builder, widened, op.weight, bias, scale=scale, relu=rescale.activation == "relu")
    return _absolute_if_asked(builder, builder.convert(result, np.int8), rescale)


def _in_float32(
    builder: TFLiteBuilder, operator: WeightedOperator, op: ops.Weighted, tensor: Tensor, operand: Value
) -> Tensor | None:
    """Sums in float32 are exact up to 2**24. A wide layer needs this, as no integer kernel returns its accumulators."""
    if not op.fits_float32(operand.magnitude):
        return None
    rescale = op.rescale
    floats = builder.convert(tensor, np.float32)
    if rescale is None:
        return operator.emit_float(builder, floats, op.weight, op.offsets)
    sums = operator.emit_float(builder, floats, op.weight, op.offsets + rescale.half)
    scaled = builder.with_constant("MUL", sums, 2.0**-rescale.dropped_bits)
    return _saturate_and_activate(builder, builder.op("FLOOR", scaled), rescale)


def _sum_in_parts(
    builder: TFLiteBuilder, operator: WeightedOperator, op: ops.Weighted, floats: Tensor, operand: Value, dtype: str
) -> Tensor:
    """Sum each run of input channels in float32, where that is exact, and add those sums in the integer `dtype`."""
    channel_axis = len(floats.shape) - 1
    no_bias = np.zeros(len(op.weight))

    def sum_of(channels: slice) -> Tensor:
        part = floats
        if not operator.is_depthwise:  # where each output has one input channel, and so there is one run
            part = builder.slice(floats, channel_axis, range(channels.start, channels.stop))
        return builder.convert(operator.emit_float(builder, part, op.weight[:, channels], no_bias), dtype)

    first_run, *other_runs = rewrites.float32_parts(op, operand.magnitude)
    total = sum_of(first_run)
    for run in other_runs:
        total = builder.op("ADD", total, sum_of(run))
    return total


def _in_parts(
    builder: TFLiteBuilder, operator: WeightedOperator, op: ops.Weighted, tensor: Tensor, operand: Value
) -> Tensor | None:
    """The last resort, for accumulators that float32 cannot hold: they are summed and shifted as integers."""
    rescale = op.rescale
    half = rescale.half if rescale else 0
    needs_int64 = op.accumulator_bound(operand.magnitude) + half > _INT32_MAX
    saturates_within_int32 = rescale is not None and rescale.bits + rescale.dropped_bits <= 31
    if needs_int64 and not saturates_within_int32:
        return None

    floats = builder.convert(tensor, np.float32)
    sums = _sum_in_parts(builder, operator, op, floats, operand, "int64" if needs_int64 else "int32")
    result = builder.with_constant("ADD", sums, op.offsets + half)
    if rescale is None:
        return result
    if needs_int64:  # what is clipped here would saturate anyway
        result = builder.convert(builder.clip(result, -_INT32_MAX, _INT32_MAX), np.int32)
    if rescale.dropped_bits > 0:
        result = builder.with_constant("FLOOR_DIV", result, 1 << rescale.dropped_bits)
    result = builder.convert(result, np.float32)  # which is inexact only far beyond saturation
    if rescale.dropped_bits < 0:
        result = builder.with_constant("MUL", result, 1 << -rescale.dropped_bits)
    return _saturate_and_activate(builder, result, rescale)


_FORMS: tuple[_Form, ...] = (_on_int8, _on_int16, _in_float32, _in_parts)  # in order of preference


def emit_weighted(
    builder: TFLiteBuilder, operator: WeightedOperator, op: ops.Weighted, tensor: Tensor, operand: Value, result: Value
) -> Tensor:
    """Write `op` in the fastest form that is exact. `tensor` holds the value `operand`, laid out for the operator."""
    for form in _FORMS:
        emitted = form(builder, operator, op, tensor, operand)
        if emitted is not None:
            return builder.convert(emitted, held_as(result))
    raise UnsupportedError("its sums can overflow 32 bits. Use mode 'full'.")
