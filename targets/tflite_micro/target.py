"""The builds of tflite-micro that bittrue simulates. Each is one row of data, which the TFLite importer reads."""

from dataclasses import dataclass, replace

import numpy as np

from bittrue.graph.ops import Rounding
from bittrue.graph.target import Target
from bittrue.targets.tflite_micro.arithmetic import Arithmetic

# A build's row names operators by their kind. A FULLY_CONNECTED with a scale for each channel has a kernel of its own.
PER_CHANNEL_FULLY_CONNECTED = "FULLY_CONNECTED per channel"
_CONVOLUTIONS = frozenset({"CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV"})
_WITH_A_PRECISION = _CONVOLUTIONS | {
    *("FULLY_CONNECTED", PER_CHANNEL_FULLY_CONNECTED),
    *("ADD", "SUB", "MUL", "PRELU", "RELU", "LEAKY_RELU", "HARD_SWISH"),
}


@dataclass(frozen=True, kw_only=True)
class MicroBuild(Target):
    has_simulate_mode: bool = False
    channel_axis: int = -1
    float32_multipliers: frozenset[str]  # the operators whose real multiplier is formed in float32, and not in float64
    single_rounding: frozenset[str] = frozenset()  # the operators that round once, and not twice

    def arithmetic(self, kind: str) -> Arithmetic:
        precision = np.float32 if kind in self.float32_multipliers else np.float64
        rounding = Rounding.ONCE if kind in self.single_rounding else Rounding.TWICE
        return Arithmetic(precision, rounding)

    def in_other_precision(self) -> "MicroBuild":
        """A build that forms every multiplier in the precision that this one does not, as a fault to plant."""
        return replace(self, float32_multipliers=_WITH_A_PRECISION - self.float32_multipliers)


TFLITE_MICRO = MicroBuild(
    name="tflite-micro",
    float32_multipliers=frozenset({"FULLY_CONNECTED", "SUB", "RELU", "LEAKY_RELU", "HARD_SWISH"}),
)
TFLITE_MICRO_2026_10 = MicroBuild(name="tflite-micro-2026-10", float32_multipliers=frozenset())
BUILDS = {build.name: build for build in (TFLITE_MICRO, TFLITE_MICRO_2026_10)}


def renamed_since_d5b9320(device: str) -> str:
    """Today's name for a device that release d5b9320 stored. Its `tflite-micro` formed every multiplier in float64."""
    return TFLITE_MICRO_2026_10.name if device == TFLITE_MICRO.name else device
