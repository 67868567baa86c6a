"""The last step of MEAN in the older copies of tflite-micro: from a sum to an int8.

Each formula rises with the sum, so it becomes a `Thresholds` operation, and no back end has to compute in floats.
"""

import numpy as np

from bittrue.files.values import HIGHEST, LOWEST
from bittrue.graph.ops import Int64Array, Range, Thresholds, Value
from bittrue.graph.step_functions import StepFunction, thresholds_of
from bittrue.targets.tflite_micro.arithmetic import round_half_away


def _as_thresholds(function: StepFunction, inputs: Range) -> Thresholds:
    return Thresholds(thresholds_of(function, inputs).ravel())


def from_stored_sum(x: Value, y: Value, count: int, fused: bool = False) -> Thresholds:
    """For the sum of `count` stored integers, from which no zero point has been taken.

    `fused` gives the results of a compiler that multiplies and adds with one rounding. No device is simulated so.
    """

    def truncated(sums: Int64Array) -> Int64Array:
        return np.sign(sums) * (np.abs(sums) // count)

    def in_float32(sums: Int64Array) -> Int64Array:
        ratio = np.float32(x.scale) / np.float32(y.scale)
        offset = np.float32(-x.zero_point) * ratio
        means = sums.astype(np.float32) / np.float32(count)
        products = means.astype(np.float64) * ratio if fused else means * ratio
        return round_half_away((products + offset).astype(np.float32)) + y.zero_point

    keeps_quantization = (x.scale, x.zero_point) == (y.scale, y.zero_point)
    return _as_thresholds(truncated if keeps_quantization else in_float32, (count * LOWEST, count * HIGHEST))


def from_rescaled_sum(rescaled: Range, y: Value, count: int) -> Thresholds:
    """For a sum that is in the result's scale already. The division takes halves away from zero."""

    def divided(sums: Int64Array) -> Int64Array:
        return np.sign(sums) * ((np.abs(sums) + count // 2) // count) + y.zero_point

    return _as_thresholds(divided, rescaled)
