"""The layers that a kernel library, or an old copy of tflite-micro, gets wrong or stops on.

Their wrong values can depend on stale memory, so they are reported and never simulated. A rule takes an operator that
the importer has accepted, and yields its defects. The rules follow CMSIS-NN of 2026-06, and esp-tflite-micro of
2026-08 with ESP-NN's C kernels.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from bittrue.files.tflite.model import Operator
from bittrue.files.values import HIGHEST, LOWEST, Shape
from bittrue.graph.ops import Value, same_padding
from bittrue.targets.tflite_micro.arena.planner import round_up
from bittrue.targets.tflite_micro.arithmetic import ACTIVATION_LIMITS, quantize_limit
from bittrue.targets.tflite_micro.target import ARDUINO, BROADCAST_ADD, BROADCAST_MUL, EDGE_IMPULSE, kernel_of

HELIUM = ("cmsis-nn-helium",)  # CMSIS-NN on a Cortex-M55 or M85
CMSIS_NN = ("cmsis-nn", *HELIUM)
ESP_NN = ("esp-nn",)
OLDER_COPIES = (ARDUINO.name, EDGE_IMPULSE.name)
EVERYWHERE = (*CMSIS_NN, *ESP_NN, *OLDER_COPIES)

_SAME = 0  # the number of that kind of padding
_LARGEST_INT16 = 2**15 - 1
_LARGEST_UINT16 = 2**16 - 1
_MOST_PARTS = 10  # of a CONCATENATION
_HELIUM_CHANNEL_BLOCK = 124  # how many channels its depthwise kernel takes at once
_NO_INT16_IN_OLDER_COPIES = ("MAXIMUM", "MINIMUM", "PRELU", "RELU", "TRANSPOSE")
NO_INT16_CAUSE = "the kernel takes no int16, and stops"
MISCOMPILED_CAUSE = "GCC 12 compiles the depthwise kernel for 4-bit weights so that every other channel is wrong"
_COPY_WITHOUT_SHAPES = ("RESHAPE", "SQUEEZE", "PACK", "SPLIT", "SPLIT_V")  # so they take any number of axes


@dataclass(frozen=True)
class Defect:
    where: tuple[str, ...]  # the names of libraries and devices
    cause: str
    remedy: str


def _lacks_bias(operator: Operator) -> bool:
    return len(operator.inputs) < 3 or operator.inputs[2] is None


def _has_4_bits(operator: Operator) -> bool:
    """For such weights CMSIS-NN has kernels of their own. Other builds unpack them, and use the kernels for 8 bits."""
    return operator.operand(1).dtype == "int4"


def _needs_bias(where: tuple[str, ...]) -> Defect:
    return Defect(where, "without a bias, the kernel stops or adds stray values", "Give it a bias of zeros.")


def _longest_axis(operator: Operator) -> int:
    """Of its operands and its results."""
    tensors = [tensor for tensor in (*operator.inputs, *operator.outputs) if tensor is not None]
    return max(max(tensor.shape, default=1) for tensor in tensors)


def _too_long(where: tuple[str, ...], limit: int) -> Defect:
    return Defect(where, "the kernel's 16-bit positions overflow", f"Split it, so that no axis is past {limit:,}.")


def _too_many_axes(operator: Operator, where: tuple[str, ...] = CMSIS_NN, limit: int = 4) -> Defect:
    return Defect(where, f"the kernel of {operator.kind} takes {limit} axes at most", "Merge axes with a RESHAPE.")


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


def _helium_4_bit_row_is_right(width: int, taps: int, stride: int, outputs: int, channels: int) -> bool:
    """This kernel skips the weights that lie in the padding, in whole bytes, and on one side of a window only."""
    overhang = (outputs - 1) * stride + taps - width
    if overhang <= 0:
        return overhang == 0
    left = overhang // 2
    windows_in_padding = math.ceil(left / stride) + math.ceil((overhang - left) / stride)
    return windows_in_padding <= outputs and channels % 2 == 0


def _is_dilated(operator: Operator) -> bool:
    return operator.option_pair("dilation{}Factor") != (1, 1)


def _is_one_row(operator: Operator) -> bool:
    """Whether the convolution takes Helium's kernel for one row, provided that its stride suits that."""
    height = operator.operand(0).shape[1]
    _, kernel_height, taps, _ = operator.operand(1).shape
    _, dilation = operator.option_pair("dilation{}Factor")
    is_pointwise = taps == 1 and not _is_dilated(operator)
    return height == kernel_height == dilation == 1 and not is_pointwise


def _stride_suits_row_kernel(operator: Operator) -> bool:
    _, stride = operator.option_pair("stride{}")
    return stride * operator.operand(0).shape[3] % 4 == 0


def _one_row_on_helium(operator: Operator) -> Iterator[Defect]:
    _, _, width, channels = operator.operand(0).shape
    taps = operator.operand(1).shape[2]
    _, stride = operator.option_pair("stride{}")
    takes_row_kernel = _is_one_row(operator) and _stride_suits_row_kernel(operator)
    outputs = operator.outputs[0].shape[2]
    if _has_4_bits(operator):
        is_right = _helium_4_bit_row_is_right(width, taps, stride, outputs, channels)
    else:
        is_right = _helium_row_is_right(width, taps, stride, outputs)
    if takes_row_kernel and not is_right:
        yield Defect(
            HELIUM,
            f"a convolution of one row, of width {width} with kernel {taps} and stride {stride}, stops or gets its "
            "last columns wrong",
            "Pad or crop the input ahead of it, so that the last window of a VALID convolution ends at the last pixel.",
        )


def _conv_2d(operator: Operator) -> Iterator[Defect]:
    has_groups = operator.operand(0).shape[3] != operator.operand(1).shape[3]
    if has_groups:
        on_esp = () if _is_dilated(operator) else ESP_NN  # which leaves a dilated one to the reference kernel
        libraries = CMSIS_NN if _has_4_bits(operator) else on_esp
        yield Defect(
            (*libraries, *OLDER_COPIES),
            "the kernel does not know groups, so it stops or gives nonsense",
            "Split the channels, and give each group a convolution of its own.",
        )
    else:
        yield from _one_row_on_helium(operator)
    if _lacks_bias(operator):  # CMSIS-NN moves its null pointer on to the next group's bias
        yield _needs_bias(EVERYWHERE if has_groups else (*ESP_NN, *OLDER_COPIES))
    if _longest_axis(operator) > _LARGEST_UINT16:
        yield _too_long(EVERYWHERE, _LARGEST_UINT16)


def _one_channel_on_helium(operator: Operator) -> Iterator[Defect]:
    """Helium computes a depthwise convolution that makes several channels of one as a plain convolution.

    It is asked for its buffer's size before the stride is set, so it may answer for the kernel for one row.
    """
    yield from _one_row_on_helium(operator)
    if _is_one_row(operator) and not _stride_suits_row_kernel(operator):
        yield Defect(
            HELIUM,
            "a depthwise convolution of one row and one channel can get too small a buffer, and write past its end",
            "Make it a CONV_2D, which computes the same.",
        )


def _takes_general_depthwise_kernel(operator: Operator) -> bool:
    """CMSIS-NN's faster one has neither dilation nor a depth multiplier."""
    return _is_dilated(operator) or operator.operand(0).shape[-1] != operator.outputs[0].shape[-1]


def misreads_4_bit_weights(operator: Operator) -> bool:
    """Whether CMSIS-NN loses track of the halves of bytes in this depthwise convolution."""
    has_odd_channels = operator.operand(0).shape[-1] % 2 == 1
    return _has_4_bits(operator) and has_odd_channels and _takes_general_depthwise_kernel(operator)


def _depthwise_with_4_bits(operator: Operator) -> Iterator[Defect]:
    if misreads_4_bit_weights(operator):
        yield Defect(
            CMSIS_NN,
            "the kernel misreads 4-bit weights for an odd number of channels, with dilation or a depth multiplier",
            "Store its weights with 8 bits.",
        )
    elif not _takes_general_depthwise_kernel(operator) and operator.outputs[0].shape[3] > 1:
        yield Defect(
            HELIUM,
            MISCOMPILED_CAUSE,
            "Declare lower_nibble_mask volatile in CMSIS-NN's two files that have it, or use 8-bit weights. With "
            "another compiler, check a golden set on the board.",
        )


def _depthwise_conv_2d(operator: Operator) -> Iterator[Defect]:
    _, rows, columns, channels = operator.operand(0).shape
    result_channels = operator.outputs[0].shape[3]
    if _has_4_bits(operator):
        yield from _depthwise_with_4_bits(operator)
    elif channels == 1 and result_channels > 1:
        yield from _one_channel_on_helium(operator)
    if _lacks_bias(operator):
        # A bias that is listed as left out fails an assertion in the code that all builds share.
        is_listed = len(operator.inputs) > 2
        takes_several_blocks = channels == result_channels > _HELIUM_CHANNEL_BLOCK and not _is_dilated(operator)
        on_helium = HELIUM if takes_several_blocks else ()
        yield _needs_bias(EVERYWHERE if is_listed else (*on_helium, *ESP_NN, *OLDER_COPIES))
    if max(rows, columns, result_channels) > _LARGEST_INT16:
        yield _too_long(EVERYWHERE, _LARGEST_INT16)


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
    kernel = operator.operand(1).shape[1:3]
    *sizes, channels = operator.operand(2).shape[1:]
    stride = operator.option_pair("stride{}")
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
    if runs_as_convolution and _longest_axis(operator) > _LARGEST_UINT16:
        yield _too_long(CMSIS_NN, _LARGEST_UINT16)


def _fully_connected(operator: Operator) -> Iterator[Defect]:
    if not 2 <= len(operator.outputs[0].shape) <= 4:
        yield Defect(
            (*CMSIS_NN, EDGE_IMPULSE.name),
            "with assertions on, the kernel stops unless its result has 2 to 4 axes",
            "Reshape its input to two axes.",
        )
    if max(operator.operand(1).shape) > _LARGEST_UINT16:
        yield _too_long(ESP_NN, _LARGEST_UINT16)


def _pooling(operator: Operator) -> Iterator[Defect]:
    if _longest_axis(operator) > _LARGEST_UINT16:
        yield _too_long(ESP_NN, _LARGEST_UINT16)


def _softmax(operator: Operator) -> Iterator[Defect]:
    """ESP-NN keeps an int32 for each class. Whether its overrun does harm depends on the layout of the arena."""
    shape = operator.operand(0).shape
    if len(shape) < 2 or 4 * shape[-1] > round_up(4 * shape[1]):
        yield Defect(
            ESP_NN,
            "the kernel sizes a buffer by axis 1 and not by the last axis, so it writes past its end",
            "Reshape its input to (rows, classes).",
        )


def _concatenation(operator: Operator) -> Iterator[Defect]:
    if len(operator.inputs) > _MOST_PARTS:
        yield Defect(EVERYWHERE, f"the kernel refuses more than {_MOST_PARTS} parts", "Join them in several steps.")


def _maximum_or_minimum(operator: Operator) -> Iterator[Defect]:
    shapes = [operator.operand(index).shape for index in (0, 1)]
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
    x = operator.operand(0)
    if x.dtype != "int8":
        return
    if len(x.shape) > 4:
        yield _too_many_axes(operator)
        return
    order = operator.operand(1).values.ravel().tolist()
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
    rank = len(operator.operand(0).shape)
    axes = {axis % rank for axis in operator.operand(1).values.ravel().tolist()}
    if len(axes) > 2:
        yield Defect(
            OLDER_COPIES,
            "the kernel has room for two axes to average over, and writes past it",
            "Merge the axes with a RESHAPE first.",
        )


def _axes_in_older_copies(operator: Operator) -> Iterator[Defect]:
    """Their shapes have room for five axes, and three of their kernels broadcast over four."""
    tensors = [tensor for tensor in (*operator.inputs, *operator.outputs) if tensor is not None]
    limit = 4 if kernel_of(operator) in (BROADCAST_ADD, BROADCAST_MUL, "PRELU") else 5
    if operator.kind not in _COPY_WITHOUT_SHAPES and any(len(tensor.shape) > limit for tensor in tensors):
        where = (ARDUINO.name,) if operator.kind == "EXPAND_DIMS" else OLDER_COPIES
        yield _too_many_axes(operator, where, limit)


def _types_in_older_copies(operator: Operator) -> Iterator[Defect]:
    if operator.kind in _NO_INT16_IN_OLDER_COPIES and operator.outputs[0].dtype == "int16":
        yield Defect(OLDER_COPIES, NO_INT16_CAUSE, "Use int8 activations, or a newer copy of tflite-micro.")


_RULES: dict[str, Callable[[Operator], Iterator[Defect]]] = {
    "CONV_2D": _conv_2d,
    "DEPTHWISE_CONV_2D": _depthwise_conv_2d,
    "TRANSPOSE_CONV": _transpose_conv,
    "FULLY_CONNECTED": _fully_connected,
    "MAX_POOL_2D": _pooling,
    "AVERAGE_POOL_2D": _pooling,
    "SOFTMAX": _softmax,
    "CONCATENATION": _concatenation,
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
    of_its_kind = rule(operator) if rule else ()
    return [*of_its_kind, *_axes_in_older_copies(operator), *_types_in_older_copies(operator)]


def _runs_as_pointwise_convolution(operator: Operator) -> bool:
    """Whether it is a FULLY_CONNECTED that CMSIS-NN computes so, with its multiplier repeated in a scratch buffer."""
    if operator.kind != "FULLY_CONNECTED" or _has_4_bits(operator):
        return False
    weights = operator.operand(1)
    return len(weights.scales) == 1 and len(operator.outputs[0].shape) > 2 and weights.shape[1] % 4 == 0


def _certain_scratch_buffers(operator: Operator) -> int:
    """How many the operator asks for in any build with CMSIS-NN. It may ask for more."""
    if operator.kind == "CONV_2D":
        return int(operator.operand(1).shape[1:3] != (1, 1) and not _has_4_bits(operator))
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
