"""Finds where a rising function from integers to int8 takes each of its steps.

Such a function is known completely by those 255 places, however many inputs it has. So the importer can turn a formula
into a `Thresholds` operation, and two formulas can be proven equal for every input.
"""

from collections.abc import Callable

import numpy as np

from bittrue.files.values import HIGHEST, LOWEST
from bittrue.graph.ops import Int64Array, Range

StepFunction = Callable[[Int64Array], Int64Array]


def thresholds_of(function: StepFunction, inputs: Range, channels: int = 1) -> Int64Array:
    """For each result from -127 to 127, the least input that reaches it, or one past the range if none does.

    The function must never fall. It is given arrays of the shape (255, channels), which the result has too.
    """
    levels = np.arange(LOWEST + 1, HIGHEST + 1)[:, None]
    low = np.full((len(levels), channels), inputs[0], np.int64)
    high = np.full_like(low, inputs[1] + 1)
    while (low < high).any():
        middle = np.minimum((low + high) >> 1, inputs[1])
        is_reached = function(middle) >= levels
        high = np.where(is_reached, middle, high)
        low = np.where(is_reached, low, middle + 1)
    return low
