"""The lowering rules for nodes that become operators with weights."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from bittrue.conversion.float_graph.channels import per_channel
from bittrue.conversion.float_graph.nodes import Affine, Weighted
from bittrue.conversion.from_torch.arguments import spans_of
from bittrue.conversion.rounding.network import Parameters
from bittrue.conversion.tflite_micro import weights
from bittrue.conversion.tflite_micro.lowering import lookahead
from bittrue.conversion.tflite_micro.lowering.writer import Int8Writer, height_and_width, in_order
from bittrue.conversion.tflite_micro.nodes import Convolution
from bittrue.exporter.tflite import layout
from bittrue.exporter.tflite.layout import LaidOut, Positions
from bittrue.files.values import Shape
from bittrue.graph.ops import same_padding

_DEPTHWISE_CHANNEL_AXIS = 3


def _with_channels_last(parameters: Parameters) -> Parameters:
    """The weight gets the axes (output channels, height, width, input channels)."""
    weight = parameters.weight.unsqueeze(2) if parameters.weight.ndim == 3 else parameters.weight
    return replace(parameters, weight=weight.permute(0, 2, 3, 1))


def convolution(writer: Int8Writer, node: Convolution, operand: LaidOut) -> None:
    if node.kind == "ConvTranspose2d":
        _transposed_convolution(writer, node, operand)
        return
    spans = spans_of(node.weight.shape[2:], node.dilations)
    image, padding = writer.padded_image(operand, spans, node.stride, node.widths)
    options: dict[str, Any] = {"padding": padding}
    options["strideH"], options["strideW"] = height_and_width(node.stride)
    options["dilationHFactor"], options["dilationWFactor"] = height_and_width(node.dilations)

    is_depthwise = 1 < node.groups == image.shape[2]
    if is_depthwise:
        options["depthMultiplier"] = len(node.weight) // node.groups
    parameters = _with_channels_last(writer.parameters_of(node))
    weight, bias = writer.weight_and_bias(node, image, parameters, _DEPTHWISE_CHANNEL_AXIS if is_depthwise else 0)
    kind = "DEPTHWISE_CONV_2D" if is_depthwise else "CONV_2D"
    order = layout.channels_last(operand.value)
    shape = layout.as_image(layout.permuted(node.shape, order))
    writer.add_with_activation(node, kind, (image, weight, bias), shape, order, **options)


def _transposed_convolution(writer: Int8Writer, node: Convolution, operand: LaidOut) -> None:
    """TRANSPOSE_CONV crops the end of its result to any size, but the start only as SAME does. Slices do more."""
    builder = writer.builder
    order = layout.channels_last(operand.value)
    height, width, channels = layout.as_image(layout.permuted(node.shape, order))
    stride = height_and_width(node.stride)
    parameters = _with_channels_last(writer.parameters_of(node))

    cropped_starts = tuple(before for before, _ in height_and_width(node.widths, for_one_row=(0, 0)))
    starts_of_same = tuple(before for before, _ in same_padding((height, width), parameters.weight.shape[1:3], stride))
    is_same = any(cropped_starts) and cropped_starts == starts_of_same
    top, left = (0, 0) if is_same else cropped_starts
    shape = (top + height, left + width, channels)

    image = layout.image_of(builder, operand)
    weight, bias = writer.weight_and_bias(node, image, parameters)
    operands = (builder.constant((1, *shape), np.int32), weight, image, bias)
    last_node, low, high = writer.fuse_clamps(node)
    result = builder.op(
        "TRANSPOSE_CONV",
        *operands,
        shape=shape,
        quantization=writer.result_quantization(last_node, "TRANSPOSE_CONV", operands),
        padding="SAME" if is_same else "VALID",
        strideH=stride[0],
        strideW=stride[1],
    )
    result = builder.slice(result, 0, range(top, top + height))
    result = builder.slice(result, 1, range(left, left + width))
    result = builder.clamp_to_real(result, low, high)
    writer.record_layer(node, "TRANSPOSE_CONV", in_order(result, node, order), last_node)


def linear(writer: Int8Writer, node: Weighted, operand: LaidOut) -> None:
    """On a vector no value is ever moved: the weight's columns and rows are permuted instead."""
    parameters = writer.parameters_of(node)
    order = layout.graph_order(operand.value)
    arrangement: Shape | Positions = order
    is_vector = len(node.shape) == 1
    if is_vector:
        features = writer.builder.reshape(operand.tensor, operand.value.shape)
        parameters = replace(parameters, weight=parameters.weight[:, np.argsort(operand.positions)])
        sequence = lookahead.wanted_sequence(writer.graph, node)
        if sequence is not None:
            assert parameters.bias is not None
            parameters = Parameters(parameters.weight[sequence], parameters.bias[sequence], parameters.steps[sequence])
            arrangement = np.argsort(sequence).astype(np.int32)
    else:
        features = operand.arranged(writer.builder, order, operand.value.shape)
    operands = (features, *writer.weight_and_bias(node, features, parameters))
    writer.add_with_activation(node, "FULLY_CONNECTED", operands, node.shape, arrangement, keepNumDims=not is_vector)


def _stored_by_channel(writer: Int8Writer, node: Affine, operand: LaidOut) -> LaidOut:
    """If the node treats each channel of an image or each feature of a sequence alike, the operand with those last."""
    stored_channels = operand.tensor.shape[-1] if operand.tensor.shape else 1
    for axis, order in ((0, layout.channels_last(operand.value)), (-1, layout.graph_order(operand.value))):
        if node.is_pointwise or per_channel(node.gain, axis) is None or per_channel(node.offset, axis) is None:
            continue
        is_in_order = operand.is_in_order(order)
        if (axis == 0 and not is_in_order) or (is_in_order and stored_channels != node.shape[order[-1]]):
            return in_order(operand.arranged(writer.builder, order, layout.permuted(node.shape, order)), node, order)
        break
    return operand


def affine(writer: Int8Writer, node: Affine, operand: LaidOut) -> None:
    """A 1x1 depthwise convolution. Unlike MUL and ADD, it gives each gain a scale of its own, and rounds only once."""
    operand = _stored_by_channel(writer, node, operand)
    stored_shape = operand.tensor.shape
    stored_sequence = np.argsort(operand.positions.ravel())
    gains_and_offsets = torch.stack([node.gain, node.offset]).reshape(2, -1)[:, stored_sequence]
    value_count = len(stored_sequence)

    # The channels are those of the stored tensor if all its pixels are treated alike. Otherwise each value is one.
    by_pixel = gains_and_offsets.reshape(2, -1, stored_shape[-1] if stored_shape else 1)
    pixels_are_alike = bool((by_pixel == by_pixel[:, :1]).all())
    gains, offsets = by_pixel[:, 0] if pixels_are_alike else gains_and_offsets
    channels = len(gains)
    is_image = len(stored_shape) == 3 and stored_shape[2] == channels
    shape = stored_shape if is_image else (1, value_count // channels, channels)

    image = writer.builder.reshape(operand.tensor, shape)
    parameters = Parameters(gains.reshape(-1, 1, 1, 1), offsets, weights.finest_scales(gains, bits=8))
    weight, bias = writer.weight_and_bias(node, image, parameters, _DEPTHWISE_CHANNEL_AXIS)
    options = {"padding": "VALID", "strideH": 1, "strideW": 1, "depthMultiplier": 1}
    writer.add_with_activation(node, "DEPTHWISE_CONV_2D", (image, weight, bias), shape, operand.positions, **options)
