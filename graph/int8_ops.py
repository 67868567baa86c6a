"""The operations of standard int8 networks. Each holds what its kernel works out beforehand, and its result's type."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from bittrue.files.values import Array, Shape
from bittrue.graph import ops
from bittrue.graph.ops import Op, Value

Widths = tuple[tuple[int, int], ...]  # before and after each axis


def same_padding(sizes: Sequence[int], spans: Sequence[int], stride: Sequence[int]) -> Widths:
    """What gives `ceil(size / stride)` results on each axis. The odd row or column comes last."""
    totals = (max((size - 1) // step * step + span - size, 0) for size, span, step in zip(sizes, spans, stride))
    return tuple((total // 2, total - total // 2) for total in totals)


@dataclass(frozen=True, eq=False)
class Multiplier:
    """`fraction / 2**31 * 2**shift`: one, or one for each channel."""

    fraction: Array
    shift: Array


@dataclass(frozen=True, eq=False, kw_only=True)
class Typed(Op):
    """The result's `low` and `high` are where it is clamped."""

    result: Value

    def infer(self, *inputs: Value) -> Value:
        return self.result.reshaped(np.broadcast_shapes(*(x.shape for x in inputs)))


@dataclass(frozen=True, eq=False, kw_only=True)
class Constant(Typed):
    """Its input only tells the size of the batch."""

    values: Array

    def infer(self, *inputs: Value) -> Value:
        return self.result.reshaped(self.values.shape)


@dataclass(frozen=True, eq=False, kw_only=True)
class Retype(Typed):
    """The same stored values, in the result's shape and with its scale."""

    def infer(self, *inputs: Value) -> Value:
        return self.result


@dataclass(frozen=True, eq=False, kw_only=True)
class Quantize(Typed):
    """From float32."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Table(Typed):
    """A function of one byte, from the lowest value of its type on."""

    function: str  # as ONNX calls its real form
    values: Array
    first: int
    slope: float = 0.0  # of a leaky ReLU


@dataclass(frozen=True, eq=False, kw_only=True)
class ScaledSums(Typed):
    """A convolution with its channels first, or a linear map."""

    sums: ops.Conv | ops.Linear
    input_zero: int
    weight_scales: Array
    multiplier: Multiplier

    def infer(self, *inputs: Value) -> Value:
        return self.result.reshaped(self.sums.output_shape(inputs[0]))

    def by_channel(self, values: Array) -> Array:
        return values.reshape(-1, *[1] * (self.sums.weight.ndim - 2))


@dataclass(frozen=True, eq=False, kw_only=True)
class Binary(Typed):
    """Operands of one rank, which broadcast."""

    kind: Literal["add", "sub", "mul", "prelu", "max", "min"]
    zeros: tuple[int, int]
    multipliers: tuple[Multiplier, ...]  # of a sum: each operand's, then the result's. Of PReLU: each side's


@dataclass(frozen=True, eq=False, kw_only=True)
class PaddedPool(Typed):
    """The padding counts for nothing, in a maximum or an average."""

    pool: ops.Pool
    padding: Widths

    def infer(self, *inputs: Value) -> Value:
        return self.result.reshaped(self.pool.infer(ops.Pad(((0, 0), *self.padding)).infer(*inputs)).shape)


@dataclass(frozen=True, eq=False, kw_only=True)
class Mean(Typed):
    axes: Shape
    input_zero: int
    multiplier: Multiplier  # with the division in it

    def infer(self, *inputs: Value) -> Value:
        return self.result.reshaped(
            tuple(1 if axis in self.axes else size for axis, size in enumerate(inputs[0].shape))
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class Bilinear(Typed):
    """Of (rows, columns, channels). For each new row or column: the two old ones, and the second's weight of 1024."""

    rows: Array
    columns: Array

    def infer(self, *inputs: Value) -> Value:
        return self.result.reshaped((self.rows.shape[1], self.columns.shape[1], inputs[0].shape[2]))


@dataclass(frozen=True, eq=False, kw_only=True)
class Softmax(Typed):
    """Along the last axis. The tables go by the distance from the largest value, and end where that is too far."""

    beta: float
    exponents: Array  # in Q5
    exponentials: Array  # in Q0
    inverse: Multiplier | None = None  # for the logarithm of a softmax: from exponents to distances


@dataclass(frozen=True)
class Fill(Op):
    """Padding with a stored value."""

    widths: Widths
    value: int

    def infer(self, *inputs: Value) -> Value:
        padded = ops.Pad(self.widths).infer(*inputs)
        return replace(padded, low=min(padded.low, self.value), high=max(padded.high, self.value))
