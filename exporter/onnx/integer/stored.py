"""How an ONNX tensor holds a tensor of the graph, and the conversions between those ways.

The 8-bit operators want uint8, so around them an int8 value is held *offset*: as uint8, with 128 added where it can be
negative and 1 otherwise. Anywhere else a tensor is held *plain*: as its values, in a type that is wide enough.
"""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import DTypeLike

from bittrue.exporter.onnx.builder import OnnxBuilder
from bittrue.exporter.onnx.integer.pairs import SAFE_OFFSET, Saturating
from bittrue.graph.ops import UNSIGNED_OFFSET, Op, Value


@dataclass(frozen=True)
class Stored:
    """The ONNX tensor `name`, of type `dtype`, holds the values of `value` plus `offset`."""

    name: str
    value: Value
    dtype: DTypeLike
    offset: int = 0
    # The operation that made it, and its operands. A form may start from those, and what is left unread is dropped.
    op: Op | None = field(default=None, compare=False, repr=False)
    operands: tuple["Stored", ...] = field(default=(), compare=False, repr=False)

    @classmethod
    def unsigned(cls, name: str, value: Value) -> "Stored":
        """An int8 value that is held as uint8, with 128 added."""
        return cls(name, value, np.uint8, UNSIGNED_OFFSET)

    @property
    def is_offset(self) -> bool:
        return self.value.dtype == "int8" and np.dtype(self.dtype) == np.uint8


def natural_offset(value: Value) -> int:
    """The offset with which a value is best held for the 8-bit operators. Wider values have none."""
    if not value.is_byte:
        return 0
    return 128 if value.low < 0 else SAFE_OFFSET


def offset_dtype(value: Value) -> DTypeLike:
    return np.uint8 if value.is_byte else np.int32


class IntegerBuilder(OnnxBuilder):
    def __init__(self, saturating: Saturating, float_sums: bool, float_kernels: bool) -> None:
        super().__init__()
        self.saturating = saturating
        self.float_sums = float_sums
        self.float_kernels = float_kernels
        self.transposed_rows: dict[str, str] = {}  # for a linear layer's result: the same as (1, features, batch)

    def convert(self, x: Stored, dtype: DTypeLike, offset: int = 0) -> str:
        """The values of `x` plus `offset`, in another type that holds them.

        No operator's result leaves its type on the way, since runtimes disagree on whether it then wraps or saturates.
        """
        source, target = np.dtype(x.dtype), np.dtype(dtype)
        change = offset - x.offset
        if not change:
            return x.name if source == target else self.cast(x.name, target)
        if source == np.uint8 and target == np.uint8:
            return self.node("Add" if change > 0 else "Sub", x.name, self.constant(abs(change), np.uint8))
        if source == np.uint8 and target == np.float32 and not offset:
            return self.node("DequantizeLinear", x.name, self.constant(1, target), self.constant(x.offset, np.uint8))
        wide = np.int16 if source.itemsize == target.itemsize == 1 else np.int32
        moved = self.node("Add", self.convert(x, wide, x.offset), self.constant(change, wide))
        return moved if target == wide else self.cast(moved, target)

    def store_offset(self, name: str, dtype: DTypeLike, value: Value) -> Stored:
        """From plain values in a wide type to the form that the 8-bit operators take."""
        offset, stored_dtype = natural_offset(value), offset_dtype(value)
        if offset:
            name = self.node("Add", name, self.constant(offset, dtype))
        if stored_dtype != dtype:
            name = self.cast(name, stored_dtype)
        return Stored(name, value, stored_dtype, offset)
