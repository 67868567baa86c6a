"""From one reading of a sensor to the network's integer for it, its *level*, with no floating point.

Python gives the level of every possible reading. The C code is the first of these forms that reproduces them all:

    a sum        where the sensor's integers were kept, as in `pixel - 128`
    a table      for a sensor of 8 bits
    thresholds   for a sensor of 16 bits: the readings at which the level changes
    a line       where those are too many. Thresholds then tell where the level is a step off that line
"""

from dataclasses import dataclass

import numpy as np

from bittrue.exporter.firmware.c_text import (
    c_type,
    call_for_value,
    channel_fields,
    constant_array,
    fill,
    paragraphs,
    plus,
)
from bittrue.files.values import Array
from bittrue.graph.encoding import InputEncoding, Sensor

_LONGEST_TABLE = 256
_MOST_THRESHOLDS = 4096  # of all channels together. More would take too much flash
_FRACTION_BITS = 32  # of a line's slope and intercept
# With these, a line's height fits 64 bits for every reading.
_LARGEST_SLOPE = 2.0**45
_LARGEST_INTERCEPT = 2.0**61

_SEARCH = """\
/* A binary search for the last threshold that the reading reaches. */
static ${type} $net_search${number}(${reading_type} reading${channel_parameter})
{
    int low = 0;
    int high = ${last};
    while (low < high) {
        int middle = (low + high + 1) / 2;
        if (reading >= $net_thresholds${number}${at_channel}[middle]) low = middle;
        else high = middle - 1;
    }
    return $net_entries${number}${at_channel}[low];
}"""

_LINE = """\
/* A straight line in fixed point, which counts from the lowest integer. The search corrects its rounding. */
static ${type} $net_on_line${number}(${reading_type} reading${channel_parameter})
{
    const int64_t *line = $net_lines${number}${at_channel};
    int64_t height = line[0] * reading + line[1];
    int64_t steps = height < 0 ? 0 : height >> ${fraction_bits};
    if (steps > ${most_steps}) steps = ${most_steps};
    return (${type})(steps${plus_lowest} + ${correction});
}"""


@dataclass(frozen=True)
class Conversion:
    """The C code for one value."""

    expression: str  # in terms of {value} and {channel}
    is_per_channel: bool = False
    definitions: str = ""


class _Levels:
    """Those of one input. Every array has a row for each channel, or one row for all."""

    def __init__(self, encoding: InputEncoding, sensor: Sensor, number: str) -> None:
        self._encoding = encoding
        self._sensor = sensor
        self._number = number
        limits = np.iinfo(sensor.dtype)
        self.readings = np.arange(limits.min, limits.max + 1)
        real = sensor.real(self.readings.reshape(-1, *[1] * len(encoding.shape)), encoding.axis)
        levels = encoding.quantize(real).reshape(len(self.readings), -1).T
        self._is_per_channel = bool((levels != levels[0]).any())
        self._levels = levels if self._is_per_channel else levels[:1]

    def _array(self, stem: str, rows: Array) -> str:
        return constant_array(f"$net_{stem}{self._number}", rows if self._is_per_channel else rows[0])

    def _function(self, template: str, **fields: object) -> str:
        types = {"type": c_type(self._encoding.dtype), "reading_type": c_type(self._sensor.dtype)}
        return fill(template, number=self._number, **types, **channel_fields(self._is_per_channel), **fields)

    def _call(self, stem: str) -> str:
        return call_for_value(f"$net_{stem}{self._number}", self._is_per_channel)

    def _search(self, entries: Array) -> str | None:
        """The definitions of a search that gives these entries. None if they change too often."""
        firsts = [np.flatnonzero(np.append(True, row[1:] != row[:-1])) for row in entries]
        longest = max(map(len, firsts))
        if longest * len(firsts) > _MOST_THRESHOLDS:
            return None
        filled_up = np.array([np.pad(row, (0, longest - len(row)), "edge") for row in firsts])
        thresholds = self._array("thresholds", self.readings[filled_up].astype(self._sensor.dtype))
        found = self._array("entries", np.take_along_axis(entries, filled_up, axis=1).astype(self._encoding.dtype))
        return paragraphs([thresholds, found, self._function(_SEARCH, last=longest - 1)])

    def _lines(self) -> Array:
        """The slope and the intercept of each row. The intercept has the half step that makes the shift round."""
        encoding, sensor = self._encoding, self._sensor
        scale = np.array(encoding.scale or 1.0, np.float32).astype(np.float64)
        origin = np.array(encoding.origin, np.float32).astype(np.float64)
        slope = sensor.scale / scale
        intercept = (sensor.offset - origin) / scale + encoding.zero_point - np.iinfo(encoding.dtype).min + 0.5
        lines = np.column_stack(np.broadcast_arrays(slope, intercept))[: len(self._levels)] * 2.0**_FRACTION_BITS
        largest = np.array([_LARGEST_SLOPE, _LARGEST_INTERCEPT])
        return np.clip(lines, -largest, largest).round().astype(np.int64)

    def by_table(self) -> Conversion:
        row = "[{channel}]" if self._is_per_channel else ""
        look_up = f"$net_levels{self._number}{row}[{{value}}{plus(-int(self.readings[0]))}]"
        return Conversion(look_up, self._is_per_channel, self._array("levels", self._levels))

    def by_thresholds(self) -> Conversion | None:
        search = self._search(self._levels)
        return None if search is None else Conversion(self._call("search"), self._is_per_channel, search)

    def by_line(self) -> Conversion | None:
        limits = np.iinfo(self._encoding.dtype)
        most_steps = limits.max - limits.min
        lines = self._lines()
        heights = lines[:, :1] * self.readings + lines[:, 1:]
        on_line = np.clip(heights >> _FRACTION_BITS, 0, most_steps) + limits.min
        search = self._search(self._levels - on_line)
        if search is None:
            return None
        function = self._function(
            _LINE,
            fraction_bits=_FRACTION_BITS,
            most_steps=most_steps,
            plus_lowest=plus(limits.min),
            correction=self._call("search").format(value="reading", channel="channel"),
        )
        definitions = paragraphs([search, self._array("lines", lines), function])
        return Conversion(self._call("on_line"), self._is_per_channel, definitions)


def reading_conversion(encoding: InputEncoding, sensor: Sensor, number: str) -> Conversion | None:
    """None if every form would take too much flash. `number` ends the names of the definitions."""
    if encoding.sensor_shift is not None:
        return Conversion(f"({c_type(encoding.dtype)})({{value}}{plus(encoding.sensor_shift)})")
    levels = _Levels(encoding, sensor, number)
    if len(levels.readings) <= _LONGEST_TABLE:
        return levels.by_table()
    return levels.by_thresholds() or levels.by_line()
