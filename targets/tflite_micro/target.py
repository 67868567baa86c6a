"""The builds of tflite-micro that bittrue simulates. Each is one row of data, which the TFLite importer reads.

A row holds only what a build computes *predictably*. `defects.py` has the layers that a build gets wrong in other ways.
"""

import enum
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bittrue.files.tflite.model import Operator
from bittrue.graph.ops import Rounding
from bittrue.graph.target import Target
from bittrue.targets.tflite_micro.arithmetic import Arithmetic

# A row names *kernels*. Most operators have one, which is called by the operator's kind. These are the further ones.
PER_CHANNEL_FULLY_CONNECTED = "FULLY_CONNECTED per channel"
BROADCAST_ADD = "ADD with broadcasting"
BROADCAST_MUL = "MUL with broadcasting"

_WITH_WEIGHTS = frozenset(
    {"CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", PER_CHANNEL_FULLY_CONNECTED}
)
_OF_TWO_OPERANDS = frozenset({"ADD", BROADCAST_ADD, "SUB", "MUL", BROADCAST_MUL, "PRELU"})
_WITH_A_PRECISION = _WITH_WEIGHTS | _OF_TWO_OPERANDS | {"RELU", "LEAKY_RELU", "HARD_SWISH", "BATCH_MATMUL"}
# By the sources, these follow TFLITE_SINGLE_ROUNDING too. They were not checked against such a build.
_PRESUMED_TO_ROUND_ONCE = frozenset({"BATCH_MATMUL", "SQUARED_DIFFERENCE", "ABS", "RSQRT", "SUM", "ADD_N", "CUMSUM"})
_NOT_IN_OLDER_COPIES = frozenset({"DYNAMIC_UPDATE_SLICE", "EMBEDDING_LOOKUP", "REVERSE_V2"})


class MeanKernel(enum.Enum):
    """The three generations of MEAN, newest first."""

    ONE_MULTIPLIER = enum.auto()  # the division by the count is part of the multiplier
    FLOAT = enum.auto()  # in float32, or a truncating division if the result has its operand's scale and zero point
    FLOAT_UNLESS_IMAGE = enum.auto()  # the same, but the mean of an image's pixels is rescaled and then divided


def kernel_of(operator: Operator) -> str:
    operands = [tensor for tensor in operator.inputs[:2] if tensor is not None]
    if len(operands) < 2:
        return operator.kind
    if operator.kind == "FULLY_CONNECTED" and len(operands[1].scales) > 1:
        return PER_CHANNEL_FULLY_CONNECTED
    rank = max(len(tensor.shape) for tensor in operands)
    shapes = {(1,) * (rank - len(tensor.shape)) + tensor.shape for tensor in operands}
    if len(shapes) > 1:
        return {"ADD": BROADCAST_ADD, "MUL": BROADCAST_MUL}.get(operator.kind, operator.kind)
    return operator.kind


@dataclass(frozen=True, kw_only=True)
class MicroBuild(Target):
    has_simulate_mode: bool = False
    channel_axis: int = -1
    float32_multipliers: frozenset[str]  # the kernels whose real multiplier is formed in float32, and not in float64
    single_rounding: frozenset[str] = frozenset()  # the kernels that round once, and not twice
    first_scale_only: frozenset[str] = frozenset()  # the kernels that take channel 0's weight scale for all channels
    ignored_options: frozenset[tuple[str, str]] = frozenset()  # each is an operator's kind, and the option's name
    mean_kernel: MeanKernel = MeanKernel.ONE_MULTIPLIER
    missing_operators: frozenset[str] = frozenset()  # of those that bittrue reads
    # For generated C++: where its headers are, what its AllocateTensors takes, and pairs of an operator's kind and
    # the resolver's method, where that has another name than in tflite-micro.
    header_folder: str = "tensorflow/lite"
    allocation_arguments: str = ""
    own_methods: tuple[tuple[str, str], ...] = ()

    def arithmetic(self, kernel: str) -> Arithmetic:
        precision = np.float32 if kernel in self.float32_multipliers else np.float64
        rounding = Rounding.ONCE if kernel in self.single_rounding else Rounding.TWICE
        return Arithmetic(precision, rounding)

    def options_of(self, operator: Operator) -> dict[str, Any]:
        """The operator's options that this build heeds."""
        options = operator.options.items()
        return {name: value for name, value in options if (operator.kind, name) not in self.ignored_options}

    def in_other_precision(self) -> "MicroBuild":
        """A build that forms every multiplier in the precision that this one does not, as a fault to plant."""
        return replace(self, float32_multipliers=_WITH_A_PRECISION - self.float32_multipliers)


TFLITE_MICRO = MicroBuild(
    name="tflite-micro",
    float32_multipliers=frozenset({"FULLY_CONNECTED", "BATCH_MATMUL", "SUB", "RELU", "LEAKY_RELU", "HARD_SWISH"}),
)
TFLITE_MICRO_2026_10 = MicroBuild(name="tflite-micro-2026-10", float32_multipliers=frozenset())
SINGLE_ROUNDING = replace(
    TFLITE_MICRO,
    name="tflite-micro-single-rounding",
    single_rounding=_WITH_WEIGHTS
    | _OF_TWO_OPERANDS
    | _PRESUMED_TO_ROUND_ONCE
    | {"MEAN", "QUANTIZE", "RELU", "LEAKY_RELU", "RESIZE_BILINEAR"},
)
CMSIS_NN_SINGLE_ROUNDING = replace(
    TFLITE_MICRO,
    name="cmsis-nn-single-rounding",
    single_rounding=_WITH_WEIGHTS | {"ADD", "MUL"},
)
ARDUINO = MicroBuild(
    name="arduino",
    float32_multipliers=TFLITE_MICRO.float32_multipliers | {PER_CHANNEL_FULLY_CONNECTED},
    first_scale_only=frozenset({PER_CHANNEL_FULLY_CONNECTED}),
    ignored_options=frozenset(
        {("RESIZE_NEAREST_NEIGHBOR", "halfPixelCenters"), ("TRANSPOSE_CONV", "fusedActivationFunction")}
    ),
    mean_kernel=MeanKernel.FLOAT,
    missing_operators=_NOT_IN_OLDER_COPIES | {"BATCH_MATMUL", "REDUCE_MIN"},
)
EDGE_IMPULSE = replace(
    ARDUINO,
    name="edge-impulse",
    float32_multipliers=ARDUINO.float32_multipliers - {"SUB", "RELU"},
    mean_kernel=MeanKernel.FLOAT_UNLESS_IMAGE,
    missing_operators=_NOT_IN_OLDER_COPIES,
    header_folder="edge-impulse-sdk/tensorflow/lite",
    allocation_arguments="true",
    own_methods=(("UNIDIRECTIONAL_SEQUENCE_LSTM", "AddUnidirectionalSequenceLstm"),),
)
BUILDS = {
    build.name: build
    for build in (TFLITE_MICRO, TFLITE_MICRO_2026_10, SINGLE_ROUNDING, CMSIS_NN_SINGLE_ROUNDING, ARDUINO, EDGE_IMPULSE)
}


def renamed_since_d5b9320(device: str) -> str:
    """Today's name for a device that release d5b9320 stored. Its `tflite-micro` formed every multiplier in float64."""
    return TFLITE_MICRO_2026_10.name if device == TFLITE_MICRO.name else device
