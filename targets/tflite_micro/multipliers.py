"""Real multipliers as a fraction and a shift. Whether one is formed in float32 or float64 shows in its last bits."""

from typing import Any

import numpy as np

from bittrue.files import InputError
from bittrue.files.values import Array
from bittrue.graph.int8_ops import Multiplier
from bittrue.graph.ops import Value

Precision = type[np.float32] | type[np.float64]


def nearest(x: Any) -> Array:
    """Halves go away from zero."""
    wide = np.asarray(x, np.float64).clip(-(2**40), 2**40)
    return np.asarray(np.trunc(wide + np.copysign(0.5, wide)), np.int64)


def split(real: Any) -> Multiplier:
    if not (np.abs(real) < 2**31).all():
        raise InputError("its scales ask for a multiplier of 2^31 or more, which the kernels cannot hold.")
    significand, shift = np.frexp(np.asarray(real, np.float64))
    fraction = nearest(significand * 2**31)
    carry = fraction == 2**31
    is_kept = shift + carry >= -31
    return Multiplier(np.asarray((fraction >> carry) * is_kept), np.asarray((shift + carry) * is_kept, np.int64))


def scale_of(x: Value, precision: Precision = np.float64) -> Any:
    return precision(x.scale)


def of_sums(x: Value, weight_scales: Array, y: Value, precision: Precision = np.float64) -> Multiplier:
    return split((scale_of(x, precision) * weight_scales.astype(precision)).astype(np.float64) / scale_of(y))


def of_binary(kind: str, a: Value, b: Value, y: Value, precision: Precision = np.float64) -> tuple[Multiplier, ...]:
    first, second, result = (scale_of(x, precision) for x in (a, b, y))
    if kind in ("add", "sub"):
        common = precision(2) * max(first, second)
        return split(first / common), split(second / common), split(common / (precision(2**20) * result))
    return *([split(first / result)] if kind == "prelu" else []), split(first * second / result)


def of_mean(x: Value, y: Value, count: int) -> Multiplier:
    whole = split(scale_of(x) / scale_of(y))
    more = min(count.bit_length() - 1, 32, 31 + int(whole.shift))
    return Multiplier(np.asarray((int(whole.fraction) << more) // count), np.asarray(whole.shift - more))


def stored(real: float, x: Value) -> int:
    """The nearest value of the tensor's, by a division in float32."""
    return int(np.clip(nearest(np.float32(real) / scale_of(x, np.float32)) + x.zero_point, -128, 127))
