"""The chip's arithmetic on ONNX's 8-bit operators. Each fast form is chosen by a bound that holds for every input.

Activations are uint8, with 128 added where they can be negative and 1 otherwise. Wider values are int32.
No operator's result leaves its type, since runtimes disagree on whether it then wraps or saturates.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from bittrue.exporter.onnx.builder import Builder
from bittrue.exporter.onnx.pairs import SAFE_OFFSET, Saturating, can_overflow
from bittrue.files import UnsupportedError
from bittrue.graph import ops
from bittrue.graph.ops import Value
from bittrue.graph.passes import rewrites

# QLinearConv rounds half to even. Taking this off a whole divisor moves each tie away from zero, and moves no
# quotient below 256 by more than half of the way to the next.
_NUDGE = 2.0**-9
MOST_DROPPED_BITS = 14  # past this, the nudge is too small for float32
_MOST_NUDGED_AREA = 16  # past this, a runtime that adds the zero point before it rounds could lose the nudge


@dataclass(frozen=True)
class Stored:
    """An ONNX tensor that holds a graph tensor's values, plus `offset`."""

    name: str
    value: Value
    offset: int

    @property
    def dtype(self) -> DTypeLike:
        return np.uint8 if self.value.is_byte else np.int32


def natural_offset(value: Value) -> int:
    return 0 if not value.is_byte else 128 if value.low < 0 else SAFE_OFFSET


class Kernels(Builder):
    def __init__(self, saturating: Saturating) -> None:
        super().__init__()
        self._saturating = saturating
        self._rows: dict[str, str] = {}  # for a linear layer's result, the same values as (1, features, batch)

    def convert(self, x: Stored, dtype: DTypeLike, offset: int = 0) -> str:
        """The values of `x` plus `offset`, in another type that holds them."""
        change = offset - x.offset
        if not change:
            return x.name if dtype == x.dtype else self.cast(x.name, dtype)
        if x.dtype == np.uint8 and dtype == np.uint8:
            return self.node("Add" if change > 0 else "Sub", x.name, self.constant(abs(change), np.uint8))
        if x.dtype == np.uint8 and dtype == np.float32 and not offset:
            return self.node("DequantizeLinear", x.name, self.constant(1, dtype), self.constant(x.offset, np.uint8))
        wide = np.int16 if x.dtype == np.uint8 and dtype == np.int8 else np.int32
        moved = self.node("Add", self.convert(x, wide, x.offset), self.constant(change, wide))
        return moved if dtype == wide else self.cast(moved, dtype)

    def from_int8(self, name: str, value: Value) -> Stored:
        return self.store(self.cast(name, np.int16), np.int16, value)

    def store(self, name: str, dtype: DTypeLike, value: Value) -> Stored:
        """Take a tensor of plain values in a wide type to the form that its range calls for."""
        result = Stored(name, value, natural_offset(value))
        if result.offset:
            name = self.node("Add", name, self.constant(result.offset, dtype))
        return replace(result, name=name if result.dtype == dtype else self.cast(name, result.dtype))

    def _weights(self, x: Stored, weight: np.ndarray, dense: bool = False, transpose: bool = False) -> tuple[str, str]:
        """The weights and their zero point: signed where that kernel is exact, as it is the faster."""
        laid_out = weight.T if transpose else weight
        if can_overflow(self._saturating, weight, x.offset, max(x.value.high, 0) + x.offset, dense):
            return self._unsigned(laid_out)
        return self.constant(laid_out, np.int8, "weight"), self.constant(0, np.int8)

    def _unsigned(self, weight: np.ndarray) -> tuple[str, str]:
        return self.constant(weight.astype(np.int16) + 128, np.uint8, "weight"), self.constant(128, np.uint8)

    def _qlinear_conv(self, x: Stored, op: ops.Conv, bias: ops.Int64Array, divisor: float, zero: int) -> str:
        """`(sums + bias) / divisor`, rounded half to even, plus `zero`, saturated to uint8.

        The other scales are 1, so that the sums are whole numbers in a runtime that dequantizes first, too.
        """
        one, (weight, weight_zero) = self.constant(1, np.float32), self._weights(x, op.weight, op.groups == 1)
        return self.node(
            "QLinearConv",
            *(x.name, one, self.constant(x.offset, np.uint8)),
            *(weight, one, weight_zero),
            *(self.constant(divisor, np.float32), self.constant(zero, np.uint8), self.constant(bias, np.int32, "bias")),
            **geometry(op),
        )

    def _requantizing_conv(self, x: Stored, op: ops.Conv, result: Value) -> Stored:
        step = op.requantize
        assert step is not None
        offset = 128 if step.activation == "abs" else natural_offset(result)
        divisor = 2.0**step.dropped_bits
        if step.dropped_bits > 0:  # the offset goes in ahead of the division, since only positive ties are nudged up
            y = self._qlinear_conv(x, op, op.offsets + (offset << step.dropped_bits), divisor - _NUDGE, 0)
        else:
            y = self._qlinear_conv(x, op, op.offsets, divisor, offset)
        if step.activation == "abs":
            magnitude = self.node("Sub", self.clip(y, 128, 255, np.uint8), self.clip(y, 1, 128, np.uint8))
            return Stored(self.convert(Stored(magnitude, result, 0), np.uint8, SAFE_OFFSET), result, SAFE_OFFSET)
        low, high = map(step.unsaturated, op.accumulator_range(x.value))
        return self._saturated(Stored(y, result, offset), low, high)

    def _saturated(self, y: Stored, low: int, high: int) -> Stored:
        """`y` was in `low..high` and is saturated to uint8, which is all that signed activations need."""
        if y.offset == 128 or (low >= 0 and high <= 127):
            return y
        return replace(y, name=self.clip(y.name, y.offset, y.offset + 127, np.uint8))

    def _finish_sums(self, sums: str, dtype: DTypeLike, op: ops.Weighted, result: Value) -> Stored:
        """The slower form: add the bias and requantize in float64, which holds any accumulator."""
        step, axes = op.requantize, [1] * (op.weight.ndim - 2)
        offsets = op.offsets + (step.half if step else 0)
        if offsets.any():
            sums = self.node("Add", sums, self.constant(offsets.reshape(-1, *axes), dtype, "bias"))
        if step is None:
            return self.store(sums, dtype, result)
        y = sums if dtype == np.float64 else self.cast(sums, np.float64)
        y = self.node("Floor", self.node("Mul", y, self.constant(2.0**-step.dropped_bits, np.float64)))
        y = self.clip(y, *step.limits, np.float64)
        return self.store(self.node("Abs", y) if step.activation == "abs" else y, np.float64, result)

    def conv(self, op: ops.Conv, result: Value, x: Stored) -> Stored:
        _require_int32(op, x)
        if _requantizes_in_kernel(op):
            return self._requantizing_conv(x, op, result)
        weight, weight_zero = self._unsigned(op.weight)  # older ONNX Runtimes have no other ConvInteger
        sums = self.node("ConvInteger", x.name, weight, self.constant(x.offset, np.uint8), weight_zero, **geometry(op))
        return self._finish_sums(sums, np.int32, op, result)

    def conv_transpose(self, op: ops.ConvTranspose, result: Value, x: Stored) -> Stored:
        dense = op.groups == 1
        y = self.conv(rewrites.as_phases(op, phases_first=dense), result, x)
        channels, height, width = result.shape
        # Shuffle channels-last, which ONNX Runtime's kernels use: it then cancels the outer transpositions.
        phases, order = ((2, 2 * channels), (0, 1, 3, 2, 4)) if dense else ((channels, 2, 2), (0, 1, 4, 2, 5, 3))
        cells = self.reshape(self.transpose(y.name, 0, 2, 3, 1), (-1, height // 2, width // 2, *phases))
        pixels = self.reshape(self.transpose(cells, *order), (-1, height, width, channels))
        return replace(y, name=self.transpose(pixels, 0, 3, 1, 2))

    def linear(self, op: ops.Linear, result: Value, x: Stored) -> Stored:
        if not x.value.is_byte:
            weight = self.cast(self.constant(op.weight.T, np.int8, "weight"), np.float64)
            return self._finish_sums(self.node("MatMul", self.convert(x, np.float64), weight), np.float64, op, result)
        _require_int32(op, x)
        if not _requantizes_in_kernel(op):
            weight, weight_zero = self._weights(x, op.weight, transpose=True)
            sums = self.node("MatMulInteger", x.name, weight, self.constant(x.offset, np.uint8), weight_zero)
            return self._finish_sums(sums, np.int32, op, result)
        # QLinearMatMul has no bias. As a convolution along the batch, it is still one matrix product.
        pointwise = ops.Conv(
            **{**vars(op), "weight": op.weight[..., None]}, stride=(1,), padding=((0, 0),), dilation=(1,)
        )
        features = op.weight.shape[1]
        row = self._rows.get(x.name) or self.transpose(self.reshape(x.name, (1, -1, features)), 0, 2, 1)
        y = self._requantizing_conv(Stored(row, x.value.reshaped((features, 1)), x.offset), pointwise, result)
        name = self.reshape(self.transpose(y.name, 0, 2, 1), (-1, *result.shape))
        self._rows[name] = y.name
        return replace(y, name=name)

    def pool(self, op: ops.Pool, result: Value, x: Stored) -> Stored:
        if op.kind == "max":
            y = self.node("MaxPool", x.name, kernel_shape=op.window, strides=op.stride, dilations=op.dilation)
            return Stored(y, result, x.offset)
        channels, area = result.shape[0], op.area

        def scaled_sums(factor: int, bias: int, divisor: float, zero: int) -> str:
            weight, flush = np.full((channels, 1, *op.window), factor, np.int8), ((0, 0),) * len(op.window)
            sliding: dict[str, Any] = {
                "groups": channels,
                "stride": op.stride,
                "padding": flush,
                "dilation": op.dilation,
            }
            summing = ops.Conv(weight=weight, bias=None, weight_bits=8, requantize=None, **sliding)
            return self._qlinear_conv(x, summing, np.full(channels, bias), divisor, zero)

        if op.rounding and area <= _MOST_NUDGED_AREA:
            return Stored(scaled_sums(1, 0, area - _NUDGE, x.offset), result, x.offset)
        # (4 * sum + bias) / (4 * area) is never a tie, and is nearest to the chip's mean if that is positive.
        bias = 1 if op.rounding else 2 * (1 - area)
        if x.value.low >= 0:
            return Stored(scaled_sums(4, bias, 4 * area, x.offset), result, x.offset)
        # With no offset, what is negative saturates to 0: these are the positive means and the negative ones.
        above, below = (scaled_sums(factor, bias, 4 * area, 0) for factor in (4, -4))
        return Stored(self.node("Sub", self.node("Add", above, self.constant(128, np.uint8)), below), result, 128)

    def eltwise(self, op: ops.Eltwise, result: Value, *operands: Stored) -> Stored:
        if op.kind in ("xor", "or"):
            return self._bitwise(op, result, operands)
        # Every value is whole and every scale is 1, so nothing is rounded, whether or not these are fused.
        one, offset = self.constant(1, np.float32), natural_offset(result)
        terms = [(x.name, x.offset) for x in operands]
        if op.kind == "sub":  # as a sum, since OpenCV gets a Sub of dequantized values wrong
            terms[1:] = [(self.node("Sub", self.constant(255, np.uint8), x), 255 - zero) for x, zero in terms[1:]]
        total, *rest = (self.node("DequantizeLinear", x, one, self.constant(zero, np.uint8)) for x, zero in terms)
        for operand in rest:
            total = self.node("Add", total, operand)
        y = self.node("QuantizeLinear", total, one, self.constant(offset, np.uint8))
        return self._saturated(Stored(y, result, offset), *op.unsaturated(*(x.value for x in operands)))

    def _bitwise(self, op: ops.Eltwise, result: Value, operands: tuple[Stored, ...]) -> Stored:
        table = self.constant(rewrites.bitwise_table(op).astype(np.int16) + 128, np.uint8)
        y = operands[0]
        for operand in operands[1:]:
            row = self.node("Mul", self.convert(y, np.int32, 128), self.constant(256, np.int32))
            index = self.node("Add", row, self.convert(operand, np.int32, 128))
            y = Stored(self.node("Gather", table, index), Value(result.shape), 128)
        return Stored(self.convert(y, np.uint8, natural_offset(result)), result, natural_offset(result))


def _requantizes_in_kernel(op: ops.Weighted) -> bool:
    return op.requantize is not None and op.requantize.bits == 8 and op.requantize.dropped_bits <= MOST_DROPPED_BITS


def _require_int32(op: ops.Weighted, x: Stored) -> None:
    if op.accumulator_bound(x.value.magnitude) >= 2**31 - 2**22:
        raise UnsupportedError("its sums can overflow 32 bits. Use mode 'full'.")


def geometry(op: ops.Conv) -> dict[str, Any]:
    before, after = zip(*op.padding)
    attributes = {"kernel_shape": op.kernel, "pads": (*before, *after), "strides": op.stride, "dilations": op.dilation}
    return {**attributes, "group": op.groups}
