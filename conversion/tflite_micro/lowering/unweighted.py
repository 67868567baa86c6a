"""The lowering rules for nodes without weights: arithmetic, pooling, activations and glue."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bittrue.conversion.float_graph.nodes import Glue, Node, QdqPair, Sum
from bittrue.conversion.tflite_micro.lowering.int8_builder import has_only_int8_kernel, quantization_of
from bittrue.conversion.tflite_micro.lowering.through_int8 import through_int8
from bittrue.conversion.tflite_micro.lowering.writer import Int8Writer, height_and_width, in_order, laid_out
from bittrue.conversion.tflite_micro.nodes import Builtin, ConstantChannel, builtin_kind
from bittrue.conversion.tflite_micro.scales import Quantization, fixed_quantization, limits_to_enforce
from bittrue.exporter.tflite import layout
from bittrue.exporter.tflite.layout import LaidOut, Positions
from bittrue.files.tflite.model import Tensor
from bittrue.files.values import Shape
from bittrue.graph import ops


def _with_axes_in(writer: Int8Writer, operand: LaidOut, order: Shape) -> Tensor:
    return operand.arranged(writer.builder, order, layout.permuted(operand.value.shape, order))


def _aligned(
    writer: Int8Writer, node: Node, operands: Sequence[LaidOut]
) -> tuple[list[Tensor], Shape, Shape | Positions]:
    """The operands of an element-wise node, laid out alike. Also the shape and the arrangement of its result."""
    first = operands[0]
    if all(np.array_equal(operand.positions, first.positions) for operand in operands):
        tensors = [writer.builder.reshape(operand.tensor, first.tensor.shape) for operand in operands]
        return tensors, first.tensor.shape, first.positions
    full_size = [operand for operand in operands if operand.value.shape == node.shape]  # the others are broadcast
    order = layout.cheapest_order(full_size or operands)
    tensors = [_with_axes_in(writer, operand, order) for operand in operands]
    return tensors, layout.permuted(node.shape, order), order


def sum_(writer: Int8Writer, node: Sum, *operands: LaidOut) -> None:
    tensors, shape, arrangement = _aligned(writer, node, operands)
    writer.add_with_activation(node, "SUB" if node.subtracts else "ADD", tensors, shape, arrangement)


def _arithmetic(writer: Int8Writer, node: Builtin, *operands: LaidOut) -> None:
    tensors, shape, arrangement = _aligned(writer, node, operands)
    writer.add_with_activation(node, node.kind, tensors, shape, arrangement)


def _extremum(writer: Int8Writer, node: Builtin, *operands: LaidOut) -> None:
    """MAXIMUM and MINIMUM compare integers, so the operands must be quantized alike."""
    tensors, shape, arrangement = _aligned(writer, node, operands)
    quantization = writer.scales.choose(node)
    alike = [writer.builder.requantize(tensor, quantization) for tensor in tensors]
    result = writer.builder.op(node.kind, *alike, shape=shape)
    writer.record_layer(node, node.kind, laid_out(result, node, arrangement))


def _pool(writer: Int8Writer, node: Builtin, operand: LaidOut) -> None:
    window = node.options["window"]
    stride = node.options["stride"]
    # Only a maximum can need an operator that pads: the reading rule leaves an average no padding but SAME.
    image, padding = writer.padded_image(operand, window, stride, node.options["widths"], with_lowest=True)
    options = {"padding": padding}
    options["filterHeight"], options["filterWidth"] = height_and_width(window)
    options["strideH"], options["strideW"] = height_and_width(stride)
    order = layout.channels_last(operand.value)
    shape = layout.as_image(layout.permuted(node.shape, order))
    writer.add_with_activation(node, node.kind, [image], shape, order, **options)


def _activation_function(writer: Int8Writer, node: Builtin, operand: LaidOut) -> None:
    """It treats each value alone, so any layout will do."""
    quantization = fixed_quantization(node.kind, writer.builder.dtype) or writer.scales.choose(node)
    result = writer.builder.op(node.kind, operand.tensor, quantization=quantization, **node.options)
    writer.record_layer(node, node.kind, replace(operand, tensor=result))


def _add_in_order(
    writer: Int8Writer,
    node: Builtin,
    operand: LaidOut,
    order: Shape,
    quantization: Quantization,
    *constants: Tensor,
    **options: Any,
) -> None:
    """Write the node as one operator, whose operand and result have their axes in this order."""
    source = _with_axes_in(writer, operand, order)
    shape = layout.permuted(node.shape, order)
    result = writer.builder.op(node.kind, source, *constants, shape=shape, quantization=quantization, **options)
    writer.record_layer(node, node.kind, in_order(result, node, order))


def _resize_bilinear(writer: Int8Writer, node: Builtin, operand: LaidOut) -> None:
    size = writer.builder.constant(node.options["size"], np.int32)
    options = {"alignCorners": node.options["align_corners"], "halfPixelCenters": node.options["half_pixel_centres"]}
    order = layout.channels_last(operand.value)
    _add_in_order(writer, node, operand, order, quantization_of(operand.tensor), size, **options)


def _mean(writer: Int8Writer, node: Builtin, operand: LaidOut) -> None:
    order = layout.cheapest_order([operand])
    axes_in_file = sorted(order.index(axis) + 1 for axis in node.options["axes"])
    axes = writer.builder.constant(axes_in_file, np.int32)
    _add_in_order(writer, node, operand, order, writer.scales.choose(node), axes, keepDims=True)


def _prelu(writer: Int8Writer, node: Builtin, operand: LaidOut) -> None:
    order = layout.cheapest_order([operand])
    real_slopes = node.options["slopes"].numpy().transpose(order)
    slope_scale = float(np.float32(max(np.abs(real_slopes).max(), 1e-6) / 127))
    slopes = writer.builder.quantized_constant(real_slopes, Quantization(slope_scale, zero_point=0), "int8")
    writer.with_new_weight_scales.append(node)
    _add_in_order(writer, node, operand, order, writer.scales.choose(node), slopes)


def _maximum_over_axes(writer: Int8Writer, node: Builtin, operand: LaidOut) -> None:
    """Max pooling, which has optimized kernels where REDUCE_MAX has none. Neighbouring axes are pooled as one."""
    builder = writer.builder
    order = layout.cheapest_order([operand])
    result = operand.arranged(builder, order)
    outer = 1
    inner = math.prod(operand.value.shape)
    for is_reduced, axes in itertools.groupby(order, key=lambda axis: axis in node.options["axes"]):
        size = math.prod(operand.value.shape[axis] for axis in axes)
        inner //= size
        if not is_reduced:
            outer *= size
            continue
        image = builder.reshape(result, (outer, size, inner))
        window: dict[str, Any] = {"filterHeight": 1, "filterWidth": size, "strideH": 1, "strideW": 1}
        result = builder.op("MAX_POOL_2D", image, shape=(outer, 1, inner), padding="VALID", **window)
    writer.record_layer(node, "MAX_POOL_2D", in_order(result, node, order))


def _along_last_axis(writer: Int8Writer, node: Builtin, operand: LaidOut) -> None:
    """TFLite takes a softmax or an L2 normalization along the last axis."""
    own_axis = node.options["axis"]
    other_axes = [axis for axis in layout.cheapest_order([operand]) if axis != own_axis]
    options = {"beta": 1.0} if node.kind == "SOFTMAX" else {}
    quantization = fixed_quantization(node.kind, writer.builder.dtype)
    assert quantization is not None
    _add_in_order(writer, node, operand, (*other_axes, own_axis), quantization, **options)


_BUILTIN_RULES: dict[str, Callable[..., None]] = {
    "ADD": _arithmetic,
    "SUB": _arithmetic,
    "MUL": _arithmetic,
    "MAXIMUM": _extremum,
    "MINIMUM": _extremum,
    "MAX_POOL_2D": _pool,
    "AVERAGE_POOL_2D": _pool,
    "LOGISTIC": _activation_function,
    "TANH": _activation_function,
    "HARD_SWISH": _activation_function,
    "LEAKY_RELU": _activation_function,
    "RESIZE_BILINEAR": _resize_bilinear,
    "MEAN": _mean,
    "PRELU": _prelu,
    "REDUCE_MAX": _maximum_over_axes,
    "SOFTMAX": _along_last_axis,
    "LOG_SOFTMAX": _along_last_axis,
    "L2_NORMALIZATION": _along_last_axis,
}


def builtin(writer: Int8Writer, node: Builtin, *operands: LaidOut) -> None:
    rule = _BUILTIN_RULES[node.kind]
    is_pooling = rule is _maximum_over_axes
    if writer.builder.dtype == "int16" and has_only_int8_kernel(node.kind) and not is_pooling:
        through_int8(rule, writer, node, *operands)
    else:
        rule(writer, node, *operands)


def clamp(writer: Int8Writer, node: Node, operand: LaidOut) -> None:
    """A clamp that no earlier operator has taken over. Requantizing to its range does most of its work."""
    last_node, low, high = writer.fuse_clamps(node)
    is_relu = low == 0
    kind = "RELU" if is_relu else "QUANTIZE"
    quantization = writer.scales.choose(last_node)
    if is_relu:
        result = writer.builder.relu(operand.tensor, quantization)
    else:
        result = writer.builder.op(kind, operand.tensor, quantization=quantization)
    result = writer.builder.clamp_to_real(result, -math.inf if is_relu else low, high)
    writer.record_layer(node, kind, replace(operand, tensor=result), last_node)


def qdq_pair(writer: Int8Writer, node: QdqPair, operand: LaidOut) -> None:
    """Mostly the operand has this scale already. A scale that a kernel fixes is kept, to spare a rounding.

    The pair's limits hold in either case.
    """
    result = operand.tensor
    if fixed_quantization(builtin_kind(node.inputs[0]), "int8") is None:
        result = writer.builder.requantize(result, writer.scales.of_pair(node))
    result = writer.builder.clamp_to_real(result, *limits_to_enforce(node))
    # The same object is kept if possible, since it remembers the orders that it has been moved to.
    writer.results[node] = operand if result is operand.tensor else replace(operand, tensor=result)


def constant_channel(writer: Int8Writer, node: ConstantChannel, operand: LaidOut) -> None:
    builder = writer.builder
    image = layout.image_of(builder, operand)
    height, width, channels = image.shape
    paddings = builder.constant(((0, 0), (0, 0), (0, 0), (0, 1)), np.int32)
    value = builder.quantized_constant(node.value, quantization_of(image))
    widened = builder.op("PADV2", image, paddings, value, shape=(height, width, channels + 1))
    writer.results[node] = in_order(widened, node, layout.channels_last(operand.value))


def glue(writer: Int8Writer, node: Glue, *operands: LaidOut) -> None:
    builder = writer.builder
    op = node.op
    first = operands[0]
    if isinstance(op, ops.Reshape):
        writer.results[node] = laid_out(first.tensor, node, first.positions.reshape(op.shape))
        return
    if isinstance(op, ops.Transpose):
        writer.results[node] = laid_out(first.tensor, node, first.positions.transpose(op.order))
        return

    order = layout.cheapest_order(operands)
    parts = [_with_axes_in(writer, operand, order) for operand in operands]
    if isinstance(op, ops.Pad):
        result = builder.pad(parts[0], tuple(op.widths[axis] for axis in order))
    elif isinstance(op, ops.Take):
        result = builder.gather(parts[0], order.index(op.axis), op.indices)
    else:
        assert isinstance(op, ops.Concat)
        quantizations = {quantization_of(part) for part in parts}
        common = quantizations.pop() if len(quantizations) == 1 else writer.scales.choose(node)
        result = builder.concatenate([builder.requantize(part, common) for part in parts], order.index(op.axis))
    writer.results[node] = in_order(result, node, order)
