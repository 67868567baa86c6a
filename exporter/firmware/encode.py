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
    call_for_value,
    channel_fields,
    comment,
    constant_array,
    fill,
    float_literal,
    function,
    paragraphs,
    plus,
    suffix,
)
from bittrue.exporter.firmware.readings import Conversion, reading_conversion
from bittrue.exporter.firmware.selection import Selection, Source
from bittrue.files import sizes_text
from bittrue.files.values import Array
from bittrue.graph.encoding import InputEncoding, Numbers

_MOST_COLOURS = 4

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


@dataclass(frozen=True)
class Entry:
    name: str
    dtype: str  # of what it takes
    conversion: Conversion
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


def _float_constant(name: str, numbers: Numbers, channels: int | None) -> str:
    if channels is None:
        return f"static const float {name} = {float_literal(np.ravel(numbers)[0])};"
    return constant_array(name, np.broadcast_to(np.array(numbers, np.float32), channels))


def _float_entry(encoding: InputEncoding, number: str) -> Entry:
    name = f"$net_encode{number}"
    if encoding.dtype == "float32":
        return Entry(name, "float32", Conversion("{value}"), "The network takes the floats as they are.")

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
        **channel_fields(is_per_channel),
    )
    remark = (
        f"Ties round {_TIES_IN_WORDS[encoding.ties]}, and values beyond the range saturate, as do infinities. "
        f"NaN becomes {encoding.zero_point}."
    )
    if encoding.counts:
        remark += " The values are indices, and nothing here checks that their embedding has such a row."
    expression = call_for_value(f"$net_quantize{number}", is_per_channel)
    definitions = paragraphs(["\n".join(constants), quantize])
    return Entry(name, "float32", Conversion(expression, is_per_channel, definitions), remark)


def _sensor_entries(encoding: InputEncoding, number: str) -> list[Entry]:
    if encoding.sensor is None or encoding.dtype == "float32":
        return []
    conversion = reading_conversion(encoding, encoding.sensor, number)
    if conversion is None:
        return []
    dtype = encoding.sensor.dtype
    remark = "The same from the sensor's integers, in the order of x, with no floating point."
    entries = [Entry(f"$net_encode{number}_sensor", dtype, conversion, remark)]
    if len(encoding.shape) > 1 and encoding.axis == 0 and 1 < encoding.shape[0] <= _MOST_COLOURS:
        order = sizes_text((*encoding.shape[1:], encoding.shape[0]))
        remark = f"The same from readings that have their channels last, as a camera's pixels do: {order}."
        name = f"$net_encode{number}_interleaved"
        entries.append(Entry(name, dtype, conversion, remark, is_interleaved=True))
    return entries


class Encoder:
    """The entries of one input. `number` is empty if the model has no other."""

    def __init__(self, encoding: InputEncoding, number: str) -> None:
        self.encoding = encoding
        self.number = number
        self.entries = [_float_entry(encoding, number), *_sensor_entries(encoding, number)]

    def notes(self) -> list[str]:
        if self.encoding.sensor is None or len(self.entries) > 1:
            return []
        return [
            f"There is no $net_encode{self.number}_sensor, since its tables would take too much flash. Give the "
            f"readings to $net_encode{self.number}, as the floats that the float model takes."
        ]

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
            return entry.conversion.expression.format(value=f"{entry.parameter}[{position}]", channel=channel)

        selection = Selection.at(positions).moved(self.encoding.layout)
        needed_channels = channels.ravel() if entry.conversion.is_per_channel else None
        return assignments(selection, "input", read, channels=needed_channels)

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
        helpers = dict.fromkeys(entry.conversion.definitions for entry in self.entries)  # entries may share theirs
        return paragraphs([*helpers, *functions])


def encoders_of(inputs: tuple[InputEncoding, ...]) -> list[Encoder]:
    return [Encoder(encoding, suffix(index, len(inputs))) for index, encoding in enumerate(inputs)]


def encoding_part(encoders: list[Encoder]) -> Part:
    quantizes = any(encoder.encoding.dtype != "float32" for encoder in encoders)
    definitions = [_IS_NAN if quantizes else "", *(encoder.definitions() for encoder in encoders)]
    return Part(paragraphs(encoder.declarations() for encoder in encoders), paragraphs(definitions))
