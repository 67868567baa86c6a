"""What ONNX Runtime computes where it departs from the device: on other CPUs, on signed bytes, and in float.

Operands and results are the graph's int8. `signed` says that the kernel has int8 too, where the device's has uint8.
Every product and quotient is of float32 numbers, in the kernel's own order.
"""

import math

import numpy as np

from bittrue.files.values import HIGHEST, LOWEST, Array
from bittrue.graph.floating_point import fused_multiply_add
from bittrue.graph.ops import UNSIGNED_OFFSET, FloatAverage, Range
from bittrue.targets.onnx_runtime.arithmetic import Quantization

_INT16 = np.iinfo(np.int16)
_FLOAT32_ROUNDING = 2.0**-24  # the largest relative error of one step


def _stored(values: Array | int, signed: bool) -> Array:
    return np.asarray(np.add(values, 0 if signed else UNSIGNED_OFFSET), np.float32)


def _to_int8(stored: Array, signed: bool) -> Array:
    return np.clip(np.rint(stored) - (0 if signed else UNSIGNED_OFFSET), LOWEST, HIGHEST)


def add_on_x86(
    a: Array, b: Array, first: Quantization, second: Quantization, result: Quantization, signed: bool
) -> Array:
    first_factor = first.scale / result.scale
    second_factor = second.scale / result.scale
    second_zero = second_factor * _stored(second.zero_point, signed)
    zeros = fused_multiply_add(first_factor, _stored(first.zero_point, signed), second_zero)
    inner = fused_multiply_add(_stored(b, signed), second_factor, _stored(result.zero_point, signed) - zeros)
    return _to_int8(fused_multiply_add(_stored(a, signed), first_factor, inner), signed)


def add_on_arm(a: Array, b: Array, first: Quantization, second: Quantization, result: Quantization) -> Array | None:
    """In fixed point, alike for both types. None for ratios so extreme that the kernel takes another path."""
    factors = (float(first.scale / result.scale), float(second.scale / result.scale))
    if min(factors) < 2.0**-14 or max(factors) >= 2.0**8:
        return None
    shift = 21 - math.floor(math.log2(max(factors)))
    if not 13 <= shift <= 31:
        return None
    first_multiplier, second_multiplier = (round(factor * 2**shift) for factor in factors)
    total = (a - first.zero_point) * first_multiplier + (b - second.zero_point) * second_multiplier
    steps = np.sign(total) * ((np.abs(total) + 2 ** (shift - 1)) >> shift)  # ties go away from zero
    return np.clip(steps + result.zero_point, LOWEST, HIGHEST)


def multiply(
    a: Array, b: Array, first: Quantization, second: Quantization, result: Quantization, signed: bool, on_arm: bool
) -> Array:
    product = ((a - first.zero_point) * (b - second.zero_point)).astype(np.float32)
    factor = first.scale * second.scale / result.scale
    zero = _stored(result.zero_point, signed)
    return _to_int8(fused_multiply_add(product, factor, zero) if on_arm else product * factor + zero, signed)


def in_float(
    combine: np.ufunc, a: Array, b: Array, first: Quantization, second: Quantization, result: Quantization
) -> Array:
    """An Add or a Mul that is left between its DequantizeLinear and QuantizeLinear nodes."""
    first_reals = (a - first.zero_point).astype(np.float32) * first.scale
    second_reals = (b - second.zero_point).astype(np.float32) * second.scale
    steps = np.rint(combine(first_reals, second_reals) / result.scale)
    return np.clip(steps + result.zero_point, LOWEST, HIGHEST)


def hard_sigmoid_on_arm(x: Array, alpha: float, beta: float) -> Array:
    return np.clip(fused_multiply_add(x, np.float32(alpha), np.float32(beta)), 0, 1)


def average_can_tie(op: FloatAverage, counts: Array) -> bool:
    """Whether an average can lie so near a tie that it matters whether its zero point is signed.

    The kernel adds the zero point ahead of rounding. The margin bounds the error of its sum and its three other steps.
    """
    ratio = op.input_scale / op.output_scale
    area = math.prod(op.window)
    margin = 256 * _FLOAT32_ROUNDING * ((area + 3) * ratio + 2)
    for count in np.unique(counts).tolist():
        averages = np.arange(255 * count + 1) * (ratio / count)
        if (np.abs(averages[averages < 256] % 1 - 0.5) <= margin).any():
            return True
    return False


def count_saturating_pairs(weight_rows: Array, operand: Range) -> int:
    """On x86 without VNNI, products of uint8 operands and int8 weights are added in pairs, which saturate to int16.

    Each row has one output's stored weights, in the kernel's order. `operand` is the range of the stored uint8.
    """
    rows = weight_rows.astype(np.int32)
    pairs = rows[:, : rows.shape[1] // 2 * 2].reshape(len(rows), -1, 2)  # a last product that is alone always fits
    low, high = operand
    most = np.maximum(pairs * low, pairs * high).sum(2)
    least = np.minimum(pairs * low, pairs * high).sum(2)
    return int(np.count_nonzero((most > _INT16.max) | (least < _INT16.min)))
