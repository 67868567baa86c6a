"""The operators without weights that make each result of several values."""

import math
from typing import Literal

import numpy as np

from bittrue.files import InputError
from bittrue.files.tflite.model import Operator, Tensor
from bittrue.files.values import Array
from bittrue.graph import bodies, ops
from bittrue.importer.tflite import images
from bittrue.importer.tflite.layer_builder import LayerBuilder, value_of
from bittrue.targets.tflite_micro import older_means, tables
from bittrue.targets.tflite_micro.target import MeanKernel, MicroBuild

_MOST_CLASSES = 4095  # for which a sum of exponentials fits its 12 integer bits
_MOST_AVERAGED = 2**23  # bytes whose sum fits int32
_MOST_LISTED_AXES = 64


def pooling(kind: Literal["max", "avg"], layer: LayerBuilder) -> str:
    (x,) = layer.operands(1)
    window = layer.option_pair("filter{}", "Height", "Width")
    stride = layer.option_pair("stride{}")
    image = images.read_channels_first(layer, x)
    padding = images.padding_for(layer, x.shape[1:3], window, stride)
    images.check_padded_size(layer.value(image), padding)
    if images.is_window_too_large(window):
        raise InputError(f"its window of {window} is past the limit of {images.MOST_TAPS:,} values.")
    pool = ops.Pool(kind, window, stride, dilation=(1, 1), rounding=kind == "avg", padding=padding)
    pooled = bodies.pooling(layer, image, pool, layer.activation_range(), value_of(x).range)
    return images.to_channels_last(layer, pooled, x.shape[0])


def averages_in_float(operator: Operator, build: MicroBuild) -> bool:
    """Whether the build takes this MEAN through its older kernel, which computes in float32."""
    if build.mean_kernel != MeanKernel.FLOAT_UNLESS_IMAGE:
        return build.mean_kernel == MeanKernel.FLOAT
    x, axes_operand = operator.inputs[:2]
    assert x is not None and axes_operand is not None
    # The kernel looks at the axes as they are listed, so it does not recognize an image's by their negative numbers.
    listed = axes_operand.values.ravel()[:_MOST_LISTED_AXES].tolist()
    averages_image = len(x.shape) == 4 and sorted(listed) == [1, 2] and operator.options.get("keepDims")
    return not averages_image


def mean(layer: LayerBuilder) -> str:
    x, axes_operand = layer.operands(2)
    listed = axes_operand.values.ravel()[:_MOST_LISTED_AXES].tolist()
    every_axis = range(len(x.shape))  # indexing it makes a negative axis positive, and refuses one that is too large
    axes = tuple(sorted({every_axis[axis] for axis in listed}))
    count = math.prod(x.shape[axis] for axis in axes)
    if not axes or count > _MOST_AVERAGED:
        raise InputError("it averages over no axis, or over more values than its sums hold.")
    operand = value_of(x)
    result = value_of(layer.result)
    if layer.target.mean_kernel == MeanKernel.ONE_MULTIPLIER:
        output = layer.to_result(layer.arithmetic.for_mean(operand, result, count))
        return bodies.mean(layer, layer.read(x), axes, operand.zero_point, output)

    if not averages_in_float(layer.operator, layer.target):
        to_result_scale = ops.Rescale(layer.arithmetic.for_ratio(operand, result))
        rescaled = bodies.mean(layer, layer.read(x), axes, operand.zero_point, to_result_scale)
        return layer.add(older_means.from_rescaled_sum(layer.value(rescaled).range, result, count), rescaled)
    total = layer.add(ops.Reduce(axes), layer.read(x))
    return layer.add(older_means.from_stored_sum(operand, result, count), total)


def _bilinear_neighbours(layer: LayerBuilder, old_size: int, new_size: int) -> Array:
    """Along one axis, as `ops.Bilinear` has them. The kernel counts positions in 1024ths of a pixel."""
    layer.reserve_indices(new_size)
    old_span, new_span = old_size, new_size
    if layer.options.get("alignCorners") and new_size > 1:
        old_span, new_span = old_size - 1, new_size - 1
    step = (1024 * old_span + new_span // 2) // new_span
    positions = np.arange(new_size) * step
    if layer.options.get("halfPixelCenters"):
        positions += step // 2 - 512
    first = np.maximum(positions // 1024, 0)
    if first.max() >= old_size:
        raise InputError(f"from {old_size} to {new_size}, the kernel reads past the end of its input.")
    second = np.minimum((positions + 1023) // 1024, old_size - 1)
    return np.array([first, second, positions - 1024 * first])


def resize_bilinear(layer: LayerBuilder) -> str:
    (x,) = layer.operands(1)
    if layer.options.get("alignCorners") and layer.options.get("halfPixelCenters"):
        raise InputError("it has both aligned corners and half-pixel centres, and tflite-micro takes only one.")
    images.require_one_image(x)
    new_rows, new_columns = images.resized_sizes(layer)
    rows = _bilinear_neighbours(layer, x.shape[1], new_rows)
    columns = _bilinear_neighbours(layer, x.shape[2], new_columns)
    return layer.add(ops.Bilinear(rows, columns, layer.arithmetic.rounding), layer.read(x, x.shape[1:]))


def require_few_classes(x: Tensor) -> None:
    if x.shape and x.shape[-1] > _MOST_CLASSES:
        raise InputError(f"it has {x.shape[-1]:,} classes, and the kernel's sum can overflow past {_MOST_CLASSES:,}.")


def softmax(layer: LayerBuilder) -> str:
    (x,) = layer.operands(1)
    require_few_classes(x)
    is_log = layer.operator.kind == "LOG_SOFTMAX"
    beta = 1.0 if is_log else layer.options.get("beta", 0.0)
    return layer.add(tables.softmax(value_of(x), value_of(layer.result), beta, is_log), layer.read(x))
