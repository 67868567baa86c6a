"""The operators with weights."""

import math
from typing import Any

import numpy as np

from bittrue.files import InputError
from bittrue.files.tflite.model import Tensor
from bittrue.files.values import Array, Shape
from bittrue.graph import ops
from bittrue.importer.tflite import images
from bittrue.importer.tflite.layer_builder import LayerBuilder, value_of


def _weighted_fields(
    layer: LayerBuilder, x: Tensor, weights: Tensor, weight: Array, bias: Tensor | None
) -> dict[str, Any]:
    """The fields that every `Weighted` has. `weight` is the values of `weights`, in the graph's layout."""
    scales = weights.scales
    outputs = len(weight)
    has_usable_scales = len(scales) in (1, outputs) and ((scales >= 0) & (scales < 1e30)).all()
    if not has_usable_scales or weights.zero_points.any():
        raise InputError("its weights need zero point 0, and one scale, or one for each output channel.")
    if bias is not None and (bias.dtype != "int32" or bias.values.size != outputs):
        raise InputError(f"its bias is not {outputs} values of int32.")
    operand = value_of(x)
    used_scales = scales[:1] if layer.kernel in layer.target.first_scale_only else scales
    return {
        "weight": np.ascontiguousarray(weight),
        "bias": None if bias is None else bias.values.astype(np.int64).ravel(),
        "weight_bits": 8,
        "rescale": layer.to_result(layer.arithmetic.for_weights(operand, used_scales, value_of(layer.result))),
        "input_zero": operand.zero_point,
        "weight_scales": np.array(scales),
    }


def _convolve(layer: LayerBuilder, op: ops.Conv, image: str, weights: Tensor) -> str:
    images.check_padded_size(layer.value(image), op.padding)
    if images.is_window_too_large(op.kernel) or len(op.weight) % op.groups:
        raise InputError(f"its weights have shape {weights.shape}, which does not suit its input.")
    return images.to_channels_last(layer, layer.add(op, image))


def _convolution(layer: LayerBuilder, weight: Array) -> str:
    x, weights = layer.operands(2)
    stride = layer.option_pair("stride{}")
    dilation = layer.option_pair("dilation{}Factor")
    image = images.read_channels_first(layer, x)
    spans = tuple((taps - 1) * gap + 1 for taps, gap in zip(weight.shape[2:], dilation))
    op = ops.Conv(
        **_weighted_fields(layer, x, weights, weight, layer.optional_operand(2)),
        groups=max(x.shape[3] // weight.shape[1], 1),
        stride=stride,
        dilation=dilation,
        padding=images.padding_for(layer, x.shape[1:3], spans, stride),
    )
    return _convolve(layer, op, image, weights)


def conv_2d(layer: LayerBuilder) -> str:
    _, weights = layer.operands(2)
    return _convolution(layer, weights.values.transpose(0, 3, 1, 2))


def depthwise_conv_2d(layer: LayerBuilder) -> str:
    x, weights = layer.operands(2)
    images.require_one_image(x)
    weight = weights.values.transpose(3, 0, 1, 2)
    depth_multiplier = layer.options.get("depthMultiplier", 0)
    if depth_multiplier * x.shape[3] != len(weight):
        raise InputError(
            f"it makes {len(weight)} channels of {x.shape[3]}, but tflite-micro uses its depth multiplier of "
            f"{depth_multiplier}."
        )
    return _convolution(layer, weight)


def _spread(layer: LayerBuilder, x: Tensor, kernel: Shape, stride: Shape) -> str:
    """The image with real zeros between its rows and columns, and around it, for a transposed convolution.

    One row and one column of the zero point are appended. A gather then picks them wherever a zero belongs.
    """
    result_sizes = layer.result.shape[1:3]
    cropped = images.padding_for(layer, result_sizes, kernel, stride)
    image = images.read_channels_first(layer, x)
    image = layer.add(ops.Pad(((0, 0), (0, 1), (0, 1)), value_of(x).zero_point), image)
    for axis, (size, taps, step, (before, _)) in enumerate(zip(result_sizes, kernel, stride, cropped), start=1):
        layer.reserve_indices(size)
        positions = np.arange(size + taps - 1) - (taps - 1) + before
        sources, remainders = np.divmod(positions, step)
        is_real = (remainders == 0) & (sources >= 0) & (sources < x.shape[axis])
        image = layer.take(image, axis, np.where(is_real, sources, x.shape[axis]))
    return image


def transpose_conv(layer: LayerBuilder) -> str:
    """As a plain convolution, with the kernel reversed, on the spread input."""
    weights, x = layer.operands(2, first=1)
    weight = weights.values.transpose(0, 3, 1, 2)[..., ::-1, ::-1]
    image = _spread(layer, x, weight.shape[2:], layer.option_pair("stride{}"))
    fields = _weighted_fields(layer, x, weights, weight, layer.optional_operand(3))
    op = ops.Conv(**fields, stride=(1, 1), dilation=(1, 1), padding=((0, 0), (0, 0)))
    return _convolve(layer, op, image, weights)


def fully_connected(layer: LayerBuilder) -> str:
    x, weights = layer.operands(2)
    if len(weights.shape) != 2 or layer.options.get("weightsFormat"):
        raise InputError("its weights are no plain matrix.")
    features = weights.shape[1]
    rows = layer.read(x, (math.prod(x.shape) // features, features))
    op = ops.Linear(**_weighted_fields(layer, x, weights, weights.values, layer.optional_operand(2)))
    return layer.reshape(layer.add(op, rows), layer.result.shape)
