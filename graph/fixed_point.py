"""The interpreter's fixed-point arithmetic, on int64 arrays that hold int32 numbers.

A number "in Qn" has a sign, n integer bits and 31 - n fraction bits. The functions give the same bits as gemmlowp's,
on which tflite-micro builds.
"""

import math
from typing import Any

import numpy as np

from bittrue.files.values import Array
from bittrue.graph.ops import Multiplier, Rounding

INT32_MAX = 2**31 - 1  # which also stands for 1 in Q0
Integers = Any  # an int, or an array of int64


def _in_q0(real: float) -> int:
    return round(real * 2**31)


def wrap_to_int32(x: Integers) -> Integers:
    return (x + 2**31) % 2**32 - 2**31


def rounding_high_multiply(a: Integers, b: Integers) -> Integers:
    """`a * b / 2**31`, with halves rounded up. For Qm times Qn, the product is in Q(m + n)."""
    return (a * b + 2**30) >> 31


def rounding_shift_right(x: Integers, bits: Integers) -> Integers:
    """`x / 2**bits`, with halves rounded away from zero."""
    return (2 * x + (1 << bits) - (x < 0)) >> (bits + 1)


def saturating_shift_left(x: Integers, bits: Integers) -> Integers:
    return np.clip(x << bits, -INT32_MAX - 1, INT32_MAX)


def multiply(x: Array, multiplier: Multiplier, channel_shape: tuple[int, ...] = ()) -> Array:
    """`x` times the multiplier, in its rounding. `channel_shape` makes one for each channel broadcast against `x`."""
    exponent = multiplier.exponent
    if exponent is not None:  # as a shift, this holds for accumulators past 32 bits too
        return x << exponent if exponent >= 0 else (x + (1 << (-exponent - 1))) >> -exponent
    fraction = np.array(multiplier.fractions, np.int64).reshape(channel_shape)
    shift = np.array(multiplier.shifts, np.int64).reshape(channel_shape)
    if multiplier.rounding == Rounding.ONCE:
        return (x * fraction + (1 << (30 - shift))) >> (31 - shift)
    if multiplier.rounding == Rounding.ONCE_IN_64_BITS:
        return wrap_to_int32((x * (fraction >> 16) + (1 << (14 - shift))) >> (15 - shift))
    operand = wrap_to_int32(x << np.maximum(shift, 0))
    return rounding_shift_right(rounding_high_multiply(operand, fraction), np.maximum(-shift, 0))


def _exponential_near_zero(x: Array) -> Array:
    """`exp(x)` in Q0, for x in Q0 from -1/4 up to 0, by four terms of the Taylor series around -1/8."""
    offset = x + 2**28
    square = rounding_high_multiply(offset, offset)
    cube = rounding_high_multiply(square, offset)
    quarter_of_fourth_power = rounding_shift_right(rounding_high_multiply(square, square), 2)
    third_and_fourth_terms = rounding_high_multiply(quarter_of_fourth_power + cube, _in_q0(1 / 3))
    higher_terms = rounding_shift_right(third_and_fourth_terms + square, 1)
    at_centre = _in_q0(math.exp(-1 / 8))
    return at_centre + rounding_high_multiply(at_centre, offset + higher_terms)


def exponential(x: Array, integer_bits: int) -> Array:
    """`exp(x)` in Q0, for x of at most 0 with so many integer bits.

    x is split into a whole number of quarters and a rest from -1/4 up to 0. Each bit of the number of quarters then
    multiplies the exponential of the rest by a constant.
    """
    quarter = 1 << (29 - integer_bits)
    rest = x % quarter - quarter
    quarters = (rest - x) // quarter
    result = _exponential_near_zero(rest << integer_bits)
    for bit in range(integer_bits + 2):
        factor = _in_q0(math.exp(-(2**bit) / 4))
        result = np.where((quarters >> bit) & 1, rounding_high_multiply(result, factor), result)
    return np.where(x == 0, INT32_MAX, result)


def two_over_one_plus(x: Array) -> Array:
    """`2 / (1 + x)` in Q2, for x in Q0 from 0 to 1, by three steps of Newton's method."""
    denominator = (x + INT32_MAX + 1) >> 1  # (1 + x) / 2, in Q0
    estimate = _in_q0(12 / 17) + rounding_high_multiply(denominator, _in_q0(-8 / 17))  # 48/17 - 32/17 * denominator
    for _ in range(3):
        error = 2**29 - rounding_high_multiply(denominator, estimate)
        estimate = estimate + saturating_shift_left(rounding_high_multiply(estimate, error), 2)
    return estimate


def one_over_one_plus(x: Array) -> Array:
    """`1 / (1 + x)` in Q0, for x in Q0 from 0 to 1."""
    return saturating_shift_left(two_over_one_plus(x), 1)


def leading_zeros(x: Array) -> Array:
    """Of a positive int32."""
    _, bit_length = np.frexp(x.astype(np.float64))
    return 32 - bit_length.astype(np.int64)


def logarithm(x: Array) -> Array:
    """The natural logarithm in Q5, of x in Q12 that is at least 1.

    x is split into an odd power of the fourth root of 2, and a rest. The power gives a multiple of log(2), and the
    logarithm of the rest is a rational function.
    """
    square_root_of_half = _in_q0(0.5**0.5)
    fourth_root = 2**0.25

    # Two ways to split x, of which the one with the smaller rest is taken.
    first_zeros = leading_zeros(x)
    first_rest = rounding_high_multiply(saturating_shift_left(x, first_zeros - 1), square_root_of_half)
    second_zeros = leading_zeros(rounding_high_multiply(x, square_root_of_half)) - 1
    second_rest = saturating_shift_left(x, second_zeros)
    rest = np.minimum(saturating_shift_left(first_rest, 1), second_rest)
    power = np.maximum(((12 - first_zeros) << 25) + 2**23, ((12 - second_zeros) << 25) - 2**23)  # of 2, in Q6

    centre = _in_q0(1 / fourth_root)
    midpoint = (rest + centre + 1) >> 1
    distance = 2 * (rest - centre)
    square = rounding_high_multiply(distance, distance)
    cube = rounding_high_multiply(distance, square)
    numerator = rounding_high_multiply(distance, rest) + rounding_high_multiply(cube, _in_q0(11 / 240 * fourth_root))
    factor = _in_q0(2 / fourth_root - fourth_root) + distance + rounding_high_multiply(_in_q0(fourth_root / 20), square)
    denominator_less_one = rounding_high_multiply(midpoint, factor)
    denominator_less_one = denominator_less_one + rounding_high_multiply(_in_q0(fourth_root / 4), distance)

    of_rest = rounding_high_multiply(rounding_shift_right(numerator, 6), one_over_one_plus(denominator_less_one))
    of_power = rounding_high_multiply(power, _in_q0(math.log(2)))
    return saturating_shift_left(of_power + of_rest, 1)
