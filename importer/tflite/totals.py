"""The operators that add up many values, or look for the largest or the smallest of them."""

import math
from typing import Literal

import numpy as np

from bittrue.files import InputError
from bittrue.files.tflite.model import Tensor
from bittrue.files.values import HIGHEST, LOWEST, Shape
from bittrue.graph import bodies, ops
from bittrue.graph.ops.value import INT32_RANGE
from bittrue.importer.tflite import images
from bittrue.importer.tflite.layer_builder import LayerBuilder, constant_integers, value_of

Extreme = Literal["max", "min"]

_MOST_LISTED_AXES = 64
_BYTE_VALUES = 256
_REVERSED_ORDER = ops.Table(np.arange(HIGHEST, LOWEST - 1, -1, dtype=np.int8), LOWEST)


def _operand_and_axes(layer: LayerBuilder) -> tuple[Tensor, Shape]:
    x, axes_operand = layer.operands(2)
    listed = constant_integers(axes_operand, min(math.prod(axes_operand.shape), _MOST_LISTED_AXES), "int32")
    return x, tuple(sorted({range(len(x.shape))[axis] for axis in listed}))


def _operand_and_axis(layer: LayerBuilder) -> tuple[Tensor, int]:
    x, axis_operand = layer.operands(2)
    (axis,) = constant_integers(axis_operand, 1, "int32")
    return x, range(len(x.shape))[axis]


def total(layer: LayerBuilder) -> str:
    x, axes = _operand_and_axes(layer)
    operand = value_of(x)
    if math.prod(x.shape[axis] for axis in axes) * (operand.high - operand.low) > INT32_RANGE[1]:
        raise InputError("it adds up more values than the kernel's sums hold.")
    output = layer.to_result(layer.arithmetic.for_ratio(operand, value_of(layer.result)))
    return bodies.mean(layer, layer.read(x), axes, operand.zero_point, output)


def _as_columns(layer: LayerBuilder, kind: Extreme, x: Tensor, axes: Shape) -> tuple[str, Shape]:
    """A matrix with a column for each result, in which the best value is the largest, and the shape of the results."""
    kept_axes = [axis for axis in range(len(x.shape)) if axis not in axes]
    kept_sizes = tuple(x.shape[axis] for axis in kept_axes)
    y = layer.read(x)
    if kind == "min":
        y = layer.add(_REVERSED_ORDER, y)
    y = layer.add(ops.Transpose((*axes, *kept_axes)), y)
    return layer.reshape(y, (math.prod(x.shape[axis] for axis in axes), math.prod(kept_sizes))), kept_sizes or (1,)


def _column_maxima(layer: LayerBuilder, matrix: str) -> str:
    """As max pooling, with the columns as its channels."""
    rows, columns = layer.value(matrix).shape
    if rows > images.MOST_TAPS:
        raise InputError(f"it compares {rows:,} values, past the limit of {images.MOST_TAPS:,}.")
    image = layer.add(ops.Transpose((2, 0, 1)), layer.reshape(matrix, (1, rows, columns)))
    return layer.reshape(layer.add(ops.Pool("max", (1, rows), stride=(1, 1), dilation=(1, 1)), image), (1, columns))


def extreme(kind: Extreme, layer: LayerBuilder) -> str:
    x, axes = _operand_and_axes(layer)
    operand, result = value_of(x), value_of(layer.result)
    if (operand.scale, operand.zero_point) != (result.scale, result.zero_point):
        raise InputError("its result has another scale or zero point than its input, which tflite-micro refuses.")
    matrix, shape = _as_columns(layer, kind, x, axes)
    y = _column_maxima(layer, matrix)
    if kind == "min":
        y = layer.add(_REVERSED_ORDER, y)
    return layer.reshape(y, shape)


def _best_of_few_rows(layer: LayerBuilder, matrix: str) -> str:
    """All in bytes, for the native kernels. Each of a column's largest values gets a score that falls with its row."""
    rows, _ = layer.value(matrix).shape
    is_best = layer.add(ops.Elementwise("sub", clamp=(-1, 0), broadcasts=True), matrix, _column_maxima(layer, matrix))
    ceilings = layer.add(ops.Table(np.array([LOWEST, HIGHEST], np.int8), -1), is_best)
    row_scores = layer.constant((HIGHEST - np.arange(rows)).astype(np.int8).reshape(rows, 1))
    scores = layer.add(ops.Elementwise("min", broadcasts=True), ceilings, row_scores)
    to_row = ops.Table(np.arange(_BYTE_VALUES, dtype=np.int32)[::-1].clip(max=rows - 1), LOWEST)
    return layer.add(to_row, _column_maxima(layer, scores))


def _best_of_many_rows(layer: LayerBuilder, matrix: str) -> str:
    """Each value becomes a key, with its row in the low bits. The least key has the first of the largest values."""
    rows, _ = layer.value(matrix).shape
    row_bits = rows.bit_length()
    layer.reserve_indices(rows)
    high_bits = layer.add(ops.Rescale(input_zero=LOWEST, left_shift=row_bits), layer.add(_REVERSED_ORDER, matrix))
    row_numbers = layer.constant(np.arange(rows, dtype=np.int32).reshape(rows, 1))
    keys = layer.add(ops.Elementwise("add", broadcasts=True), high_bits, row_numbers)
    remaining = rows
    while remaining > 1:
        half = (remaining + 1) // 2  # of an odd number, the middle one is in both halves
        halves = [layer.take(keys, 0, range(start, start + half)) for start in (0, remaining - half)]
        keys = layer.add(ops.Elementwise("min"), *halves)
        remaining = half
    rounded_down = ops.Rescale(ops.Multiplier.power_of_two(-row_bits), input_zero=2 ** (row_bits - 1))
    best_high_bits = layer.add(ops.Rescale(left_shift=row_bits), layer.add(rounded_down, keys))
    return layer.add(ops.Elementwise("sub", clamp=(0, rows - 1)), keys, best_high_bits)


def index_of_extreme(kind: Extreme, layer: LayerBuilder) -> str:
    """Of equal values, the first counts."""
    x, axis = _operand_and_axis(layer)
    matrix, shape = _as_columns(layer, kind, x, (axis,))
    best_row = _best_of_few_rows if x.shape[axis] <= _BYTE_VALUES else _best_of_many_rows
    return layer.reshape(best_row(layer, matrix), shape)


def _from_running_total(layer: LayerBuilder, x: Tensor, sums: str) -> str:
    """The end of ADD_N and CUMSUM, whose totals start from a stored 0 and not from the zero point."""
    operand = value_of(x)
    *_, to_result = layer.arithmetic.for_sum(operand, operand, value_of(layer.result))
    if to_result.shifts[0] > 0:
        raise InputError("its result's scale is too small for the kernel's fixed point.")
    in_common_scale = ops.Rescale(input_zero=operand.zero_point, left_shift=bodies.SUM_HEADROOM_BITS - 1)
    return layer.add(layer.to_result(to_result), layer.add(in_common_scale, sums))


def add_n(layer: LayerBuilder) -> str:
    tensors = layer.operands(max(len(layer.operator.inputs), 2))
    first = tensors[0]
    if len({(x.shape, x.dtype, x.scale, x.zero_point) for x in tensors}) > 1:
        raise InputError("its operands differ in shape, scale or zero point, which tflite-micro refuses.")
    stacked = layer.add(ops.Concat(0), *(layer.read(x, (1, *first.shape)) for x in tensors))
    return _from_running_total(layer, first, layer.add(ops.Reduce((0,), value_of(first).zero_point), stacked))


def cumulative_sum(layer: LayerBuilder) -> str:
    """By doubling: each round adds what lies twice as far back as in the round before."""
    x, axis = _operand_and_axis(layer)
    size = x.shape[axis]
    is_reversed = layer.options.get("reverse", False)

    def moved_on(values: str, distance: int) -> str:
        widths = [(0, 0)] * len(x.shape)
        widths[axis] = (0, distance) if is_reversed else (distance, 0)
        start = distance if is_reversed else 0
        return layer.take(layer.add(ops.Pad(tuple(widths)), values), axis, range(start, start + size))

    sums = layer.add(ops.Rescale(input_zero=value_of(x).zero_point), layer.read(x))
    if layer.options.get("exclusive"):
        sums = moved_on(sums, 1)
    for doubling in range((size - 1).bit_length()):
        sums = layer.add(ops.Elementwise("add"), sums, moved_on(sums, 2**doubling))
    return _from_running_total(layer, x, sums)
