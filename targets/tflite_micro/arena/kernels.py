"""The memory that each operator's kernel asks of the arena, in a build with CMSIS-NN for a 32-bit Cortex-M.

A kernel has two structures of a fixed size: the operator's parsed options, and its own data. When it is prepared it
may ask for persistent buffers, which last for good, and for scratch buffers, which last only while it runs.

The sizes are those of tflite-micro of 2026-08 with CMSIS-NN of 2026-06, compiled by GCC with the default of its
Makefile, KERNELS_OPTIMIZED_FOR_SPEED.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from bittrue.files.tflite.model import Operator
from bittrue.graph.ops import same_padding
from bittrue.targets.tflite_micro.arena.planner import round_up

_INT16 = 2
_INT32 = 4
_SAME = 0  # the number of that kind of padding
_HELIUM_DEPTHWISE_CHANNELS = 124  # that are computed in one pass
_LOG_SOFTMAX_DATA = 28
_BATCH_MATMUL_QUANTIZATION = 28
_TENSOR_RECORD = 12


class Core(Enum):
    """CMSIS-NN has other kernels, with other buffers, for the M4's DSP instructions and for the M55's Helium."""

    CORTEX_M4 = "cortex-m4"
    CORTEX_M55 = "cortex-m55"


class Requests(NamedTuple):
    """The size of each buffer that a kernel asks for when it is prepared."""

    persistent: tuple[int, ...] = ()
    scratch: tuple[int, ...] = ()


def _multipliers_and_shifts(channels: int) -> tuple[int, int]:
    return _INT32 * channels, _INT32 * channels


def _unless_empty(size: int) -> tuple[int, ...]:
    return (size,) if size else ()


class _Convolution:
    """The sizes of a CONV_2D or a DEPTHWISE_CONV_2D. Pairs are for the rows and the columns."""

    def __init__(self, operator: Operator) -> None:
        _, self.rows, self.columns, self.input_channels = operator.operand(0).shape
        weights = operator.operand(1).shape
        self.kernel = weights[1:3]
        self.taps = math.prod(self.kernel)
        self.weight_channels = weights[3]
        _, _, self.output_columns, self.output_channels = operator.outputs[0].shape
        self.stride = operator.option_pair("stride{}")
        self.dilation = operator.option_pair("dilation{}Factor")
        self.top_padding, self.left_padding = 0, 0
        if operator.options.get("padding", _SAME) == _SAME:
            spans = [(taps - 1) * gap + 1 for taps, gap in zip(self.kernel, self.dilation)]
            (self.top_padding, _), (self.left_padding, _) = same_padding((self.rows, self.columns), spans, self.stride)

    @property
    def is_pointwise(self) -> bool:
        return self.taps == 1 and self.dilation == (1, 1)


def _im2col_bytes(window_values: int, core: Core) -> int:
    """The general convolution copies a few windows at a time: four as they are on Helium, and else two as int16."""
    if core is Core.CORTEX_M55:
        return 4 * round_up(window_values, 16)
    return 2 * _INT16 * round_up(window_values, 4)


def _helium_one_row_bytes(conv: _Convolution) -> int:
    """Helium's kernel for an input of one row copies only the two ends, where the windows reach into the padding."""
    width = conv.kernel[1]
    stride = conv.stride[1]
    total_padding = (conv.output_columns - 1) * stride + width - conv.columns
    odd_column = int(math.fmod(total_padding, 2))  # with the sign of the padding, as in C
    right_padding = conv.left_padding + odd_column
    left_windows = math.ceil(conv.left_padding / stride)
    right_windows = max(1, math.ceil(right_padding / stride)) if right_padding else 0
    if left_windows + right_windows > conv.output_columns:
        return _im2col_bytes(width * conv.input_channels, Core.CORTEX_M55)
    left_end = width + conv.left_padding
    right_end = width - 1 + (right_windows if odd_column else conv.left_padding)
    return max(left_end, right_end) * conv.input_channels


def _conv_2d(operator: Operator, core: Core) -> Requests:
    conv = _Convolution(operator)
    has_groups = conv.weight_channels != conv.input_channels
    is_one_row = conv.rows == conv.kernel[0] == conv.dilation[1] == 1
    steps_by_words = conv.stride[1] * conv.input_channels % 4 == 0
    if conv.is_pointwise and not has_groups:
        scratch = 0
    elif core is Core.CORTEX_M55 and is_one_row and steps_by_words and not has_groups:
        scratch = _helium_one_row_bytes(conv)
    else:
        scratch = _im2col_bytes(conv.taps * conv.input_channels, core)
    return Requests(_multipliers_and_shifts(conv.output_channels), _unless_empty(scratch))


def _depthwise_scratch_bytes(conv: _Convolution, core: Core) -> int:
    if core is Core.CORTEX_M55 and conv.input_channels == 1 and conv.output_channels > 1:
        # This runs as a CONV_2D, on a transposed copy of the weights.
        windows = 0 if conv.is_pointwise else _im2col_bytes(conv.taps, core)
        return windows + conv.taps * conv.output_channels
    if conv.input_channels != conv.output_channels or conv.dilation != (1, 1):
        return 0  # plain loops
    if core is Core.CORTEX_M55:
        return 4 * _HELIUM_DEPTHWISE_CHANNELS * conv.taps
    if conv.kernel == (3, 3):
        return 0  # a kernel of its own, which reads the input in place
    return _INT16 * conv.input_channels * conv.taps


def _depthwise_conv_2d(operator: Operator, core: Core) -> Requests:
    conv = _Convolution(operator)
    return Requests(_multipliers_and_shifts(conv.output_channels), _unless_empty(_depthwise_scratch_bytes(conv, core)))


def _transpose_conv(operator: Operator, core: Core) -> Requests:
    weights = operator.operand(1).shape
    output_channels, kernel_rows, kernel_columns, input_channels = weights
    input_columns = operator.operand(2).shape[2]
    row_stride, column_stride = operator.option_pair("stride{}")
    if input_channels > 16 and max(row_stride, column_stride) <= 2:
        # This runs as a CONV_2D, on a reversed copy of the weights.
        scratch = (_im2col_bytes(kernel_rows * kernel_columns * input_channels, core), math.prod(weights))
    else:
        # The sums of a few rows are kept. CMSIS-NN does take the stride of the rows for their width.
        columns = (input_columns - 1) * column_stride + max(kernel_columns, row_stride)
        rows = max(kernel_rows, row_stride)
        scratch = (_INT32 * rows * columns * output_channels, 0)
    return Requests(_multipliers_and_shifts(output_channels), scratch)


def _fully_connected(operator: Operator, core: Core) -> Requests:
    weights = operator.operand(1)
    features, depth = weights.shape
    is_per_channel = len(weights.scales) > 1
    persistent: tuple[int, ...] = _multipliers_and_shifts(features) if is_per_channel else ()
    runs_as_convolution = len(operator.outputs[0].shape) > 2 and depth % 4 == 0
    if runs_as_convolution and not is_per_channel:
        return Requests(scratch=(sum(_multipliers_and_shifts(features)),))
    if core is Core.CORTEX_M55 and not runs_as_convolution:
        persistent += (_INT32 * features,)  # the sum of each feature's weights
    return Requests(persistent)


def _average_pool_2d(operator: Operator, core: Core) -> Requests:
    channels = operator.outputs[0].shape[3]
    return Requests() if core is Core.CORTEX_M55 else Requests(scratch=(_INT32 * channels,))


def _mean(operator: Operator, _: Core) -> Requests:
    sums = math.prod(operator.outputs[0].shape)
    input_rank = len(operator.operand(0).shape)
    axes = math.prod(operator.operand(1).shape)
    return Requests(scratch=(_INT32 * sums, _INT32 * input_rank, _INT32 * axes))


def _extreme(operator: Operator, core: Core) -> Requests:
    return Requests(scratch=_mean(operator, core).scratch[1:])  # it has no sums


def _batch_matmul(operator: Operator, _: Core) -> Requests:
    """It keeps a transposed copy of each operand that does not have the terms of a sum next to each other."""
    persistent = [_BATCH_MATMUL_QUANTIZATION]
    for index, is_copied in enumerate((operator.options.get("adjX"), not operator.options.get("adjY"))):
        x = operator.operand(index)
        if is_copied:
            item_bytes = _INT16 if x.dtype == "int16" else 1
            persistent += [_TENSOR_RECORD, _INT32 * (len(x.shape) + 1), item_bytes * math.prod(x.shape)]
    return Requests(tuple(persistent))


def _add_n(operator: Operator, _: Core) -> Requests:
    return Requests(scratch=(_INT32 * len(operator.inputs),))  # the address of each operand


def _mirror_pad(operator: Operator, _: Core) -> Requests:
    strides = _INT32 * len(operator.operand(0).shape)
    return Requests(scratch=(strides, strides))


def _log_softmax(_operator: Operator, _core: Core) -> Requests:
    return Requests(persistent=(_LOG_SOFTMAX_DATA,))  # this kernel makes its data only when it is prepared


def _no_requests(_operator: Operator, _core: Core) -> Requests:
    return Requests()


@dataclass(frozen=True)
class Kernel:
    options_bytes: int = 0
    data_bytes: int = 0
    requests: Callable[[Operator, Core], Requests] = _no_requests
    # How often it looks up each operand while it is prepared, at most. Each time takes a description of the tensor.
    lookups: int = 2

    @property
    def options_alignment(self) -> int:
        """The options that are no whole words consist of single bytes."""
        return 1 if self.options_bytes % 4 else 4


# What these ask for was not measured, so a network that has one of them gets no estimate.
WITH_STATE = frozenset({"READ_VARIABLE", "ASSIGN_VARIABLE", "SVDF", "UNIDIRECTIONAL_SEQUENCE_LSTM"})

KERNELS = {
    "CONV_2D": Kernel(options_bytes=28, data_bytes=60, requests=_conv_2d),
    "DEPTHWISE_CONV_2D": Kernel(options_bytes=28, data_bytes=60, requests=_depthwise_conv_2d),
    "TRANSPOSE_CONV": Kernel(options_bytes=16, data_bytes=76, requests=_transpose_conv),
    "FULLY_CONNECTED": Kernel(options_bytes=5, data_bytes=72, requests=_fully_connected, lookups=1),
    "MAX_POOL_2D": Kernel(options_bytes=40, data_bytes=36),
    "AVERAGE_POOL_2D": Kernel(options_bytes=40, data_bytes=36, requests=_average_pool_2d),
    "MEAN": Kernel(options_bytes=1, data_bytes=44, requests=_mean),
    "SOFTMAX": Kernel(options_bytes=4, data_bytes=64),
    "LOG_SOFTMAX": Kernel(requests=_log_softmax),
    "ADD": Kernel(options_bytes=2, data_bytes=60),
    "SUB": Kernel(options_bytes=2, data_bytes=52),
    "MUL": Kernel(options_bytes=1, data_bytes=36),
    "PRELU": Kernel(data_bytes=28),
    "MAXIMUM": Kernel(),
    "MINIMUM": Kernel(),
    "QUANTIZE": Kernel(data_bytes=32),
    "DEQUANTIZE": Kernel(data_bytes=32),
    "RELU": Kernel(data_bytes=28),
    "RELU6": Kernel(data_bytes=8),
    "LEAKY_RELU": Kernel(options_bytes=4, data_bytes=24),
    "HARD_SWISH": Kernel(data_bytes=20),
    "LOGISTIC": Kernel(data_bytes=16),
    "TANH": Kernel(data_bytes=16),
    "RESIZE_BILINEAR": Kernel(options_bytes=2),
    "RESIZE_NEAREST_NEIGHBOR": Kernel(options_bytes=2),
    "PAD": Kernel(data_bytes=56),
    "PADV2": Kernel(data_bytes=56),
    "RESHAPE": Kernel(options_bytes=36),
    "SQUEEZE": Kernel(options_bytes=36),
    "EXPAND_DIMS": Kernel(),
    "TRANSPOSE": Kernel(),
    "CONCATENATION": Kernel(options_bytes=8, data_bytes=24),
    "PACK": Kernel(options_bytes=8),
    "SPLIT": Kernel(options_bytes=4),
    "SPLIT_V": Kernel(options_bytes=4),
    "SLICE": Kernel(),
    "STRIDED_SLICE": Kernel(options_bytes=24, data_bytes=84),
    "SHAPE": Kernel(options_bytes=1),
    # These sizes are read from the sources of the reference kernels, and were not measured.
    "UNPACK": Kernel(options_bytes=8),
    "SPACE_TO_BATCH_ND": Kernel(data_bytes=4),
    "BATCH_TO_SPACE_ND": Kernel(),
    "SPACE_TO_DEPTH": Kernel(options_bytes=4),
    "DEPTH_TO_SPACE": Kernel(options_bytes=4),
    "MIRROR_PAD": Kernel(options_bytes=1, data_bytes=20, requests=_mirror_pad),
    "REVERSE_V2": Kernel(),
    "BROADCAST_TO": Kernel(),
    "FILL": Kernel(),
    "DYNAMIC_UPDATE_SLICE": Kernel(),
    "GATHER": Kernel(options_bytes=8),
    "GATHER_ND": Kernel(),
    "EMBEDDING_LOOKUP": Kernel(data_bytes=8),
    "BATCH_MATMUL": Kernel(options_bytes=3, data_bytes=16, requests=_batch_matmul),
    "SQUARED_DIFFERENCE": Kernel(data_bytes=120),
    "DIV": Kernel(options_bytes=1, data_bytes=28),
    "ABS": Kernel(data_bytes=20),
    "ELU": Kernel(data_bytes=256),
    "RSQRT": Kernel(data_bytes=20),
    "ZEROS_LIKE": Kernel(),
    "L2_NORMALIZATION": Kernel(options_bytes=1, data_bytes=4),
    "ADD_N": Kernel(data_bytes=40, requests=_add_n),
    "CUMSUM": Kernel(options_bytes=2, data_bytes=36),
    "SUM": Kernel(options_bytes=1, data_bytes=44, requests=_mean),
    "REDUCE_MAX": Kernel(options_bytes=1, data_bytes=44, requests=_extreme),
    "REDUCE_MIN": Kernel(options_bytes=1, data_bytes=44, requests=_extreme),
    "ARG_MAX": Kernel(options_bytes=1),
    "ARG_MIN": Kernel(options_bytes=1),
    **dict.fromkeys(("EQUAL", "NOT_EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL"), Kernel(data_bytes=32)),
    **dict.fromkeys(("LOGICAL_AND", "LOGICAL_OR", "LOGICAL_NOT"), Kernel()),
    "SELECT_V2": Kernel(data_bytes=1),
    "CAST": Kernel(options_bytes=2),
}
