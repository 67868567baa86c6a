"""The layers that a kernel library, or an old copy of tflite-micro, gets wrong without any message.

Their wrong values can depend on stale memory, so they are reported and never simulated. A rule takes an operator that
the importer has accepted, and yields its defects. The rules follow CMSIS-NN of 2026-06 and ESP-NN of 2026-08.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from bittrue.files.tflite.model import Operator, Tensor
from bittrue.files.values import HIGHEST, LOWEST, Shape
from bittrue.graph.ops import Value, same_padding
from bittrue.targets.tflite_micro.arithmetic import ACTIVATION_LIMITS, quantize_limit
from bittrue.targets.tflite_micro.target import ARDUINO, EDGE_IMPULSE

HELIUM = ("cmsis-nn-helium",)  # CMSIS-NN on a Cortex-M55 or M85
CMSIS_NN = ("cmsis-nn", *HELIUM)
ESP_NN = ("esp-nn",)
OLDER_COPIES = (ARDUINO.name, EDGE_IMPULSE.name)

_SAME = 0  # the number of that kind of padding
_LARGEST_UINT16 = 2**16 - 1


@dataclass(frozen=True)
class Defect:
    where: tuple[str, ...]  # the names of libraries and devices
    cause: str
    remedy: str


def _operand(operator: Operator, index: int) -> Tensor:
    tensor = operator.inputs[index]
    assert tensor is not None
    return tensor


def _pair(operator: Operator, pattern: str) -> tuple[int, int]:
    """An option for the rows and for the columns, such as strideH and strideW for "stride{}"."""
    return operator.options.get(pattern.format("H"), 1), operator.options.get(pattern.format("W"), 1)


def _helium_row_is_right(width: int, taps: int, stride: int, outputs: int) -> bool:
    """Helium's kernel for one row computes the windows that reach into the right padding from a copy of the row's end.

    It always copies `taps - 1` pixels, which is right only if the first of those windows has one tap in the padding.
    """
    overhang = (outputs - 1) * stride + taps - width  # the total padding, or less than 0 if pixels are left unread
    if overhang <= 0:
        return overhang == 0
    left = overhang // 2
    right = overhang - left
    windows_in_padding = math.ceil(left / stride) + math.ceil(right / stride)
    if stride == 1 or windows_in_padding > outputs:  # the second case is passed on to the general kernel
        return True
    pads_enough = left == right or right == 1
    return pads_enough and (right - 1) % stride == 0


def _one_row_on_helium(operator: Operator) -> Iterator[Defect]:
    _, height, width, channels = _operand(operator, 0).shape
    _, kernel_height, taps, _ = _operand(operator, 1).shape
    _, stride = _pair(operator, "stride{}")
    dilation = _pair(operator, "dilation{}Factor")
    is_pointwise = taps == 1 and dilation == (1, 1)
    takes_row_kernel = height == kernel_height == dilation[1] == 1 and stride * channels % 4 == 0 and not is_pointwise
    if takes_row_kernel and not _helium_row_is_right(width, taps, stride, outputs=operator.outputs[0].shape[2]):
        yield Defect(
            HELIUM,
            f"a convolution of one row, of width {width} with kernel {taps} and stride {stride}, stops or gets its "
            "last columns wrong",
            "Pad or crop the input ahead of it, so that the last window of a VALID convolution ends at the last pixel.",
        )


def _conv_2d(operator: Operator) -> Iterator[Defect]:
    has_groups = _operand(operator, 0).shape[3] != _operand(operator, 1).shape[3]
    if not has_groups:
        yield from _one_row_on_helium(operator)
        return
    is_dilated = _pair(operator, "dilation{}Factor") != (1, 1)  # ESP-NN leaves that to the reference kernel
    yield Defect(
        OLDER_COPIES if is_dilated else (*ESP_NN, *OLDER_COPIES),
        "the kernel does not know groups, so it stops or gives nonsense",
        "Split the channels, and give each group a convolution of its own.",
    )


def _depthwise_conv_2d(operator: Operator) -> Iterator[Defect]:
    """With one input channel and several outputs, Helium computes it as a plain convolution."""
    if _operand(operator, 0).shape[3] == 1 and operator.outputs[0].shape[3] > 1:
        yield from _one_row_on_helium(operator)


def _activation_clamps(operator: Operator) -> bool:
    """Whether the fused activation is narrower than the result's type."""
    tensor = operator.outputs[0]
    result = Value(tensor.shape, scale=tensor.scale, zero_point=tensor.zero_point)
    low, high = ACTIVATION_LIMITS[operator.options.get("fusedActivationFunction", 0)]
    clamps_below = low is not None and quantize_limit(low, result) > LOWEST
    clamps_above = high is not None and quantize_limit(high, result) < HIGHEST
    return clamps_below or clamps_above


def _row_by_row_is_right(sizes: Shape, kernel: Shape, stride: Shape, result_sizes: Shape, cropped: Shape) -> bool:
    """CMSIS-NN adds each input row into a rolling buffer, and then writes as many result rows as the stride.

    `cropped` is how many rows and columns the padding takes off the top and the left.
    """
    top, left = cropped
    if top % stride[0] or stride[1] > max(kernel[1], stride[0]):  # the second makes the buffer too small
        return False
    rows_written_in_strides = max(sizes[0] * stride[0] - top, 0)
    rows_available = (sizes[0] - 1) * stride[0] + max(kernel[0], stride[0]) - top
    columns_available = (sizes[1] - 1) * stride[1] + max(kernel[1], stride[1]) - left
    return rows_written_in_strides <= result_sizes[0] <= rows_available and result_sizes[1] <= columns_available


def _transpose_conv(operator: Operator) -> Iterator[Defect]:
    if _activation_clamps(operator):
        yield Defect(CMSIS_NN, "the kernel ignores the fused activation", "Make the activation an operator of its own.")
    kernel = _operand(operator, 1).shape[1:3]
    *sizes, channels = _operand(operator, 2).shape[1:]
    stride = _pair(operator, "stride{}")
    result_sizes = operator.outputs[0].shape[1:3]
    cropped: Shape = (0, 0)
    if operator.options.get("padding", _SAME) == _SAME:
        cropped = tuple(before for before, _ in same_padding(result_sizes, kernel, stride))
    runs_as_convolution = channels > 16 and max(stride) <= 2
    if not runs_as_convolution and not _row_by_row_is_right(tuple(sizes), kernel, stride, result_sizes, cropped):
        yield Defect(
            CMSIS_NN,
            f"a transposed convolution with kernel {kernel}, stride {stride} and this padding shifts its rows or "
            "overruns a buffer",
            "Use VALID padding and a kernel no smaller than the stride, and crop the result.",
        )


def _too_many_axes(operator: Operator) -> Defect:
    return Defect(CMSIS_NN, f"the kernel of {operator.kind} takes four axes at most", "Merge axes with a RESHAPE.")


def _maximum_or_minimum(operator: Operator) -> Iterator[Defect]:
    shapes = [_operand(operator, index).shape for index in (0, 1)]
    if max(map(len, shapes)) > 4:
        yield _too_many_axes(operator)
        return
    first, second = ((1, 1, 1, *shape)[-3:] for shape in shapes)
    for (height, width, channels), (_, other_width, _) in ((first, second), (second, first)):
        if height > 1 and width == channels == 1 and other_width > 1:
            yield Defect(
                CMSIS_NN,
                "the kernel skips rows of an operand of H x 1 x 1 that it broadcasts along the width",
                "Give that operand the full width.",
            )


def _transpose(operator: Operator) -> Iterator[Defect]:
    x = _operand(operator, 0)
    if x.dtype != "int8":
        return
    if len(x.shape) > 4:
        yield _too_many_axes(operator)
        return
    order = _operand(operator, 1).values.ravel().tolist()
    swaps_last_axes = {2: CMSIS_NN, 4: HELIUM if order[:2] == [0, 1] else ()}  # whatever the order asks of them
    where = swaps_last_axes.get(len(order))
    if not where:
        return
    rows, columns = x.shape[-2:]
    if order == sorted(order) and min(rows, columns) > 1:
        yield Defect(where, "the kernel swaps the last two axes, though their order is to stay", "Remove the operator.")
    elif max(rows, columns) > _LARGEST_UINT16 or (min(rows, 8) - 1) * columns > _LARGEST_UINT16:
        where = where if max(rows, columns) > _LARGEST_UINT16 else HELIUM  # which reads eight rows at once
        yield Defect(where, "the kernel's 16-bit positions overflow", "Reshape to three axes, and transpose those.")


def _pad(operator: Operator) -> Iterator[Defect]:
    if math.prod(operator.outputs[0].shape[:-4]) > 1:
        yield _too_many_axes(operator)


def _mean(operator: Operator) -> Iterator[Defect]:
    rank = len(_operand(operator, 0).shape)
    axes = {axis % rank for axis in _operand(operator, 1).values.ravel().tolist()}
    if len(axes) > 2:
        yield Defect(
            OLDER_COPIES,
            "the kernel has room for two axes to average over, and writes past it",
            "Merge the axes with a RESHAPE first.",
        )


_RULES: dict[str, Callable[[Operator], Iterator[Defect]]] = {
    "CONV_2D": _conv_2d,
    "DEPTHWISE_CONV_2D": _depthwise_conv_2d,
    "TRANSPOSE_CONV": _transpose_conv,
    "MAXIMUM": _maximum_or_minimum,
    "MINIMUM": _maximum_or_minimum,
    "TRANSPOSE": _transpose,
    "PAD": _pad,
    "PADV2": _pad,
    "MEAN": _mean,
}


def defects_of(operator: Operator) -> list[Defect]:
    """Those that the operator has wherever it stands in a network."""
    rule = _RULES.get(operator.kind)
    return list(rule(operator)) if rule else []


def _runs_as_pointwise_convolution(operator: Operator) -> bool:
    """Whether it is a FULLY_CONNECTED that CMSIS-NN computes so, with its multiplier repeated in a scratch buffer."""
    if operator.kind != "FULLY_CONNECTED":
        return False
    weights = _operand(operator, 1)
    return len(weights.scales) == 1 and len(operator.outputs[0].shape) > 2 and weights.shape[1] % 4 == 0


def _certain_scratch_buffers(operator: Operator) -> int:
    """How many the operator asks for in any build with CMSIS-NN. It may ask for more."""
    if operator.kind == "CONV_2D":
        return int(_operand(operator, 1).shape[1:3] != (1, 1))
    return {"TRANSPOSE_CONV": 2, "MEAN": 1}.get(operator.kind, int(_runs_as_pointwise_convolution(operator)))


def defects_in_order(operators: Sequence[Operator]) -> Iterator[list[Defect]]:
    """The defects of each operator of a network, with the one that depends on the operators before it."""
    scratch_buffers = 0
    for operator in operators:
        defects = defects_of(operator)
        if _runs_as_pointwise_convolution(operator) and scratch_buffers < 4:
            cause = "with assertions on, the kernel stops unless four scratch buffers were requested before its own"
            defects.append(Defect(CMSIS_NN, cause, "Reshape its input to two axes, or build with -DNDEBUG."))
        scratch_buffers += _certain_scratch_buffers(operator)
        yield defects
