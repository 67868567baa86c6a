"""Finds a linear formula that equals a rescaled ADD or SUB on every pair of bytes.

tflite-micro rescales each operand and then their sum, which takes three 64-bit multiplications and up to six roundings.
Those roundings are so fine that the result nearly always equals

    (first * first_slope + second * second_slope + intercept) >> shift

for some intercept. That is much quicker. A formula is used only if it equals the interpreter on all 65,536 pairs.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from bittrue.files.values import Array
from bittrue.graph import interpreter, ops
from bittrue.simulator.engines.native.fusion import ScaledBinary

_LOW_BITS = 16  # the kernel has each slope and the intercept in two parts, and so many bits are in the lower one
_STEEPEST_SLOPE = 2**12
_BYTES = np.arange(256, dtype=np.int64)


class LinearSum(NamedTuple):
    """The fields of the struct LinearSum in kernels/elementwise.h. Each part is the two slopes, then the intercept."""

    high_parts: tuple[int, ...]
    low_parts: tuple[int, ...]
    shift: int  # of the sum of the high parts

    def as_table(self) -> list[int]:
        return [*self.high_parts, *self.low_parts, self.shift]


def _factor(rescale: ops.Rescale) -> float:
    multiplier = rescale.multiplier
    return math.ldexp(multiplier.fractions[0], multiplier.shifts[0] + rescale.left_shift - 31)


def _every_result(op: ScaledBinary, offsets: tuple[int, int, int]) -> Array:
    """The stored result for each pair of stored bytes, as 256 rows of 256."""
    first, second = (
        interpreter.evaluate(rescale, _BYTES - offset) for rescale, offset in zip(op.operand_rescales, offsets)
    )
    totals = np.add.outer(first, second) if op.kind == "add" else np.subtract.outer(first, second)
    return interpreter.evaluate(op.output, totals) + offsets[2]


@functools.lru_cache(maxsize=256)  # an unrolled recurrent layer has the same sums at every time step
def fitted(op: ScaledBinary, offsets: tuple[int, int, int], low: int, high: int) -> LinearSum | None:
    """The formula from stored bytes to the stored result, which the kernel clamps to low..high. None if there is none.

    `offsets` are those at which the two operands and the result are stored.
    """
    first_slope, second_slope = (_factor(rescale) * _factor(op.output) for rescale in op.operand_rescales)
    if op.kind == "sub":
        second_slope = -second_slope
    steepness = abs(first_slope) + abs(second_slope)
    if not steepness < _STEEPEST_SLOPE:
        return None
    shift = 30 - math.ceil(256 * (steepness + 1)).bit_length()
    whole_shift = shift + _LOW_BITS
    slopes = [round(math.ldexp(slope, whole_shift)) for slope in (first_slope, second_slope)]
    products = np.add.outer(_BYTES * slopes[0], _BYTES * slopes[1])

    # The least intercept with which no result is too small. If one is too large with that, no intercept will do.
    expected = _every_result(op, offsets).clip(low, high)
    shortfalls = ((expected << whole_shift) - products)[expected > low]
    if not shortfalls.size:
        return None
    intercept = int(shortfalls.max())

    totals = (products + intercept) >> _LOW_BITS
    if np.abs(totals).max() >= 2**31 or not np.array_equal((totals >> shift).clip(low, high), expected):
        return None
    high_parts, low_parts = zip(*(divmod(number, 2**_LOW_BITS) for number in (*slopes, intercept)))
    return LinearSum(high_parts, low_parts, shift)
