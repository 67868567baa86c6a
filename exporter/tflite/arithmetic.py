"""TFLite operators for convolutions, linear layers, pooling and element-wise arithmetic.

Each public function converts one operation. It brings the operands into the layout that TFLite's operator needs, and
chooses that operator and its options. For an operation with weights, `requantizing.py` then makes the rounding exact.
"""

import functools
import math
from dataclasses import replace
from typing import Any

import numpy as np

from bittrue.exporter.tflite import layout
from bittrue.exporter.tflite.builder import TFLiteBuilder
from bittrue.exporter.tflite.layout import LaidOut
from bittrue.exporter.tflite.requantizing import WeightedOperator, emit_weighted
from bittrue.files.tflite.model import Tensor
from bittrue.files.values import Shape
from bittrue.graph import ops
from bittrue.graph.ops import Value, Widths
from bittrue.graph.passes import rewrites

_AVERAGING_WEIGHT = 8  # see `_average_pool`


def _as_2d(sizes: Shape) -> Shape:
    """Sizes, strides or dilations for (height, width). A one-dimensional operation works on an image of height 1."""
    return (1, *sizes) if len(sizes) == 1 else sizes


def _image_shape(value: Value) -> Shape:
    """The shape (height, width, channels), of a value whose channels come first."""
    return (*_as_2d(value.shape[1:]), value.shape[0])


def _from_image(image: Tensor, value: Value) -> LaidOut:
    return LaidOut.in_order(image, value, layout.channels_last(value))


def _convolution_operator(kind: str, op: ops.Conv | ops.Pool, result: Value, **options: Any) -> WeightedOperator:
    stride_height, stride_width = _as_2d(op.stride)
    dilation_height, dilation_width = _as_2d(op.dilation)
    geometry = {
        "strideH": stride_height,
        "strideW": stride_width,
        "dilationHFactor": dilation_height,
        "dilationWFactor": dilation_width,
    }
    return WeightedOperator(kind, _image_shape(result), geometry | options)


def _with_two_axes(op: ops.Conv) -> ops.Conv:
    """A one-dimensional convolution as one over an image of height 1."""
    if len(op.kernel) == 2:
        return op
    return replace(
        op,
        weight=op.weight[:, :, np.newaxis],
        stride=_as_2d(op.stride),
        dilation=_as_2d(op.dilation),
        padding=((0, 0), *op.padding),
    )


def _as_one_group(op: ops.Conv) -> ops.Conv:
    """The same convolution without groups: zero weights connect the channels of different groups."""
    by_group = op.weight.reshape(op.groups, -1, 1, *op.weight.shape[1:])  # (group, output, 1, input, height, width)
    is_same_group = np.eye(op.groups, dtype=np.int8).reshape(op.groups, 1, op.groups, 1, 1, 1)
    block_diagonal = (by_group * is_same_group).reshape(len(op.weight), -1, *op.kernel)
    return replace(op, weight=block_diagonal, groups=1)


def _same_padding(op: ops.Conv) -> Widths:
    """What TFLite's padding "SAME" adds at stride 1."""
    totals = [dilation * (taps - 1) for taps, dilation in zip(op.kernel, op.dilation)]
    return tuple((total // 2, total - total // 2) for total in totals)


def conv(builder: TFLiteBuilder, op: ops.Conv, result: Value, operand: LaidOut) -> LaidOut:
    op = _with_two_axes(op)
    image = layout.image_of(builder, operand)
    if max(op.stride) == 1 and op.padding == _same_padding(op):
        padding = "SAME"
    else:
        padding = "VALID"
        image = builder.pad(image, (*op.padding, (0, 0)))

    is_depthwise = op.groups > 1 and op.weight.shape[1] == 1
    if is_depthwise:
        multiplier = len(op.weight) // op.groups
        operator = _convolution_operator("DEPTHWISE_CONV_2D", op, result, padding=padding, depthMultiplier=multiplier)
    else:
        op = _as_one_group(op)
        operator = _convolution_operator("CONV_2D", op, result, padding=padding)
    return _from_image(emit_weighted(builder, operator, op, image, operand.value, result), result)


def conv_transpose(builder: TFLiteBuilder, op: ops.ConvTranspose, result: Value, operand: LaidOut) -> LaidOut:
    """A plain convolution computes the four pixels of each 2x2 block as channels, and DEPTH_TO_SPACE spreads them."""
    channels, height, width = result.shape
    phases_first = op.groups == 1
    blocks_value = result.reshaped((4 * channels, height // 2, width // 2))
    blocks = conv(builder, rewrites.as_phases(op, phases_first=phases_first), blocks_value, operand).tensor
    if not phases_first:  # reorder from (channel, pixel) to (pixel, channel), which DEPTH_TO_SPACE reads
        sources = np.arange(4 * channels).reshape(channels, 4).T.ravel()
        blocks = builder.gather(blocks, axis=2, indices=sources)
    image = builder.op("DEPTH_TO_SPACE", blocks, shape=_image_shape(result), blockSize=2)
    return _from_image(image, result)


def linear(builder: TFLiteBuilder, op: ops.Linear, result: Value, operand: LaidOut) -> LaidOut:
    shape = operand.value.shape
    if len(shape) == 1:
        # Reorder the weights to match the stored features, so that flattening an image moves no data.
        op = replace(op, weight=op.weight[:, np.argsort(operand.positions)])
        rows = builder.reshape(operand.tensor, shape)
    else:
        rows = operand.arranged(builder, layout.graph_order(operand.value), (math.prod(shape[:-1]), shape[-1]))
    operator = WeightedOperator("FULLY_CONNECTED", (*rows.shape[:-1], len(op.weight)), {"keepNumDims": True})
    tensor = emit_weighted(builder, operator, op, rows, operand.value, result)
    return LaidOut.in_order(tensor, result, layout.graph_order(result))


def _max_pool(builder: TFLiteBuilder, op: ops.Pool, result: Value, image: Tensor) -> Tensor:
    window_height, window_width = _as_2d(op.window)
    stride_height, stride_width = _as_2d(op.stride)
    return builder.op(
        "MAX_POOL_2D",
        image,
        shape=_image_shape(result),
        padding="VALID",
        filterHeight=window_height,
        filterWidth=window_width,
        strideH=stride_height,
        strideW=stride_width,
    )


def _max_pool_by_slices(builder: TFLiteBuilder, op: ops.Pool, result: Value, image: Tensor) -> Tensor:
    """Along each axis in turn, take a slice for each tap of the window, and then the maximum of those slices."""
    axes = zip(_as_2d(op.window), _as_2d(op.stride), _as_2d(op.dilation), _as_2d(result.shape[1:]))
    for axis, (taps, stride, dilation, size) in enumerate(axes):
        starts = range(0, taps * dilation, dilation)
        slices = [builder.slice(image, axis, range(start, start + size * stride, stride)) for start in starts]
        image = _fold(builder, "MAXIMUM", slices)
    return image


def _average_pool(builder: TFLiteBuilder, op: ops.Pool, result: Value, image: Tensor, signed: bool) -> Tensor:
    """A depthwise convolution that computes `(8 * sum + bias) / (8 * area)`, since AVERAGE_POOL_2D rounds differently.

    The bias makes rounding to nearest give the operation's own rounding. It also keeps the quotient at least
    2 / (8 * area) from a tie, which is twice the largest error of any kernel.
    """
    channels = result.shape[0]
    operator = _convolution_operator("DEPTHWISE_CONV_2D", op, result, padding="VALID", depthMultiplier=1)
    weight = np.full((channels, 1, *_as_2d(op.window)), _AVERAGING_WEIGHT)
    scale = 1 / (_AVERAGING_WEIGHT * op.area)

    def average(bias: int, relu: bool) -> Tensor:
        return operator.emit_quantized(builder, image, weight, np.full(channels, bias), scale=scale, relu=relu)

    # For a sum that is not negative, the first bias rounds half up, and the second rounds down.
    bias = 2 if op.rounding else 4 * (1 - op.area)
    if not signed:
        return average(bias, relu=False)
    # Both roundings are symmetric about zero, so negative sums need the opposite bias.
    positive_part = average(bias, relu=True)
    negative_part = builder.with_constant("MINIMUM", average(-bias, relu=False), 0)
    return builder.op("ADD", positive_part, negative_part)


def pool(builder: TFLiteBuilder, op: ops.Pool, result: Value, operand: LaidOut) -> LaidOut:
    image = layout.image_of(builder, operand)
    if op.area == 1:  # either kind only subsamples
        pooled = _max_pool_by_slices(builder, op, result, image)
    elif op.kind != "max":
        pooled = _average_pool(builder, op, result, image, signed=operand.value.low < 0)
    elif max(op.dilation) > 1:  # which MAX_POOL_2D lacks
        pooled = _max_pool_by_slices(builder, op, result, image)
    else:
        pooled = _max_pool(builder, op, result, image)
    return _from_image(pooled, result)


def _bitwise(builder: TFLiteBuilder, op: ops.Elementwise, first: Tensor, second: Tensor) -> Tensor:
    """Look the result up in a table. TFLite has no operator for or, and some kernel sets lack the one for xor."""
    # The index is 256 * (first + 128) + (second + 128).
    row = builder.with_constant("MUL", builder.convert(first, np.float32), 256)
    signed_index = builder.op("ADD", row, builder.convert(second, np.float32))
    index = builder.with_constant("ADD", signed_index, 256 * 128 + 128)
    table = builder.constant(rewrites.bitwise_table(op), np.int8, "table")
    return builder.op("GATHER", table, builder.convert(index, np.int32), shape=first.shape, axis=0)


def _add_or_subtract(builder: TFLiteBuilder, op: ops.Elementwise, tensors: list[Tensor]) -> Tensor:
    """All scales are 1, so nothing is rounded. Only the final result may saturate, so partial ones need 16 bits."""
    dtype = np.int16 if len(tensors) > 2 else np.int8
    terms = [builder.convert(tensor, dtype) for tensor in tensors]
    total = _fold(builder, op.kind.upper(), terms, potScaleInt16=False)
    return builder.convert(total, np.int8)


def elementwise(builder: TFLiteBuilder, op: ops.Elementwise, result: Value, *operands: LaidOut) -> LaidOut:
    order = layout.cheapest_order(operands)
    shape = layout.as_image(layout.permuted(result.shape, order))
    if len(shape) not in (1, 3):  # every operator takes vectors and images
        shape = (math.prod(shape),)
    tensors = [operand.arranged(builder, order, shape) for operand in operands]
    if op.kind in ("xor", "or"):
        combined = functools.reduce(functools.partial(_bitwise, builder, op), tensors)
    else:
        combined = _add_or_subtract(builder, op, tensors)
    return LaidOut.in_order(combined, result, order)


def _fold(builder: TFLiteBuilder, kind: str, tensors: list[Tensor], **options: Any) -> Tensor:
    """Apply a binary operator from left to right."""
    result = tensors[0]
    for tensor in tensors[1:]:
        result = builder.op(kind, result, tensor, **options)
    return result
