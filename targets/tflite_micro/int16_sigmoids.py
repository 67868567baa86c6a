"""The logistic function and tanh on int16, which tflite-micro interpolates from one table of 256 entries.

Each function takes an *argument*, which is the real input in steps of 1 / (3 * 4096), and gives steps of 2**-15.
"""

import functools

import numpy as np

from bittrue.files.values import Array

_ENTRIES = 256
_ENTRIES_PER_UNIT = 24
_ONE = 2**16


@functools.cache
def _entries() -> Array:
    """The logistic function from 0 on. Each entry is raised by half of what the line to the next one misses midway."""
    positions = np.arange(_ENTRIES)
    start, middle, end = (_ONE / (1 + np.exp(-(positions + part) / _ENTRIES_PER_UNIT)) for part in (0, 0.5, 1))
    entries = np.rint(start + (middle - (start + end) / 2) / 2).astype(np.int64)
    entries[-1] = _ONE - 1
    return entries


def _interpolated(magnitudes: Array, fraction_bits: int, beyond: int) -> Array:
    """With `fraction_bits` more bits than the entries have. `beyond` is the result past the last entry."""
    index, fraction = np.divmod(magnitudes, 1 << fraction_bits)
    inside = np.minimum(index, _ENTRIES - 2)
    below, above = _entries()[inside], _entries()[inside + 1]
    return np.where(index == inside, (below << fraction_bits) + fraction * (above - below), beyond)


def argument(x: Array, multiplier: int = 3, right_shift: int = 0) -> Array:
    """The defaults suit an x in steps of 2**-12."""
    return (x * multiplier + (1 << right_shift >> 1)) >> right_shift


def logistic(arguments: Array) -> Array:
    upper_half = _interpolated(np.abs(arguments), 9, beyond=(2**15 - 1) << 10)
    rounded_up = np.where(arguments >= 0, upper_half + 2**9, (_ONE << 9) - upper_half + 2**9 - 1)
    return rounded_up >> 10


def tanh(arguments: Array) -> Array:
    """As `2 * logistic(2 * x) - 1`."""
    magnitudes = _interpolated(np.abs(arguments), 8, beyond=(_ONE - 1) << 8) - (_ONE << 7)
    rounded_up = np.where(arguments >= 0, magnitudes + 2**7, -magnitudes + 2**7 - 1)
    return rounded_up >> 8
