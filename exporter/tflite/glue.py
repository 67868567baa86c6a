"""What model code does between the layers. It works on the values in the order that they are stored in."""

import itertools
import math

import numpy as np

from bittrue.exporter.tflite import layout
from bittrue.exporter.tflite.builder import TFLiteBuilder, held_as
from bittrue.exporter.tflite.layout import LaidOut
from bittrue.files.tflite.model import Tensor
from bittrue.files.values import Shape
from bittrue.graph import ops
from bittrue.graph.ops import Value


def _along(builder: TFLiteBuilder, x: LaidOut, order: Shape, axis: int) -> tuple[Tensor, int]:
    """`x` in this order, with no more axes than every operator takes, and where `axis` then is."""
    shape, at = layout.permuted(x.value.shape, order), order.index(axis)
    if len(shape) > 3:
        return x.arranged(builder, order, (math.prod(shape[:at]), shape[at], math.prod(shape[at + 1 :]))), 1
    return x.arranged(builder, order, layout.as_image(shape)), at + (len(shape) == 2)


def reshape(builder: TFLiteBuilder, op: ops.Reshape, result: Value, x: LaidOut) -> LaidOut:
    positions = x.positions.reshape(op.shape)
    if layout.axes_are_independent(positions):
        return LaidOut(x.tensor, result, positions)
    return LaidOut.in_order(x.arranged(builder, layout.graph_order(x.value)), result, layout.graph_order(result))


def transpose(builder: TFLiteBuilder, op: ops.Transpose, result: Value, x: LaidOut) -> LaidOut:
    return LaidOut(x.tensor, result, x.positions.transpose(op.order))


def take(builder: TFLiteBuilder, op: ops.Take, result: Value, x: LaidOut) -> LaidOut:
    order = layout.cheapest_order([x])
    tensor, axis = _along(builder, x, order, op.axis)
    if span := op.as_slice:
        return LaidOut.in_order(builder.slice(tensor, axis, range(span.start, span.stop, span.step)), result, order)
    return LaidOut.in_order(builder.gather(tensor, axis, op.indices), result, order)


def concat(builder: TFLiteBuilder, op: ops.Concat, result: Value, *parts: LaidOut) -> LaidOut:
    order = layout.cheapest_order(parts)
    tensors, axes = zip(*(_along(builder, part, order, op.axis) for part in parts))
    joined = builder.concatenate([builder.convert(tensor, held_as(result)) for tensor in tensors], axes[0])
    return LaidOut.in_order(joined, result, order)


def concat_features(builder: TFLiteBuilder, op: ops.Concat, result: Value, *parts: LaidOut) -> LaidOut:
    """For linear layers, which take their features in any order: flattened images are joined as they lie."""
    tensors = [builder.convert(builder.reshape(x.tensor, x.value.shape), held_as(result)) for x in parts]
    starts = itertools.accumulate((x.positions.size for x in parts), initial=0)
    positions = np.concatenate([x.positions + start for x, start in zip(parts, starts)])
    return LaidOut(builder.concatenate(tensors, 0), result, positions)


def pad(builder: TFLiteBuilder, op: ops.Pad, result: Value, x: LaidOut) -> LaidOut:
    order = layout.cheapest_order([x])
    for axis, width in enumerate(op.widths):
        if any(width):
            tensor, at = _along(builder, x, order, axis)
            step = ops.Pad(tuple(width if other == axis else (0, 0) for other in range(len(op.widths))))
            widths = tuple(width if other == at else (0, 0) for other in range(len(tensor.shape)))
            x = LaidOut.in_order(builder.pad(tensor, widths), step.infer(x.value), order)
    return LaidOut(x.tensor, result, x.positions)


def _elements(builder: TFLiteBuilder, x: LaidOut, result: Value) -> Tensor:
    """`x` in a type that holds both it and the result, with no more axes than every operator takes."""
    tensor = builder.reshape(x.tensor, (x.positions.size,)) if len(x.tensor.shape) not in (1, 2, 3) else x.tensor
    return builder.convert(tensor, held_as(Value((), min(x.value.low, result.low), max(x.value.high, result.high))))


def clip(builder: TFLiteBuilder, op: ops.Clamp, result: Value, x: LaidOut) -> LaidOut:
    y = _elements(builder, x, result)
    if result.low > x.value.low:
        y = builder.with_constant("MAXIMUM", y, result.low)
    if result.high < x.value.high:
        y = builder.with_constant("MINIMUM", y, result.high)
    return LaidOut(builder.convert(y, held_as(result)), result, x.positions)


def shift_left(builder: TFLiteBuilder, op: ops.Rescale, result: Value, x: LaidOut) -> LaidOut:
    y = _elements(builder, x, result)
    y = builder.with_constant("MUL", builder.convert(y, np.float32) if y.dtype == "int8" else y, 1 << op.left_shift)
    return LaidOut(builder.convert(y, held_as(result)), result, x.positions)
