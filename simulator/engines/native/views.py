"""Where a tensor's values lie in the arena. Most reshapes, transpositions and slices only change the view."""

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
    margins: dict[tuple[int, int], tuple[int, int]] = field(default_factory=dict)  # by an axis's size and stride
    fill: int = 0  # the value that they hold


@dataclass(frozen=True)
class View:
    buffer: Buffer
    start: int
    shape: Shape
    strides: Shape  # in bytes
    offset: int  # a stored byte, less its value
    item_size: int = 1  # 4 for wide outputs
    is_inside: bool = False  # the margins, which only then lie around it

    def positions(self) -> Array:
        """Of each value in the buffer, in order."""
        return grid(self.shape, self.strides) + self.start

    def is_dense_along(self, axis: int) -> bool:
        return self.shape[axis] == 1 or self.strides[axis] == self.item_size

    @property
    def inner_axis(self) -> int:
        """The axis along which the values are neighbours, or else the last."""
        found = (axis for axis, size in enumerate(self.shape) if size > 1 and self.is_dense_along(axis))
        return next(found, len(self.shape) - 1)

    def transposed(self, order: Sequence[int]) -> "View":
        return replace(self, shape=tuple(self.shape[i] for i in order), strides=tuple(self.strides[i] for i in order))

    def sliced(self, axis: int, first: int, count: int, step: int = 1) -> "View":
        start, strides = self.start + first * self.strides[axis], resized(self.strides, axis, self.strides[axis] * step)
        return replace(self, start=start, shape=resized(self.shape, axis, count), strides=strides)

    def window_starts(self, positions: Shape, stride: Shape) -> "View":
        """For an image with its channels first: the first byte of a window at each of so many positions."""
        return replace(self, shape=positions, strides=tuple(a * b for a, b in zip(self.strides[1:], stride)))

    def window_taps(self, window: Shape, dilation: Shape) -> Array:
        """For an image with its channels first: how far each tap of a window lies from the window's first byte."""
        return grid(window, np.multiply(self.strides[1:], dilation))

    def broadcast(self, shape: Shape) -> "View":
        return replace(self, shape=shape, strides=tuple(s * (n > 1) for n, s in zip(self.shape, self.strides)))

    def reshaped(self, shape: Shape) -> "View | None":
        """None if the values would have to move."""
        runs, strides = merged(self.shape, self.strides), list[int]()
        for wanted in reversed(shape):
            size, stride = runs.pop() if wanted > 1 else (1, 0)
            if size % wanted:
                return None
            runs += [(size // wanted, stride * wanted)] * (size > wanted)
            strides.insert(0, stride)
        return replace(self, shape=shape, strides=tuple(strides))

    def padded(self, widths: Widths, fill: int) -> "View | None":
        """None unless the buffer has such margins."""
        view = self
        for axis, (size, stride, (before, after)) in enumerate(zip(self.shape, self.strides, widths)):
            if before or after:
                room = self.buffer.margins.get((size, stride), (0, 0)) if self.is_inside else (0, 0)
                if before > room[0] or after > room[1] or fill != self.buffer.fill:
                    return None
                view = replace(view.sliced(axis, -before, before + size + after), is_inside=False)
        return view


def grid(shape: Iterable[int], strides: Iterable[int]) -> Array:
    steps = (np.arange(size) * stride for size, stride in zip(shape, strides) if size > 1)
    return functools.reduce(np.add.outer, steps, np.zeros(1, np.int64)).ravel()


def merged(shape: Sequence[int], *strides: Sequence[int]) -> list[tuple[int, ...]]:
    """The fewest nested loops that visit the same places in some views: each one's count, and its stride in each."""
    loops: list[tuple[int, ...]] = []
    for size, *steps in zip(shape, *strides):
        if loops and all(outer == size * step for outer, step in zip(loops[-1][1:], steps)):
            loops[-1] = (loops[-1][0] * size, *steps)
        elif size > 1:
            loops.append((size, *steps))
    return loops


def rounded_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def allocated(shape: Shape, axis: int, offset: int, multiple: int = 1, item_size: int = 1) -> View:
    """In a new buffer, with `axis` innermost and its length rounded up to a multiple."""
    outer, pitch = resized(shape, axis, 1), rounded_up(shape[axis], multiple) * item_size
    strides = tuple(pitch * math.prod(outer[index + 1 :]) for index in range(len(shape)))
    return View(Buffer(pitch * math.prod(outer)), 0, shape, resized(strides, axis, item_size), offset, item_size)
