"""Sums of products with the chip's rounding. Each form is chosen by a bound that holds for every input.

LiteRT's kernels scale an accumulator in three ways: by a 31-bit fraction and then a shift, rounding after each
(reference, gemmlowp, Micro); by both at once, rounding half up (ruy); or in float32, rounding half to even (XNNPACK).
They agree with the chip, and with each other, only if no accumulator lies on a tie or next to one.
"""

import functools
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

# 2 * acc + 1 is odd, and ties are even. A power of two would make the fraction 1/2, whose rounding moves odd numbers
# onto ties; one float32 step less makes it 1 - 2**-24, which leaves numbers below 2**23 as they are. float32 errs by
# less than 1 below 2**23 too. Whatever does not saturate is below 129 * 2**(dropped bits + 1).
_NUDGE = 1 - 2.0**-24
INT8_DROPPED_BITS = range(-7, 15)  # XNNPACK takes scales below 256
INT16_DROPPED_BITS = range(-6, 23)  # the 16-bit kernels take scales below 128
MOST_COPIED_WEIGHTS = 2**14  # bytes that a layer may grow by, to stay on the int8 kernels


@dataclass(frozen=True)
class Kernel:
    """An operator with weights, set up for one layer."""

    kind: str
    shape: Shape  # of its result
    options: dict[str, Any]

    @property
    def is_depthwise(self) -> bool:
        return self.kind == "DEPTHWISE_CONV_2D"

    def weights(self, builder: TFLiteBuilder, weight: Array, scale: float) -> Tensor:
        """`weight` has the graph's axes: outputs, inputs of one group, kernel."""
        laid_out = weight.transpose(1, 2, 3, 0) if self.is_depthwise else np.moveaxis(weight, 1, -1)
        return builder.constant(laid_out, np.int8, "weight", scale)

    def quantized(
        self, builder: TFLiteBuilder, x: Tensor, weight: Array, bias: Array, scale: float, relu: bool
    ) -> Tensor:
        """`(sums of the stored numbers + bias) * scale`, rounded as the kernel likes, saturated to the type of `x`."""
        assert x.scale is not None
        weights = self.weights(builder, weight, scale / x.scale)
        biases = builder.constant(bias, np.int32 if x.dtype == "int8" else np.int64, "bias", scale)
        options = {**self.options, "fusedActivationFunction": "RELU" if relu else "NONE"}
        return builder.op(self.kind, x, weights, biases, shape=self.shape, **options)

    def in_float(self, builder: TFLiteBuilder, x: Tensor, weight: Array, bias: Array) -> Tensor:
        weights = builder.convert(self.weights(builder, weight, 1.0), np.float32)
        biases = builder.constant(bias, np.float32, "bias")
        return builder.op(self.kind, x, weights, biases, shape=self.shape, **self.options)


# Each form gives None where its bound does not hold.
Form = Callable[[TFLiteBuilder, Kernel, ops.Weighted, Tensor, Value], Tensor | None]


def _step_within(op: ops.Weighted, operand: Value, dropped_bits: range) -> ops.Rescale | None:
    step = op.rescale
    if step is None or step.bits != 8 or not operand.is_byte or step.dropped_bits not in dropped_bits:
        return None
    # Accumulators are up to four times the chip's, and a scale above 1 is applied as a left shift in 32 bits.
    return step if (op.accumulator_bound() + 1) << (2 + max(-step.dropped_bits, 0)) < 2**31 else None


def _on_int8(builder: TFLiteBuilder, kernel: Kernel, op: ops.Weighted, x: Tensor, operand: Value) -> Tensor | None:
    """The fastest form. Where there is rounding, it computes `2 * acc + 1`, by doubling either factor.

    No weight of -128 may meet an input of -128: Arm kernels without dot products add pairs of products in 16 bits.
    """
    if (step := _step_within(op, operand, INT8_DROPPED_BITS)) is None:
        return None
    rounds = step.dropped_bits > 0
    scaled = op.weight.astype(np.int16) * (2 if rounds else 1)
    copies = max(1, -(-int(np.abs(scaled).max()) // 127))
    weight: Array
    if copies == 1:
        weight = scaled
    elif operand.low >= 0:
        weight, x = op.weight, builder.op("QUANTIZE", x, scale=0.5, zero=-127) if rounds else x
    elif not kernel.is_depthwise and (copies - 1) * scaled.size <= MOST_COPIED_WEIGHTS:
        # Each input comes in several times, and its weight is shared out among them.
        weight = np.concatenate([(scaled + share) // copies for share in range(copies)], 1)
        x = builder.concatenate([x] * copies, len(x.shape) - 1)
    else:
        return None
    scale = 2.0**-step.dropped_bits
    bias, scale = (2 * op.offsets + 1, scale / 2 * _NUDGE) if rounds else (op.offsets, scale)
    y = kernel.quantized(builder, x, weight, bias, scale, step.activation == "relu")
    return builder.op("ABS", y) if step.activation == "abs" else y


def _on_int16(builder: TFLiteBuilder, kernel: Kernel, op: ops.Weighted, x: Tensor, operand: Value) -> Tensor | None:
    """With 16-bit activations there is room for `4 * acc + 2`, which a fraction of 1/2 keeps off every tie."""
    if (step := _step_within(op, operand, INT16_DROPPED_BITS)) is None:
        return None
    factor, bias = (4, 4 * op.offsets + 2) if step.dropped_bits > 0 else (1, op.offsets)
    x = builder.op("QUANTIZE", x, dtype=np.int16, scale=1 / factor)
    y = kernel.quantized(builder, x, op.weight, bias, 2.0**-step.dropped_bits / factor, step.activation == "relu")
    y = builder.convert(y, np.int8)
    return builder.op("ABS", y) if step.activation == "abs" else y


def _activated(builder: TFLiteBuilder, rounded: Tensor, step: ops.Rescale) -> Tensor:
    y = builder.clip(rounded, *step.limits)
    return builder.op("ABS", y) if step.activation == "abs" else y


def _in_float(builder: TFLiteBuilder, kernel: Kernel, op: ops.Weighted, x: Tensor, operand: Value) -> Tensor | None:
    """No integer kernel gives out its accumulator, as a wide layer does. float32 sums are exact up to 2**24."""
    if not op.fits_float32(operand.magnitude):
        return None
    step = op.rescale
    sums = kernel.in_float(builder, builder.convert(x, np.float32), op.weight, op.offsets + (step.half if step else 0))
    if step is None:
        return sums
    return _activated(builder, builder.op("FLOOR", builder.with_constant("MUL", sums, 2.0**-step.dropped_bits)), step)


def _in_parts(builder: TFLiteBuilder, kernel: Kernel, op: ops.Weighted, x: Tensor, operand: Value) -> Tensor | None:
    """The last resort: runs of channels are summed in float32, and those sums as integers."""
    step, x = op.rescale, builder.convert(x, np.float32)
    half = step.half if step else 0
    dtype = np.int32 if op.accumulator_bound(operand.magnitude) + half < 2**31 else np.int64
    if dtype == np.int64 and (step is None or step.bits + step.dropped_bits > 31):
        return None

    def partial_sums(run: slice) -> Tensor:
        part = x if kernel.is_depthwise else builder.slice(x, len(x.shape) - 1, range(run.start, run.stop))
        return builder.convert(kernel.in_float(builder, part, op.weight[:, run], np.zeros(len(op.weight))), dtype)

    parts = map(partial_sums, rewrites.float32_parts(op, operand.magnitude))
    y = builder.with_constant("ADD", functools.reduce(functools.partial(builder.op, "ADD"), parts), op.offsets + half)
    if step is None:
        return y
    if dtype == np.int64:  # what is clipped here would saturate anyway
        y = builder.convert(builder.clip(y, 1 - 2**31, 2**31 - 1), np.int32)
    if step.dropped_bits > 0:
        y = builder.with_constant("FLOOR_DIV", y, 1 << step.dropped_bits)
    y = builder.convert(y, np.float32)  # inexact only far beyond saturation
    if step.dropped_bits < 0:
        y = builder.with_constant("MUL", y, 1 << -step.dropped_bits)
    return _activated(builder, y, step)


_FORMS: tuple[Form, ...] = (_on_int8, _on_int16, _in_float, _in_parts)  # in order of preference


def weighted(
    builder: TFLiteBuilder, kernel: Kernel, op: ops.Weighted, x: Tensor, operand: Value, result: Value
) -> Tensor:
    for form in _FORMS:
        if (y := form(builder, kernel, op, x, operand)) is not None:
            return builder.convert(y, held_as(result))
    raise UnsupportedError("its sums can overflow 32 bits. Use mode 'full'.")
