"""Recognizing the tables of bytes that are faster to compute than to look up, and smaller."""

from typing import NamedTuple

import numpy as np

from bittrue.exporter.onnx.integer.float_sums import Bytes, PlainSum, to_bytes
from bittrue.graph.ops import UNSIGNED_OFFSET, Value


class Line(NamedTuple):
    """`(x - input_zero) * factor` in float32, rounded half to even, plus `output_zero`, on unsigned bytes."""

    input_zero: int
    factor: np.float32
    output_zero: int

    def results(self) -> Bytes:
        steps = np.arange(256, dtype=np.float32) - np.float32(self.input_zero)
        return to_bytes(np.rint(steps * self.factor) + self.output_zero)


def as_line(entries: Bytes) -> Line | None:
    """A rising line that gives every entry, once it is clamped to their range. None if none is found.

    Each entry is tried as the zero point. Every other entry then bounds the factor from both sides.
    """
    low, high = entries.min(), entries.max()
    least = np.where(entries == low, -np.inf, entries - 0.5)  # that the line may be at each entry
    most = np.where(entries == high, np.inf, entries + 0.5)
    steps = np.arange(256) - np.arange(256.0)[:, None]  # a row for each zero point
    np.fill_diagonal(steps, np.nan)
    slopes = (np.stack([least, most])[:, None, :] - entries[:, None]) / steps
    lowest = np.nanmax(slopes.min(axis=0), axis=1).clip(min=0)
    highest = np.nanmin(slopes.max(axis=0), axis=1).clip(max=256)
    for zero in np.flatnonzero((lowest <= highest) & (highest > 0)):
        line = Line(int(zero), np.float32((lowest[zero] + highest[zero]) / 2), int(entries[zero]))
        if np.array_equal(line.results().clip(low, high), entries):
            return line
    return None


def as_sum(entries: Bytes, first: Value, second: Value, result: Value) -> PlainSum | None:
    """A sum or difference that gives all 256 by 256 entries, once it is clamped to their range.

    Only the tensors' own scales and zero points are tried.
    """
    if first.scale is None or second.scale is None or result.scale is None:
        return None
    first_zero, second_zero, result_zero = (value.zero_point + UNSIGNED_OFFSET for value in (first, second, result))
    for first_sign, second_sign in ((1, 1), (1, -1), (-1, 1)):
        scales = (first_sign * first.scale, second_sign * second.scale, result.scale)
        form = PlainSum(scales, (first_zero, second_zero, result_zero))
        if np.array_equal(form.results().clip(entries.min(), entries.max()), entries):
            return form
    return None
