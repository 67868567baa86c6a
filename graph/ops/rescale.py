"""Requantization: from an accumulator, or any other integer, to an activation.

Targets differ mostly in how they round here. That is a field of the multiplier, so a back end reads it from the
operation and never needs to know the target.
"""

import enum
import functools
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bittrue.files import InputError
from bittrue.graph.ops.value import INT32_RANGE, Op, Range, Value, clamp_range, is_within

Activation = Literal["relu", "abs"] | None

_INT48_RANGE = (-(2**47), 2**47 - 1)
_ONE_HALF = 2**30  # as a fraction of 31 bits
_WEIGHT_FRACTION_BITS = 7  # the MAX7800x reads an 8-bit weight as a number from -1 to 1


class Rounding(enum.StrEnum):
    ONCE = "once"  # the exact product is rounded half up
    TWICE = "twice"  # in int32: the high half of the product is rounded half up, then the shift half away from zero
    # For a sum of 64 bits. It is ONCE with a fraction whose low 16 bits are zero, and the result wraps to int32.
    ONCE_IN_64_BITS = "once in 64 bits"
    FLOAT32 = "float32"  # the operand becomes a float32, and so does the product, which is then rounded half to even


@dataclass(frozen=True)
class Multiplier:
    """The real factor `fraction / 2**31 * 2**shift`. There is one for the whole tensor, or one for each channel."""

    fractions: tuple[int, ...]
    shifts: tuple[int, ...]
    rounding: Rounding
    # Only for FLOAT32: a whole number that is added to the product in float32, and taken off again after the rounding.
    offset: int = 0

    @classmethod
    def in_float32(cls, factors: ArrayLike, offset: int = 0) -> "Multiplier":
        """A fraction of 31 bits holds any float32 exactly."""
        mantissas, exponents = np.frexp(np.atleast_1d(np.asarray(factors, np.float32)).astype(np.float64))
        fractions = (mantissas * 2**31).astype(np.int64)
        return cls(tuple(fractions.tolist()), tuple(exponents.tolist()), Rounding.FLOAT32, offset)

    @property
    def factors(self) -> NDArray[np.float32]:
        """The real factors. They are exact only for the rounding FLOAT32."""
        return np.ldexp(np.array(self.fractions, np.float64), np.array(self.shifts) - 31).astype(np.float32)

    @classmethod
    def power_of_two(cls, exponent: int) -> "Multiplier":
        return cls((_ONE_HALF,), (exponent + 1,), Rounding.ONCE)

    @property
    def exponent(self) -> int | None:
        """If this is one power of two that rounds once, and so a plain rounding shift: its exponent."""
        if self.fractions == (_ONE_HALF,) and self.rounding == Rounding.ONCE:
            return self.shifts[0] - 1
        return None

    def bounds(self, operand: Range) -> Range:
        """A range that holds every product. It is tight for a single multiplier that rounds once."""
        if self.rounding == Rounding.FLOAT32:
            products = np.outer(np.array(operand, np.float32), self.factors)
            return int(products.min()) - 1, int(products.max()) + 1
        low, high = operand
        rounds_twice = self.rounding == Rounding.TWICE
        left_shift = max(*self.shifts, 0)
        if rounds_twice and not is_within((low << left_shift, high << left_shift), INT32_RANGE):
            return INT32_RANGE  # the operand can wrap
        channels = list(zip(self.fractions, self.shifts))
        lowest = min(_product_rounded_once(low, fraction, shift) for fraction, shift in channels)
        highest = max(_product_rounded_once(high, fraction, shift) for fraction, shift in channels)
        if rounds_twice:  # which moves a result by at most one step
            return lowest - 1, highest + 1
        if self.rounding == Rounding.ONCE_IN_64_BITS:
            if not is_within(operand, _INT48_RANGE):
                raise InputError("its sums can overflow the 48 bits that the kernel multiplies. Is its bias right?")
            return (lowest, highest) if is_within((lowest, highest), INT32_RANGE) else INT32_RANGE
        if self.exponent is None and not (
            is_within(operand, INT32_RANGE) and is_within((lowest, highest), INT32_RANGE)
        ):
            raise InputError("its sums can overflow 32 bits, and single rounding leaves the result of that undefined.")
        return lowest, highest


def _product_rounded_once(operand: int, fraction: int, shift: int) -> int:
    numerator = (operand * fraction) << max(shift, 0)
    denominator = 1 << (31 + max(-shift, 0))
    return (numerator + denominator // 2) // denominator


_ONE = Multiplier.power_of_two(0)


@dataclass(frozen=True)
class Rescale(Op):
    """`((x - input_zero) << left_shift) * multiplier + output_zero`, then the clamp, then any absolute value.

    It stands alone, or is fused into a convolution or a linear layer. Only there can it have several multipliers.
    """

    multiplier: Multiplier = _ONE
    input_zero: int = 0
    left_shift: int = 0
    output_zero: int = 0
    clamp: Range | None = None
    absolute: bool = False

    def unclamped_bounds(self, operand: Range) -> Range:
        low, high = ((end - self.input_zero) << self.left_shift for end in operand)
        low, high = self.multiplier.bounds((low, high))
        return low + self.output_zero, high + self.output_zero

    def bounds(self, operand: Range) -> Range:
        low, high = clamp_range(self.unclamped_bounds(operand), self.clamp)
        if self.absolute:
            return max(low, -high, 0), max(-low, high)
        return low, high

    def infer(self, *inputs: Value) -> Value:
        (x,) = inputs
        return Value(x.shape, *self.bounds(x.range))

    @property
    def is_left_shift(self) -> bool:
        """Whether it does nothing but `x << left_shift`."""
        return self == Rescale(left_shift=self.left_shift)

    # The rest is for a *shift*: a power of two that rounds half up, has no zero points, and saturates to a signed
    # width. It is all that a MAX7800x has, and several back ends have faster forms for it.

    @staticmethod
    @functools.cache
    def from_shift(total_shift: int, activation: Activation = None, bits: int = 8) -> "Rescale":
        """Scale by `2**total_shift / 128`, round half up, saturate to so many bits, and apply the activation."""
        highest = 2 ** (bits - 1) - 1
        lowest = {"relu": 0, "abs": -highest, None: -highest - 1}[activation]
        multiplier = Multiplier.power_of_two(total_shift - _WEIGHT_FRACTION_BITS)
        return Rescale(multiplier, clamp=(lowest, highest), absolute=activation == "abs")

    @property
    def is_shift(self) -> bool:
        """Whether `from_shift` could have made it."""
        if self.multiplier.exponent is None or self.clamp is None or self.clamp[1] < 1:
            return False
        return self == Rescale.from_shift(self.total_shift, self.activation, self.bits)

    @property
    def dropped_bits(self) -> int:
        """A shift divides the accumulator by 2 to this power."""
        exponent = self.multiplier.exponent
        assert exponent is not None
        return -exponent

    @property
    def total_shift(self) -> int:
        """The shift as the MAX7800x counts it."""
        return _WEIGHT_FRACTION_BITS - self.dropped_bits

    @property
    def half(self) -> int:
        """Added to the accumulator, this makes a flooring shift round half up."""
        return 1 << (self.dropped_bits - 1) if self.dropped_bits > 0 else 0

    @property
    def limits(self) -> Range:
        """The clamp, which every shift has."""
        assert self.clamp is not None
        return self.clamp

    @property
    def bits(self) -> int:
        """The width to which a shift saturates."""
        return self.limits[1].bit_length() + 1

    @property
    def activation(self) -> Activation:
        if self.absolute:
            return "abs"
        return "relu" if self.limits[0] == self.output_zero else None
