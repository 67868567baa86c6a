"""Strided views of buffers, like NumPy's, for tensors that do not exist yet.

A program keeps its tensors in one block of memory, the *arena*. A `Buffer` is a part of it whose position is planned
later, and a `View` says where a tensor's values lie in a buffer. Most reshapes, transpositions and slices only make a
new view, and cost nothing when the program runs.

A buffer can have *margins*: padding around the tensor, filled in advance, so that a convolution needs no padded copy.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from bittrue.files.values import Array, Shape
from bittrue.graph.ops import Widths, resized


@dataclass(eq=False)
class Buffer:
    size: int  # in bytes, for one input
    # The margins before and after each axis. The key is the axis's size and stride, which a transposition keeps.
    margins: dict[tuple[int, int], tuple[int, int]] = field(default_factory=dict)
    fill: int = 0  # the value that the margins hold


@dataclass(frozen=True)
class View:
    buffer: Buffer
    start: int  # the position of the first value in the buffer
    shape: Shape
    strides: Shape  # in bytes
    offset: int  # the stored byte is the value plus this offset
    item_size: int = 1  # 2 for int16, and 4 for int32 or float32 values. Those have no offset
    is_inside: bool = False  # whether this is the part of the buffer that the margins surround

    def positions(self) -> Array:
        """The position of each value in the buffer, in row-major order."""
        return grid(self.shape, self.strides) + self.start

    def is_dense_along(self, axis: int) -> bool:
        return self.shape[axis] == 1 or self.strides[axis] == self.item_size

    @property
    def inner_axis(self) -> int:
        """The axis along which the values are adjacent in memory, or the last axis if there is none."""
        for axis, size in enumerate(self.shape):
            if size > 1 and self.is_dense_along(axis):
                return axis
        return len(self.shape) - 1

    def transposed(self, order: Sequence[int]) -> "View":
        shape = tuple(self.shape[axis] for axis in order)
        strides = tuple(self.strides[axis] for axis in order)
        return replace(self, shape=shape, strides=strides)

    def sliced(self, axis: int, first: int, count: int, step: int = 1) -> "View":
        return replace(
            self,
            start=self.start + first * self.strides[axis],
            shape=resized(self.shape, axis, count),
            strides=resized(self.strides, axis, self.strides[axis] * step),
        )

    def window_starts(self, output_size: Shape, stride: Shape) -> "View":
        """For an image with its channels first: the first byte of the window of each output pixel."""
        strides = tuple(pixel_stride * step for pixel_stride, step in zip(self.strides[1:], stride))
        return replace(self, shape=output_size, strides=strides)

    def window_taps(self, window: Shape, dilation: Shape) -> Array:
        """For an image with its channels first: how far each pixel of a window lies from the window's first byte."""
        return grid(window, np.multiply(self.strides[1:], dilation))

    def broadcast(self, shape: Shape) -> "View":
        strides = tuple(stride if size > 1 else 0 for size, stride in zip(self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def reshaped(self, shape: Shape) -> "View | None":
        """The same values in another shape, or None if they would have to move.

        Each new axis, from the last, must be cut out of one evenly strided stretch of the old ones.
        """
        stretches = merged_loops(self.shape, self.strides)
        strides: list[int] = []
        for new_size in reversed(shape):
            if new_size == 1:
                strides.insert(0, 0)
                continue
            size, stride = stretches.pop()
            if size % new_size:
                return None
            if size > new_size:
                stretches.append((size // new_size, stride * new_size))
            strides.insert(0, stride)
        return replace(self, shape=shape, strides=tuple(strides))

    def padded(self, widths: Widths, fill: int) -> "View | None":
        """The view widened into its buffer's margins, or None if they are too narrow or hold another value."""
        view = self
        for axis, (size, stride, (before, after)) in enumerate(zip(self.shape, self.strides, widths)):
            if not before and not after:
                continue
            if not self.is_inside or fill != self.buffer.fill:
                return None
            room_before, room_after = self.buffer.margins.get((size, stride), (0, 0))
            if before > room_before or after > room_after:
                return None
            view = replace(view.sliced(axis, -before, before + size + after), is_inside=False)
        return view


def grid(shape: Iterable[int], strides: Iterable[int]) -> Array:
    """The distance of each element of a strided array from its first, in row-major order."""
    along_axes = (np.arange(size) * stride for size, stride in zip(shape, strides) if size > 1)
    return functools.reduce(np.add.outer, along_axes, np.zeros(1, np.int64)).ravel()


def merged_loops(shape: Sequence[int], *strides_of_views: Sequence[int]) -> list[tuple[int, ...]]:
    """The fewest nested loops that walk through several views of one shape together, outermost first.

    A loop is its count, followed by its stride in each view. Two axes merge if they continue each other in every view.
    """
    loops: list[tuple[int, ...]] = []
    for size, *strides in zip(shape, *strides_of_views):
        if loops:
            outer_count, *outer_strides = loops[-1]
            if all(outer == size * inner for outer, inner in zip(outer_strides, strides)):
                loops[-1] = (outer_count * size, *strides)
                continue
        if size > 1:
            loops.append((size, *strides))
    return loops


def rounded_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def allocated(shape: Shape, axis: int, offset: int, multiple: int = 1, item_size: int = 1) -> View:
    """A view of a new buffer. `axis` is innermost in memory, and has room for its size rounded up to `multiple`."""
    row_bytes = rounded_up(shape[axis], multiple) * item_size
    rows = resized(shape, axis, 1)
    strides = tuple(row_bytes * math.prod(rows[index + 1 :]) for index in range(len(shape)))
    buffer = Buffer(size=row_bytes * math.prod(rows))
    return View(buffer, 0, shape, resized(strides, axis, item_size), offset, item_size)
