"""Decides whether input files hold the integers of a converted model's sensor, such as pixels: its *readings*.

The model's encoding says how readings become its float model's data. Files hold readings if `--input-range` says so,
or if their type does: they are images or sounds, or arrays of the sensor's type. Other whole numbers are refused
where they could be readings too.
"""

from collections.abc import Sequence

from bittrue.files import InputError
from bittrue.files.forms import Recording, usual_formula
from bittrue.files.samples import InputFiles
from bittrue.files.stored import StoredArray
from bittrue.graph.encoding import InputEncoding
from bittrue.graph.model import Model


def _convert_again(array: StoredArray) -> str:
    return f"convert the model again with --sensor, such as --sensor {usual_formula(array.dtype.name)}"


def _encodings(model: Model, files: InputFiles) -> Sequence[InputEncoding | None]:
    """One for each of the files."""
    if model.encoding is None or len(model.encoding.inputs) != len(files.arrays):
        return [None] * len(files.arrays)
    return model.encoding.inputs


def _require_no_other_conversion(files: InputFiles, has_camera: bool) -> None:
    """These two ranges stand for the vendor's own ways to make a chip's integers, and `convert` has chosen another."""
    if files.input_range == "normalize":
        raise InputError(
            "--input-range normalize is not how this converted model's input is encoded. Pass --input-range real if "
            "the data is what its float model takes."
        )
    if files.input_range == "uint8" and not has_camera:
        raise InputError(
            "--input-range uint8 would subtract 128, and nothing says that this converted model's input is encoded so. "
            f"Pass --input-range real if its float model takes these very numbers. If not, "
            f"{_convert_again(files.arrays[0])}."
        )


def _is_of_sensor(array: StoredArray, encoding: InputEncoding | None, input_range: str | None) -> bool:
    sensor = None if encoding is None else encoding.sensor
    if encoding is not None and sensor is not None and array.dtype.name == sensor.dtype:
        may_be_encoded = sensor.dtype == encoding.dtype and input_range is None
        return isinstance(array.form, Recording) or not may_be_encoded
    if isinstance(array.form, Recording) and input_range is None:
        known = "names no sensor" if sensor is None else f"is for a sensor that gives {sensor.dtype}"
        raise InputError(
            f"{array}: holds a sensor's {array.dtype.name}, and the model's encoding {known}. Pass --input-range real "
            f"if its float model takes these very numbers. If it takes them scaled, {_convert_again(array)}."
        )
    return False


def hold_readings(model: Model, files: InputFiles) -> bool:
    """Whether the files of a converted model hold readings: for each input that has a sensor, or at least for one."""
    encodings = _encodings(model, files)
    sensors = [encoding.sensor for encoding in encodings if encoding is not None and encoding.sensor is not None]
    _require_no_other_conversion(files, has_camera=any(sensor.dtype == "uint8" for sensor in sensors))
    if files.input_range == "sensor" and not sensors:
        raise InputError(
            "--input-range sensor: the model's encoding names no sensor. Pass --input-range real, or "
            f"{_convert_again(files.arrays[0])}."
        )
    if files.input_range not in (None, "real"):
        return files.input_range in ("sensor", "uint8")
    found = [_is_of_sensor(array, encoding, files.input_range) for array, encoding in zip(files.arrays, encodings)]
    return any(found)


def fit_their_sensors(model: Model, files: InputFiles) -> bool:
    """False if a file has numbers that its input's sensor cannot give, and the float model takes that sensor's own."""
    for index, encoding in enumerate(_encodings(model, files)):
        sensor = None if encoding is None else encoding.sensor
        if sensor is not None and sensor.is_identity and not files.only(index).fits_type(sensor.dtype):
            return False
    return True


def require_no_possible_readings(model: Model, files: InputFiles) -> None:
    """For whole numbers that come without `--input-range`, in a type that does not tell what they are."""
    for index, (array, encoding) in enumerate(zip(files.arrays, _encodings(model, files))):
        if encoding is None or encoding.sensor is None or encoding.sensor.is_identity:
            continue
        sensor = encoding.sensor
        has_only_the_models_type = array.dtype.name == encoding.dtype != sensor.dtype
        if not has_only_the_models_type and files.only(index).fits_type(sensor.dtype):
            may_be_encoded = files.only(index).fits_type(encoding.dtype)
            if_encoded = " If they are what encode gives, pass --input-range chip." if may_be_encoded else ""
            raise InputError(
                f"{array}: holds whole numbers of type {array.dtype.name}, which can be the sensor's {sensor.dtype}, "
                "or something else, and the results would differ. Pass --input-range sensor if they are the sensor's, "
                f"or --input-range real if the float model takes these very numbers.{if_encoded}"
            )
