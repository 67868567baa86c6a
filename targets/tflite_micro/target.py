"""The builds of tflite-micro that bittrue simulates. Each is one row of data, which the TFLite importer reads."""

from dataclasses import dataclass, replace

from bittrue.graph import int8_interpreter, ops
from bittrue.graph.graph import DOUBLE_ROUNDING, Target


@dataclass(frozen=True, kw_only=True)
class MicroBuild(Target):
    # The operators whose real multiplier is formed in float32, and not in float64. That shows in its last bits.
    # For FULLY_CONNECTED this concerns only weights with a single scale.
    float32_multipliers: frozenset[str]


TFLITE_MICRO = MicroBuild(
    name="tflite-micro",
    rounding=DOUBLE_ROUNDING,
    operations=frozenset({*int8_interpreter.RULES, ops.Reshape, ops.Transpose, ops.Take, ops.Concat}),
    float32_multipliers=frozenset({"FULLY_CONNECTED", "SUB", "RELU", "LEAKY_RELU", "HARD_SWISH"}),
)
TFLITE_MICRO_2026_10 = replace(TFLITE_MICRO, name="tflite-micro-2026-10", float32_multipliers=frozenset())
BUILDS = {build.name: build for build in (TFLITE_MICRO, TFLITE_MICRO_2026_10)}


def renamed_since_d5b9320(device: str) -> str:
    """Today's name for a device that release d5b9320 stored. Its `tflite-micro` formed every multiplier in float64."""
    return TFLITE_MICRO_2026_10.name if device == TFLITE_MICRO.name else device
