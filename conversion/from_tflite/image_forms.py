"""TFLite's float operators on images, as ONNX nodes. Those want the channels first, so transpositions surround them."""

from functools import partial
from typing import Any

import numpy as np

from bittrue.files import UnsupportedError
from bittrue.files.tflite.model import Operator
from bittrue.files.values import Array, Shape
from bittrue.graph.ops import Widths, same_padding
from bittrue.importer.tflite.float_forms import Form, OnnxWriter

_SAME = 0  # the number of that kind of padding


def _padding(operator: Operator, sizes: Shape, spans: Shape) -> Widths:
    if operator.options.get("padding", _SAME) != _SAME:
        return ((0, 0), (0, 0))
    return same_padding(sizes, spans, operator.option_pair("stride{}"))


def _pads(widths: Widths) -> list[int]:
    return [*(before for before, _ in widths), *(after for _, after in widths)]


def _on_image(writer: OnnxWriter, kind: str, image: str, *constants: str, **attributes: Any) -> str:
    channels_first = writer.node("Transpose", image, perm=[0, 3, 1, 2])
    return writer.node("Transpose", writer.node(kind, channels_first, *constants, **attributes), perm=[0, 2, 3, 1])


def _bias(writer: OnnxWriter, operator: Operator, index: int) -> list[str]:
    return [writer.name_of(tensor) for tensor in operator.inputs[index : index + 1] if tensor is not None]


def _convolution(writer: OnnxWriter, operator: Operator, weight_order: Shape) -> str:
    image = operator.operand(0)
    weight = operator.operand(1).values.transpose(weight_order)
    dilation = operator.option_pair("dilation{}Factor")
    spans = tuple((taps - 1) * gap + 1 for taps, gap in zip(weight.shape[2:], dilation))
    return _on_image(
        writer,
        "Conv",
        writer.name_of(image),
        writer.constant(weight),
        *_bias(writer, operator, 2),
        strides=operator.option_pair("stride{}"),
        dilations=dilation,
        pads=_pads(_padding(operator, image.shape[1:3], spans)),
        group=image.shape[3] // weight.shape[1],
    )


def _transposed_convolution(writer: OnnxWriter, operator: Operator) -> str:
    """Its padding is that of the convolution which goes from its result to its operand."""
    image = operator.operand(2)
    weight = operator.operand(1).values.transpose(3, 0, 1, 2)
    stride = operator.option_pair("stride{}")
    result_sizes = operator.outputs[0].shape[1:3]
    starts = np.array([before for before, _ in _padding(operator, result_sizes, weight.shape[2:])])
    whole_sizes = (np.array(image.shape[1:3]) - 1) * stride + weight.shape[2:]
    surplus = whole_sizes - starts - result_sizes
    return _on_image(
        writer,
        "ConvTranspose",
        writer.name_of(image),
        writer.constant(weight),
        *_bias(writer, operator, 3),
        strides=stride,
        pads=[*starts.tolist(), *surplus.clip(min=0).tolist()],
        output_padding=(-surplus).clip(min=0).tolist(),
    )


def _pool(writer: OnnxWriter, operator: Operator, kind: str) -> str:
    image = operator.operand(0)
    window = (operator.options["filterHeight"], operator.options["filterWidth"])
    pads = _pads(_padding(operator, image.shape[1:3], window))
    stride = operator.option_pair("stride{}")
    return _on_image(writer, kind, writer.name_of(image), kernel_shape=window, strides=stride, pads=pads)


def _resize_bilinear(writer: OnnxWriter, operator: Operator) -> str:
    batch, rows, columns, channels = operator.outputs[0].shape
    if operator.options.get("alignCorners"):
        coordinates = "align_corners"
    else:
        coordinates = "half_pixel" if operator.options.get("halfPixelCenters") else "asymmetric"
    sizes = writer.constant((batch, channels, rows, columns), np.int64)
    image = writer.name_of(operator.operand(0))
    return _on_image(writer, "Resize", image, "", "", sizes, mode="linear", coordinate_transformation_mode=coordinates)


def _nearest_sources(operator: Operator, old: int, new: int) -> Array:
    """In float32, as the kernel finds them."""
    aligns_corners = operator.options.get("alignCorners")
    old_span, new_span = (old - 1, new - 1) if aligns_corners and new > 1 else (old, new)
    step = np.float32(old_span) / np.float32(new_span)
    offset = 0.5 if operator.options.get("halfPixelCenters") else 0.0
    positions = (np.arange(new, dtype=np.float32) + offset) * step
    return np.floor(positions + 0.5 if aligns_corners else positions).clip(0, old - 1)


def _resize_nearest(writer: OnnxWriter, operator: Operator) -> str:
    image = operator.operand(0)
    result = writer.name_of(image)
    for axis in (1, 2):
        sources = _nearest_sources(operator, image.shape[axis], operator.outputs[0].shape[axis])
        result = writer.node("Gather", result, writer.constant(sources, np.int64), axis=axis)
    return result


def _rearrange_blocks(writer: OnnxWriter, operator: Operator, kind: str) -> str:
    return _on_image(writer, kind, writer.name_of(operator.operand(0)), blocksize=operator.options["blockSize"])


def _local_response_normalization(writer: OnnxWriter, operator: Operator) -> str:
    """ONNX multiplies the mean of the squares by alpha, and TFLite their sum."""
    options = operator.options
    size = 2 * options["radius"] + 1
    constants = {"alpha": options["alpha"] * size, "beta": options["beta"], "bias": options["bias"]}
    return _on_image(writer, "LRN", writer.name_of(operator.operand(0)), size=size, **constants)


def _refuse_batch_of_pieces(writer: OnnxWriter, operator: Operator) -> str:
    raise UnsupportedError("it converts only as part of one dilated convolution. Export the model to ONNX.")


FORMS: dict[str, Form] = {
    "CONV_2D": partial(_convolution, weight_order=(0, 3, 1, 2)),
    "DEPTHWISE_CONV_2D": partial(_convolution, weight_order=(3, 0, 1, 2)),
    "TRANSPOSE_CONV": _transposed_convolution,
    "MAX_POOL_2D": partial(_pool, kind="MaxPool"),
    "AVERAGE_POOL_2D": partial(_pool, kind="AveragePool"),
    "RESIZE_BILINEAR": _resize_bilinear,
    "RESIZE_NEAREST_NEIGHBOR": _resize_nearest,
    "DEPTH_TO_SPACE": partial(_rearrange_blocks, kind="DepthToSpace"),
    "SPACE_TO_DEPTH": partial(_rearrange_blocks, kind="SpaceToDepth"),
    "LOCAL_RESPONSE_NORMALIZATION": _local_response_normalization,
    **dict.fromkeys(("SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND"), _refuse_batch_of_pieces),
}
