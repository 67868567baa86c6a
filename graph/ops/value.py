"""What is known about a tensor before anything runs, and the base class of the operations."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from bittrue.files.values import HIGHEST, LOWEST, Shape

Int64Array = NDArray[np.int64]
Range = tuple[int, int]  # the lowest and the highest value

INT8_RANGE = (LOWEST, HIGHEST)
INT16_RANGE = (-(2**15), 2**15 - 1)
INT32_RANGE = (-(2**31), 2**31 - 1)
FLOAT32_EXACT = 2**24  # float32 holds every integer up to here


def is_within(inner: Range, outer: Range) -> bool:
    return inner[0] >= outer[0] and inner[1] <= outer[1]


def clamp_range(values: Range, limits: Range | None) -> Range:
    """The range that these values have after they are clamped to the limits, if there are any."""
    if limits is None:
        return values
    low, high = limits
    return min(max(values[0], low), high), min(max(values[1], low), high)


def _narrowest_dtype(values: Range) -> str:
    if is_within(values, INT8_RANGE):
        return "int8"
    return "int32" if is_within(values, INT32_RANGE) else "int64"


@dataclass(frozen=True)
class Value:
    """A tensor's shape, type and range. With a scale, the integer q stands for `scale * (q - zero_point)`.

    Scale and zero point only describe the tensor: no operation reads them. The range of a float32 tensor is unused.
    """

    shape: Shape
    low: int = LOWEST
    high: int = HIGHEST
    scale: float | None = None
    zero_point: int = 0
    dtype: str = ""  # NumPy's name for it. If none is given, it is the narrowest of int8, int32 and int64 that fits

    def __post_init__(self) -> None:
        if not self.dtype:
            object.__setattr__(self, "dtype", _narrowest_dtype(self.range))

    @property
    def range(self) -> Range:
        return self.low, self.high

    @property
    def magnitude(self) -> int:
        return max(-self.low, self.high)

    @property
    def is_byte(self) -> bool:
        return self.dtype in ("int8", "uint8")

    def reshaped(self, shape: Shape) -> "Value":
        return replace(self, shape=shape)


class Op:
    def infer(self, *inputs: Value) -> Value:
        """What is known about the result. Operands that do not suit the operation raise an `InputError`."""
        raise NotImplementedError
