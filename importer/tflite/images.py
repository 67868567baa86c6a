"""What the operators on images share. A file has its channels last, and the graph's windows want them first."""

import math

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


def read_channels_first(layer: LayerBuilder, tensor: Tensor) -> str:
    require_one_image(tensor)
    return layer.add(ops.Transpose((2, 0, 1)), layer.read(tensor, tensor.shape[1:]))


def to_channels_last(layer: LayerBuilder, x: str) -> str:
    """The layer's result. The kernels take its sizes from the file by position, so its axes of size 1 count too."""
    result = layer.add(ops.Transpose((1, 2, 0)), x)
    shape = (1, *layer.value(result).shape)
    if shape != layer.result.shape:
        raise InputError(f"its result has shape {shape}, and the file says {layer.result.shape}.")
    return result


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
