"""The target itself."""

from bittrue.graph import int8_interpreter, ops
from bittrue.graph.graph import DOUBLE_ROUNDING, Target

TFLITE_MICRO = Target(
    name="tflite-micro",
    rounding=DOUBLE_ROUNDING,
    operations=frozenset({*int8_interpreter.RULES, ops.Reshape, ops.Transpose, ops.Take, ops.Concat}),
)
