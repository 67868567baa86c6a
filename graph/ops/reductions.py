"""The operations without weights that make each result of several values."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from bittrue.files.values import Array, Shape
from bittrue.graph.ops.rescale import Multiplier, Rounding
from bittrue.graph.ops.value import Op, Value
from bittrue.graph.ops.windows import Widths, padded_sizes, require_spatial_axes, window_positions


@dataclass(frozen=True)
class Pool(Op):
    """Channels come first. The padding counts for nothing, in a maximum or in an average."""

    kind: Literal["max", "avg"]
    window: Shape
    stride: Shape
    dilation: Shape
    rounding: bool = False  # of an average: to the nearest with halves away from zero, or else toward zero
    padding: Widths = ()  # empty for none

    @property
    def sizes(self) -> tuple[Shape, Shape, Shape]:
        return self.window, self.stride, self.dilation

    @property
    def area(self) -> int:
        return math.prod(self.window)

    @property
    def widths(self) -> Widths:
        """The padding, with an entry for each axis of the window."""
        return self.padding or ((0, 0),) * len(self.window)

    def counts(self, x: Value) -> Array:
        """For each position of the window, how many of its taps meet the input and not the padding."""
        counts = np.ones((), np.int64)
        for axis, positions in enumerate(self.infer(x).shape[1:]):
            starts = np.arange(positions) * self.stride[axis] - self.widths[axis][0]
            taps = np.add.outer(starts, np.arange(self.window[axis]) * self.dilation[axis])
            is_inside = (taps >= 0) & (taps < x.shape[axis + 1])
            counts = np.multiply.outer(counts, is_inside.sum(1))
        return counts

    def infer(self, *inputs: Value) -> Value:
        (x,) = inputs
        require_spatial_axes(x, len(self.window))
        positions = window_positions(padded_sizes(x.shape[1:], self.widths), *self.sizes)
        return x.reshaped((x.shape[0], *positions))


@dataclass(frozen=True)
class Reduce(Op):
    """The exact sum of `x - input_zero` over these axes, which keep a size of 1."""

    axes: Shape
    input_zero: int = 0

    def count(self, x: Value) -> int:
        """How many values each sum has."""
        return math.prod(x.shape[axis] for axis in self.axes)

    def infer(self, *inputs: Value) -> Value:
        (x,) = inputs
        shape = tuple(1 if axis in self.axes else size for axis, size in enumerate(x.shape))
        count = self.count(x)
        return Value(shape, count * (x.low - self.input_zero), count * (x.high - self.input_zero))


@dataclass(frozen=True, eq=False)
class Bilinear(Op):
    """Resizes an image of (rows, columns, channels).

    `rows` and `columns` each have three rows, which give for every new position: its first old neighbour, its second,
    and the second's weight out of 1024. The weighted sum is divided by 2**20. Halves go up if the rounding is ONCE,
    and away from zero if it is TWICE.
    """

    rows: Array
    columns: Array
    rounding: Rounding = Rounding.TWICE

    def infer(self, *inputs: Value) -> Value:
        (x,) = inputs
        return x.reshaped((self.rows.shape[1], self.columns.shape[1], x.shape[2]))


@dataclass(frozen=True, eq=False)
class Softmax(Op):
    """A fixed-point softmax along the last axis, or its logarithm, from int8 to int8 or int16.

    Both tables are indexed by a value's distance below the largest of its row. Past their end, a value counts for
    nothing. A softmax has steps of 1/256 from -128, and its logarithm steps of 1/16 down from 127.
    """

    exponents: Array  # the real distance, negated, with 5 integer bits
    exponentials: Array  # e to the power of that, with no integer bits
    inverse: Multiplier | None = None  # only for the logarithm: it takes an exponent back to a distance
    bits: int = 8  # of the result. With 16, which is not for the logarithm, it has steps of 1/65536 from -32768

    def infer(self, *inputs: Value) -> Value:
        half = 2 ** (self.bits - 1)
        return Value(inputs[0].shape, -half, half - 1, dtype=f"int{self.bits}")
