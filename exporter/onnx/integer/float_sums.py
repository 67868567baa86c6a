"""What a `FloatSum` gives for all 65,536 pairs of bytes. A form of it is used only if it gives the same."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bittrue.graph import ops

Bytes = NDArray[np.uint8]

FIRST = np.arange(256, dtype=np.float32)[:, None]  # every pair of unsigned bytes, when the two are broadcast
SECOND = np.arange(256, dtype=np.float32)[None, :]

_EXTRA_BITS = 29  # that a float64 has beyond a float32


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
