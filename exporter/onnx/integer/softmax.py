"""The fixed-point softmax and its logarithm, as ONNX nodes.

This shares no code with the interpreter, so that comparing the two checks both. Only the operation's tables are common.
A number "in Qn" has n integer bits of its 31.
"""

import math

import numpy as np

from bittrue.exporter.onnx.integer.int64 import Int64, Operand, multiply
from bittrue.graph import ops
from bittrue.graph.ops.value import INT32_RANGE

_POWERS_OF_TWO = 2 ** np.arange(62)
_FOURTH_ROOT_OF_TWO = 2**0.25


def _fixed(real: float, integer_bits: int = 0) -> int:
    return round(real * 2 ** (31 - integer_bits))


def _product(a: Int64, b: Operand) -> Int64:
    return (a * b).rounded_high_half()


def _saturated(x: Int64) -> Int64:
    return x.clamp(*INT32_RANGE)


def _headroom(x: Int64) -> Int64:
    """By how many bits x, which is at least 2**18, must be shifted left for its top bit to be bit 31."""
    headroom = x.if_less(2**19, 13, 12)
    for bit in range(20, 31):
        headroom = x.if_less(2**bit, headroom, 31 - bit)
    return headroom


def _reciprocal_of_one_plus(x: Int64) -> Int64:
    """From Q0 to Q0. Newton's method finds the reciprocal of `(1 + x) / 2` in Q2, and that is halved."""
    half_sum = (x + 2**31).divide_toward_zero(2)
    estimate = _product(half_sum, _fixed(-32 / 17, 2)) + _fixed(48 / 17, 2)
    for _ in range(3):
        shortfall = -_product(half_sum, estimate) + _fixed(1, 2)
        estimate = estimate + _saturated(_product(estimate, shortfall) * 4)
    return _saturated(estimate * 2)


def _logarithm(total: Int64) -> Int64:
    """From Q12 to Q5: `log(2**power * rest)`, where the power is an odd number of quarters."""
    root_of_half = _fixed(math.sqrt(0.5))
    headroom = _headroom(total)
    scaled_headroom = _headroom(_product(total, root_of_half)) - 1
    normalized = _saturated(total * (headroom - 1).look_up(_POWERS_OF_TWO))
    upper_rest = _saturated(_product(normalized, root_of_half) * 2)
    lower_rest = _saturated(total * scaled_headroom.look_up(_POWERS_OF_TWO))
    rest = upper_rest.at_most(lower_rest)
    upper_power = -headroom * _fixed(1, 6) + _fixed(12.25, 6)
    lower_power = -scaled_headroom * _fixed(1, 6) + _fixed(11.75, 6)
    power = upper_power.at_least(lower_power)

    pivot = _fixed(1 / _FOURTH_ROOT_OF_TWO)
    mean = (rest + (pivot + 1)).divide_toward_zero(2)
    offset = (rest - pivot) * 2
    offset_squared = _product(offset, offset)
    offset_cubed = _product(offset, offset_squared)
    numerator = _product(offset, rest) + _product(offset_cubed, _fixed(11 / 240 * _FOURTH_ROOT_OF_TWO))
    polynomial = offset + _product(offset_squared, _fixed(_FOURTH_ROOT_OF_TWO / 20))
    polynomial = polynomial + _fixed(2 / _FOURTH_ROOT_OF_TWO - _FOURTH_ROOT_OF_TWO)
    denominator = _product(mean, polynomial) + _product(offset, _fixed(_FOURTH_ROOT_OF_TWO / 4))
    log_of_rest = _product(numerator.divide_to_nearest(64), _reciprocal_of_one_plus(denominator))
    return _saturated((_product(power, _fixed(math.log(2))) + log_of_rest) * 2)


def softmax(op: ops.Softmax, distance: Int64) -> Int64:
    """The results ahead of saturation, from each value's distance below the largest of its row."""
    reach = len(op.exponents)

    def by_distance(table: np.ndarray) -> Int64:
        return distance.look_up(np.pad(table, (0, 256 - reach)))

    total = by_distance((op.exponentials + 2**11) // 2**12).sum([-1])  # in Q12

    if op.inverse is None:
        headroom = _headroom(total)
        reciprocal = _reciprocal_of_one_plus(total * headroom.look_up(_POWERS_OF_TWO) - 2**31)
        share = _product(reciprocal, by_distance(op.exponentials))
        half_step = (-headroom + (42 - op.bits)).look_up(_POWERS_OF_TWO)
        return (share + half_step).divide_toward_zero(half_step * 2) - 2 ** (op.bits - 1)

    logarithm = _logarithm(total)
    first_to_underflow = -multiply(logarithm - 2**31, INT32_RANGE, op.inverse)
    results = (by_distance(op.exponents) - logarithm).divide_to_nearest(2**22) + 127
    return distance.if_less(first_to_underflow.at_most(reach), results, -128)
