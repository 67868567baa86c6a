"""From a golden set's inputs, which are encoded, back to raw data that encodes to them.

That cannot always be had. A layout may pad or repeat values, and a vector that was searched for heeds neither. Such a
vector gets the raw data that comes nearest, and the caller sees from its encoding that it is not the same.
"""

import math

import numpy as np

from bittrue.exporter.firmware.selection import Selection
from bittrue.files.values import Array
from bittrue.graph.encoding import InputEncoding
from bittrue.graph.encoding.ports import along_channels

# In steps of the scale. Raw values are moved off the middle of their steps, so that wrong rounding shows.
_DISPLACEMENTS = np.array([0, 0.5, -0.5, 0.375, -0.375, 0.25, -0.25])
_BEYOND_THE_RANGE = 3.0


def _in_float_layout(encoding: InputEncoding, encoded: Array) -> Array:
    """The network's integers for each value of the float model's input. Those that the layout drops are zero."""
    levels = np.zeros((len(encoded), math.prod(encoding.shape)), encoded.dtype)
    for copies in Selection.whole(encoding.shape).moved(encoding.layout).copies():
        positions, first_uses = np.unique(copies.positions, return_index=True)
        levels[:, positions] = encoded.reshape(len(encoded), -1)[:, copies.destinations[first_uses]]
    return levels.reshape(len(encoded), *encoding.shape)


def real_inputs(encoding: InputEncoding, encoded: Array) -> Array:
    """Inputs of the float model. Among them are ties, and values beyond the range, where those encode rightly."""
    levels = _in_float_layout(encoding, encoded)
    if encoding.scale is None:
        return levels.astype(np.float32)
    rank = len(encoding.shape)
    scale = along_channels(encoding.scale, rank, encoding.axis).astype(np.float32)
    origin = along_channels(encoding.origin, rank, encoding.axis).astype(np.float32)
    steps = levels.astype(np.float64) - encoding.zero_point

    limits = np.iinfo(encoding.dtype)
    displacements = np.resize(_DISPLACEMENTS, levels.shape)
    is_displaced = displacements != 0
    displacements[is_displaced & (levels == limits.max)] = _BEYOND_THE_RANGE
    displacements[is_displaced & (levels == limits.min)] = -_BEYOND_THE_RANGE
    centred = (steps * scale + origin).astype(np.float32)
    displaced = ((steps + displacements) * scale + origin).astype(np.float32)
    return np.where(encoding.quantize(displaced) == levels, displaced, centred)


def sensor_readings(encoding: InputEncoding, encoded: Array) -> Array:
    """The readings that come nearest to the middle of each value's step."""
    sensor = encoding.sensor
    assert sensor is not None
    rank = len(encoding.shape)

    def by_channel(numbers: float | list[float]) -> Array:
        return along_channels(numbers, rank, encoding.axis)

    steps = _in_float_layout(encoding, encoded).astype(np.float64) - encoding.zero_point
    real = steps * by_channel(encoding.scale or 1.0) + by_channel(encoding.origin)
    readings = np.rint((real - by_channel(sensor.offset)) / by_channel(sensor.scale))
    limits = np.iinfo(sensor.dtype)
    return np.clip(readings, limits.min, limits.max).astype(sensor.dtype)
