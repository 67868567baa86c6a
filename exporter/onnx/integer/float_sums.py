"""What a `FloatSum` gives for all 65,536 pairs of bytes. A form of it is used only if it gives the same."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bittrue.graph import ops

Bytes = NDArray[np.uint8]

FIRST = np.arange(256, dtype=np.float32)[:, None]  # every pair of unsigned bytes, when the two are broadcast
SECOND = np.arange(256, dtype=np.float32)[None, :]

_EXTRA_BITS = 29  # that a float64 has beyond a float32

# The limits of the search for a plain sum. They decide only whether one is found, never whether it is right.
_NEAR = 1e-3  # to a whole number, for a sum of zero points
_TRIALS = 2**14
_NUDGES = np.array([0, 1, -1, 2, -2, 3, -3])
_PAIRS_TRIED_FIRST = 48
_MOST_PROOFS = 20


def multiply_add(byte: ArrayLike, factor: ArrayLike, addend: ArrayLike) -> NDArray[np.float32]:
    """`byte * factor + addend` with one rounding to float32, as a CPU's fused instruction gives it.

    The sum is taken in float64. Rounding twice does harm only if that lands halfway between two float32 numbers, so
    there it is moved toward the exact sum.
    """
    products, addends = np.broadcast_arrays(np.multiply(byte, factor, dtype=np.float64), np.asarray(addend, np.float64))
    totals = np.atleast_1d(products + addends)
    is_halfway = totals.view(np.uint64) % 2**_EXTRA_BITS == 2 ** (_EXTRA_BITS - 1)
    terms = zip(np.atleast_1d(products)[is_halfway], np.atleast_1d(addends)[is_halfway], -totals[is_halfway])
    directions = np.sign([math.fsum(three) for three in terms])
    totals[is_halfway] += directions * np.abs(np.spacing(totals[is_halfway]))
    return totals.astype(np.float32)


def to_bytes(real: ArrayLike) -> Bytes:
    return np.clip(np.rint(real), 0, 255).astype(np.uint8)


def results(op: ops.FloatSum) -> Bytes:
    """The unsigned result, indexed by the two unsigned operands."""
    first_factor, second_factor = op.factors
    return to_bytes(multiply_add(FIRST, first_factor, multiply_add(SECOND, second_factor, op.offset)))


class PlainSum(NamedTuple):
    """A sum with no fused multiply-add. Each operand is dequantized, the two are added, and that is quantized.

    Any `constant` is added ahead of the quantization. It stands for a zero point that takes part in the rounding.
    """

    scales: tuple[ArrayLike, ArrayLike, ArrayLike]  # of the two operands and the result
    zero_points: tuple[int, int, int]  # likewise, unsigned
    constant: ArrayLike = 0

    def results(self, first: NDArray[np.float32] = FIRST, second: NDArray[np.float32] = SECOND) -> Bytes:
        first_scale, second_scale, result_scale = (np.asarray(scale, np.float32) for scale in self.scales)
        first_zero, second_zero, result_zero = np.array(self.zero_points, np.float32)
        total = (first - first_zero) * first_scale + (second - second_zero) * second_scale
        return to_bytes(np.rint((total + np.asarray(self.constant, np.float32)) / result_scale) + result_zero)


def _unrounded(op: ops.FloatSum) -> NDArray[np.float64]:
    return FIRST * np.float64(op.factors[0]) + SECOND * np.float64(op.factors[1]) + op.offset


def _zero_points(op: ops.FloatSum, likely: tuple[int, int]) -> tuple[int, int, int] | None:
    """A pair of operands whose sum is a whole byte, and that byte. The likely pair is taken if it is nearly so."""
    unrounded = _unrounded(op)
    error = np.abs(unrounded - to_bytes(unrounded))
    pair = likely if error[likely] < _NEAR else np.unravel_index(error.argmin(), error.shape)
    if error[pair] >= _NEAR:
        return None
    return int(pair[0]), int(pair[1]), round(unrounded[pair])


def _nudged_sums(
    op: ops.FloatSum, zero_points: tuple[int, int, int], wanted: Bytes, with_constant: bool
) -> Iterator[PlainSum]:
    """Sums whose numbers are a few units in the last place off, and that are right for the pairs closest to a tie.

    Only the ratios to the result's scale matter, but each choice of that scale gives other rounding errors.
    """
    distances = np.abs(_unrounded(op).clip(-1, 256) % 1 - 0.5)
    closest = np.argsort(distances, axis=None, kind="stable")[:_PAIRS_TRIED_FIRST]
    first, second = np.unravel_index(closest, distances.shape)

    # One row for each trial. The first has no nudge, which suits sums that are exact.
    trials = np.arange(_TRIALS)[:, None]
    result_scales = (1 + trials / _TRIALS).astype(np.float32)
    first_nudges, second_nudges, constant_nudges = (
        _NUDGES[trials // len(_NUDGES) ** n % len(_NUDGES)] for n in range(3)
    )
    scales = (
        (op.factors[0] * (1 + first_nudges * 2.0**-23) * result_scales).astype(np.float32),
        (op.factors[1] * (1 + second_nudges * 2.0**-23) * result_scales).astype(np.float32),
        result_scales,
    )
    constants = np.zeros_like(result_scales)
    if with_constant:
        whole = _unrounded(op)[zero_points[:2]]
        constants = ((whole + constant_nudges * 2.0**-18) * result_scales).astype(np.float32)
        zero_points = (*zero_points[:2], 0)

    found = PlainSum(scales, zero_points, constants).results(first.astype(np.float32), second.astype(np.float32))
    for row in np.flatnonzero((found == wanted[first, second]).all(axis=1))[:_MOST_PROOFS]:
        yield PlainSum((scales[0][row, 0], scales[1][row, 0], scales[2][row, 0]), zero_points, constants[row, 0])


@functools.lru_cache(maxsize=256)
def as_plain_sum(op: ops.FloatSum, likely_zero_points: tuple[int, int]) -> PlainSum | None:
    """A plain sum that is equal for every pair, if one is found."""
    zero_points = _zero_points(op, likely_zero_points)
    if zero_points is None or not all(op.factors):
        return None
    wanted = results(op)
    for with_constant in (False, True):
        for candidate in _nudged_sums(op, zero_points, wanted, with_constant):
            if np.array_equal(candidate.results(), wanted):
                return candidate
    return None


def holds_in_float64(op: ops.FloatSum) -> bool:
    """Whether every result is the same if each multiply-add is taken in float64, and then rounded to float32."""
    inner = (SECOND * np.float64(op.factors[1]) + op.offset).astype(np.float32)
    outer = (FIRST * np.float64(op.factors[0]) + inner).astype(np.float32)
    return np.array_equal(to_bytes(outer), results(op))
