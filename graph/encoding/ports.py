"""The encoding of one input and the decoding of one output, and the arithmetic of both."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from bittrue.files import InputError, values
from bittrue.files.values import Array, Shape
from bittrue.graph.encoding.host_calls import HostCall
from bittrue.graph.encoding.layout import Move

Numbers = float | list[float]  # one for the tensor, or one for each channel
Ties = Literal["even", "away"]  # where a value halfway between two integers goes: to the even one, or away from zero

_NARROW_RANGE = 8  # an input that saturates below this was not made for pixels in 0..255


def along_channels(numbers: Numbers, rank: int, axis: int) -> Array:
    """In float64, shaped to broadcast against tensors of this rank, whose channels are on this axis."""
    return np.array(numbers, np.float64).reshape(-1, *[1] * (rank - 1 - axis))


def shape_after(steps: Sequence[Move | HostCall], shape: Shape) -> Shape:
    for step in steps:
        shape = step.result_shape(shape)
    return shape


def require_indices(batch: Array, counts: Sequence[int]) -> None:
    """Refuse what an embedding would. `counts` has the rows of its table, once or for each position of an input."""
    rows = batch.reshape(len(batch), math.prod(batch.shape[1:]))
    limits = np.broadcast_to(counts, rows.shape)
    is_wrong = ~((rows >= 0) & (rows < limits) & (rows == np.round(rows)))
    if is_wrong.any():
        raise InputError(
            f"the input holds {rows[is_wrong][0]:g}, and its embedding takes the whole numbers from 0 to "
            f"{limits[is_wrong][0] - 1}. Give the indices as they are, and map unknown tokens to one of those."
        )


@dataclass(frozen=True)
class Sensor:
    """The integers that the float model's data is made from: a *reading* `n` becomes `n * scale + offset`."""

    dtype: str  # of the readings: uint8 for a camera, int16 for a microphone
    scale: Numbers
    offset: Numbers = 0.0

    @property
    def is_identity(self) -> bool:
        """Whether the float model takes the readings as they are."""
        return self.scale == 1 and self.offset == 0

    def real(self, readings: Array, axis: int) -> Array:
        """A batch of readings as the float model's data: computed in float64, and rounded to float32."""
        rank = readings.ndim - 1
        real = readings * along_channels(self.scale, rank, axis) + along_channels(self.offset, rank, axis)
        return real.astype(np.float32)


@dataclass(frozen=True)
class InputEncoding:
    """The model's input is `round((x - origin) / scale) + zero_point`, clipped to its type, and put through `layout`.

    The subtraction and the division are those of float32. Without a scale, the model takes the values as they are:
    floats, or indices such as tokens.
    """

    shape: Shape  # of `x`, the float model's input
    scale: Numbers | None
    origin: Numbers = 0.0
    zero_point: int = 0
    axis: int = 0  # of the channels in `shape`, for the numbers that are lists
    ties: Ties = "even"
    dtype: str = "int8"  # of the model's input
    layout: tuple[Move, ...] = ()
    sensor: Sensor | None = None
    counts: tuple[int, ...] = ()  # indices must be below these: one for all, or one for each position of `x`

    @functools.cached_property
    def encoded_shape(self) -> Shape:
        return shape_after(self.layout, self.shape)

    @property
    def offset(self) -> Numbers:
        """The real value that the integer 0 stands for."""
        if not self.zero_point or self.scale is None:
            return self.origin
        offset: Numbers = (np.array(self.origin) - self.zero_point * np.array(self.scale)).tolist()
        return offset

    @functools.cached_property
    def sensor_shift(self) -> int | None:
        """The number that is added to every reading of the sensor to give the model's integer, if there is one.

        It is -128 for a camera whose integers are kept.
        """
        if self.sensor is None:
            return None
        limits = np.iinfo(self.sensor.dtype)
        readings = np.arange(limits.min, limits.max + 1).reshape(-1, *[1] * len(self.shape))
        shifts = np.unique(self.quantize(self.sensor.real(readings, self.axis)) - readings)
        return int(shifts[0]) if len(shifts) == 1 else None

    def quantize(self, real: Array) -> Array:
        """A batch as the model's integers, still in the float model's layout."""
        if self.counts:
            require_indices(real, self.counts)
        if self.scale is None:
            return values.to_type(real, self.dtype)
        origin = along_channels(self.origin, len(self.shape), self.axis).astype(np.float32)
        scale = along_channels(self.scale, len(self.shape), self.axis).astype(np.float32)
        with np.errstate(over="ignore"):
            quotient = (values.to_type(real, "float32") - origin) / scale
        steps = quotient.astype(np.float64)  # adding a half in float32 could itself round
        rounded = np.rint(steps) if self.ties == "even" else np.trunc(steps + np.copysign(0.5, steps))
        limits = np.iinfo(self.dtype)
        return np.clip(rounded + self.zero_point, limits.min, limits.max).astype(self.dtype)

    def real(self, readings: Any) -> Array:
        """A batch of the sensor's integers, in the float model's layout, as the float model's data."""
        if self.sensor is None:
            raise InputError(
                "the model's encoding names no sensor, so it takes only the float model's own numbers. Give those, or "
                "convert the model again with --sensor (sensor= in Python)."
            )
        array = values.as_array(readings)
        with np.errstate(invalid="ignore"):
            typed = array.astype(self.sensor.dtype)
        if (typed != array).any():
            raise InputError(
                f"the input holds values in {array.min():g}..{array.max():g} that are no {self.sensor.dtype}, which "
                "the model's sensor gives. If they are the float model's own numbers, pass --input-range real."
            )
        return self.sensor.real(typed, self.axis)

    def as_real(self, batch: Array) -> Array:
        """A batch of the sensor's type holds its readings. Any other is the float model's data as it is."""
        is_of_sensor = self.sensor is not None and batch.dtype.name == self.sensor.dtype
        return self.real(batch) if is_of_sensor else batch

    def as_float_model_takes(self, batch: Array) -> Array:
        """A checked copy of `as_real`, in float32. Indices are int64."""
        if self.counts:
            require_indices(batch, self.counts)
            return batch.astype(np.int64)
        return values.to_type(self.as_real(batch), "float32").copy()

    def require_no_pixels(self, batch: Array) -> None:
        """Refuse integers that look like a sensor's, where they would be taken as the float model's own numbers."""
        if batch.dtype.kind not in "iu" or self.scale is None or not batch.size:
            return
        if self.sensor is not None:
            is_clear = self.sensor.is_identity or batch.dtype.name == self.sensor.dtype
            if not is_clear and values.fits_type(batch, self.sensor.dtype):
                raise InputError(
                    f"the input holds {batch.dtype.name}, which can be the sensor's integers or the float model's own "
                    f"numbers. Give the first as {self.sensor.dtype}, and the second as floats."
                )
            return
        highest_step = np.iinfo(self.dtype).max - self.zero_point
        highest = float(np.max(np.array(self.origin) + highest_step * np.abs(self.scale)))
        if batch.dtype == np.uint8 and highest < _NARROW_RANGE and batch.max() > 2 * max(highest, 1):
            raise InputError(
                f"the input holds uint8 up to {batch.max()}, and the model's input saturates at {highest:.3g}. If they "
                "are pixels, give the floats that the float model takes, or convert it again with sensor=, such as "
                "sensor='x/255'. If it takes these very numbers, give them as floats."
            )

    def __call__(self, data: Any) -> Array:
        """`data` is a batch of the float model's input, or of readings in the sensor's type."""
        (batch,) = values.as_shaped(values.as_array(data), [self.shape])
        self.require_no_pixels(batch)
        encoded = self.quantize(self.as_real(batch))
        for move in self.layout:
            encoded = move(encoded)
        return np.ascontiguousarray(encoded)


@dataclass(frozen=True)
class OutputDecoding:
    """The float model's output is `(y - zero_point) * scale`, in float32, put through `layout` and then `host`.

    `y` is what `Simulator.run` returns. Without a scale, that has the float model's numbers already.
    """

    shape: Shape  # of `y`
    scale: float | None
    zero_point: int = 0
    layout: tuple[Move, ...] = ()  # back to the float model's order of axes
    host: tuple[HostCall | Move, ...] = ()  # the float model's last calls, which the device does not make
    # For the words that a MAX7800x puts out, which lack the final scale: the factor for each layer that makes some.
    # It follows from `scale` and the model, so comparisons leave it out.
    raw_scales: Mapping[str, float] = field(default_factory=dict, compare=False)
    # The names of last calls that are not in `host`, since the file that they were read from lacks their options.
    left_out: tuple[str, ...] = ()

    @property
    def decoded_shape(self) -> Shape:
        return shape_after((*self.layout, *self.host), self.shape)

    def without_host(self) -> "OutputDecoding":
        return replace(self, host=(), left_out=())

    def __call__(self, output: Any) -> Array:
        decoded = values.as_array(output)
        if decoded.shape[1:] != self.shape:
            raise InputError(
                f"the output has shape {decoded.shape}, not that of a batch of {self.shape}. Give the list that "
                "Simulator.run returns."
            )
        if self.scale is not None:
            with np.errstate(over="ignore"):
                decoded = (decoded.astype(np.float32) - np.float32(self.zero_point)) * np.float32(self.scale)
        for step in (*self.layout, *self.host):
            decoded = step(decoded)
        return np.ascontiguousarray(decoded)
