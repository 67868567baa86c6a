"""The operation for each of ONNX Runtime's integer kernels, with its constants formed as that kernel forms them.

Every product and quotient here is of float32 numbers, and the order of the steps is the kernel's own.
"""

import math
from typing import NamedTuple

import numpy as np

from bittrue.files import InputError
from bittrue.files.values import HIGHEST, LOWEST, Array
from bittrue.graph import ops
from bittrue.graph.floating_point import fused_multiply_add
from bittrue.graph.ops import INT8_RANGE, UNSIGNED_OFFSET

_LARGEST_FACTOR = 2.0**22  # up to which 255 times a factor converts to int32 alike on every CPU


class Quantization(NamedTuple):
    """Of an activation, which the graph always holds as int8."""

    scale: np.float32
    zero_point: int

    @property
    def unsigned_zero(self) -> np.float32:
        return np.float32(self.zero_point + UNSIGNED_OFFSET)


def _require_usable(factors: Array) -> None:
    if not (np.isfinite(factors) & (np.abs(factors) < _LARGEST_FACTOR)).all():
        raise InputError("its result's scale is millions of times finer than its operands'. Quantize the model again.")


def _to_result(factors: Array | np.float32, result: Quantization, offset: int = 0) -> ops.Rescale:
    _require_usable(np.asarray(factors))
    return ops.Rescale(ops.Multiplier.in_float32(factors, offset), output_zero=result.zero_point, clamp=INT8_RANGE)


def takes_bias(bias_scales: Array, accumulator_scales: Array) -> bool:
    """Whether the runtime adds a bias's integers as they are. It does so even if their scale is slightly off."""
    return bool((np.abs(bias_scales - accumulator_scales) <= 1e-6 + 1e-2 * accumulator_scales).all())


def overlap(first: Quantization, second: Quantization) -> Quantization:
    """What the optimizer makes of two quantizations in a row: one for the range that both hold."""
    if first == second:
        return first
    low = max(np.float32(LOWEST - x.zero_point) * x.scale for x in (first, second))
    high = min(np.float32(HIGHEST - x.zero_point) * x.scale for x in (first, second))
    if low == high:
        raise InputError("it is quantized twice in a row, to ranges that have only zero in common.")
    scale = (high - low) / np.float32(255)
    return Quantization(scale, math.floor(float(-low / scale) + 0.5) + LOWEST)


def after_products(first_scale: np.float32, second_scales: Array, result: Quantization) -> ops.Rescale:
    """For a convolution or a matrix product. `second_scales` has one number, or one for each output channel."""
    return _to_result(first_scale * second_scales / result.scale, result)


def after_sum(x: Quantization, result: Quantization, count: int) -> ops.Rescale:
    """For a global average of so many values."""
    return _to_result(x.scale / (result.scale * np.float32(count)), result)


def after_product(first: Quantization, second: Quantization, result: Quantization) -> ops.Rescale:
    """For an element-wise product. Its kernel adds the zero point before it rounds."""
    return _to_result(first.scale * second.scale / result.scale, result, offset=int(result.unsigned_zero))


def add(first: Quantization, second: Quantization, result: Quantization) -> ops.FloatSum:
    first_factor = first.scale / result.scale
    second_factor = second.scale / result.scale
    _require_usable(np.array([first_factor, second_factor]))
    zeros = fused_multiply_add(first_factor, first.unsigned_zero, second_factor * second.unsigned_zero)
    return ops.FloatSum((float(first_factor), float(second_factor)), float(result.unsigned_zero - zeros))


def softmax(x: Quantization, result: Quantization, classes: int) -> ops.FloatSoftmax:
    """The exponentials are as large as they can be without an overflow of their sum.

    The kernel floors the reciprocal of the result's scale, so it takes a scale of 1/255 for one of 1/254.
    """
    scale = float(x.scale)
    largest_logarithm = np.float32(math.log(np.finfo(np.float32).max / np.float32(classes)))
    top = (float(largest_logarithm) - 5) / scale
    exponentials = np.array([math.exp((top - distance) * scale) for distance in range(256)], np.float32)
    factor = np.floor(np.float32(1) / result.scale)
    _require_usable(np.asarray(factor))
    return ops.FloatSoftmax(exponentials, float(factor), result.zero_point)
