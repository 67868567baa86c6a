"""The *moves* that rearrange an input's or an output's values. Each is called on a batch, and returns a NumPy array."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from bittrue.files import UnsupportedError, sizes_text, values
from bittrue.files.values import Array, Shape
from bittrue.graph import ops
from bittrue.graph.passes.rewrites import strided_runs


@dataclass(frozen=True)
class Reshape:
    shape: Shape

    def result_shape(self, shape: Shape) -> Shape:
        if math.prod(shape) != math.prod(self.shape):
            raise ValueError(f"{shape} cannot be reshaped to {self.shape}")
        return self.shape

    def __call__(self, batch: Any) -> Array:
        return values.as_array(batch).reshape(len(batch), *self.shape)

    def __str__(self) -> str:
        return f"reshape to {sizes_text(self.shape) or 'one number'}"


@dataclass(frozen=True)
class Transpose:
    """Axis `i` of the result is axis `order[i]` of the operand."""

    order: Shape

    def result_shape(self, shape: Shape) -> Shape:
        if sorted(self.order) != list(range(len(shape))):
            raise ValueError(f"{self.order} is no order of the axes of {shape}")
        return tuple(shape[axis] for axis in self.order)

    def __call__(self, batch: Any) -> Array:
        return values.as_array(batch).transpose(0, *(axis + 1 for axis in self.order))

    def __str__(self) -> str:
        return f"transpose to the order {self.order}"


@dataclass(frozen=True)
class Pad:
    """Adds an integer before and after each axis. A tuple has one for each index of the first axis."""

    widths: ops.Widths
    value: int | tuple[int, ...] = 0

    def result_shape(self, shape: Shape) -> Shape:
        if min(map(min, self.widths)) < 0:
            raise ValueError("a padding is negative")
        padded = tuple(before + size + after for size, (before, after) in zip(shape, self.widths, strict=True))
        if isinstance(self.value, tuple) and len(self.value) != padded[0]:
            raise ValueError(f"a padding has {len(self.value)} values for {padded[0]} channels")
        return padded

    def __call__(self, batch: Any) -> Array:
        operand = values.as_array(batch)
        shape = operand.shape[1:]
        padded = np.empty((len(operand), *self.result_shape(shape)), operand.dtype)
        padded[:] = np.reshape(self.value, (-1, *[1] * (len(shape) - 1)))
        inside = [slice(before, before + size) for size, (before, _) in zip(shape, self.widths)]
        padded[:, *inside] = operand
        return padded

    def __str__(self) -> str:
        return f"pad by {self.widths} with {self.value}"


@dataclass(frozen=True)
class Strided:
    """The positions that nested loops visit: `start + sum(index[k] * steps[k])`, with `index[k] < counts[k]`.

    The outermost loop comes first. A step may be zero or negative.
    """

    start: int
    counts: Shape
    steps: Shape

    @property
    def size(self) -> int:
        return math.prod(self.counts)

    def positions(self) -> Array:
        visited = np.array([self.start])
        for count, step in zip(self.counts, self.steps, strict=True):
            visited = np.add.outer(visited, np.arange(count) * step).ravel()
        return visited

    def __str__(self) -> str:
        loops = [f"{step} * (0..{count - 1})" for count, step in zip(self.counts, self.steps)]
        return " + ".join([str(self.start), *loops])


@dataclass(frozen=True)
class Pick:
    """Keeps the positions of its `parts` along one axis, in that order: a slice, a reversal, or overlapping windows."""

    axis: int
    parts: tuple[Strided, ...]

    @classmethod
    def of_positions(cls, axis: int, positions: Sequence[int]) -> "Pick":
        offsets = np.array(positions) - positions[0]
        loops = strided_runs(offsets)
        if loops is None:
            return cls(axis, _merge_alike(_even_runs(positions)))
        counts = tuple(count for count, _ in loops)
        steps = tuple(step for _, step in loops)
        return cls(axis, (Strided(int(positions[0]), counts, steps),))

    def positions(self) -> Array:
        return np.concatenate([part.positions() for part in self.parts])

    def result_shape(self, shape: Shape) -> Shape:
        if not 0 <= self.axis < len(shape):
            raise ValueError(f"{shape} has no axis {self.axis}")
        result = ops.resized(shape, self.axis, sum(part.size for part in self.parts))
        values.check_size(result)
        positions = self.positions()
        if positions.min() < 0 or positions.max() >= shape[self.axis]:
            raise ValueError(f"a position lies outside axis {self.axis} of {shape}")
        return result

    def __call__(self, batch: Any) -> Array:
        return values.as_array(batch).take(self.positions(), self.axis + 1)

    def __str__(self) -> str:
        return f"pick {'; '.join(map(str, self.parts))} on axis {self.axis}"


Move: TypeAlias = Reshape | Transpose | Pad | Pick


def _even_runs(positions: Sequence[int]) -> list[Strided]:
    """Cut the positions into stretches that each go in even steps."""
    runs = []
    first = 0
    while first < len(positions):
        end = first + 1
        step = positions[end] - positions[first] if end < len(positions) else 1
        while end < len(positions) and positions[end] - positions[end - 1] == step:
            end += 1
        runs.append(Strided(int(positions[first]), (end - first,), (int(step),)))
        first = end
    return runs


def _merge_alike(runs: list[Strided]) -> tuple[Strided, ...]:
    """Neighbouring runs of one length and step, which start in even steps, get an outer loop."""
    merged = [runs[0]]
    for run in runs[1:]:
        last = merged[-1]
        distance = run.start - last.start
        is_alike = (last.counts[-1:], last.steps[-1:]) == (run.counts, run.steps)
        if is_alike and len(last.counts) == 1:
            merged[-1] = Strided(last.start, (2, *run.counts), (distance, *run.steps))
        elif is_alike and distance == last.counts[0] * last.steps[0]:
            merged[-1] = Strided(last.start, (last.counts[0] + 1, *run.counts), last.steps)
        else:
            merged.append(run)
    return tuple(merged)


def move_of(op: ops.Op) -> Move:
    """The move that does what this operation of a graph does."""
    match op:
        case ops.Reshape():
            return Reshape(tuple(op.shape))
        case ops.Transpose():
            return Transpose(tuple(op.order))
        case ops.Pad():
            return Pad(op.widths, op.value)
        case ops.Take():
            return Pick.of_positions(op.axis, op.indices)
    raise UnsupportedError(f"a layout cannot hold the operation {type(op).__name__}.")


def transposing(order: Sequence[int]) -> tuple[Move, ...]:
    """The moves that put the axes in this order: none if they have it already."""
    return () if list(order) == sorted(order) else (Transpose(tuple(map(int, order))),)
