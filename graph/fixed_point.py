"""Fixed-point arithmetic as tflite-micro has it, on int64 arrays. A number of "Qn" has n integer bits of its 31.

The softmax functions use only NumPy's operators and ufuncs, so that the ONNX exporter can trace them.
"""

import math
from typing import Any

import numpy as np

TOP = 2**31 - 1  # which stands for 1 in Q0


def _q0(real: float) -> int:
    return round(real * 2**31)


def wrapped(x: Any) -> Any:
    """What is left in an int32."""
    return (x + 2**31) % 2**32 - 2**31


def times(a: Any, b: Any) -> Any:
    """The high half of the doubled product, with halves rounded up."""
    return (a * b + 2**30) >> 31


def halved(x: Any, count: Any) -> Any:
    """`x / 2**count`, with halves away from zero."""
    return (2 * x + (1 << count) - (x < 0)) >> (count + 1)


def doubled(x: Any, count: Any) -> Any:
    return np.minimum(np.maximum(x << count, -TOP - 1), TOP)


def rescaled(x: Any, fraction: Any, shift: Any) -> Any:
    """`x * fraction / 2**31 * 2**shift`, rounded twice."""
    return halved(times(wrapped(x << np.maximum(shift, 0)), fraction), np.maximum(-shift, 0))


def exponential(x: Any, integer_bits: int) -> Any:
    """Of numbers up to 0, in Q0: a series around -1/8, times a factor for each higher bit."""
    quarter = 1 << 29 - integer_bits
    rest = x % quarter - quarter
    offset = (rest << integer_bits) + 2**28
    square = times(offset, offset)
    series = halved(times(halved(times(square, square), 2) + times(square, offset), _q0(1 / 3)) + square, 1)
    result = _q0(math.exp(-1 / 8)) + times(_q0(math.exp(-1 / 8)), offset + series)
    for bit in range(integer_bits + 2):
        result = np.where((rest - x) // quarter >> bit & 1, times(result, _q0(math.exp(-(2**bit) / 4))), result)
    return np.where(x == 0, TOP, result)


def twice_reciprocal(x: Any) -> Any:
    """`2 / (1 + x)` in Q2, for x in Q0 from 0 to 1, by three steps of Newton's method."""
    half = (x + TOP + 1) >> 1
    guess = _q0(12 / 17) + times(half, _q0(-8 / 17))
    for _ in range(3):
        guess = guess + doubled(times(guess, 2**29 - times(half, guess)), 2)
    return guess


def _headroom(x: Any) -> Any:
    """The leading zeros of an int32 of at least 2**18."""
    return 13 - sum((x >= 2**bit) * 1 for bit in range(19, 31))


def softmax(exponentials: Any, total: Any) -> Any:
    """In steps of 1/256, from the exponentials in Q0 and their sum in Q12."""
    zeros = _headroom(total)
    reciprocal = doubled(twice_reciprocal((total << zeros) - 2**31), 1)
    return halved(times(reciprocal, exponentials), 35 - zeros)


def logarithm(x: Any) -> Any:
    """From Q12, at least 1, to Q5: a power of the root of 2, and a rational function of what is left."""
    root, fourth = _q0(0.5**0.5), 2**0.25
    first, second = _headroom(x), _headroom(times(x, root)) - 1
    rest = np.minimum(doubled(times(doubled(x, first - 1), root), 1), doubled(x, second))
    power = np.maximum(((12 - first) << 25) + 2**23, ((12 - second) << 25) - 2**23)
    middle, distance = (rest + _q0(1 / fourth) + 1) >> 1, 2 * (rest - _q0(1 / fourth))
    square = times(distance, distance)
    above = times(distance, rest) + times(times(distance, square), _q0(11 / 240 * fourth))
    below = times(middle, _q0(2 / fourth - fourth) + distance + times(_q0(fourth / 20), square))
    reciprocal = doubled(twice_reciprocal(below + times(_q0(fourth / 4), distance)), 1)
    return doubled(times(power, _q0(math.log(2))) + times(halved(above, 6), reciprocal), 1)
