"""Operators on int8 tensors that each have a scale and a zero point."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bittrue.conversion.tflite_micro.scales import Grid
from bittrue.exporter.tflite.builder import TFLiteBuilder
from bittrue.files import UnsupportedError
from bittrue.files.tflite.model import Tensor
from bittrue.files.values import HIGHEST, LOWEST, Array, Shape
from bittrue.graph.ops import Widths, resized

_MOST_JOINED = 10  # that tflite-micro concatenates at once
_MOST_SLICES = 200
_MOST_AXES = 3  # beside the batch's, for most of its kernels


def grid_of(x: Tensor) -> Grid:
    assert x.scale is not None
    return Grid(x.scale, x.zero_point)


class Int8Builder(TFLiteBuilder):
    def op(self, kind: str, *inputs: Tensor, grid: Grid | None = None, **rest: Any) -> Tensor:
        """The result has the first input's grid, unless another is given."""
        scale, zero = grid or grid_of(inputs[0])
        return super().op(kind, *inputs, dtype=np.int8, scale=scale, zero=zero, **rest)

    def stored(self, values: ArrayLike, grid: Grid) -> Tensor:
        steps = np.rint(np.atleast_1d(values) / grid.scale) + grid.zero_point
        tensor = self.constant(steps.clip(LOWEST, HIGHEST), np.int8, scale=grid.scale)
        tensor.set_quantization(grid.scale, grid.zero_point)
        return tensor

    def by_channel(self, values: Array, steps: Array, dtype: Any, role: str, axis: int = 0) -> Tensor:
        """`values` have their channels first, and the tensor has them at `axis`."""
        whole, limits = np.rint(values / steps.reshape(-1, *[1] * (values.ndim - 1))), np.iinfo(dtype)
        tensor = self.constant(whole.clip(limits.min, limits.max).swapaxes(0, axis), dtype, role, float(steps[0]))
        if (steps != steps[0]).any():
            tensor.set_quantization(steps, axis=axis)
        return tensor

    def requantized(self, x: Tensor, grid: Grid) -> Tensor:
        return x if grid_of(x) == grid else self.op("QUANTIZE", x, grid=grid)

    def limited(self, x: Tensor, low: float, high: float) -> Tensor:
        """Clamped, unless saturation sees to that."""
        grid = grid_of(x)
        if low / grid.scale + grid.zero_point > LOWEST + 0.5:
            x = self.op("MAXIMUM", x, self.stored(low, grid))
        if high / grid.scale + grid.zero_point < HIGHEST - 0.5:
            x = self.op("MINIMUM", x, self.stored(high, grid))
        return x

    def transpose(self, x: Tensor, shape: Shape, order: Shape) -> Tensor:
        """With more axes than tflite-micro transposes, one is brought forward at a time."""
        if len(shape) <= _MOST_AXES + 1:
            return super().transpose(x, shape, order)
        axes = list(range(len(shape)))
        for place, axis in enumerate(order):
            if (at := axes.index(axis)) > place:
                parts = (axes[:place], axes[place:at], [axis], axes[at + 1 :])
                x = super().transpose(x, tuple(math.prod(shape[i] for i in part) for part in parts), (0, 2, 1, 3))
                axes.insert(place, axes.pop(at))
        return x

    def _around(self, x: Tensor, axis: int) -> Tensor:
        """With three axes, of which this one is the second."""
        return self.reshape(x, (math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])))

    def pad(self, x: Tensor, widths: Widths) -> Tensor:
        if len(x.shape) <= _MOST_AXES:
            return super().pad(x, widths)
        for axis in (axis for axis, width in enumerate(widths) if any(width)):
            y = super().pad(self._around(x, axis), ((0, 0), widths[axis], (0, 0)))
            x = self.reshape(y, resized(x.shape, axis, y.shape[1]))
        return x

    def concatenate(self, parts: list[Tensor], axis: int) -> Tensor:
        if len(parts[0].shape) > _MOST_AXES:
            y = self.concatenate([self._around(x, axis) for x in parts], 1)
            return self.reshape(y, resized(parts[0].shape, axis, y.shape[1]))
        while len(parts) > _MOST_JOINED:
            parts = [super().concatenate(parts[:_MOST_JOINED], axis), *parts[_MOST_JOINED:]]
        return super().concatenate(parts, axis)

    def gather(self, x: Tensor, axis: int, indices: ArrayLike) -> Tensor:
        """As a resize where it is one, and otherwise as slices that are joined."""
        picks, size = np.asarray(indices), x.shape[axis]
        if len(x.shape) > _MOST_AXES:
            return self.reshape(self.gather(self._around(x, axis), 1, picks), resized(x.shape, axis, len(picks)))
        if (factor := len(picks) // size) > 1 and np.array_equal(picks, np.arange(size).repeat(factor)):
            is_image = len(x.shape) == 3 and axis < 2
            image = x if is_image else self._around(x, axis)
            shape = resized(image.shape, axis if is_image else 1, len(picks))
            y = self.op("RESIZE_NEAREST_NEIGHBOR", image, self.constant(shape[:2], np.int32), shape=shape)
            return self.reshape(y, resized(x.shape, axis, len(picks)))
        spans: list[range] = []
        for index in picks.tolist():
            step = 0 if not spans else index - spans[-1][-1]
            joins = step > 0 and (len(spans[-1]) == 1 or step == spans[-1].step)
            spans[len(spans) - joins :] = [range(spans[-1][0], index + 1, step) if joins else range(index, index + 1)]
            if len(spans) > _MOST_SLICES:
                raise UnsupportedError(f"it picks values in more than {_MOST_SLICES} runs. Do that on the host.")
        return self.concatenate([self.slice(x, axis, span) for span in spans], axis)
