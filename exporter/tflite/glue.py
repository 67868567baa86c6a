"""TFLite operators for *glue*: what a model's own code does between its layers, such as reshapes and concatenations.

Each public function converts one operation. Glue works in any order of the axes, so each takes its operands in the
order that they are already stored in, where it can. `layout.py` explains orders and positions.
"""

import math

import numpy as np

from bittrue.exporter.tflite import layout
from bittrue.exporter.tflite.builder import TFLiteBuilder, held_as
from bittrue.exporter.tflite.layout import LaidOut
from bittrue.files.tflite.model import Tensor
from bittrue.files.values import Shape
from bittrue.graph import ops
from bittrue.graph.ops import Value, Widths

_MOST_AXES = 3  # what every operator takes, beside the batch axis


def _for_work_along(builder: TFLiteBuilder, operand: LaidOut, order: Shape, axis: int) -> tuple[Tensor, int]:
    """The operand in this order, for an operator that acts along one axis, and which axis of the tensor that is."""
    shape = layout.permuted(operand.value.shape, order)
    stored_axis = order.index(axis)
    if len(shape) > _MOST_AXES:  # merge the axes before it, and those after it
        merged = (math.prod(shape[:stored_axis]), shape[stored_axis], math.prod(shape[stored_axis + 1 :]))
        return operand.arranged(builder, order, merged), 1
    image_shape = layout.as_image(shape)
    added_axes = len(image_shape) - len(shape)
    return operand.arranged(builder, order, image_shape), stored_axis + added_axes


def reshape(builder: TFLiteBuilder, op: ops.Reshape, result: Value, operand: LaidOut) -> LaidOut:
    """Data is moved only if the new axes cut across the stored ones, where a later move would need a slow GATHER."""
    positions = operand.positions.reshape(op.shape)
    if layout.axes_are_independent(positions):
        return LaidOut(operand.tensor, result, positions)
    tensor = operand.arranged(builder, layout.graph_order(operand.value))
    return LaidOut.in_order(tensor, result, layout.graph_order(result))


def transpose(builder: TFLiteBuilder, op: ops.Transpose, result: Value, operand: LaidOut) -> LaidOut:
    return LaidOut(operand.tensor, result, operand.positions.transpose(op.order))


def take(builder: TFLiteBuilder, op: ops.Take, result: Value, operand: LaidOut) -> LaidOut:
    order = layout.cheapest_order([operand])
    tensor, axis = _for_work_along(builder, operand, order, op.axis)
    span = op.as_slice
    if span is None:
        taken = builder.gather(tensor, axis, op.indices)
    else:
        taken = builder.slice(tensor, axis, range(span.start, span.stop, span.step))
    return LaidOut.in_order(taken, result, order)


def concat(builder: TFLiteBuilder, op: ops.Concat, result: Value, *parts: LaidOut) -> LaidOut:
    order = layout.cheapest_order(parts)
    arranged = [_for_work_along(builder, part, order, op.axis) for part in parts]
    tensors = [builder.convert(tensor, held_as(result)) for tensor, _ in arranged]
    _, axis = arranged[0]  # which is the same for every part
    return LaidOut.in_order(builder.concatenate(tensors, axis), result, order)


def concat_features(builder: TFLiteBuilder, op: ops.Concat, result: Value, *parts: LaidOut) -> LaidOut:
    """Join vectors that only linear layers read. No part is moved, since those layers reorder their weights instead."""
    tensors = []
    positions = []
    start = 0
    for part in parts:
        vector = builder.reshape(part.tensor, part.value.shape)
        tensors.append(builder.convert(vector, held_as(result)))
        positions.append(part.positions + start)
        start += part.positions.size
    return LaidOut(builder.concatenate(tensors, axis=0), result, np.concatenate(positions))


def _widths_for_one_axis(width: tuple[int, int], axis: int, rank: int) -> Widths:
    return tuple(width if other == axis else (0, 0) for other in range(rank))


def pad(builder: TFLiteBuilder, op: ops.Pad, result: Value, operand: LaidOut) -> LaidOut:
    """Pad one axis at a time, which works for any number of axes."""
    order = layout.cheapest_order([operand])
    padded = operand
    for axis, width in enumerate(op.widths):
        if not any(width):
            continue
        tensor, stored_axis = _for_work_along(builder, padded, order, axis)
        tensor = builder.pad(tensor, _widths_for_one_axis(width, stored_axis, len(tensor.shape)))
        value = ops.Pad(_widths_for_one_axis(width, axis, len(op.widths))).infer(padded.value)
        padded = LaidOut.in_order(tensor, value, order)
    return LaidOut(padded.tensor, result, padded.positions)


def _for_elementwise_work(builder: TFLiteBuilder, operand: LaidOut, result: Value) -> Tensor:
    """The operand in a shape that every operator takes, and in a type that holds both it and the result."""
    tensor = operand.tensor
    if not 1 <= len(tensor.shape) <= _MOST_AXES:
        tensor = builder.reshape(tensor, (operand.positions.size,))
    both = Value((), low=min(operand.value.low, result.low), high=max(operand.value.high, result.high))
    return builder.convert(tensor, held_as(both))


def clamp(builder: TFLiteBuilder, op: ops.Clamp, result: Value, operand: LaidOut) -> LaidOut:
    """A bound that the operand cannot pass needs no operator."""
    tensor = _for_elementwise_work(builder, operand, result)
    if result.low > operand.value.low:
        tensor = builder.with_constant("MAXIMUM", tensor, result.low)
    if result.high < operand.value.high:
        tensor = builder.with_constant("MINIMUM", tensor, result.high)
    return LaidOut(builder.convert(tensor, held_as(result)), result, operand.positions)


def shift_left(builder: TFLiteBuilder, op: ops.Rescale, result: Value, operand: LaidOut) -> LaidOut:
    tensor = _for_elementwise_work(builder, operand, result)
    if tensor.dtype == "int8":  # which may not hold the factor
        tensor = builder.convert(tensor, np.float32)
    shifted = builder.with_constant("MUL", tensor, 1 << op.left_shift)
    return LaidOut(builder.convert(shifted, held_as(result)), result, operand.positions)
