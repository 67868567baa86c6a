"""The constants with which kernels/scaling.h takes a sum to a stored byte, and the proof that no step overflows.

The kernel has optional stages, and `Scaling.stages` says which of them run:

    LEFT      sum = (sum << left) + bias      Without this stage, the sum starts from the bias instead.
    MULTIPLY  y = high_half(sum, fraction) + addend
    FLOOR     undoes the rounding of the high half, for a multiplier that rounds once
    SIGN      takes 1 off a negative number, so that its halves round away from zero, for one that rounds twice
              y >>= shift
    ABS       y = |y|
    ZERO      y += zero

A multiplier that rounds in float32 has two stages in place of all those:

    FLOAT     y = nearest(float(sum) * factor) + addend
    OFFSET    adds a number to that product before it is rounded

Where 32 bits might not hold a step, `NoKernelError` leaves the operation to the interpreter.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bittrue.files.values import Array
from bittrue.graph import ops
from bittrue.simulator.engines.native.paths import kernels
from bittrue.simulator.engines.native.program import NoKernelError

_TWO_TO_THE_31 = 2**31
_BIAS_ROW, _LEFT_ROW = 0, 1
LARGEST_ROUNDED = 2**23  # the magnitude up to which `nearest` in kernels/vectors.h serves a result that is a byte


@dataclass(frozen=True)
class Sums:
    """The kernel's sum plus `start` is the true sum, which lies in low..high. The kernel's own may wrap on its way.

    Each field is one number, or an array with one for each channel.
    """

    start: Any
    low: Any
    high: Any


@dataclass(frozen=True)
class Scaling:
    table: Array  # a row for each field of the C struct Scale, and a column for each channel
    stages: int = 0
    zero: int = 0  # what the stage ZERO adds

    def of_channels(self, channels: Any) -> "Scaling":
        return replace(self, table=self.table[:, channels])

    def without_excess(self, excess: Array) -> "Scaling":
        """For a kernel whose sums come out too large by so much."""
        table = self.table.copy()
        table[_BIAS_ROW] -= excess << table[_LEFT_ROW]
        return replace(self, table=table)

    def for_every_lane(self, lanes: int) -> Array:
        """One Scale, for an operation that treats all channels alike."""
        return self.table.repeat(lanes, 1)


def _table(bias: Any, left: Any = 0, fraction: Any = 0, addend: Any = 0, negative: Any = 0, shift: Any = 0) -> Array:
    return np.array(np.broadcast_arrays(bias, left, fraction, addend, negative, shift), np.int64).reshape(6, -1)


def _fits_int32(low: Any, high: Any) -> bool:
    return bool(np.min(low) >= -_TWO_TO_THE_31 and np.max(high) < _TWO_TO_THE_31)


def unscaled(sums: Sums) -> Scaling:
    if not _fits_int32(sums.low, sums.high):
        raise NoKernelError
    return Scaling(_table(sums.start))


def in_float32(start: Any = 0, factors: Any = 0, offset: float = 0, addend: int = 0) -> Scaling:
    """The factors and the offset share their fields with the fraction and the shift."""
    factor_bits = np.asarray(factors, np.float32).view(np.int32)
    offset_bits = np.asarray(offset, np.float32).view(np.int32)
    stages = kernels.FLOAT | kernels.OFFSET if offset else kernels.FLOAT
    return Scaling(_table(start, fraction=factor_bits, addend=addend, shift=offset_bits), stages)


def _by_float32_multiplier(sums: Sums, multiplier: ops.Multiplier, zero: int) -> Scaling:
    factors, offset = multiplier.factors, multiplier.offset
    largest_product = np.max(np.maximum(-sums.low, sums.high) * np.abs(factors, dtype=np.float64))
    is_in_range = largest_product < LARGEST_ROUNDED and max(abs(offset), abs(zero)) < 2**16
    if not (is_in_range and _fits_int32(sums.low, sums.high)):
        raise NoKernelError
    return in_float32(sums.start, factors, offset, addend=zero - offset)


def by_shift(sums: Sums, shift: ops.Rescale, offset: int) -> Scaling:
    """A shift needs no multiplication. Its rounding half and the result's offset go into the bias."""
    left = max(-shift.dropped_bits, 0)
    right = max(shift.dropped_bits, 0)
    added = shift.half if shift.absolute else shift.half + (offset << right)
    if max(left, right) > 30 or not _fits_int32(sums.low * 2.0**left - 1, sums.high * 2.0**left + added):
        raise NoKernelError
    stages = kernels.LEFT if left else 0
    if shift.absolute:
        stages |= kernels.ABS | kernels.ZERO
    return Scaling(_table((sums.start << left) + added, left, shift=right), stages, offset)


def by_multiplier(
    sums: Sums,
    multiplier: ops.Multiplier,
    zero: int,
    *,
    left_shift: int = 0,
    clamps_negatives: bool = False,
    may_fold_zero: bool = True,
) -> Scaling:
    """`zero` is the stored byte that stands for 0, and the sums are first shifted left by `left_shift`.

    With `clamps_negatives` it does not matter how a negative number rounds, which saves a stage. With `may_fold_zero`,
    the addend also brings `zero` if there is room for it, which saves another.
    """
    if multiplier.rounding == ops.Rounding.FLOAT32:
        assert not left_shift
        return _by_float32_multiplier(sums, multiplier, zero)
    if multiplier.rounding == ops.Rounding.ONCE_IN_64_BITS:
        raise NoKernelError
    fraction = np.array(multiplier.fractions, np.int64)
    shift = np.array(multiplier.shifts, np.int64)
    left = np.maximum(shift, 0) + left_shift
    right = np.maximum(-shift, 0)
    if not (fraction.min() >= 0 and fraction.max() < _TWO_TO_THE_31 and max(left.max(), right.max()) < 32):
        raise NoKernelError

    # Bound what the kernel has just ahead of its right shift. Only a multiplier that rounds twice may let a sum wrap.
    rounds_once = multiplier.rounding == ops.Rounding.ONCE
    low, high = sums.low * 2.0**left, sums.high * 2.0**left
    wraps = (low < -_TWO_TO_THE_31) | (high >= _TWO_TO_THE_31)
    if rounds_once and wraps.any():
        raise NoKernelError
    half = (1 << right) >> 1
    low = np.where(wraps, -_TWO_TO_THE_31, low) * fraction / _TWO_TO_THE_31 + half - 2
    high = np.where(wraps, _TWO_TO_THE_31, high) * fraction / _TWO_TO_THE_31 + half + 2
    if not _fits_int32(low + min(zero, 0), high + max(zero, 0)):
        raise NoKernelError

    stages = kernels.MULTIPLY
    if left.any():
        stages |= kernels.LEFT
    if rounds_once:
        stages |= kernels.FLOOR
    elif not clamps_negatives:
        stages |= kernels.SIGN

    # The bias has 2**31 added, which makes the product unsigned. That adds `fraction` to its high half.
    bias = (sums.start << left) + _TWO_TO_THE_31
    addend = half - fraction
    if may_fold_zero and _fits_int32(low + (zero << right), high + (zero << right)):
        addend = addend + (zero << right)
    else:
        stages |= kernels.ZERO
    negative = np.where(right, -1, _TWO_TO_THE_31 - 1)  # without a right shift, no sum counts as negative
    return Scaling(_table(bias, left, 2 * fraction, addend, negative, right), stages, zero)
