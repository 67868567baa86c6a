"""tflite-micro's arithmetic on standard ONNX operators. Tensors keep their types; sums are scaled in int64."""

import math
from typing import Any

import numpy as np

from bittrue.exporter.onnx.builder import Builder
from bittrue.exporter.onnx.integer_kernels import geometry
from bittrue.exporter.onnx.symbolic import Symbol
from bittrue.files import UnsupportedError
from bittrue.graph import fixed_point, int8_ops, ops
from bittrue.graph.ops import FLOAT32_EXACT, Value


class Int8Kernels(Builder):
    """With `floats`, sums that float32 holds in any order are taken in that, which is faster."""

    def __init__(self, floats: bool) -> None:
        super().__init__()
        self._floats = floats

    def _wide(self, x: str) -> Any:
        return Symbol(self, self.cast(x, np.int64))

    def _narrow(self, x: Symbol, result: Value) -> str:
        """`x` is within int32, but for the zero point, which is added here."""
        zero = result.zero_point
        y = self.clip(self.cast(x.name, np.int32), result.low - zero, result.high - zero, np.int32)
        return self.cast(self.node("Add", y, self.constant(zero, np.int32)) if zero else y, result.dtype)

    @staticmethod
    def _divided(x: Any, divisor: Any) -> Any:
        """To the nearest, with halves away from zero."""
        return x.node("Div", x + x.node("Sign", x) * (divisor // 2), divisor)

    def _rescaled(self, x: Any, fraction: Any, shift: Any, bound: int) -> Any:
        """`bound` is the largest magnitude of `x`. The offset keeps the dividend positive, so that Div floors."""
        raised = 2 ** np.maximum(shift, 0)
        if bound * int(raised.max()) >= 2**31:
            x, raised = (x % 2**32 * raised + 2**31) % 2**32 - 2**31, 1
        high = x.node("Div", x * (fraction * raised) + (2**62 + 2**30), 2**31) - 2**31
        return self._divided(high, 2 ** np.maximum(-shift, 0)) if shift.min() < 0 else high

    def _times(self, x: Any, multiplier: int8_ops.Multiplier, bound: int) -> Any:
        return self._rescaled(x, multiplier.fraction, multiplier.shift, bound)

    def _unsigned(self, x: str) -> str:
        return self.cast(self.node("Add", self.cast(x, np.int16), self.constant(128, np.int16)), np.uint8)

    def sums(self, op: int8_ops.ScaledSums, x: str) -> str:
        """Products of two unsigned bytes are exact on every CPU; those with a signed one are not."""
        sums, is_conv = op.sums, isinstance(op.sums, ops.Conv)
        reach = max(127 - op.input_zero, op.input_zero + 128)
        bound = reach * int(np.abs(sums.weight.reshape(len(sums.weight), -1).astype(np.int16)).sum(1).max())
        weight, attributes = (sums.weight, geometry(sums)) if isinstance(sums, ops.Conv) else (sums.weight.T, {})
        if self._floats and bound <= FLOAT32_EXACT:
            centred = self.node("Sub", self.cast(x, np.float32), self.constant(op.input_zero, np.float32))
            stored = self.cast(self.constant(weight, np.int8, "weight"), np.float32)
            y = self.node("Conv" if is_conv else "MatMul", centred, stored, **attributes)
        elif bound < 2**31:
            zeros = (self.constant(zero + 128, np.uint8) for zero in (op.input_zero, 0))
            stored = self.constant(weight.astype(np.int16) + 128, np.uint8, "weight")
            y = self.node(
                "ConvInteger" if is_conv else "MatMulInteger", self._unsigned(x), stored, *zeros, **attributes
            )
        else:
            raise UnsupportedError("its sums of products can overflow 32 bits.")
        offsets, fraction, shift = map(op.by_channel, (sums.offsets, op.multiplier.fraction, op.multiplier.shift))
        scaled = self._rescaled(self._wide(y) + offsets, fraction, shift, bound + int(np.abs(offsets).max()))
        return self._narrow(scaled, op.result)

    def binary(self, op: int8_ops.Binary, first: str, second: str) -> str:
        if op.kind in ("max", "min"):
            return self.cast(
                self.node(op.kind.title(), self.cast(first, np.int32), self.cast(second, np.int32)), np.int8
            )
        a, b = self._wide(first) - op.zeros[0], self._wide(second) - op.zeros[1]
        if op.kind in ("add", "sub"):
            a, b = (self._times(x * 2**20, own, 2**28) for x, own in zip((a, b), op.multipliers))
            return self._narrow(self._times(a + b if op.kind == "add" else a - b, op.multipliers[2], 2**28), op.result)
        y = self._times(a * b, op.multipliers[-1], 2**16)
        if op.kind == "prelu":
            y = y.node("Where", y.node("Less", a, 0), y, self._times(a, op.multipliers[0], 255))
        return self._narrow(y, op.result)

    def _stored(self, x: Symbol, result: Value) -> str:
        return self._narrow(x, Value((), result.low, result.high, dtype=result.dtype))

    def pool(self, op: int8_ops.PaddedPool, x: str, operand: Value) -> str:
        """float32 holds these sums, of at most 2**16 bytes."""
        (before, after), pool, (channels, *sizes) = zip(*op.padding), op.pool, operand.shape
        window: dict[str, Any] = {"kernel_shape": pool.window, "strides": pool.stride, "pads": (*before, *after)}
        if pool.kind == "max":
            return self._stored(self._wide(self.node("MaxPool", self.cast(x, np.float32), **window)), op.result)
        ones = self.node("Expand", self.constant(1, np.float32), self.constant((channels, 1, *pool.window), np.int64))
        totals = self._wide(self.node("Conv", self.cast(x, np.float32), ones, group=channels, **window))
        starts = (
            np.arange(count) * step - first
            for count, step, first in zip(op.infer(operand).shape[1:], pool.stride, before)
        )
        rows, columns = (
            np.minimum(at + taps, size) - np.maximum(at, 0) for at, taps, size in zip(starts, pool.window, sizes)
        )
        return self._stored(self._divided(totals, np.outer(rows, columns)), op.result)

    def mean(self, op: int8_ops.Mean, x: str, operand: Value) -> str:
        count, wide = math.prod(operand.shape[axis] for axis in op.axes), self._wide(x)
        totals = wide.node("ReduceSum", wide, [axis + 1 for axis in op.axes]) - op.input_zero * count
        return self._narrow(self._times(totals, op.multiplier, 255 * count), op.result)

    def bilinear(self, op: int8_ops.Bilinear, x: str) -> str:
        y = self._wide(x)
        for axis, (first, second, weight) in enumerate((op.rows, op.columns), 1):
            near, far = (y.node("Gather", y, indices, axis=axis) for indices in (first, second))
            y = near * 1024 + (far - near) * weight.reshape(-1, *[1] * (3 - axis))
        return self._stored(self._divided(y, 2**20), op.result)

    def softmax(self, op: int8_ops.Softmax, x: str) -> str:
        largest = self.node("ReduceMax", self.cast(x, np.int32), axes=[-1])
        distance, reach = self._wide(largest) - self._wide(x), len(op.exponents)

        def looked_up(table: np.ndarray) -> Any:
            return distance.node("Gather", np.pad(table, (0, 256 - reach)), distance)

        total = distance.node("ReduceSum", looked_up((op.exponentials + 2**11) // 2**12), [-1])
        if op.inverse is None:
            return self._narrow(fixed_point.softmax(looked_up(op.exponentials), total), op.result)
        logarithm = fixed_point.logarithm(total)
        is_near = distance < np.minimum(reach, 0 - self._times(logarithm - 2**31, op.inverse, 2**31))
        return self._narrow(
            (self._divided(looked_up(op.exponents) - logarithm, 2**22) + 255) * is_near - 255, op.result
        )

    def table(self, op: int8_ops.Table, x: str) -> str:
        index = self.node("Sub", self.cast(x, np.int32), self.constant(op.first, np.int32))
        return self.node("Gather", self.constant(op.values, op.result.dtype), index)

    def quantize(self, op: int8_ops.Quantize, x: str) -> str:
        """A quotient that is taken in float64 and rounded to float32 is float32's own, and no optimizer knows it."""
        quotient = self.node("Div", self.cast(x, np.float64), self.constant(op.result.scale, np.float64))
        doubled = self.node("Mul", self.cast(quotient, np.float32), self.constant(2, np.float32))
        halves = self._wide(self.clip(doubled, -2000, 2000, np.float32))  # Cast truncates
        return self._narrow(self._divided(halves, 2), op.result)
