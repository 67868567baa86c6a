"""What the operators on images share. A file has its channels last, and the graph's windows want them first."""

import math
from dataclasses import replace

import numpy as np

from bittrue.files import InputError
from bittrue.files.tflite.model import Tensor
from bittrue.files.values import Shape, check_size
from bittrue.graph import ops
from bittrue.importer.tflite.layer_builder import LayerBuilder, constant_integers

MOST_TAPS = 2**16  # in a window
_SAME = 0  # the number of that kind of padding


def require_one_image(tensor: Tensor) -> None:
    if len(tensor.shape) != 4 or tensor.shape[0] != 1:
        raise InputError(f"its input has shape {tensor.shape}, and must be one image of (1, rows, columns, channels).")


def require_images(tensor: Tensor) -> None:
    if len(tensor.shape) != 4:
        raise InputError(f"its input has shape {tensor.shape}, and must have (images, rows, columns, channels).")


def read_channels_first(layer: LayerBuilder, tensor: Tensor) -> str:
    """Of several images, the channels follow each other. That suits an operator that treats each channel by itself."""
    require_images(tensor)
    count, rows, columns, channels = tensor.shape
    if count > 1:
        planes = layer.add(ops.Transpose((0, 3, 1, 2)), layer.read(tensor))
        return layer.reshape(planes, (count * channels, rows, columns))
    return layer.add(ops.Transpose((2, 0, 1)), layer.read(tensor, tensor.shape[1:]))


def to_channels_last(layer: LayerBuilder, x: str, count: int = 1) -> str:
    """The layer's result. The kernels take its sizes from the file by position, so its axes of size 1 count too."""
    channels, rows, columns = layer.value(x).shape
    layer.require_result_shape((count, rows, columns, channels // count))
    if count == 1:
        return layer.add(ops.Transpose((1, 2, 0)), x)
    return layer.add(ops.Transpose((0, 2, 3, 1)), layer.reshape(x, (count, channels // count, rows, columns)))


def convolve_several(layer: LayerBuilder, op: ops.Conv, x: Tensor) -> str:
    """The images, each with its own padding, are stacked into a tall one. Rows of results that span two are dropped."""
    count, rows, columns, channels = x.shape
    filters, result_rows, result_columns = op.output_shape(ops.Value((channels, rows, columns)))
    layer.require_result_shape((count, result_rows, result_columns, filters))
    (top, bottom), sides = op.padding
    stride = op.stride[0]
    steps_per_image = math.ceil((top + rows + bottom) / stride)
    height = steps_per_image * stride
    padding = ops.Pad(((0, 0), (top, height - top - rows), sides, (0, 0)), op.input_zero)
    tall = layer.reshape(layer.add(padding, layer.read(x)), (count * height, columns + sum(sides), channels))
    y = layer.add(replace(op, padding=((0, 0), (0, 0))), layer.add(ops.Transpose((2, 0, 1)), tall))
    kept_rows = np.add.outer(steps_per_image * np.arange(count), np.arange(result_rows))
    y = layer.take(layer.add(ops.Transpose((1, 2, 0)), y), 0, kept_rows.ravel())
    return layer.reshape(y, layer.result.shape)


def padding_for(layer: LayerBuilder, sizes: Shape, spans: Shape, stride: Shape) -> ops.Widths:
    """What the operator's SAME or VALID comes to, for a window that spans so many rows and columns."""
    if layer.options.get("padding", _SAME) == _SAME:
        return ops.same_padding(sizes, spans, stride)
    return ((0, 0), (0, 0))


def check_padded_size(image: ops.Value, padding: ops.Widths) -> None:
    check_size(ops.Pad(((0, 0), *padding)).infer(image).shape)


def is_window_too_large(window: Shape) -> bool:
    return math.prod(window) > MOST_TAPS


def resized_sizes(layer: LayerBuilder) -> Shape:
    """The rows and columns after a resize. A file that computes them has only a placeholder as its result's shape."""
    declared = layer.result.shape[1:3]
    asked = tuple(constant_integers(layer.operands(2)[1], 2))
    if asked != declared:
        raise InputError(f"it resizes to {asked}, but its result has shape {layer.result.shape}.")
    return declared
