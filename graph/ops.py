"""The integer operations, each with the shape and the value range of its result.

Shapes leave out the batch axis, and axes count from the first one after it. A range holds for every input.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from bittrue.files import InputError
from bittrue.files.values import HIGHEST, LOWEST, Shape

Int64Array = NDArray[np.int64]

FLOAT32_EXACT = 2**24  # float32 holds every integer up to here
BIAS_UNIT = 128  # what one step of the chip's bias adds to an accumulator
MOST_OPERANDS = 16


@dataclass(frozen=True)
class Value:
    """What is known about a tensor before anything runs. With a scale, q stands for `scale * (q - zero_point)`."""

    shape: Shape
    low: int = LOWEST
    high: int = HIGHEST
    scale: float | None = None
    zero_point: int = 0
    dtype: Any = None  # by name, where the target gives its tensors types

    @property
    def magnitude(self) -> int:
        return max(-self.low, self.high)

    @property
    def is_byte(self) -> bool:
        return self.low >= LOWEST and self.high <= HIGHEST

    def reshaped(self, shape: Shape) -> "Value":
        return replace(self, shape=shape)


class Op:
    def infer(self, *inputs: Value) -> Value:
        raise NotImplementedError


def _require_rank(value: Value, spatial_axes: int) -> None:
    if len(value.shape) != spatial_axes + 1:
        wanted = "(channels, length)" if spatial_axes == 1 else "(channels, height, width)"
        raise InputError(
            f"takes a batch of {wanted}, but each of its inputs has shape {value.shape}.", subject="operand"
        )


def _slide(sizes: Shape, window: Shape, stride: Shape, dilation: Shape) -> Shape:
    steps = tuple((n - d * (k - 1) - 1) // s + 1 for n, k, s, d in zip(sizes, window, stride, dilation))
    if min(steps) < 1:
        raise InputError(f"its window {window} does not fit in its input of size {sizes}.", "Is the sample too small?")
    return steps


@dataclass(frozen=True)
class Pool(Op):
    kind: Literal["max", "avg"]
    window: Shape
    stride: Shape
    dilation: Shape
    rounding: bool = False  # of an average: to nearest, halves away from zero; otherwise toward zero

    @property
    def sizes(self) -> tuple[Shape, Shape, Shape]:
        return self.window, self.stride, self.dilation

    @property
    def area(self) -> int:
        return math.prod(self.window)

    def infer(self, *inputs: Value) -> Value:
        (x,) = inputs
        _require_rank(x, len(self.window))
        return x.reshaped((x.shape[0], *_slide(x.shape[1:], *self.sizes)))


@dataclass(frozen=True)
class Requantize:
    """The way from an accumulator to an activation: scale by 2**shift / 128, round, saturate, activate."""

    shift: int
    activation: Literal["relu", "abs"] | None = None
    bits: int = 8

    @property
    def dropped_bits(self) -> int:
        """The accumulator is divided by 2 to this power."""
        return 7 - self.shift

    @property
    def half(self) -> int:
        """Added to the accumulator, this makes flooring round half up."""
        return 1 << (self.dropped_bits - 1) if self.dropped_bits > 0 else 0

    @property
    def limits(self) -> tuple[int, int]:
        """Where values are clipped, ahead of any Abs."""
        top = 2 ** (self.bits - 1) - 1
        return {"relu": 0, "abs": -top, None: -top - 1}[self.activation], top

    def unsaturated(self, accumulator: int) -> int:
        return ((accumulator + self.half) << max(-self.dropped_bits, 0)) >> max(self.dropped_bits, 0)

    def bounds(self, low: int, high: int) -> tuple[int, int]:
        bottom, top = self.limits
        low, high = (min(max(self.unsaturated(end), bottom), top) for end in (low, high))
        return (max(low, -high, 0), max(-low, high)) if self.activation == "abs" else (low, high)


@dataclass(frozen=True, eq=False, kw_only=True)
class Weighted(Op):
    """Sums of products, which are requantized unless the output is wide."""

    weight: NDArray[np.int8]  # (outputs, inputs of one group, *kernel), for a transposed convolution too
    bias: Int64Array | None  # in the accumulator's units
    weight_bits: int
    requantize: Requantize | None

    @property
    def offsets(self) -> Int64Array:
        """What each accumulator starts from."""
        return np.zeros(len(self.weight), np.int64) if self.bias is None else self.bias

    def _signed_sums(self) -> tuple[Int64Array, Int64Array]:
        rows = self.weight.reshape(len(self.weight), -1)
        return np.maximum(rows, 0).sum(1, dtype=np.int64), np.minimum(rows, 0).sum(1, dtype=np.int64)

    def accumulator_range(self, x: Value) -> tuple[int, int]:
        positive, negative = self._signed_sums()
        low, high = min(x.low, 0), max(x.high, 0)  # padding adds zeros
        least, most = positive * low + negative * high, positive * high + negative * low
        return int((least + self.offsets).min()), int((most + self.offsets).max())

    def accumulator_bound(self, magnitude: int = -LOWEST) -> int:
        """No partial sum is larger, in whatever order it is taken."""
        positive, negative = self._signed_sums()
        return int(((positive - negative) * magnitude + np.abs(self.offsets)).max())

    def fits_float32(self, magnitude: int = -LOWEST) -> bool:
        """Whether float32 holds every partial sum, with the half that rounding adds."""
        return self.accumulator_bound(magnitude) + (self.requantize.half if self.requantize else 0) <= FLOAT32_EXACT

    @property
    def needs_float64(self) -> bool:
        """Whether it is wide, and float32 might not hold its result."""
        return self.requantize is None and not self.fits_float32()

    def output_shape(self, x: Value) -> Shape:
        raise NotImplementedError

    def multiplications(self, x: Value) -> int:
        return self.weight.size * math.prod(self.output_shape(x)) // len(self.weight)

    def infer(self, *inputs: Value) -> Value:
        (x,) = inputs
        shape, (low, high) = self.output_shape(x), self.accumulator_range(x)
        return Value(shape, *(self.requantize.bounds(low, high) if self.requantize else (low, high)))


@dataclass(frozen=True, eq=False, kw_only=True)
class Linear(Weighted):
    """Acts on the last axis."""

    def output_shape(self, x: Value) -> Shape:
        outputs, features = self.weight.shape
        if x.shape[-1:] != (features,):
            raise InputError(
                f"takes {features} features, but its input has shape {x.shape}.",
                "Is the sample's size right?",
                "operand",
            )
        return (*x.shape[:-1], outputs)


@dataclass(frozen=True, eq=False, kw_only=True)
class Convolution(Weighted):
    groups: int = 1

    @property
    def kernel(self) -> Shape:
        return self.weight.shape[2:]

    def _sizes(self, x: Value) -> Shape:
        _require_rank(x, len(self.kernel))
        channels = self.weight.shape[1] * self.groups
        if x.shape[0] != channels:
            raise InputError(f"takes {channels} channels, but its input has shape {x.shape}.", subject="operand")
        return x.shape[1:]


@dataclass(frozen=True, eq=False, kw_only=True)
class Conv(Convolution):
    stride: Shape
    padding: tuple[tuple[int, int], ...]  # before and after, for each axis
    dilation: Shape

    def output_shape(self, x: Value) -> Shape:
        padded = tuple(size + sum(pad) for size, pad in zip(self._sizes(x), self.padding))
        return (len(self.weight), *_slide(padded, self.kernel, self.stride, self.dilation))


@dataclass(frozen=True, eq=False, kw_only=True)
class ConvTranspose(Convolution):
    """In two dimensions, with stride 2 and output padding 1."""

    padding: Shape

    def output_shape(self, x: Value) -> Shape:
        sizes = tuple(2 * (size - pad) + k - 1 for size, pad, k in zip(self._sizes(x), self.padding, self.kernel))
        if min(sizes) < 1:
            raise InputError(f"its padding leaves nothing of an input of shape {x.shape}.", "Is the sample too small?")
        return (len(self.weight), *sizes)

    def multiplications(self, x: Value) -> int:
        return self.weight.size * math.prod(x.shape[1:])


@dataclass(frozen=True)
class Eltwise(Op):
    kind: Literal["add", "sub", "xor", "or"]

    def unsaturated(self, *inputs: Value) -> tuple[int, int]:
        first, *rest = inputs
        if self.kind == "add":
            return sum(x.low for x in inputs), sum(x.high for x in inputs)
        if self.kind == "sub":
            return first.low - sum(x.high for x in rest), first.high - sum(x.low for x in rest)
        return (0 if all(x.low >= 0 for x in inputs) else LOWEST), HIGHEST

    def infer(self, *inputs: Value) -> Value:
        if not 2 <= len(inputs) <= MOST_OPERANDS:
            raise InputError(f"has {len(inputs)} operands, and an element-wise operation takes 2 to {MOST_OPERANDS}.")
        if len({x.shape for x in inputs}) > 1:
            raise InputError(f"its operands have shapes {[x.shape for x in inputs]}, and the chip does not broadcast.")
        return Value(inputs[0].shape, *(min(max(end, LOWEST), HIGHEST) for end in self.unsaturated(*inputs)))


@dataclass(frozen=True)
class Reshape(Op):
    shape: Shape

    def infer(self, *inputs: Value) -> Value:
        return inputs[0].reshaped(self.shape)


@dataclass(frozen=True)
class Transpose(Op):
    order: Shape

    def infer(self, *inputs: Value) -> Value:
        return inputs[0].reshaped(tuple(inputs[0].shape[axis] for axis in self.order))


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


@dataclass(frozen=True)
class Take(Op):
    """Picks positions along one axis: a slice, a reversal, or the repeats of nearest upsampling."""

    axis: int
    indices: Shape

    @property
    def as_slice(self) -> slice | None:
        first, last = self.indices[0], self.indices[-1]
        step = self.indices[1] - first if len(self.indices) > 1 else 1
        is_even = step > 0 and self.indices == tuple(range(first, last + 1, step))
        return slice(first, last + 1, step) if is_even else None

    def infer(self, *inputs: Value) -> Value:
        return inputs[0].reshaped(resized(inputs[0].shape, self.axis, len(self.indices)))


@dataclass(frozen=True)
class Concat(Op):
    axis: int

    def infer(self, *inputs: Value) -> Value:
        shape = resized(inputs[0].shape, self.axis, sum(x.shape[self.axis] for x in inputs))
        return replace(inputs[0], shape=shape, low=min(x.low for x in inputs), high=max(x.high for x in inputs))


@dataclass(frozen=True)
class Pad(Op):
    """Adds real zeros before and after each axis."""

    widths: tuple[tuple[int, int], ...]

    def infer(self, *inputs: Value) -> Value:
        (x,) = inputs
        shape = tuple(n + sum(width) for n, width in zip(x.shape, self.widths))
        return replace(x, shape=shape, low=min(x.low, x.zero_point), high=max(x.high, x.zero_point))


@dataclass(frozen=True)
class Clip(Op):
    low: int
    high: int

    def infer(self, *inputs: Value) -> Value:
        (x,) = inputs
        return Value(x.shape, *(min(max(end, self.low), self.high) for end in (x.low, x.high)))


@dataclass(frozen=True)
class ShiftLeft(Op):
    """Brings outputs with different final scales to a common one, so that they can be concatenated."""

    bits: int

    def infer(self, *inputs: Value) -> Value:
        (x,) = inputs
        return Value(x.shape, x.low << self.bits, x.high << self.bits)


def swap_channels(weight: np.ndarray, groups: int) -> np.ndarray:
    """Between torch's layout of a transposed convolution's weight and the graph's."""
    grouped = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
    return grouped.reshape(-1, *grouped.shape[2:])
