"""The operations with weights: convolutions and linear layers."""

import math
from dataclasses import dataclass

import numpy as np

from bittrue.files import InputError
from bittrue.files.values import LOWEST, Array, Shape
from bittrue.graph.ops.rescale import Rescale
from bittrue.graph.ops.value import FLOAT32_EXACT, Int64Array, Op, Range, Value
from bittrue.graph.ops.windows import Widths, padded_sizes, require_spatial_axes, window_positions

BIAS_UNIT = 128  # what one step of a MAX7800x's bias adds to an accumulator


@dataclass(frozen=True, eq=False, kw_only=True)
class Weighted(Op):
    """Each accumulator is `bias + sum(weight * (x - input_zero))`, and goes through the rescale.

    Without a rescale the layer is *wide*: its result is the accumulator.
    """

    # Its shape is (outputs, inputs of one group, *kernel), for a transposed convolution too. It is int8, unless a zero
    # point was taken off and int8 does not hold the rest. Then it is int16, and an output's weights span 255 at most.
    weight: Array
    bias: Int64Array | None  # in the accumulator's units
    weight_bits: int
    rescale: Rescale | None
    input_zero: int = 0
    weight_scales: Array | None = None  # what a step of the weights stands for. It has no part in the result

    @property
    def offsets(self) -> Int64Array:
        """What each accumulator starts from: the bias, or zeros."""
        return np.zeros(len(self.weight), np.int64) if self.bias is None else self.bias

    @property
    def only_shifts(self) -> bool:
        """Whether it has neither a zero point nor a multiplier: it is wide, or its rescale is a shift."""
        return self.input_zero == 0 and (self.rescale is None or self.rescale.is_shift)

    def by_channel(self, values: Array | tuple[int, ...]) -> Array:
        """One number, or one for each output channel, in a shape that broadcasts against a batch of results."""
        return np.reshape(values, (-1, *[1] * (self.weight.ndim - 2)))

    def signed_weight_sums(self) -> tuple[Int64Array, Int64Array]:
        """For each output channel, the sum of its positive weights and the sum of its negative ones."""
        rows = self.weight.reshape(len(self.weight), -1)
        return np.maximum(rows, 0).sum(1, dtype=np.int64), np.minimum(rows, 0).sum(1, dtype=np.int64)

    def accumulator_range(self, x: Value) -> Range:
        positive, negative = self.signed_weight_sums()
        low = min(x.low - self.input_zero, 0)  # padding adds zeros
        high = max(x.high - self.input_zero, 0)
        least = positive * low + negative * high + self.offsets
        most = positive * high + negative * low + self.offsets
        return int(least.min()), int(most.max())

    def accumulator_bound(self, magnitude: int = -LOWEST) -> int:
        """For inputs up to this magnitude, no partial sum is larger, in whatever order it is taken."""
        positive, negative = self.signed_weight_sums()
        return int(((positive - negative) * magnitude + np.abs(self.offsets)).max())

    def fits_float32(self, magnitude: int = -LOWEST) -> bool:
        """Whether float32 holds every partial sum, with the half that a shift's rounding adds."""
        half = self.rescale.half if self.rescale else 0
        return self.accumulator_bound(magnitude) + half <= FLOAT32_EXACT

    @property
    def needs_float64(self) -> bool:
        """Whether it is wide, and float32 might not hold its result."""
        return self.rescale is None and not self.fits_float32()

    def output_shape(self, x: Value) -> Shape:
        raise NotImplementedError

    def multiplications(self, x: Value) -> int:
        """Multiply-accumulates for one input."""
        return self.weight.size * math.prod(self.output_shape(x)) // len(self.weight)

    def infer(self, *inputs: Value) -> Value:
        (x,) = inputs
        shape = self.output_shape(x)
        accumulators = self.accumulator_range(x)
        return Value(shape, *(self.rescale.bounds(accumulators) if self.rescale else accumulators))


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
    """The base of `Conv` and `ConvTranspose`. Channels come first."""

    groups: int = 1

    @property
    def kernel(self) -> Shape:
        return self.weight.shape[2:]

    def _spatial_sizes(self, x: Value) -> Shape:
        require_spatial_axes(x, len(self.kernel))
        channels = self.weight.shape[1] * self.groups
        if x.shape[0] != channels:
            raise InputError(f"takes {channels} channels, but its input has shape {x.shape}.", subject="operand")
        return x.shape[1:]


@dataclass(frozen=True, eq=False, kw_only=True)
class Conv(Convolution):
    """Its padding holds the input's zero point, and so adds nothing to a sum."""

    stride: Shape
    padding: Widths
    dilation: Shape

    def output_shape(self, x: Value) -> Shape:
        sizes = padded_sizes(self._spatial_sizes(x), self.padding)
        return (len(self.weight), *window_positions(sizes, self.kernel, self.stride, self.dilation))


@dataclass(frozen=True, eq=False, kw_only=True)
class ConvTranspose(Convolution):
    """In two dimensions, with stride 2 and output padding 1. Importers write any other as a `Conv` on spread inputs."""

    padding: Shape

    def output_shape(self, x: Value) -> Shape:
        axes = zip(self._spatial_sizes(x), self.padding, self.kernel)
        sizes = tuple(2 * (size - padding) + taps - 1 for size, padding, taps in axes)
        if min(sizes) < 1:
            raise InputError(f"its padding leaves nothing of an input of shape {x.shape}.", "Is the sample too small?")
        return (len(self.weight), *sizes)

    def multiplications(self, x: Value) -> int:
        return self.weight.size * math.prod(x.shape[1:])


def swap_channels(weight: np.ndarray, groups: int) -> np.ndarray:
    """Convert a transposed convolution's weight from torch's layout to the graph's, or back."""
    grouped = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
    return grouped.reshape(-1, *grouped.shape[2:])
