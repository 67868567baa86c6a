"""tflite-micro's functions of one byte, as tables of what their kernels give for each of the 256 inputs.

Every back end looks values up in these tables, so no back end checks them. The stored answers of tflite-micro do.
"""

from collections.abc import Callable

import numpy as np

from bittrue.files import InputError
from bittrue.files.values import HIGHEST, LOWEST, Array
from bittrue.graph import fixed_point
from bittrue.graph.fixed_point import INT32_MAX, rounding_shift_right, saturating_shift_left
from bittrue.graph.ops import Multiplier, Softmax, Table, Value
from bittrue.targets.tflite_micro.arithmetic import Arithmetic, quantize_limit, round_half_away

# Gives the stored results, ahead of saturation, for the inputs' distances from their zero point.
Kernel = Callable[[Array, Value, Value, Arithmetic], Array]

_FIXED_POINT_KERNELS = Arithmetic()  # the sigmoids and softmaxes are the same in every build
_INT16_RANGE = (-(2**15), 2**15 - 1)


def tabulate(kernel: Kernel, x: Value, y: Value, arithmetic: Arithmetic) -> Table:
    first = int(np.iinfo(x.dtype).min)
    steps = np.arange(first, first + 256) - x.zero_point
    values = kernel(steps, x, y, arithmetic)
    if y.dtype != "float32":
        values = values.clip(y.low, y.high)
    return Table(values.astype(y.dtype), first)


def _multiply(steps: Array, multiplier: Multiplier) -> Array:
    multiplier.bounds((int(steps.min()), int(steps.max())))  # which refuses an overflow that the kernel leaves open
    return fixed_point.multiply(steps, multiplier)


def dequantize(steps: Array, x: Value, y: Value, arithmetic: Arithmetic) -> Array:
    return steps * np.float64(x.scale)


def requantize(steps: Array, x: Value, y: Value, arithmetic: Arithmetic) -> Array:
    return _multiply(steps, arithmetic.for_ratio(x, y)) + y.zero_point


def relu(steps: Array, x: Value, y: Value, arithmetic: Arithmetic) -> Array:
    return np.maximum(requantize(steps, x, y, arithmetic), y.zero_point)


def relu6(steps: Array, x: Value, y: Value, arithmetic: Arithmetic) -> Array:
    """The kernel ignores the output's scale."""
    return np.clip(steps + x.zero_point, x.zero_point, quantize_limit(6, x))


def leaky_relu(slope: float, steps: Array, x: Value, y: Value, arithmetic: Arithmetic) -> Array:
    factor = arithmetic.scale(x) * arithmetic.precision(slope) / arithmetic.scale(y)
    below_zero = _multiply(steps, arithmetic.multiplier(abs(factor)))
    if slope < 0:
        below_zero = -below_zero
    return np.where(steps >= 0, requantize(steps, x, y, arithmetic), below_zero + y.zero_point)


def elu(steps: Array, x: Value, y: Value, arithmetic: Arithmetic, error: float = 0) -> Array:
    """In float32. The exponential is taken in float64 and rounded, so that it is the same on every CPU.

    `error` is the relative error of another exponential, ahead of that rounding.
    """
    real = np.float32(x.scale) * steps.astype(np.float32)
    exponentials = np.exp(np.minimum(real, 0).astype(np.float64)) * (1 + error)
    below_zero = exponentials.astype(np.float32) - np.float32(1)
    scaled = np.where(real < 0, below_zero, real) * (np.float32(1) / np.float32(y.scale))
    return round_half_away(scaled) + y.zero_point


def zeros(steps: Array, x: Value, y: Value, arithmetic: Arithmetic) -> Array:
    """The kernel writes a stored 0, whatever the zero point is."""
    return np.zeros_like(steps)


def _input_radius(integer_bits: int, multiplier: Multiplier) -> int:
    """The most steps whose product with the multiplier fits a fixed-point number with so many integer bits."""
    (shift,) = multiplier.shifts
    if shift < 0:
        raise InputError("its input's scale is too small for the kernel's fixed point.")
    return ((2**integer_bits - 1) << (31 - integer_bits)) >> shift


def _in_q4(steps: Array, x: Value) -> tuple[Array, int]:
    """The real inputs of a sigmoid in Q4, and the number of steps from which on the kernel saturates instead."""
    multiplier = _FIXED_POINT_KERNELS.multiplier(np.float64(x.scale) * 2**27)
    radius = _input_radius(4, multiplier)
    return fixed_point.multiply(steps.clip(-radius, radius), multiplier), radius


def _saturate_beyond(radius: int, steps: Array, results: Array) -> Array:
    return np.select([steps <= -radius, steps >= radius], [LOWEST, HIGHEST], results)


def logistic(steps: Array, x: Value, y: Value, arithmetic: Arithmetic) -> Array:
    """`1 / (1 + exp(-|x|))`, mirrored for a negative x. The output's steps are 1/256, whatever the file says."""
    inputs, radius = _in_q4(steps, x)
    if_positive = fixed_point.one_over_one_plus(fixed_point.exponential(-np.abs(inputs), 4))
    in_q0 = np.select([inputs > 0, inputs < 0], [if_positive, INT32_MAX - if_positive], 2**30)
    return _saturate_beyond(radius, steps, rounding_shift_right(in_q0, 23) + LOWEST)


def tanh(steps: Array, x: Value, y: Value, arithmetic: Arithmetic) -> Array:
    """`2 / (1 + exp(-2|x|)) - 1`, with the sign of x. Reading a number of Q4 as Q5 doubles it."""
    inputs, radius = _in_q4(steps, x)
    in_q2 = fixed_point.two_over_one_plus(fixed_point.exponential(-np.abs(inputs), 5)) - 2**29
    in_q0 = np.sign(inputs) * saturating_shift_left(in_q2, 2)
    return _saturate_beyond(radius, steps, rounding_shift_right(in_q0, 24))


def _narrowed_to_int16(multiplier: Multiplier) -> tuple[int, int]:
    """Its fraction in 15 bits, and its shift."""
    (fraction,), (shift,) = multiplier.fractions, multiplier.shifts
    return min((fraction + 2**15) >> 16, _INT16_RANGE[1]), shift


def _rounding_shift_in_int16(values: Array, bits: int) -> Array:
    """The kernel's remainder mask is an int16 too. From 16 bits on it is all ones, and the result is 1 or -1."""
    if bits < 16:
        return rounding_shift_right(values, bits)
    return np.where(values >= 0, 1, -1)


def hard_swish(steps: Array, x: Value, y: Value, arithmetic: Arithmetic) -> Array:
    """x times a gate, `clamp(x / 3, -1, 1)` mapped to 0..1. The kernel works in 16 bits throughout."""
    fine_steps = steps << 7
    fine_scale = arithmetic.scale(x) / arithmetic.precision(128)
    output_fraction, output_shift = _narrowed_to_int16(arithmetic.multiplier(fine_scale / arithmetic.scale(y)))
    gate_fraction, gate_shift = _narrowed_to_int16(arithmetic.multiplier(fine_scale / arithmetic.precision(3 / 32768)))
    if output_shift > 0:
        raise InputError("its output's scale is too small for the kernel's fixed point.")

    # A left shift is made in two parts, so that only its last bit decides about saturation.
    gate = np.clip(fine_steps << max(gate_shift - 1, 0), *_INT16_RANGE)
    gate = (gate * gate_fraction + 2**14) >> 15
    gate = np.clip(gate << 1, *_INT16_RANGE) if gate_shift > 0 else _rounding_shift_in_int16(gate, -gate_shift)
    gate = (gate + 2**15) >> 1

    ahead_of_shift = (fine_steps * output_fraction + 2**14) >> 15
    product = gate * ahead_of_shift
    truncated = np.sign(product) * (np.abs(product) >> 15)
    return _rounding_shift_in_int16(truncated, -output_shift) + y.zero_point


def softmax(x: Value, y: Value, beta: float, is_log: bool) -> Softmax:
    wanted = (1 / 16, HIGHEST) if is_log else (1 / 256, LOWEST)
    if (y.scale, y.zero_point) != wanted:
        raise InputError(f"its output must have the scale and zero point {wanted}.")
    return softmax_in_bits(8, x, beta, is_log)


def softmax_in_bits(bits: int, x: Value, beta: float, is_log: bool = False) -> Softmax:
    """From int8 to a result of so many bits."""
    to_q5 = _FIXED_POINT_KERNELS.multiplier(np.minimum(np.float64(beta) * np.float64(x.scale) * 2**26, INT32_MAX))
    (fraction,), (shift,) = to_q5.fractions, to_q5.shifts
    if fraction <= 0:
        raise InputError(f"its beta is {beta:g}, and must be positive.")
    distances = np.arange(min(_input_radius(5, to_q5) + 1, 256))
    exponents = fixed_point.multiply(-distances, to_q5)
    inverse = _FIXED_POINT_KERNELS.multiplier(2.0 ** (31 - shift) / fraction) if is_log else None
    return Softmax(exponents, fixed_point.exponential(exponents, 5), inverse, bits)
