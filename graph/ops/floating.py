"""The operations on bytes whose kernels compute in floating point, as ONNX Runtime's do.

Each step rounds as IEEE 754 says, in the order given here, so the results are the same on every CPU. The kernels work
on unsigned bytes, and how they round depends on that. So each formula has u(x) = x + 128 for an int8 x.
"""

import math
from dataclasses import dataclass

import numpy as np

from bittrue.files import InputError
from bittrue.files.values import Array, Shape
from bittrue.graph.ops.elementwise import Elementwise
from bittrue.graph.ops.reductions import Pool
from bittrue.graph.ops.value import Op, Value
from bittrue.graph.ops.windows import Widths

UNSIGNED_OFFSET = 128


@dataclass(frozen=True)
class FloatSum(Op):
    """`u(y) = fma(u(a), factors[0], fma(u(b), factors[1], offset))` in float32, rounded half to even and saturated.

    The two operands have one rank, and broadcast.
    """

    factors: tuple[float, float]
    offset: float

    def infer(self, *inputs: Value) -> Value:
        return Value(Elementwise("add", broadcasts=True).infer(*inputs).shape)


@dataclass(frozen=True)
class FloatAverage(Op):
    """Average pooling of real values, with the channels first. All of it is in float32.

    Each value becomes `(x - input_zero) * input_scale`, and a window's values are added one by one, row by row. Then
    `u(y) = total / count / output_scale + u(output_zero)`, rounded half to even and saturated.
    """

    window: Shape
    stride: Shape
    padding: Widths
    counts_padding: bool
    input_scale: float
    input_zero: int
    output_scale: float
    output_zero: int

    @property
    def geometry(self) -> Pool:
        """An integer average with the same windows."""
        return Pool("avg", self.window, self.stride, (1,) * len(self.window), padding=self.padding)

    def counts(self, x: Value) -> Array:
        """What the total is divided by, at each position of the window."""
        inside = self.geometry.counts(x)
        return np.full_like(inside, math.prod(self.window)) if self.counts_padding else inside

    def infer(self, *inputs: Value) -> Value:
        return Value(self.geometry.infer(*inputs).shape)


@dataclass(frozen=True, eq=False)
class FloatSoftmax(Op):
    """A softmax along the last axis, from int8 to int8.

    A row's exponentials are added one by one in float32. Then `exponential * factor / total` is taken in float64, and
    is rounded half to even. The zero point is added last.
    """

    exponentials: Array  # 256 float32 numbers, indexed by a value's distance below the largest of its row
    factor: float
    output_zero: int

    def infer(self, *inputs: Value) -> Value:
        if self.exponentials.shape != (256,):
            raise InputError("it needs 256 exponentials.")
        return Value(inputs[0].shape)


@dataclass(frozen=True, eq=False)
class Dequantize(Op):
    """From an integer to float32: `float32(x - zero_point) * scale`."""

    scales: Array  # one float32 number, or one for each position of the last axis
    zero_point: int = 0

    def infer(self, *inputs: Value) -> Value:
        return Value(inputs[0].shape, dtype="float32")
