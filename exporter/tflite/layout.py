"""Where the elements of a graph's tensor lie in the file's tensor.

A graph puts channels first, and TFLite's convolutions and pooling want them last. To transpose around each layer would
be slow. So a `LaidOut` records the position of each element, and data is moved only when an operator needs another
order. Most reshapes and transposes of the graph then change only that record, and add no operator to the file.

An *order* lists the graph's axes as the file stores them, outermost first: (1, 2, 0) is channels-last for an image.
No shape or order here counts the batch axis.
"""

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
_MOST_TRANSPOSED_AXES = 5  # what TRANSPOSE takes, beside the batch axis


@dataclass(frozen=True, eq=False)
class LaidOut:
    """A value of the graph, the file's tensor that holds it, and where in that tensor each element is."""

    tensor: Tensor
    value: Value
    positions: Positions  # has the value's shape, and gives each element's index in the flattened tensor
    _moved: dict[Shape, Tensor] = field(default_factory=dict, init=False)  # by order, so that readers share a move

    @classmethod
    def in_order(cls, tensor: Tensor, value: Value, order: Shape) -> "LaidOut":
        """Describe a tensor that holds the value with its axes in this order. No data is moved."""
        positions = np.arange(math.prod(value.shape), dtype=np.int32).reshape(permuted(value.shape, order))
        inverse_order = np.argsort(order).tolist()
        return cls(tensor, value, positions.transpose(inverse_order))

    def is_in_order(self, order: Shape) -> bool:
        """Whether the tensor already holds the value with its axes in this order."""
        sources = self.positions.transpose(order).ravel()
        return bool((np.diff(sources) == 1).all())

    def arranged(self, builder: TFLiteBuilder, order: Shape, shape: Shape | None = None) -> Tensor:
        """A tensor that holds the value in this order, which is moved there if need be.

        Without `shape`, only the sequence of the elements is certain, and the tensor may have any shape.
        """
        if order not in self._moved:
            sources = self.positions.transpose(order).ravel()
            self._moved[order] = _move(builder, self.tensor, sources)
        moved = self._moved[order]
        return moved if shape is None else builder.reshape(moved, shape)


def permuted(shape: Shape, order: Shape) -> Shape:
    return tuple(shape[axis] for axis in order)


def graph_order(value: Value) -> Shape:
    """The order that leaves every axis where the graph has it."""
    return tuple(range(len(value.shape)))


def channels_last(value: Value) -> Shape:
    """The order that TFLite's kernels use. Only (channels, length) and (channels, height, width) have channels."""
    order = graph_order(value)
    return (*order[1:], 0) if len(order) in (2, 3) else order


def as_image(shape: Shape) -> Shape:
    """Turn (length, channels) into an image of height 1, since TFLite has no one-dimensional kernels."""
    return (1, *shape) if len(shape) == 2 else shape


def image_of(builder: TFLiteBuilder, operand: LaidOut) -> Tensor:
    """The operand as (height, width, channels), for a convolution or a pooling operator."""
    order = channels_last(operand.value)
    return operand.arranged(builder, order, as_image(permuted(operand.value.shape, order)))


def cheapest_order(operands: Sequence[LaidOut]) -> Shape:
    """The order for which the fewest operands must be moved. Channels-last wins a tie, and then the graph's order."""
    value = operands[0].value
    candidates = [channels_last(value), graph_order(value)]
    candidates += [_order_by_stride(operand.positions) for operand in operands]

    def operands_in(order: Shape) -> int:
        return sum(operand.is_in_order(order) for operand in operands)

    return max(dict.fromkeys(candidates), key=operands_in)


def _order_by_stride(positions: Positions) -> Shape:
    """The axes from the largest stride to the smallest. If the elements lie in any order at all, it is this one."""

    def stride(axis: int) -> int:
        if positions.shape[axis] == 1:
            return 0
        return int(positions.take(1, axis).flat[0])  # the first element is at position 0

    return tuple(sorted(range(positions.ndim), key=stride, reverse=True))


def axes_are_independent(positions: Positions) -> bool:
    """Whether each position is a sum of one offset for each axis.

    That stops being so after a reshape whose new axes cut across those by which the elements are stored.
    """
    origin = (slice(1),) * positions.ndim
    offsets_by_axis = [positions[*origin[:axis], :, *origin[axis + 1 :]] for axis in range(positions.ndim)]
    return np.array_equal(sum(offsets_by_axis), positions)


def _move(builder: TFLiteBuilder, tensor: Tensor, sources: Positions) -> Tensor:
    """A tensor whose element i is element `sources[i]` of this one, both flattened.

    If nested loops visit the sources, this is a TRANSPOSE with an axis for each loop. Otherwise it takes a GATHER.
    """
    loops = strided_runs(sources)  # the length and the stride of each
    if loops is None or len(loops) > _MOST_TRANSPOSED_AXES:
        flattened = builder.reshape(tensor, (len(sources),))
        return builder.gather(flattened, 0, sources)
    if len(loops) <= 1:
        return tensor
    loops_as_stored = sorted(loops, key=lambda loop: loop[1], reverse=True)
    stored_shape = tuple(length for length, _ in loops_as_stored)
    order = tuple(loops_as_stored.index(loop) for loop in loops)
    return builder.transpose(tensor, stored_shape, order)
