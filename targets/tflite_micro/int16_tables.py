"""tflite-micro's functions of one int16, as tables of what their kernels give for each of the 65,536 inputs.

The kernels interpolate in shorter tables. No back end checks these, but the stored answers of tflite-micro do.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from bittrue.files import InputError
from bittrue.files.values import Array
from bittrue.graph import fixed_point
from bittrue.graph.ops import INT16_RANGE, Multiplier, Table
from bittrue.targets.tflite_micro import int16_sigmoids
from bittrue.targets.tflite_micro.arithmetic import round_half_away

_LOWEST, _HIGHEST = INT16_RANGE
_EVERY_INT16 = np.arange(_LOWEST, _HIGHEST + 1)


def nearest_exponent(scale: float) -> int | None:
    """The exponent of the power of two that the kernels take this scale for, if it is near enough to one."""
    logarithm = np.float32(math.log(scale)) * (np.float32(1) / np.float32(math.log(2)))
    exponent = int(round_half_away(logarithm))
    return exponent if abs(logarithm - np.float32(exponent)) < np.float32(1e-3) else None


def _sigmoid_positions(scale: float, plain_exponents: tuple[int, ...]) -> Array:
    """Each input in steps of 1/(3 * 4096). A scale near one of those powers of two is taken to be it."""
    exponent = nearest_exponent(scale)
    if exponent is not None and exponent in plain_exponents:
        return _EVERY_INT16 * (3 << (12 + exponent))
    factor, shift = scale * 4096 * 3, 0
    while factor <= _HIGHEST / 2 and shift <= 30:
        factor, shift = 2 * factor, shift + 1
    if not 1 <= factor < 2**16:
        raise InputError(f"its input's scale of {scale:g} does not suit the kernel's fixed point.")
    return fixed_point.wrap_to_int32(_EVERY_INT16 * int(factor) + (1 << shift >> 1)) >> shift


def logistic(input_scale: float) -> Table:
    """The result has steps of 2**-15."""
    positions = _sigmoid_positions(input_scale, plain_exponents=(-12,))
    return Table(int16_sigmoids.logistic(positions).astype(np.int16), _LOWEST)


def tanh(input_scale: float) -> Table:
    """The result has steps of 2**-15."""
    positions = _sigmoid_positions(input_scale, plain_exponents=(-12, -11))
    return Table(int16_sigmoids.tanh(positions).astype(np.int16), _LOWEST)


def _interpolated(function: Callable[[Array], Array], span: float, zero_point: int) -> Array:
    """For each int16, the function in steps of 2**-15, from 513 knots that the kernel works out in float32.

    The int16 cover a real range of this span.
    """

    def rounded(x: Array) -> Array:
        return round_half_away(x).astype(np.float32)

    input_scale = np.float32(span) / np.float32(2**16 - 1)
    first, last = (input_scale * np.float32(end - zero_point) for end in INT16_RANGE)
    output_scale = np.float32(2) / np.float32(2**16 - 1)
    gain = np.float32(2**16) / (output_scale * np.float32(_HIGHEST) - output_scale * np.float32(_LOWEST))
    step = (last - first) / np.float32(512)
    positions = first + np.arange(513, dtype=np.float32) * step

    samples = rounded(function(positions[:-1]) * gain)
    on_line = rounded((function(positions[1:]) * gain + samples) / 2)
    on_curve = rounded(function(positions[:-1] + step / np.float32(2)) * gain)
    knots = np.append(samples - rounded((on_line - on_curve) / 2), rounded(function(np.array([last])) * gain))
    knots = knots.clip(*INT16_RANGE).astype(np.int64)

    index, rest = np.divmod(_EVERY_INT16 - _LOWEST, 128)
    return (knots[index] + (((knots[index + 1] - knots[index]) * rest + 64) >> 7)).astype(np.int16)


def softmax_exponentials(multiplier: Multiplier) -> Table:
    """For each value less the largest of its row. The multiplier gives steps of 10/65535."""
    # Rounding the float64 result gives the nearest float32 on every CPU, which NumPy's own float32 routine does not.
    exponentials = _interpolated(lambda x: np.exp(x.astype(np.float64)).astype(np.float32), 10, _HIGHEST)
    differences = np.arange(_LOWEST - _HIGHEST, 1)
    positions = fixed_point.wrap_to_int32(fixed_point.multiply(differences, multiplier) + _HIGHEST)
    return Table(exponentials[positions.clip(*INT16_RANGE) - _LOWEST], int(differences[0]))


@functools.cache
def softmax_reciprocals() -> Table:
    """`1 / x`, for x from 1 up to 2 in steps of 2**-16."""
    return Table(_interpolated(lambda x: 1 / (1 + x), 1, _LOWEST), 2**16)
