"""The chip's operations on TFLite's operators, channels-last."""

import functools
import math
from dataclasses import replace
from typing import Any

import numpy as np

from bittrue.exporter.tflite import layout
from bittrue.exporter.tflite.builder import TFLiteBuilder
from bittrue.exporter.tflite.layout import LaidOut
from bittrue.exporter.tflite.requantizing import Kernel, weighted
from bittrue.files.tflite.model import Tensor
from bittrue.files.values import Shape
from bittrue.graph import ops
from bittrue.graph.ops import Value
from bittrue.graph.passes import rewrites


def _planar(sizes: Shape) -> Shape:
    return (1, *sizes)[-2:]


def _image(tensor: Tensor, value: Value) -> LaidOut:
    return LaidOut.in_order(tensor, value, layout.channels_last(value))


def _sliding(kind: str, result: Value, stride: Shape, dilation: Shape, **options: object) -> Kernel:
    steps = zip(("strideH", "strideW", "dilationHFactor", "dilationWFactor"), (*_planar(stride), *_planar(dilation)))
    return Kernel(kind, (*_planar(result.shape[1:]), result.shape[0]), {**dict(steps), **options})


def _ungrouped(op: ops.Conv) -> ops.Conv:
    """The same convolution as one group, with zeros between channels of different groups."""
    blocks = op.weight.reshape(op.groups, -1, 1, *op.weight.shape[1:])
    weight = blocks * np.eye(op.groups, dtype=np.int8)[:, None, :, None, None, None]
    return replace(op, weight=weight.reshape(len(op.weight), -1, *op.kernel), groups=1)


def conv(builder: TFLiteBuilder, op: ops.Conv, result: Value, x: LaidOut) -> LaidOut:
    image, padding = layout.image_of(builder, x), ((0, 0), *op.padding)[-2:]
    op = replace(op, weight=op.weight.reshape(*op.weight.shape[:2], *_planar(op.kernel)))
    reaches = [gap * (size - 1) for size, gap in zip(op.kernel, _planar(op.dilation))]
    same = max(op.stride) == 1 and padding == tuple((reach // 2, reach - reach // 2) for reach in reaches)
    if not same:
        image = builder.pad(image, (*padding, (0, 0)))
    sliding = functools.partial(
        _sliding, result=result, stride=op.stride, dilation=op.dilation, padding="SAME" if same else "VALID"
    )
    if op.groups > 1 and op.weight.shape[1] == 1:
        kernel = sliding("DEPTHWISE_CONV_2D", depthMultiplier=len(op.weight) // op.groups)
    else:
        kernel, op = sliding("CONV_2D"), _ungrouped(op)
    return _image(weighted(builder, kernel, op, image, x.value, result), result)


def conv_transpose(builder: TFLiteBuilder, op: ops.ConvTranspose, result: Value, x: LaidOut) -> LaidOut:
    channels, height, width = result.shape
    phases = rewrites.as_phases(op, phases_first=op.groups == 1)
    y = conv(builder, phases, result.reshaped((4 * channels, height // 2, width // 2)), x).tensor
    if op.groups > 1:
        y = builder.gather(y, 2, np.arange(4 * channels).reshape(channels, 4).T.ravel())
    return _image(builder.op("DEPTH_TO_SPACE", y, shape=(height, width, channels), blockSize=2), result)


def linear(builder: TFLiteBuilder, op: ops.Linear, result: Value, x: LaidOut) -> LaidOut:
    if len(x.value.shape) == 1:  # the weights take the order that the features have, so a flatten moves nothing
        op = replace(op, weight=op.weight[:, np.argsort(x.positions)])
        rows = builder.reshape(x.tensor, x.value.shape)
    else:
        rows = x.arranged(builder, layout.graph_order(x.value), (math.prod(x.value.shape[:-1]), x.value.shape[-1]))
    kernel = Kernel("FULLY_CONNECTED", (*rows.shape[:-1], len(op.weight)), {"keepNumDims": True})
    return LaidOut.in_order(weighted(builder, kernel, op, rows, x.value, result), result, layout.graph_order(result))


def _maximum(builder: TFLiteBuilder, op: ops.Pool, result: Value, image: Tensor) -> Tensor:
    window, stride, dilation, sizes = map(_planar, (op.window, op.stride, op.dilation, result.shape[1:]))
    if max(dilation) == 1 and op.area > 1:
        options: dict[str, Any] = dict(zip(("filterHeight", "filterWidth", "strideH", "strideW"), (*window, *stride)))
        return builder.op("MAX_POOL_2D", image, shape=(*sizes, result.shape[0]), padding="VALID", **options)
    # MAX_POOL_2D has no dilation. Along each axis in turn, take the largest of the window's taps.
    for axis, (taps, step, gap, size) in enumerate(zip(window, stride, dilation, sizes)):
        views = [builder.slice(image, axis, range(tap * gap, tap * gap + size * step, step)) for tap in range(taps)]
        image = functools.reduce(functools.partial(builder.op, "MAXIMUM"), views)
    return image


def _average(builder: TFLiteBuilder, op: ops.Pool, result: Value, image: Tensor, signed: bool) -> Tensor:
    """`(8 * sum + bias) / (8 * area)` is at least 2 / (8 * area) from a tie, twice what any kernel errs by."""
    channels = result.shape[0]
    kernel = _sliding("DEPTHWISE_CONV_2D", result, op.stride, op.dilation, padding="VALID", depthMultiplier=1)
    weight = np.full((channels, 1, *_planar(op.window)), 8)

    def mean(bias: int, relu: bool) -> Tensor:
        return kernel.quantized(builder, image, weight, np.full(channels, bias), 1 / (8 * op.area), relu)

    # This bias is right for positive sums. Both roundings are symmetric, so its negative is right for the others.
    bias = 2 if op.rounding else 4 * (1 - op.area)
    if not signed:
        return mean(bias, relu=False)
    return builder.op("ADD", mean(bias, relu=True), builder.with_constant("MINIMUM", mean(-bias, relu=False), 0))


def pool(builder: TFLiteBuilder, op: ops.Pool, result: Value, x: LaidOut) -> LaidOut:
    image = layout.image_of(builder, x)
    if op.kind == "max" or op.area == 1:
        return _image(_maximum(builder, op, result, image), result)
    return _image(_average(builder, op, result, image, signed=x.value.low < 0), result)


def _bitwise(builder: TFLiteBuilder, op: ops.Elementwise, first: Tensor, second: Tensor) -> Tensor:
    """There is no operator for or, and the one for xor is missing from some kernel sets."""
    row = builder.with_constant("MUL", builder.convert(first, np.float32), 256)
    index = builder.with_constant("ADD", builder.op("ADD", row, builder.convert(second, np.float32)), 257 * 128)
    table = builder.constant(rewrites.bitwise_table(op), np.int8, "table")
    return builder.op("GATHER", table, builder.convert(index, np.int32), shape=first.shape, axis=0)


def eltwise(builder: TFLiteBuilder, op: ops.Elementwise, result: Value, *operands: LaidOut) -> LaidOut:
    order = layout.cheapest_order(operands)
    shape = layout.as_image(layout.permuted(result.shape, order))
    shape = shape if len(shape) in (1, 3) else (operands[0].positions.size,)
    tensors = [x.arranged(builder, order, shape) for x in operands]
    if op.kind in ("xor", "or"):
        return LaidOut.in_order(functools.reduce(functools.partial(_bitwise, builder, op), tensors), result, order)
    # All scales are 1, so nothing is rounded. The chip saturates once, so sums on the way need 16 bits.
    tensors = [builder.convert(x, np.int16 if len(operands) > 2 else np.int8) for x in tensors]
    total = functools.reduce(functools.partial(builder.op, op.kind.upper(), potScaleInt16=False), tensors)
    return LaidOut.in_order(builder.convert(total, np.int8), result, order)
