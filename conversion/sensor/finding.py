"""Each input's sensor: the one that the user states, checked against the calibration, or the one that this shows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from bittrue.conversion.calibration import Calibration
from bittrue.conversion.encoding import as_numbers
from bittrue.conversion.sensor.formulas import Formula, Request
from bittrue.files import InputError, listing, place, shell, values
from bittrue.files.values import Array, Shape
from bittrue.graph.encoding import Numbers, Sensor
from bittrue.graph.encoding.ports import along_channels

_STEPS = 255  # between the lowest and the highest byte
_OFF_GRID = 2e-3  # steps. Rounding to float32 moves a value by far less
_MOST_CHANNELS = 8  # an axis with more is no camera's channels
_FEWEST_LEVELS = 8  # fewer values lie on some grid by chance, or say nothing of one
_UNSIGNED_OR_WIDE = ("uint8", "int16", "uint16")


@dataclass(frozen=True)
class FoundSensor:
    sensor: Sensor
    axis: int = 0  # of the float model's input, for numbers that differ by channel
    is_stated: bool = False
    fills_byte: bool = True  # whether the calibration uses so much of a byte that keeping its integers loses nothing
    is_recorded: bool = True  # False if the float model's own data could have the sensor's type, and so pass for that

    @property
    def formula(self) -> str:
        """As --sensor takes it, but for the type."""

        def text(numbers: Numbers) -> str:
            return f"[{', '.join(map(text, numbers))}]" if isinstance(numbers, list) else f"{numbers:.6g}"

        sensor = self.sensor
        scaled = "x" if sensor.scale == 1 else f"x * {text(sensor.scale)}"
        formula = scaled if sensor.offset == 0 else f"{scaled} + {text(sensor.offset)}"
        return formula.replace("+ -", "- ")


def _grid_of(samples: Array) -> tuple[float, float] | None:
    """The step and the lowest value, if the values lie on an even grid of exactly 255 steps, and on no coarser one."""
    low = float(samples.min())
    step = (float(samples.max()) - low) / _STEPS
    if step == 0:
        return None
    for part in (samples[:1], samples):  # most data shows in its first input that it is on no grid
        steps = (part.astype(np.float64) - low) / step
        if np.abs(steps - np.rint(steps)).max() > _OFF_GRID:
            return None
    levels = np.flatnonzero(np.bincount(np.rint(steps).astype(np.intp).ravel()))
    return (step, low) if len(levels) >= _FEWEST_LEVELS and np.gcd.reduce(levels) == 1 else None


def _channel_axes(shape: Shape) -> list[int]:
    return sorted({0, len(shape) - 1})


def _shown_by(samples: Array) -> FoundSensor | None:
    """A byte's grid for the whole input, or else one for each of a few channels, which come first or last."""
    grid = _grid_of(samples)
    if grid is not None:
        step, low = grid
        if (step, low) == (1, values.LOWEST):
            return FoundSensor(Sensor("int8", 1.0))
        is_other_counts = step == round(step) and low == round(low) and (step, low) != (1, 0)
        return FoundSensor(Sensor("uint8", step, low + 0.0), is_recorded=not is_other_counts)
    shape = samples.shape[1:]
    for axis in _channel_axes(shape):
        if len(shape) > 1 and 1 < shape[axis] <= _MOST_CHANNELS:
            grids = [_grid_of(channel) for channel in np.moveaxis(samples, axis + 1, 0)]
            if None not in grids:
                steps, lows = np.array(grids).T
                return FoundSensor(Sensor("uint8", as_numbers(steps), as_numbers(lows)), axis)
    return None


def _of_type(samples: Array, dtype: str) -> FoundSensor | None:
    """A calibration in a sensor's type says that the float model takes that sensor's integers as they are."""
    if dtype not in _UNSIGNED_OR_WIDE:
        return None
    return FoundSensor(Sensor(dtype, 1.0), fills_byte=float(np.ptp(samples)) > _STEPS / 2)


def _axis_for(formula: Formula, shape: Shape) -> int:
    count = len(formula.scale)
    if count == 1:
        return 0
    fitting = [axis for axis in _channel_axes(shape) if shape[axis] == count]
    if len(fitting) != 1:
        which = "both its first and its last axis have" if fitting else "neither its first nor its last axis has"
        raise InputError(
            f"--sensor '{formula.text}' has numbers for {count} channels. The input has shape {shape}, so {which} that "
            "size. Give one number for each channel, or let the model do that step itself."
        )
    return fitting[0]


def _require_data_of(found: FoundSensor, formula: Formula, real: Array) -> None:
    """Refuse floats that the formula cannot have made. They may lie between its values, as in resized images."""
    sensor = found.sensor
    rank = real.ndim - 1
    offset = along_channels(sensor.offset, rank, found.axis)
    readings = (real - offset) / along_channels(sensor.scale, rank, found.axis)
    limits = np.iinfo(sensor.dtype)
    lowest = float(readings.min())
    highest = float(readings.max())
    shown = _shown_by(real)
    remedy = "Correct the formula, or the calibration."
    if shown is not None:
        remedy = f"The calibration itself shows {shell.quoted(shown.formula)}. State that, or leave --sensor out."

    is_on_grid = np.abs(readings - np.rint(readings)).max() <= _OFF_GRID * (limits.max - limits.min) / _STEPS
    if lowest < limits.min - 0.5 or highest > limits.max + 0.5:
        cause = f"which is outside {sensor.dtype}"
    elif highest - lowest < _FEWEST_LEVELS:
        cause = f"which is hardly any of {sensor.dtype}"
    elif not is_on_grid and (shown is not None or _has_few_levels(real)):
        cause = "and in steps that are no whole numbers"
    else:
        return
    raise InputError(
        f"--sensor '{formula.text}' does not suit the calibration: its values in {real.min():g}..{real.max():g} would "
        f"come from readings in {lowest:g}..{highest:g}, {cause}. {remedy}"
    )


def _has_few_levels(real: Array) -> bool:
    """Whether the values are those of some byte: interpolation would have made many more."""
    levels = len(np.unique(real))
    return levels <= _STEPS + 1 and real.size >= 4 * levels


def _as_stated(formula: Formula, samples: Array, dtype: str) -> tuple[FoundSensor, Array]:
    """The sensor, and the calibration as the float model's data. One of integers holds the sensor's readings."""
    sensor_type = formula.dtype or (dtype if dtype in (*_UNSIGNED_OR_WIDE, "int8") else "uint8")
    sensor = Sensor(sensor_type, as_numbers(formula.scale), as_numbers(formula.offset))
    found = FoundSensor(sensor, _axis_for(formula, samples.shape[1:]), is_stated=True)
    could_be_readings = values.fits_type(samples, sensor_type)
    if dtype != "float32":
        if not could_be_readings:
            raise InputError(
                f"the calibration holds integers in {samples.min():g}..{samples.max():g}, which are no {sensor_type}. "
                f"Name the sensor's type ahead of the formula, as in int16:{formula.text.rpartition(':')[2]}."
            )
        return found, sensor.real(samples, found.axis)
    try:
        _require_data_of(found, formula, samples)
    except InputError:
        if not could_be_readings:
            raise
        return found, sensor.real(samples, found.axis)  # whole numbers that only readings can be, as a table has them
    return found, samples


def find_sensors(
    given: Calibration | None, requests: Sequence[Request]
) -> tuple[Calibration | None, list[FoundSensor | None]]:
    """The calibration as the float model takes it, and the sensor of each input that has one."""
    if given is None:
        if any(request.formula for request in requests):
            raise InputError("--sensor is checked against a calibration, and there is none. Add --calibration.")
        return None, []
    count = len(given.samples)
    if not requests or (len(requests) == 1 and requests[0].is_declined):
        requests = [requests[0] if requests else Request()] * count
    if len(requests) != count:
        texts = listing(request.formula.text if request.formula else "none" for request in requests)
        raise InputError(
            f"the model has {count} input(s), and {len(requests)} sensor(s) are stated: {texts}. Give --sensor once "
            "for each input, with 'none' for one that has none; in Python, a list."
        )

    samples = list(given.samples)
    dtypes = list(given.dtypes)
    sensors: list[FoundSensor | None] = []
    for index, request in enumerate(requests):
        array = samples[index].numpy()
        dtype = str(dtypes[index]).removeprefix("torch.")
        if request.formula is not None:
            with place(f"input {index}"):
                stated, real = _as_stated(request.formula, array, dtype)
            if not stated.sensor.is_identity:
                samples[index] = torch.from_numpy(real)
                dtypes[index] = torch.float32
            sensors.append(stated)
        else:
            sensors.append(None if request.is_declined else _of_type(array, dtype) or _shown_by(array))
    return given._replace(samples=tuple(samples), dtypes=tuple(dtypes)), sensors
