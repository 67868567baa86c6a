"""Where a graph tensor's values lie in the file's tensor. They are moved only when an operator needs another order."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from bittrue.exporter.tflite.builder import TFLiteBuilder
from bittrue.files.tflite.model import Tensor
from bittrue.files.values import Shape
from bittrue.graph.ops import Value
from bittrue.graph.passes.rewrites import strided_runs

Positions = NDArray[np.int32]
_MOST_TRANSPOSED_AXES = 5  # beside the batch's


@dataclass(frozen=True, eq=False)
class LaidOut:
    tensor: Tensor
    value: Value
    positions: Positions  # of the value's shape: the position of each element in the flattened tensor
    _moved: dict[Shape, Tensor] = field(default_factory=dict, init=False)  # so that several readers share one move

    @classmethod
    def in_order(cls, tensor: Tensor, value: Value, order: Shape) -> "LaidOut":
        """The tensor holds the value with its axes in this order."""
        positions = np.arange(math.prod(value.shape), dtype=np.int32).reshape(permuted(value.shape, order))
        return cls(tensor, value, positions.transpose(np.argsort(order).tolist()))

    def is_in_order(self, order: Shape) -> bool:
        return bool((np.diff(self.positions.transpose(order).ravel()) == 1).all())

    def arranged(self, builder: TFLiteBuilder, order: Shape, shape: Shape | None = None) -> Tensor:
        """The values with their axes in this order, reshaped to `shape` if that is given."""
        if order not in self._moved:
            self._moved[order] = _move(builder, self.tensor, self.positions.transpose(order).ravel())
        return builder.reshape(self._moved[order], self._moved[order].shape if shape is None else shape)


def permuted(shape: Shape, order: Shape) -> Shape:
    return tuple(shape[axis] for axis in order)


def graph_order(value: Value) -> Shape:
    return tuple(range(len(value.shape)))


def channels_last(value: Value) -> Shape:
    """Only (channels, length) and (channels, height, width) have channels to move."""
    return (*graph_order(value)[1:], 0) if len(value.shape) in (2, 3) else graph_order(value)


def as_image(shape: Shape) -> Shape:
    """TFLite has no kernels for one dimension, so a sequence is an image of height 1."""
    return (1, *shape) if len(shape) == 2 else shape


def image_of(builder: TFLiteBuilder, x: LaidOut) -> Tensor:
    order = channels_last(x.value)
    return x.arranged(builder, order, as_image(permuted(x.value.shape, order)))


def cheapest_order(operands: Sequence[LaidOut]) -> Shape:
    """The order that the fewest operands must be moved for; channels-last, if that is one of them."""

    def own_order(positions: Positions) -> Shape:
        strides = [int(positions.take(min(1, size - 1), axis).flat[0]) for axis, size in enumerate(positions.shape)]
        return tuple(sorted(range(positions.ndim), key=lambda axis: -strides[axis]))

    orders = [
        channels_last(operands[0].value),
        graph_order(operands[0].value),
        *(own_order(x.positions) for x in operands),
    ]
    return max(dict.fromkeys(orders), key=lambda order: sum(x.is_in_order(order) for x in operands))


def axes_are_independent(positions: Positions) -> bool:
    """False after a reshape whose axes cut across those that the values are stored by."""
    first = (slice(1),) * positions.ndim
    edges = (positions[*first[:axis], :, *first[axis + 1 :]] for axis in range(positions.ndim))
    return np.array_equal(sum(edges), positions)


def _move(builder: TFLiteBuilder, x: Tensor, sources: Positions) -> Tensor:
    """A tensor that has, at each position, what `x` has at that position's source."""
    runs = strided_runs(sources)
    if runs is not None and len(runs) <= 1:
        return x
    if runs is None or len(runs) > _MOST_TRANSPOSED_AXES:
        return builder.gather(builder.reshape(x, (len(sources),)), 0, sources)
    stored = sorted(runs, key=lambda run: -run[1])
    return builder.transpose(x, tuple(length for length, _ in stored), tuple(map(stored.index, runs)))
