"""For each kind of operator that a build can get wrong: other operators that compute the same, and that all get right.

A form adds its operators to a `Replacement`, and returns their result with a sentence for the user. It returns None if
it cannot help. All give the very same integers on the reference kernels, except that of MEAN, which rounds differently.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bittrue.conversion.tflite_micro.lowering.int8_builder import merged_axes, single_axis_moves
from bittrue.conversion.tflite_micro.portable.replacement import Replacement
from bittrue.files.tflite.model import Tensor
from bittrue.files.values import Shape
from bittrue.graph.ops import same_padding
from bittrue.targets.tflite_micro.defects import misreads_4_bit_weights

_LARGEST_POSITION = 2**15 - 1  # CMSIS-NN's depthwise kernel counts rows and columns in int16
_LONGEST_KERNEL = 2**16 - 1
_WHOLE_WINDOWS = {"padding": "VALID", "strideH": 1, "strideW": 1, "dilationHFactor": 1, "dilationWFactor": 1}


class Form(NamedTuple):
    result: Tensor
    explanation: str


def _fully_connected(new: Replacement) -> Form:
    """A convolution has a multiplier for each channel in every build, and always forms it in float64."""
    x, weights, bias = new.operands
    outputs, features = weights.shape
    rows = math.prod(x.shape) // features
    image_shape = (1, rows, features)
    kernel_shape = (1, 1, features)
    if rows == 1 and features % 2 == 0:
        # For a single pixel, CMSIS-NN's 1x1 kernel takes 1.7 times the instructions of its general one.
        image_shape = kernel_shape = (2, 1, features // 2)
    kernel = new.with_values(weights, weights.values.reshape(outputs, *kernel_shape))
    options = _WHOLE_WINDOWS | {"fusedActivationFunction": new.options.get("fusedActivationFunction", "NONE")}
    y = new.compute("CONV_2D", new.reshape(x, image_shape), kernel, bias, shape=(1, rows, outputs), **options)
    return Form(
        y, "it is a convolution in the file, since not every build of tflite-micro gets this linear layer right"
    )


def _one_row(new: Replacement) -> Form | None:
    """The input is padded or cropped so that the last window ends at its last pixel."""
    x, weights, bias = new.operands
    height, width, channels = x.shape
    taps = weights.shape[2]
    stride = new.options["strideW"]
    needed_width = (new.result.shape[1] - 1) * stride + taps
    if height > 1 or needed_width == width:  # its hazard is another
        return None
    if needed_width > width:
        (widths,) = same_padding((width,), (taps,), (stride,))
        x = new.pad(x, ((0, 0), widths, (0, 0)))
    else:
        x = new.crop(x, (0, 0, 0), (1, needed_width, channels))
    options = new.options | {"padding": "VALID"}
    y = new.compute(new.kind, x, weights, bias, shape=new.result.shape, **options)
    return Form(y, "its input is padded or cropped to whole windows, which CMSIS-NN needs on a Cortex-M55 or M85")


def _group_by_group(new: Replacement) -> Form:
    x, weights, bias = new.operands
    *image_size, channels = x.shape
    *result_size, outputs = new.result.shape
    inputs_per_group = weights.shape[3]
    groups = channels // inputs_per_group
    outputs_per_group = outputs // groups
    parts = []
    for group in range(groups):
        own_input = new.crop(x, (0, 0, group * inputs_per_group), (*image_size, inputs_per_group))
        own = slice(group * outputs_per_group, (group + 1) * outputs_per_group)
        parameters = [new.with_values(tensor, tensor.values[own], own) for tensor in (weights, bias)]
        shape = (*result_size, outputs_per_group)
        parts.append(new.compute("CONV_2D", own_input, *parameters, shape=shape, **new.options))
    y = new.concatenate(parts, axis=2)
    library = "CMSIS-NN's kernels for 4 bits" if weights.dtype == "int4" else "ESP-NN"
    return Form(y, f"it is {groups} convolutions, since {library}, Arduino and Edge Impulse do not know groups")


def _conv_2d(new: Replacement) -> Form | None:
    x, weights, _ = new.operands
    has_groups = x.shape[2] != weights.shape[3]
    return _group_by_group(new) if has_groups else _one_row(new)


def _depthwise_conv_2d(new: Replacement) -> Form | None:
    if not misreads_4_bit_weights(new.replaced):
        return _one_row(new)
    x, weights, bias = new.operands
    unpacked = new.unpacked(weights, weights.values)
    y = new.compute(new.kind, x, unpacked, bias, shape=new.result.shape, **new.options)
    return Form(y, "its 4-bit weights are stored with 8 bits, since CMSIS-NN misreads them in this layer")


def _transpose_conv(new: Replacement) -> Form | None:
    """It computes its whole result, which is then cropped. Zeros make the kernel reach all of what is kept."""
    _, weights, x, bias = new.operands
    kernel = weights.shape[1:3]
    stride = (new.options["strideH"], new.options["strideW"])
    *kept_size, outputs = new.result.shape
    starts: Shape = (0, 0)
    if new.options["padding"] == "SAME":
        starts = tuple(before for before, _ in same_padding(tuple(kept_size), kernel, stride))
    zeros = []
    whole_size = []
    for size, taps, step, start, kept in zip(x.shape, kernel, stride, starts, kept_size):
        last_window = (size - 1) * step
        new_taps = max(taps, step, start + kept - last_window)
        zeros.append((0, new_taps - taps))
        whole_size.append(last_window + new_taps)
    if whole_size == kept_size and not np.any(zeros):  # its hazard is another
        return None
    weights = new.with_values(weights, np.pad(weights.values, ((0, 0), *zeros, (0, 0))))
    shape = (*whole_size, outputs)
    options = new.options | {"padding": "VALID"}
    operands = (new.constant((1, *shape), np.int32), weights, x, bias)
    whole = new.compute("TRANSPOSE_CONV", *operands, shape=shape, **options)
    y = new.crop(whole, (*starts, 0), new.result.shape)
    return Form(y, "it is computed whole and then cropped, since CMSIS-NN gets its kernel, stride and padding wrong")


def _with_axes_together(new: Replacement, x: Tensor, axes: list[int]) -> tuple[Tensor, int]:
    """The tensor with these axes next to each other, and the number of values that follow each of their positions."""
    axes = [axis for axis in axes if x.shape[axis] > 1] or axes[:1]
    kept_between = [axis for axis in range(axes[0], axes[-1]) if axis not in axes and x.shape[axis] > 1]
    if not kept_between:
        return x, math.prod(x.shape[axes[-1] + 1 :])
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    return new.transpose(x, x.shape, (*kept, *axes)), 1


def _mean(new: Replacement) -> Form | None:
    """A depthwise convolution whose weights are all 1, with the scale 1 / count.

    The values are laid out as an image of one channel, so that one short kernel serves every mean. Its dilation, across
    the axis on which it has one tap, changes no result. It selects the CMSIS-NN kernel that needs no scratch buffer.
    """
    x, axes_operand = new.operands
    axes = sorted(axis - 1 for axis in axes_operand.values.tolist())
    count = math.prod(x.shape[axis] for axis in axes)
    x, inner = _with_axes_together(new, x, axes)
    outer = math.prod(x.shape) // (count * inner)
    options = _WHOLE_WINDOWS | {"depthMultiplier": 1}
    if inner == 1:  # a mean for each row
        image_shape = (outer, count, 1)
        kernel_shape = (1, count)
        options["dilationHFactor"] = 2
        last_position = outer
    else:  # a mean for each column, in each band of rows
        image_shape = (outer * count, inner, 1)
        kernel_shape = (count, 1)
        options["strideH"] = count if outer > 1 else 1
        options["dilationWFactor"] = 2
        last_position = max((outer - 1) * count, inner)
    if last_position > _LARGEST_POSITION or max(image_shape) > _LONGEST_KERNEL:
        return None
    assert x.scale is not None
    weights = new.constant(np.ones((1, *kernel_shape, 1)), np.int8, "weight", scale=1 / count)
    bias = new.constant([0], np.int64 if x.dtype == "int16" else np.int32, "bias", scale=x.scale / count)
    y = new.compute("DEPTHWISE_CONV_2D", new.reshape(x, image_shape), weights, bias, shape=(outer, inner, 1), **options)
    return Form(y, "it is a depthwise convolution, since Arduino and Edge Impulse round a MEAN differently")


def _value_by_value(new: Replacement) -> Form | None:
    rank = len(new.result.shape)
    shapes = merged_axes([(1,) * (rank - len(x.shape)) + x.shape for x in new.operands])
    if len(shapes[0]) >= rank:
        return None
    operands = [
        new.reshape(x, shape) if x.batched else new.with_values(x, x.values.reshape(shape))
        for x, shape in zip(new.operands, shapes)
    ]
    y = new.compute(new.kind, *operands, shape=np.broadcast_shapes(*shapes), **new.options)
    return Form(y, "its axes are merged, since not every build of tflite-micro takes these shapes")


def _softmax(new: Replacement) -> Form:
    (x,) = new.operands
    classes = x.shape[-1]
    rows = new.reshape_with_batch(x, (math.prod(x.shape) // classes, classes))
    y = new.compute("SOFTMAX", rows, shape=rows.shape, **new.options)
    return Form(y, "it is taken on a tensor of two axes, since ESP-NN would overrun a buffer")


def _swap_middle_axes(new: Replacement, x: Tensor, shape: Shape) -> Tensor:
    """`x` as these four axes, with the second and third swapped."""
    outer, first, second, inner = shape
    merged = new.reshape_with_batch(x, shape)
    return new.op("TRANSPOSE", merged, new.constant((0, 2, 1, 3), np.int32), shape=(outer, second, first, inner))


def _transpose(new: Replacement) -> Form | None:
    x, order_operand = new.operands
    if not x.batched:  # it has this form already
        return None
    order = tuple(axis - 1 for axis in order_operand.values.tolist()[1:])
    for merged_shape in single_axis_moves(x.shape, order):
        x = _swap_middle_axes(new, x, merged_shape)
    return Form(x, "it moves one axis at a time, since CMSIS-NN does not transpose this shape")


FORMS: dict[str, Callable[[Replacement], Form | None]] = {
    "FULLY_CONNECTED": _fully_connected,
    "CONV_2D": _conv_2d,
    "DEPTHWISE_CONV_2D": _depthwise_conv_2d,
    "TRANSPOSE_CONV": _transpose_conv,
    "MEAN": _mean,
    "SOFTMAX": _softmax,
    "TRANSPOSE": _transpose,
    **dict.fromkeys(("ADD", "SUB", "MUL", "PRELU", "MAXIMUM", "MINIMUM"), _value_by_value),
    **dict.fromkeys(("QUANTIZE", "RELU", "LEAKY_RELU", "HARD_SWISH", "LOGISTIC", "TANH"), _value_by_value),
}
