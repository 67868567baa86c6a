"""Building operators on int8 or int16 tensors that have a scale and a zero point, within the limits of tflite-micro."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bittrue.conversion.tflite_micro.scales import Quantization
from bittrue.exporter.tflite.builder import TFLiteBuilder
from bittrue.files import UnsupportedError
from bittrue.files.tflite.model import Tensor
from bittrue.files.values import Array, Shape
from bittrue.graph.ops import Widths, resized
from bittrue.importer.tflite.operators import READERS

_MOST_CONCATENATED = 10  # tensors in one CONCATENATION
_MOST_SLICES = 200
# These two do not count the batch axis.
_MOST_AXES = 3
_MOST_TRANSPOSED_AXES = 4


def quantization_of(tensor: Tensor) -> Quantization:
    assert tensor.scale is not None
    return Quantization(tensor.scale, tensor.zero_point)


def has_only_int8_kernel(kind: str) -> bool:
    """Whether it is an operator of tflite-micro that takes no int16."""
    return kind in READERS and not any(
        signature.startswith(("int16", "int8, int16 -> int16")) for signature in READERS[kind]
    )


def _as_ranges(indices: list[int]) -> list[range]:
    """The indices as ascending runs with even steps, each as long as it can be."""
    runs: list[range] = []
    for index in indices:
        step = index - runs[-1][-1] if runs else 0
        if step > 0 and (len(runs[-1]) == 1 or step == runs[-1].step):
            runs[-1] = range(runs[-1].start, index + 1, step)
        else:
            runs.append(range(index, index + 1))
    return runs


def single_axis_moves(shape: Shape, order: Shape) -> Iterator[Shape]:
    """A transposition as steps that each bring one axis forward, and so need only four axes whatever the rank is.

    For each step, the tensor is given the shape that is yielded, and then its second and third axes are swapped.
    """
    current_order = list(range(len(shape)))
    for wanted_index, axis in enumerate(order):
        index = current_order.index(axis)
        if index == wanted_index:
            continue
        in_place = current_order[:wanted_index]
        overtaken = current_order[wanted_index:index]
        behind = current_order[index + 1 :]
        groups = (in_place, overtaken, [axis], behind)
        yield tuple(math.prod(shape[member] for member in group) for group in groups)
        current_order = [*in_place, axis, *overtaken, *behind]


def merged_axes(shapes: list[Shape]) -> list[Shape]:
    """Shapes of one rank, with neighbouring axes merged wherever they broadcast in the same way."""
    merged: list[list[int]] = []
    for sizes in zip(*shapes):
        if max(sizes) == 1:
            continue
        if merged and [size == 1 for size in sizes] == [size == 1 for size in merged[-1]]:
            merged[-1] = [outer * inner for outer, inner in zip(merged[-1], sizes)]
        else:
            merged.append(list(sizes))
    return [tuple(sizes[index] for sizes in merged) or (1,) for index in range(len(shapes))]


class Int8Builder(TFLiteBuilder):
    """It overrides the operators that only move values, to express those that tflite-micro lacks by those it has."""

    def __init__(self, dtype: str = "int8") -> None:
        super().__init__()
        self.dtype = dtype  # of the activations: "int8" or "int16"
        self._bounds: dict[Shape, Tensor] = {}

    def op(self, kind: str, *inputs: Tensor, quantization: Quantization | None = None, **rest: Any) -> Tensor:
        """Add an operator. Its result is an activation with this quantization, or else is just like the first input."""
        dtype = self.dtype if quantization else inputs[0].dtype
        if dtype == "int32":  # indices, which have no scale
            return super().op(kind, *inputs, **rest)
        if dtype == "int16" and has_only_int8_kernel(kind):
            raise UnsupportedError(f"it needs {kind}, which has no kernel for int16. Leave out --activation-bits.")
        if dtype == "int16" and kind in ("ADD", "SUB"):
            rest["potScaleInt16"] = False  # or else the desktop's LiteRT takes another kernel for powers of two
        scale, zero_point = quantization or quantization_of(inputs[0])
        return super().op(kind, *inputs, dtype=dtype, scale=scale, zero=zero_point, **rest)

    def quantized_constant(self, real_values: ArrayLike, quantization: Quantization, dtype: str = "") -> Tensor:
        """It has the type of the activations, unless another is given."""
        limits = np.iinfo(dtype or self.dtype)
        integers = np.rint(np.atleast_1d(real_values) / quantization.scale) + quantization.zero_point
        tensor = self.constant(integers.clip(limits.min, limits.max), limits.dtype, scale=quantization.scale)
        tensor.set_quantization(quantization.scale, quantization.zero_point)
        return tensor

    def per_channel_constant(self, real_values: Array, scales: Array, dtype: Any, role: str, axis: int = 0) -> Tensor:
        """A weight or a bias. `real_values` has its channels first, and the tensor gets them at `axis`."""
        integers = np.rint(real_values / scales.reshape(-1, *[1] * (real_values.ndim - 1)))
        limits = np.iinfo(dtype)
        tensor = self.constant(integers.clip(limits.min, limits.max).swapaxes(0, axis), dtype, role, float(scales[0]))
        if (scales != scales[0]).any():
            tensor.set_quantization(scales, axis=axis)
        return tensor

    def requantize(self, x: Tensor, quantization: Quantization) -> Tensor:
        is_there = x.dtype == self.dtype and quantization_of(x) == quantization
        return x if is_there else self.op("QUANTIZE", x, quantization=quantization)

    def relu(self, x: Tensor, quantization: Quantization) -> Tensor:
        """Older builds have no RELU for int16, so there it is the fused activation of an ADD of zero."""
        if x.dtype != "int16":
            return self.op("RELU", x, quantization=quantization)
        x = self.requantize(x, quantization)
        return self.op("ADD", x, self.quantized_constant(0.0, quantization), fusedActivationFunction="RELU")

    def clamp_to_real(self, x: Tensor, low: float, high: float) -> Tensor:
        """Clamp to real limits. A limit at or beyond the end of the type needs no operator."""
        limits = np.iinfo(x.dtype)
        quantization = quantization_of(x)
        scale, zero_point = quantization
        if low == 0 and x.dtype == "int16":  # older builds have no MAXIMUM for int16
            x = self.relu(x, quantization)
        elif low / scale + zero_point > limits.min + 0.5:
            x = self.op("MAXIMUM", x, self.quantized_constant(low, quantization))
        if high / scale + zero_point < limits.max - 0.5:
            x = self.op("MINIMUM", x, self.quantized_constant(high, quantization))
        return x

    def crop(self, x: Tensor, starts: Shape, shape: Shape) -> Tensor:
        """With SLICE, which is several times as fast on a microcontroller as STRIDED_SLICE."""
        if shape == x.shape:
            return x
        return self.op("SLICE", x, self._bound((0, *starts)), self._bound((-1, *shape)), shape=shape)

    def _bound(self, values: Shape) -> Tensor:
        """Slices share their bounds, since an unrolled layer has thousands."""
        if values not in self._bounds:
            self._bounds[values] = self.constant(values, np.int32)
        return self._bounds[values]

    def _with_three_axes(self, x: Tensor, axis: int) -> Tensor:
        """Reshaped so that this axis is the second of three."""
        return self.reshape(x, (math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])))

    def transpose(self, x: Tensor, shape: Shape, order: Shape) -> Tensor:
        """With too many axes for one TRANSPOSE, the axes are brought to their places one at a time."""
        if len(shape) <= _MOST_TRANSPOSED_AXES:
            return super().transpose(x, shape, order)
        for merged_shape in single_axis_moves(shape, order):
            x = super().transpose(x, merged_shape, (0, 2, 1, 3))
        return x

    def pad(self, x: Tensor, widths: Widths) -> Tensor:
        if len(x.shape) <= _MOST_AXES:
            return super().pad(x, widths)
        for axis, width in enumerate(widths):
            if any(width):
                padded = super().pad(self._with_three_axes(x, axis), ((0, 0), width, (0, 0)))
                x = self.reshape(padded, resized(x.shape, axis, padded.shape[1]))
        return x

    def concatenate(self, parts: list[Tensor], axis: int) -> Tensor:
        if len(parts[0].shape) > _MOST_AXES:
            joined = self.concatenate([self._with_three_axes(part, axis) for part in parts], axis=1)
            return self.reshape(joined, resized(parts[0].shape, axis, joined.shape[1]))
        while len(parts) > _MOST_CONCATENATED:
            starts = range(0, len(parts), _MOST_CONCATENATED)
            parts = [self.concatenate(parts[start : start + _MOST_CONCATENATED], axis) for start in starts]
        return super().concatenate(parts, axis)

    def gather(self, x: Tensor, axis: int, indices: ArrayLike) -> Tensor:
        """As a resize if it repeats each value alike, and otherwise as concatenated slices, unless those are many."""
        indices = np.asarray(indices)
        result_shape = resized(x.shape, axis, len(indices))
        if len(x.shape) > _MOST_AXES:
            return self.reshape(self.gather(self._with_three_axes(x, axis), 1, indices), result_shape)

        repeats = len(indices) // x.shape[axis]
        if repeats > 1 and np.array_equal(indices, np.arange(x.shape[axis]).repeat(repeats)):
            is_row_or_column = len(x.shape) == 3 and axis < 2
            image = x if is_row_or_column else self._with_three_axes(x, axis)
            shape = resized(image.shape, axis if is_row_or_column else 1, len(indices))
            enlarged = self.op("RESIZE_NEAREST_NEIGHBOR", image, self.constant(shape[:2], np.int32), shape=shape)
            return self.reshape(enlarged, result_shape)

        runs = _as_ranges(indices.tolist())
        if len(runs) > _MOST_SLICES:
            return super().gather(x, axis, indices)
        return self.concatenate([self.slice(x, axis, run) for run in runs], axis)
