"""How tflite-micro turns a file's scales into multipliers.

A real multiplier is a quotient of scales, and the precision in which that is formed shows in its last bits. It is then
split into a 31-bit fraction and a shift.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bittrue.files import InputError
from bittrue.files.values import Array
from bittrue.graph.bodies import INT16_SUM_HEADROOM_BITS, SUM_HEADROOM_BITS
from bittrue.graph.ops import Multiplier, Rounding, Value

# For each fused activation's number: the real values at which it clamps. They are none, ReLU, ReLU1 and ReLU6.
ACTIVATION_LIMITS = {0: (None, None), 1: (0, None), 2: (-1, 1), 3: (0, 6)}

_LARGEST_SHIFT_WHEN_ROUNDING_ONCE = 30
_LARGEST_SHIFT_IN_64_BITS = 7


def round_half_away(x: Any) -> Array:
    """To the nearest integer, with halves away from zero."""
    bounded = np.asarray(x, np.float64).clip(-(2**40), 2**40)
    return np.asarray(np.trunc(bounded + np.copysign(0.5, bounded)), np.int64)


def quantize_limit(real: float, tensor: Value) -> int:
    """The integer at which an activation clamps, such as that for 6 in a ReLU6. The kernels divide in float32."""
    steps = round_half_away(np.float32(real) / np.float32(tensor.scale))
    return int(np.clip(steps + tensor.zero_point, tensor.low, tensor.high))


def sum_headroom(result: Value) -> int:
    """By how many bits ADD and SUB shift their operands left."""
    return INT16_SUM_HEADROOM_BITS if result.dtype == "int16" else SUM_HEADROOM_BITS


def for_64_bit_sums(multiplier: Multiplier) -> Multiplier:
    """Such sums are multiplied by the fraction rounded to 15 bits, in every build."""
    if max(multiplier.shifts) > _LARGEST_SHIFT_IN_64_BITS:
        raise InputError("its scales ask for a multiplier of 128 or more, which the kernel does not take.")
    fractions = tuple(min((fraction + 2**15) >> 16, 2**15 - 1) << 16 for fraction in multiplier.fractions)
    return Multiplier(fractions, multiplier.shifts, Rounding.ONCE_IN_64_BITS)


@dataclass(frozen=True)
class Arithmetic:
    """That of one kernel in one build."""

    precision: type[np.float32] | type[np.float64] = np.float64
    rounding: Rounding = Rounding.TWICE

    def scale(self, tensor: Value) -> Any:
        """The tensor's scale as a NumPy number, so that arithmetic on it stays in this precision."""
        return self.precision(tensor.scale)

    def multiplier(self, real: Any) -> Multiplier:
        """For one real number, or for an array with one for each channel."""
        reals = np.atleast_1d(np.asarray(real, np.float64))
        if not (np.abs(reals) < 2**31).all():
            raise InputError("its scales ask for a multiplier of 2^31 or more, which the kernels cannot hold.")
        significands, shifts = np.frexp(reals)
        fractions = round_half_away(significands * 2**31)
        rounded_up_to_one = fractions == 2**31
        fractions = np.where(rounded_up_to_one, 2**30, fractions)
        shifts = shifts + rounded_up_to_one
        underflows = shifts < -31
        fractions[underflows] = 0
        shifts[underflows] = 0
        if self.rounding == Rounding.ONCE:
            overflows = shifts > _LARGEST_SHIFT_WHEN_ROUNDING_ONCE
            fractions[overflows] = 2**31 - 1
            shifts[overflows] = _LARGEST_SHIFT_WHEN_ROUNDING_ONCE
        return Multiplier(tuple(fractions.tolist()), tuple(shifts.tolist()), self.rounding)

    def for_ratio(self, x: Value, y: Value) -> Multiplier:
        """From the steps of x to those of y."""
        return self.multiplier(self.scale(x) / self.scale(y))

    def for_product(self, a: Value, b: Value, y: Value) -> Multiplier:
        return self.multiplier(self.scale(a) * self.scale(b) / self.scale(y))

    def for_weights(self, x: Value, weight_scales: Array, y: Value) -> Multiplier:
        """Only the product of the scales is taken in this precision. The division is always in float64."""
        accumulator_scales = self.scale(x) * weight_scales.astype(self.precision)
        return self.multiplier(accumulator_scales.astype(np.float64) / np.float64(y.scale))

    def for_sum(self, a: Value, b: Value, y: Value) -> tuple[Multiplier, Multiplier, Multiplier]:
        """From each operand to a common scale, and from that to the result's."""
        common = self.precision(2) * max(self.scale(a), self.scale(b))
        to_result = common / (self.precision(2 ** sum_headroom(y)) * self.scale(y))
        return (
            self.multiplier(self.scale(a) / common),
            self.multiplier(self.scale(b) / common),
            self.multiplier(to_result),
        )

    def for_mean(self, x: Value, y: Value, count: int) -> Multiplier:
        """The division by `count` is made on the fraction, which is first shifted left to keep its bits."""
        ratio = self.for_ratio(x, y)
        (fraction,), (shift,) = ratio.fractions, ratio.shifts
        extra_bits = min(count.bit_length() - 1, 32, 31 + shift)
        return Multiplier(((fraction << extra_bits) // count,), (shift - extra_bits,), self.rounding)
