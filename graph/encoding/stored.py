"""The stored form of an encoding's parts: dicts, lists, strings and numbers, which are valid as JSON and as Python.

What a release wrote opens in every later one, so each name is spelled out here. An entry that has its default is left
out. Reading raises `ValueError`, `TypeError` or `LookupError` for what is no valid encoding.
"""

import math
from typing import Any

import numpy as np

from bittrue.files import values
from bittrue.files.values import Shape
from bittrue.graph.encoding.host_calls import HostCall
from bittrue.graph.encoding.layout import Move, Pad, Pick, Reshape, Strided, Transpose
from bittrue.graph.encoding.ports import InputEncoding, Numbers, OutputDecoding, Sensor

VERSION = 1
SENSOR_TYPES = ("uint8", "int8", "int16", "uint16")

Stored = dict[str, Any]

_INPUT_TYPES = ("int8", "uint8", "int16", "int32", "int64", "bool", "float32")
_INPUT_DEFAULTS: Stored = {"origin": 0.0, "zero_point": 0, "axis": 0, "layout": [], "sensor": None, "counts": []}
_OUTPUT_DEFAULTS: Stored = {"zero_point": 0, "layout": [], "host": [], "raw_scales": {}, "left_out": []}


def store_step(step: Move | HostCall) -> Stored:
    match step:
        case Reshape():
            return {"reshape": list(step.shape)}
        case Transpose():
            return {"transpose": list(step.order)}
        case Pad():
            value = list(step.value) if isinstance(step.value, tuple) else step.value
            return {"pad": [list(width) for width in step.widths], "value": value}
        case Pick():
            parts = [{"start": x.start, "counts": list(x.counts), "steps": list(x.steps)} for x in step.parts]
            return {"pick": parts, "axis": step.axis}
        case HostCall():
            part = {"part": [list(bounds) for bounds in step.part]} if step.part else {}
            return {"call": step.name, **step.options, **part}


def _without_defaults(entries: Stored, defaults: Stored) -> Stored:
    return {name: value for name, value in entries.items() if name not in defaults or value != defaults[name]}


def store_sensor(sensor: Sensor | None) -> Stored | None:
    return None if sensor is None else {"type": sensor.dtype, "scale": sensor.scale, "offset": sensor.offset}


def store_input(encoding: InputEncoding) -> Stored:
    entries = {
        "shape": list(encoding.shape),
        "scale": encoding.scale,
        "origin": encoding.origin,
        "zero_point": encoding.zero_point,
        "axis": encoding.axis,
        "ties": encoding.ties,
        "type": encoding.dtype,
        "layout": [store_step(move) for move in encoding.layout],
        "sensor": store_sensor(encoding.sensor),
        "counts": list(encoding.counts),
    }
    return _without_defaults(entries, _INPUT_DEFAULTS)


def store_output(decoding: OutputDecoding) -> Stored:
    entries = {
        "shape": list(decoding.shape),
        "scale": decoding.scale,
        "zero_point": decoding.zero_point,
        "layout": [store_step(move) for move in decoding.layout],
        "host": [store_step(step) for step in decoding.host],
        "raw_scales": dict(decoding.raw_scales),
        "left_out": list(decoding.left_out),
    }
    return _without_defaults(entries, _OUTPUT_DEFAULTS)


def _integer(stored: Any) -> int:
    if type(stored) is not int or abs(stored) >= 2**31:
        raise ValueError(f"{stored!r} is no 32-bit integer")
    return stored


def _integers(stored: Any) -> Shape:
    return tuple(map(_integer, stored))


def _number(stored: Any, is_factor: bool = False) -> float:
    with np.errstate(over="ignore"):
        is_number = type(stored) in (int, float) and math.isfinite(np.float32(stored))
    if not is_number or (is_factor and np.float32(stored) == 0):
        raise ValueError(f"{stored!r} is no {'scale' if is_factor else 'finite number'}")
    return float(stored)


def _numbers(stored: Any, channels: int, is_factor: bool = False) -> Numbers:
    if not isinstance(stored, list):
        return _number(stored, is_factor)
    if len(stored) != channels:
        raise ValueError(f"there are {len(stored)} numbers for {channels} channels")
    return [_number(number, is_factor) for number in stored]


def _one_of(stored: Any, allowed: tuple[str, ...]) -> Any:
    if stored not in allowed:
        raise ValueError(f"{stored!r} is none of {', '.join(allowed)}")
    return stored


def _with_defaults(stored: Stored, required: tuple[str, ...], defaults: Stored) -> Stored:
    """A misspelled name would otherwise leave its default in force."""
    unknown = [name for name in stored if name not in required and name not in defaults]
    missing = [name for name in required if name not in stored]
    if unknown or missing:
        raise ValueError(f"it has no entry '{missing[0]}'" if missing else f"its entry '{unknown[0]}' is unknown")
    return defaults | stored


def _read_move(stored: Stored) -> Move:
    if "reshape" in stored:
        return Reshape(_integers(stored["reshape"]))
    if "transpose" in stored:
        return Transpose(_integers(stored["transpose"]))
    if "pad" in stored:
        widths = tuple((_integer(before), _integer(after)) for before, after in stored["pad"])
        value = stored["value"]
        return Pad(widths, _integers(value) if isinstance(value, list) else _integer(value))
    parts = [Strided(_integer(x["start"]), _integers(x["counts"]), _integers(x["steps"])) for x in stored["pick"]]
    return Pick(_integer(stored["axis"]), tuple(parts))


def _read_host_step(stored: Stored) -> Move | HostCall:
    if "call" not in stored:
        return _read_move(stored)
    options = {name: value for name, value in stored.items() if name not in ("call", "part")}
    part = tuple((_integer(start), _integer(stop)) for start, stop in stored.get("part", ()))
    return HostCall(stored["call"], options, part)


def _check_steps(steps: tuple[Move | HostCall, ...], shape: Shape) -> None:
    """Each step must suit the result of the one before, and none may make a tensor that is too large to hold."""
    values.check_size(shape or (1,))
    for step in steps:
        shape = step.result_shape(shape)
        values.check_size(shape or (1,))


def _read_sensor(stored: Stored | None, channels: int) -> Sensor | None:
    if stored is None:
        return None
    stored = _with_defaults(stored, ("type", "scale"), {"offset": 0.0})
    scale = _numbers(stored["scale"], channels, is_factor=True)
    return Sensor(_one_of(stored["type"], SENSOR_TYPES), scale, _numbers(stored["offset"], channels))


def read_input(stored: Stored) -> InputEncoding:
    stored = _with_defaults(stored, ("shape", "scale", "ties", "type"), _INPUT_DEFAULTS)
    shape = _integers(stored["shape"])
    axis = _integer(stored["axis"])
    if axis not in range(len(shape)):
        raise ValueError(f"{shape} has no axis {axis}")
    encoding = InputEncoding(
        shape,
        scale=None if stored["scale"] is None else _numbers(stored["scale"], shape[axis], is_factor=True),
        origin=_numbers(stored["origin"], shape[axis]),
        zero_point=_integer(stored["zero_point"]),
        axis=axis,
        ties=_one_of(stored["ties"], ("even", "away")),
        dtype=_one_of(stored["type"], _INPUT_TYPES),
        layout=tuple(map(_read_move, stored["layout"])),
        sensor=_read_sensor(stored["sensor"], shape[axis]),
        counts=_integers(stored["counts"]),
    )
    _check_steps(encoding.layout, shape)
    if len(encoding.counts) not in (0, 1, math.prod(shape)):
        raise ValueError(f"there are {len(encoding.counts)} counts for an input of {shape}")
    if encoding.scale is not None and np.dtype(encoding.dtype).kind not in "iu":
        raise ValueError(f"an input of {encoding.dtype} has a scale")
    for move in encoding.layout:
        if isinstance(move, Pad) and (np.array(move.value).astype(encoding.dtype) != move.value).any():
            raise ValueError(f"the padding {move.value} is no {encoding.dtype}")
    return encoding


def read_output(stored: Stored) -> OutputDecoding:
    stored = _with_defaults(stored, ("shape", "scale"), _OUTPUT_DEFAULTS)
    decoding = OutputDecoding(
        _integers(stored["shape"]),
        scale=None if stored["scale"] is None else _number(stored["scale"]),
        zero_point=_integer(stored["zero_point"]),
        layout=tuple(map(_read_move, stored["layout"])),
        host=tuple(map(_read_host_step, stored["host"])),
        raw_scales={str(layer): _number(scale) for layer, scale in stored["raw_scales"].items()},
        left_out=tuple(map(str, stored["left_out"])),
    )
    _check_steps((*decoding.layout, *decoding.host), decoding.shape)
    return decoding
