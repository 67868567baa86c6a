"""The interpreter's sums of products."""

import functools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from bittrue.files.values import Array, Shape
from bittrue.graph import ops
from bittrue.graph.ops import Int64Array

Float64Array = NDArray[np.float64]


def accumulate(op: ops.Weighted, x: Int64Array) -> Int64Array:
    """The accumulators for a batch, with the bias in them."""
    # NumPy multiplies float64 matrices many times faster than int64 ones, and these sums stay far below 2**53.
    weight = op.weight.astype(np.float64)
    values = np.subtract(x, op.input_zero, dtype=np.float64)
    if isinstance(op, ops.Conv):
        sums = _convolve(op, values, weight)
    elif isinstance(op, ops.ConvTranspose):
        sums = _scatter(op, values, weight)
    else:
        sums = values @ weight.T
    return sums.astype(np.int64) + op.by_channel(op.offsets)


def taps(x: Array, window: Shape, stride: Shape, dilation: Shape) -> Iterator[tuple[Shape, Array]]:
    """For each tap of the window: its position in the window, and the values that it meets as the window slides."""
    for tap in np.ndindex(window):
        spans = []
        for index, size, length, step, gap in zip(tap, x.shape[2:], window, stride, dilation):
            taps_after = length - 1 - index
            spans.append(slice(index * gap, size - taps_after * gap, step))
        yield tap, x[:, :, *spans]


def _mix_channels(x: Float64Array, matrix: Float64Array, groups: int) -> Float64Array:
    """A 1x1 convolution. `matrix` is (outputs, inputs of one group)."""
    batch, channels, *sizes = x.shape
    grouped = x.reshape(batch, groups, channels // groups, -1)
    matrices = np.ascontiguousarray(matrix).reshape(groups, -1, channels // groups)
    is_depthwise = channels == groups
    mixed = matrices * grouped if is_depthwise else matrices @ grouped
    return mixed.reshape(batch, -1, *sizes)


def _convolve(op: ops.Conv, x: Float64Array, weight: Float64Array) -> Float64Array:
    """The sum of a 1x1 convolution for each tap."""
    padded = np.pad(x, ((0, 0), (0, 0), *op.padding))
    matrices = np.moveaxis(weight, (0, 1), (-2, -1))  # indexed by the tap
    views = taps(padded, op.kernel, op.stride, op.dilation)
    return functools.reduce(np.add, (_mix_channels(view, matrices[tap], op.groups) for tap, view in views))


def _scatter(op: ops.ConvTranspose, x: Float64Array, weight: Float64Array) -> Float64Array:
    """Each tap adds its 1x1 convolution to every second row and column. The padding is then cropped."""
    batch, _, height, width = x.shape
    rows = 2 * height + op.kernel[0] - 1
    columns = 2 * width + op.kernel[1] - 1
    sums = np.zeros((batch, len(weight), rows, columns))
    for row, column in np.ndindex(op.kernel):
        products = _mix_channels(x, weight[:, :, row, column], op.groups)
        sums[:, :, row : row + 2 * height : 2, column : column + 2 * width : 2] += products
    top, left = op.padding
    return sums[:, :, top : rows - top, left : columns - left]
