"""The interpreter's sums of products, which are the same on every target."""

import functools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from bittrue.files.values import Array, Shape
from bittrue.graph import ops
from bittrue.graph.ops import Int64Array


def accumulate(op: ops.Weighted, x: Int64Array) -> Int64Array:
    # NumPy multiplies float64 matrices many times faster than int64 ones, and these sums stay far below 2**53.
    weight, values = op.weight.astype(np.float64), x.astype(np.float64)
    if isinstance(op, ops.Conv):
        sums = _convolve(op, values, weight)
    elif isinstance(op, ops.ConvTranspose):
        sums = _scatter(op, values, weight)
    else:
        return (values @ weight.T).astype(np.int64) + op.offsets
    return sums.astype(np.int64) + op.offsets.reshape(-1, *[1] * (x.ndim - 2))


def taps(x: Array, window: Shape, stride: Shape, dilation: Shape) -> Iterator[tuple[Shape, Array]]:
    """For each position in the window, the values that it meets as the window slides."""
    for tap in np.ndindex(window):
        spans = (
            slice(at * gap, size - (k - 1 - at) * gap, step)
            for at, size, k, step, gap in zip(tap, x.shape[2:], window, stride, dilation)
        )
        yield tap, x[:, :, *spans]


def _mix_channels(x: NDArray[np.float64], matrix: NDArray[np.float64], groups: int) -> NDArray[np.float64]:
    batch, channels, *sizes = x.shape
    grouped = x.reshape(batch, groups, channels // groups, -1)
    matrices = np.ascontiguousarray(matrix).reshape(groups, -1, channels // groups)
    return (matrices * grouped if channels == groups else matrices @ grouped).reshape(batch, -1, *sizes)


def _convolve(op: ops.Conv, x: NDArray[np.float64], weight: NDArray[np.float64]) -> NDArray[np.float64]:
    views = taps(np.pad(x, ((0, 0), (0, 0), *op.padding)), op.kernel, op.stride, op.dilation)
    matrices = np.moveaxis(weight, (0, 1), (-2, -1))
    return functools.reduce(np.add, (_mix_channels(view, matrices[tap], op.groups) for tap, view in views))


def _scatter(op: ops.ConvTranspose, x: NDArray[np.float64], weight: NDArray[np.float64]) -> NDArray[np.float64]:
    batch, _, height, width = x.shape
    rows, columns = 2 * height + op.kernel[0] - 1, 2 * width + op.kernel[1] - 1
    sums = np.zeros((batch, len(weight), rows, columns))
    for i, j in np.ndindex(op.kernel):
        sums[:, :, i : i + 2 * height : 2, j : j + 2 * width : 2] += _mix_channels(x, weight[:, :, i, j], op.groups)
    top, left = op.padding
    return sums[:, :, top : rows - top, left : columns - left]
