"""The operators with weights."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from bittrue.files import InputError
from bittrue.files.tflite.model import Tensor
from bittrue.files.values import Array, Shape
from bittrue.graph import ops
from bittrue.importer.tflite import images
from bittrue.importer.tflite.layer_builder import LayerBuilder, value_of
from bittrue.targets.tflite_micro.arithmetic import for_64_bit_sums

_BIAS_LIMIT = 2**47
_INT32 = 2  # its number among the types of the schema


def _input_zero(layer: LayerBuilder, x: Tensor) -> int:
    return 0 if _ignores_zero_points(layer, x) else value_of(x).zero_point


def _ignores_zero_points(layer: LayerBuilder, x: Tensor) -> bool:
    """The convolutions' kernels for int16 do, but for the limits of a fused activation."""
    return x.dtype == "int16" and layer.operator.kind != "FULLY_CONNECTED"


def _bias_types(layer: LayerBuilder, x: Tensor) -> tuple[str, ...]:
    """Those that the kernel reads. Some kernels take any other for the first of these, and read past its end."""
    if x.dtype != "int16":
        return ("int32",)
    only_64_bits = {"DEPTHWISE_CONV_2D": ("int64",), "TRANSPOSE_CONV": ("int64", "int16")}
    return only_64_bits.get(layer.operator.kind, ("int64", "int32"))


def _sums_in_64_bits(layer: LayerBuilder, x: Tensor, bias: Tensor | None) -> bool:
    """The type of the bias decides. Without a bias, an option may ask for 32 bits."""
    if x.dtype != "int16":
        return False
    if bias is not None:
        return bias.dtype != "int32"
    return "int32" not in _bias_types(layer, x) or layer.options.get("quantizedBiasType") != _INT32


def _rescale(layer: LayerBuilder, x: Tensor, scales: Array, bias: Tensor | None) -> ops.Rescale:
    used_scales = scales[:1] if layer.kernel in layer.target.first_scale_only else scales
    multiplier = layer.arithmetic.for_weights(value_of(x), used_scales, value_of(layer.result))
    rescale = layer.to_result(for_64_bit_sums(multiplier) if _sums_in_64_bits(layer, x, bias) else multiplier)
    return replace(rescale, output_zero=0) if _ignores_zero_points(layer, x) else rescale


def _weighted_fields(
    layer: LayerBuilder, x: Tensor, weights: Tensor, weight: Array, bias: Tensor | None
) -> dict[str, Any]:
    """The fields that every `Weighted` has. `weight` is the values of `weights`, in the graph's layout."""
    if x.dtype != layer.result.dtype or weights.dtype not in ("int8", "int4"):
        raise InputError(f"it takes {x.dtype} to {layer.result.dtype} with weights of {weights.dtype}.")
    scales = weights.scales
    outputs = len(weight)
    has_usable_scales = len(scales) in (1, outputs) and ((scales >= 0) & (scales < 1e30)).all()
    if not has_usable_scales or weights.zero_points.any():
        raise InputError("its weights need zero point 0, and one scale, or one for each output channel.")
    bias_types = _bias_types(layer, x)
    if bias is not None and (bias.dtype not in bias_types or bias.values.size != outputs):
        raise InputError(f"its bias is not {outputs} values of {' or '.join(bias_types)}.")
    if bias is not None and not all(
        -_BIAS_LIMIT <= int(end) < _BIAS_LIMIT for end in (bias.values.min(), bias.values.max())
    ):
        raise InputError("its bias has more than the 48 bits that the kernel multiplies.")
    return {
        "weight": np.ascontiguousarray(weight),
        "bias": None if bias is None else bias.values.astype(np.int64).ravel(),
        "weight_bits": 4 if weights.dtype == "int4" else 8,
        "rescale": _rescale(layer, x, scales, bias),
        "input_zero": _input_zero(layer, x),
        "weight_scales": np.array(scales),
    }


def _require_usable(op: ops.Conv, weights: Tensor) -> None:
    if images.is_window_too_large(op.kernel) or len(op.weight) % op.groups:
        raise InputError(f"its weights have shape {weights.shape}, which does not suit its input.")


def _convolve(layer: LayerBuilder, op: ops.Conv, image: str, weights: Tensor) -> str:
    images.check_padded_size(layer.value(image), op.padding)
    _require_usable(op, weights)
    return images.to_channels_last(layer, layer.add(op, image))


def _convolution(layer: LayerBuilder, weight: Array) -> str:
    x, weights = layer.operands(2)
    stride = layer.option_pair("stride{}")
    dilation = layer.option_pair("dilation{}Factor")
    images.require_images(x)
    spans = tuple((taps - 1) * gap + 1 for taps, gap in zip(weight.shape[2:], dilation))
    op = ops.Conv(
        **_weighted_fields(layer, x, weights, weight, layer.optional_operand(2)),
        groups=max(x.shape[3] // weight.shape[1], 1),
        stride=stride,
        dilation=dilation,
        padding=images.padding_for(layer, x.shape[1:3], spans, stride),
    )
    if x.shape[0] > 1:
        _require_usable(op, weights)
        return images.convolve_several(layer, op, x)
    return _convolve(layer, op, images.read_channels_first(layer, x), weights)


def conv_2d(layer: LayerBuilder) -> str:
    _, weights = layer.operands(2)
    return _convolution(layer, weights.values.transpose(0, 3, 1, 2))


def depthwise_conv_2d(layer: LayerBuilder) -> str:
    x, weights = layer.operands(2)
    images.require_images(x)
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
    images.require_one_image(x)
    cropped = images.padding_for(layer, result_sizes, kernel, stride)
    image = images.read_channels_first(layer, x)
    image = layer.add(ops.Pad(((0, 0), (0, 1), (0, 1)), _input_zero(layer, x)), image)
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
    if weights.dtype == "int4" and len(weights.scales) > 1:
        raise InputError("it has 4-bit weights with a scale for each channel, and tflite-micro takes only one scale.")
    features = weights.shape[1]
    rows = layer.read(x, (math.prod(x.shape) // features, features))
    op = ops.Linear(**_weighted_fields(layer, x, weights, weights.values, layer.optional_operand(2)))
    return layer.reshape(layer.add(op, rows), layer.result.shape)
