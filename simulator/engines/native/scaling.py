"""The constants that take a sum to a stored byte, as kernels/scaling.h uses them, and the proof that none overflows."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bittrue.files.values import Array
from bittrue.graph import ops
from bittrue.graph.int8_ops import Multiplier
from bittrue.simulator.engines.native.paths import kernels
from bittrue.simulator.engines.native.program import Lacking

_TOP = 2**31


@dataclass(frozen=True)
class Sums:
    """A kernel's sum plus `start` is the true one, which lies in low..high. The kernel's may wrap on its way."""

    start: Any
    low: Any
    high: Any


@dataclass(frozen=True)
class Scaling:
    table: Array  # a row for each field of a Scale, and a column for each channel
    stages: int = 0
    zero: int = 0  # what the stage ZERO adds

    def of_channels(self, channels: Any) -> "Scaling":
        return replace(self, table=self.table[:, channels])

    def less(self, excess: Array) -> "Scaling":
        """For sums that are too large by so much."""
        table = self.table.copy()
        table[0] -= excess << table[1]
        return replace(self, table=table)

    def spread(self, lanes: int) -> Array:
        """One Scale, for operations that treat all channels alike."""
        return self.table.repeat(lanes, 1)


def _table(bias: Any, left: Any = 0, fraction: Any = 0, addend: Any = 0, negative: Any = 0, shift: Any = 0) -> Array:
    return np.array(np.broadcast_arrays(bias, left, fraction, addend, negative, shift), np.int64).reshape(6, -1)


def _fits(low: Any, high: Any) -> bool:
    return bool(np.min(low) >= -_TOP and np.max(high) < _TOP)


def unscaled(sums: Sums) -> Scaling:
    if not _fits(sums.low, sums.high):
        raise Lacking
    return Scaling(_table(sums.start))


def shifted(sums: Sums, step: ops.Requantize, offset: int) -> Scaling:
    """The MAX7800x: a shift that rounds half up."""
    left, right, is_abs = max(-step.dropped_bits, 0), max(step.dropped_bits, 0), step.activation == "abs"
    added = step.half + (0 if is_abs else offset << right)
    if max(left, right) > 30 or not _fits(sums.low * 2.0**left - 1, sums.high * 2.0**left + added):
        raise Lacking
    stages = (kernels.LEFT if left else 0) | (kernels.ABS | kernels.ZERO if is_abs else 0)
    return Scaling(_table((sums.start << left) + added, left, shift=right), stages, offset)


def multiplied(
    sums: Sums, multiplier: Multiplier, zero: int, *, headroom: int = 0, is_rectified: bool = False, fold: bool = True
) -> Scaling:
    """tflite-micro: a multiplier and a shift, which both round. `zero` is the stored byte that stands for 0.

    Where all that is negative gets clamped, it does not matter how that rounds. With `fold`, the addend brings `zero`
    too if there is room for it. The sums are first shifted left by `headroom`.
    """
    fraction, left, right = multiplier.fraction, np.maximum(multiplier.shift, 0), np.maximum(-multiplier.shift, 0)
    left = left + headroom
    if not (fraction.min() >= 0 and fraction.max() < _TOP and np.abs(multiplier.shift).max() < 32):
        raise Lacking
    low, high = sums.low * 2.0**left, sums.high * 2.0**left
    wraps = (low < -_TOP) | (high >= _TOP)  # as it does in tflite-micro
    half = (1 << right) >> 1
    low = np.where(wraps, -_TOP, low) * fraction / _TOP + half - 2
    high = np.where(wraps, _TOP, high) * fraction / _TOP + half + 2
    if not _fits(low + min(zero, 0), high + max(zero, 0)):
        raise Lacking
    folded = zero << right if fold and _fits(low + (zero << right), high + (zero << right)) else None
    stages = kernels.MULTIPLY | (kernels.LEFT if left.any() else 0) | (0 if is_rectified else kernels.SIGN)
    addend = half - fraction + (0 if folded is None else folded)
    table = _table((sums.start << left) + _TOP, left, 2 * fraction, addend, np.where(right, -1, _TOP - 1), right)
    return Scaling(table, stages | (kernels.ZERO if folded is None else 0), zero)
