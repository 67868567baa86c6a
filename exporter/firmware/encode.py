"""`net_encode` and its variants for a sensor's readings: `InputEncoding` in C.

An *entry* is one such function. It converts each value, and puts it where the layout says, in a single pass.
"""

import math
from dataclasses import dataclass

import numpy as np

from bittrue.exporter.firmware.assignments import assignments
from bittrue.exporter.firmware.c_text import (
    Part,
    c_type,
    comment,
    constant_array,
    fill,
    float_literal,
    function,
    paragraphs,
    plus,
    suffix,
)
from bittrue.exporter.firmware.selection import Selection, Source
from bittrue.files import sizes_text
from bittrue.files.values import Array
from bittrue.graph.encoding import InputEncoding, Numbers

_MOST_COLOURS = 4
_MOST_THRESHOLDS = 4096  # of all channels together. More would take too much flash

_IS_NAN = """\
/* By its bits, since some compilers' options remove a comparison with NaN. */
static int $net_is_nan(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return (bits & 0x7fffffffu) > 0x7f800000u;
}"""

_QUANTIZE = """\
static ${type} $net_quantize${number}(float value${channel_parameter})
{
    /* volatile makes each step one float32 operation, whatever the compiler may fuse or turn into a reciprocal. */
    volatile float scale = $net_scale${number}${at_channel};
    volatile float difference = value - $net_origin${number}${at_channel};
    volatile float division = difference / scale;
    float quotient = $net_is_nan(value) ? 0.0f : division;
    if (quotient > ${reach}) return ${highest};
    if (quotient < -${reach}) return ${lowest};

    ${wider} steps = (${wider})quotient;
    float rest = quotient - (float)steps;
${rounding}
    if (steps > ${most_steps}) return ${highest};
    if (steps < ${fewest_steps}) return ${lowest};
    return (${type})(steps${zero_point});
}"""

_ROUNDINGS = {
    "even": """\
    int is_odd = steps % 2 != 0;
    if (rest > 0.5f || (rest >= 0.5f && is_odd)) steps += 1;
    if (rest < -0.5f || (rest <= -0.5f && is_odd)) steps -= 1;""",
    "away": """\
    if (rest >= 0.5f) steps += 1;
    if (rest <= -0.5f) steps -= 1;""",
}
_TIES_IN_WORDS = {"even": "to even", "away": "away from zero"}

_SEARCH = """\
/* A binary search for the last threshold that the reading reaches. */
static ${type} $net_convert${number}(${reading_type} reading${channel_parameter})
{
    int low = 0;
    int high = ${last};
    while (low < high) {
        int middle = (low + high + 1) / 2;
        if (reading >= $net_thresholds${number}${at_channel}[middle]) low = middle;
        else high = middle - 1;
    }
    return $net_levels${number}${at_channel}[low];
}"""


@dataclass(frozen=True)
class Entry:
    name: str
    dtype: str  # of what it takes
    conversion: str  # the C expression for a value, in terms of {value} and {channel}
    is_per_channel: bool
    remark: str
    is_interleaved: bool = False  # whether it takes the channels last, where the float model has them first

    @property
    def takes_readings(self) -> bool:
        return self.dtype != "float32"

    @property
    def parameter(self) -> str:
        return "readings" if self.takes_readings else "x"


def _channel_of_each_value(encoding: InputEncoding) -> Array:
    """In the shape of the float model's input."""
    if not encoding.shape:
        return np.zeros((), np.int64)
    trailing_axes = len(encoding.shape) - 1 - encoding.axis
    channels = np.arange(encoding.shape[encoding.axis]).reshape(-1, *[1] * trailing_axes)
    return np.broadcast_to(channels, encoding.shape)


def _differs_by_channel(*numbers: Numbers | None) -> bool:
    return any(np.size(each) > 1 for each in numbers if each is not None)


def _channel_fields(is_per_channel: bool) -> dict[str, str]:
    if is_per_channel:
        return {"channel_parameter": ", int channel", "at_channel": "[channel]"}
    return {"channel_parameter": "", "at_channel": ""}


def _call(name: str, is_per_channel: bool) -> str:
    return f"{name}({{value}}, {{channel}})" if is_per_channel else f"{name}({{value}})"


def _float_constant(name: str, numbers: Numbers, channels: int | None) -> str:
    if channels is None:
        return f"static const float {name} = {float_literal(np.ravel(numbers)[0])};"
    return constant_array(name, np.broadcast_to(np.array(numbers, np.float32), channels))


def _float_entry(encoding: InputEncoding, number: str) -> tuple[Entry, str]:
    """The entry, and the definitions that it needs."""
    name = f"$net_encode{number}"
    if encoding.dtype == "float32":
        return Entry(name, "float32", "{value}", False, "The network takes the floats as they are."), ""

    is_per_channel = _differs_by_channel(encoding.scale, encoding.origin)
    channels = encoding.shape[encoding.axis] if is_per_channel else None
    scale = 1.0 if encoding.scale is None else encoding.scale
    constants = [
        _float_constant(f"$net_origin{number}", encoding.origin, channels),
        _float_constant(f"$net_scale{number}", scale, channels),
    ]
    limits = np.iinfo(encoding.dtype)
    quantize = fill(
        _QUANTIZE,
        number=number,
        type=c_type(encoding.dtype),
        wider="int32_t" if limits.bits <= 16 else "int64_t",
        reach=float_literal(2.0 ** (limits.bits + 1)),
        rounding=_ROUNDINGS[encoding.ties],
        lowest=limits.min,
        highest=limits.max,
        fewest_steps=limits.min - encoding.zero_point,
        most_steps=limits.max - encoding.zero_point,
        zero_point=plus(encoding.zero_point),
        **_channel_fields(is_per_channel),
    )
    remark = (
        f"Ties round {_TIES_IN_WORDS[encoding.ties]}, and values beyond the range saturate, as do infinities. "
        f"NaN becomes {encoding.zero_point}."
    )
    if encoding.counts:
        remark += " The values are indices, and nothing here checks that their embedding has such a row."
    entry = Entry(name, "float32", _call(f"$net_quantize{number}", is_per_channel), is_per_channel, remark)
    return entry, paragraphs(["\n".join(constants), quantize])


def _levels_of_readings(encoding: InputEncoding) -> tuple[Array, Array]:
    """Every reading of the sensor, and the network's integer for it: a row for each channel, or one for all."""
    assert encoding.sensor is not None
    limits = np.iinfo(encoding.sensor.dtype)
    readings = np.arange(limits.min, limits.max + 1)
    real = encoding.sensor.real(readings.reshape(-1, *[1] * len(encoding.shape)), encoding.axis)
    levels = encoding.quantize(real).reshape(len(readings), -1).T
    return readings, levels[:1] if (levels == levels[0]).all() else levels


def _as_thresholds(readings: Array, levels: Array) -> tuple[Array, Array]:
    """For each channel, the readings at which the level changes, and the level from there on."""
    firsts = [np.flatnonzero(np.append(True, row[1:] != row[:-1])) for row in levels]
    longest = max(map(len, firsts))
    filled_up = np.array([np.pad(row, (0, longest - len(row)), "edge") for row in firsts])
    return readings[filled_up], np.take_along_axis(levels, filled_up, axis=1)


def _reading_conversion(encoding: InputEncoding, number: str) -> tuple[str, bool, str] | None:
    """The C expression, whether it depends on the channel, and its definitions. None if those would be too large."""
    assert encoding.sensor is not None
    if encoding.sensor_shift is not None:
        return f"({c_type(encoding.dtype)})({{value}}{plus(encoding.sensor_shift)})", False, ""

    readings, levels = _levels_of_readings(encoding)
    is_per_channel = len(levels) > 1
    rows = slice(None) if is_per_channel else 0
    if len(readings) <= 256:
        table = f"$net_levels{number}[{{channel}}]" if is_per_channel else f"$net_levels{number}"
        look_up = f"{table}[{{value}}{plus(-int(readings[0]))}]"
        return look_up, is_per_channel, constant_array(f"$net_levels{number}", levels[rows])

    thresholds, levels = _as_thresholds(readings, levels)
    if thresholds.size > _MOST_THRESHOLDS:
        return None
    search = fill(
        _SEARCH,
        number=number,
        type=c_type(encoding.dtype),
        reading_type=c_type(encoding.sensor.dtype),
        last=thresholds.shape[1] - 1,
        **_channel_fields(is_per_channel),
    )
    definitions = [
        constant_array(f"$net_thresholds{number}", thresholds[rows].astype(encoding.sensor.dtype)),
        constant_array(f"$net_levels{number}", levels[rows]),
        search,
    ]
    return _call(f"$net_convert{number}", is_per_channel), is_per_channel, paragraphs(definitions)


def _sensor_entries(encoding: InputEncoding, number: str) -> tuple[list[Entry], str]:
    """The entries, and the definitions that they need."""
    if encoding.sensor is None or encoding.dtype == "float32":
        return [], ""
    found = _reading_conversion(encoding, number)
    if found is None:
        return [], ""
    conversion, is_per_channel, definitions = found
    dtype = encoding.sensor.dtype
    remark = "The same from the sensor's integers, in the order of x, with no floating point."
    entries = [Entry(f"$net_encode{number}_sensor", dtype, conversion, is_per_channel, remark)]
    if len(encoding.shape) > 1 and encoding.axis == 0 and 1 < encoding.shape[0] <= _MOST_COLOURS:
        order = sizes_text((*encoding.shape[1:], encoding.shape[0]))
        remark = f"The same from readings that have their channels last, as a camera's pixels do: {order}."
        name = f"$net_encode{number}_interleaved"
        entries.append(Entry(name, dtype, conversion, is_per_channel, remark, is_interleaved=True))
    return entries, definitions


class Encoder:
    """The entries of one input. `number` is empty if the model has no other."""

    def __init__(self, encoding: InputEncoding, number: str) -> None:
        self.encoding = encoding
        self.number = number
        float_entry, float_definitions = _float_entry(encoding, number)
        sensor_entries, sensor_definitions = _sensor_entries(encoding, number)
        self.entries = [float_entry, *sensor_entries]
        self._helpers = [float_definitions, sensor_definitions]

    def _signature(self, entry: Entry) -> str:
        return (
            f"void {entry.name}(const {c_type(entry.dtype)} *{entry.parameter}, {c_type(self.encoding.dtype)} *input)"
        )

    def _body(self, entry: Entry) -> str:
        shape = self.encoding.shape
        positions = np.arange(math.prod(shape)).reshape(shape)
        channels = _channel_of_each_value(self.encoding)
        if entry.is_interleaved:
            positions = np.moveaxis(positions.reshape(*shape[1:], shape[0]), -1, 0)
            channels = np.moveaxis(channels, 0, -1)

        def read(_: Source, position: str, channel: str = "") -> str:
            return entry.conversion.format(value=f"{entry.parameter}[{position}]", channel=channel)

        selection = Selection.at(positions).moved(self.encoding.layout)
        return assignments(selection, "input", read, channels=channels.ravel() if entry.is_per_channel else None)

    def declarations(self) -> str:
        shape, encoded_shape = self.encoding.shape, self.encoding.encoded_shape
        sizes = (
            f"#define $NET_X{self.number}_SIZE {math.prod(shape)} /* the float model's input: {sizes_text(shape)} */\n"
            f"#define $NET_INPUT{self.number}_SIZE {math.prod(encoded_shape)} "
            f"/* the network's input: {sizes_text(encoded_shape)} */"
        )
        texts = [sizes]
        for entry in self.entries:
            opening = "" if entry.takes_readings else "From the float model's input to the network's. "
            texts.append(f"{comment(opening + entry.remark)}\n{self._signature(entry)};")
        return paragraphs(texts)

    def definitions(self) -> str:
        functions = [function(self._signature(entry), self._body(entry)) for entry in self.entries]
        return paragraphs([*self._helpers, *functions])


def encoders_of(inputs: tuple[InputEncoding, ...]) -> list[Encoder]:
    return [Encoder(encoding, suffix(index, len(inputs))) for index, encoding in enumerate(inputs)]


def encoding_part(encoders: list[Encoder]) -> Part:
    quantizes = any(encoder.encoding.dtype != "float32" for encoder in encoders)
    definitions = [_IS_NAN if quantizes else "", *(encoder.definitions() for encoder in encoders)]
    return Part(paragraphs(encoder.declarations() for encoder in encoders), paragraphs(definitions))
