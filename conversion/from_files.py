"""A conversion from files to a folder, as `bittrue convert` runs it."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from bittrue.conversion import converter
from bittrue.conversion.calibration_files import CalibrationFiles
from bittrue.conversion.family import WeightRequest
from bittrue.conversion.folder import FOLDER
from bittrue.conversion.result import Conversion, WrittenFolder
from bittrue.conversion.torch_model_file import float_model
from bittrue.files import InputError, PathLike, values
from bittrue.files.outputs import Overwrite
from bittrue.files.values import Array
from bittrue.graph.encoding import InputEncoding
from bittrue.graph.target import Target
from bittrue.importer.source import names_tflite, split_source
from bittrue.simulator.loading.provided_modules import provided
from bittrue.targets.finding import find_target
from bittrue.targets.max7800x.devices import MAX78002, Device


def convert_files(
    model: str,
    output: Path,
    *,
    checkpoint: Path | None,
    factory_args: Mapping[str, Any],
    calibration: Sequence[Path],
    input_shapes: Sequence[str],
    device: str,
    weights: WeightRequest,
    portable: bool,
    activation_bits: int,
    sensor: Sequence[str],
    overwrite: Overwrite,
) -> tuple[Conversion, WrittenFolder]:
    """Convert `FLOAT.onnx`, `FLOAT.tflite`, or `PLAIN.py[:factory]` with its checkpoint, and write the folder `output`.

    `calibration` has one path for each input of the model, and `input_shapes` the texts of --input-shape. A folder that
    may not be replaced is refused first, since converting takes long.
    """
    target = find_target(device)
    given = CalibrationFiles(calibration, input_shapes) if calibration else None
    input_count = 0 if given is None else len(given.files.arrays)
    family = converter.family_of(target, portable, activation_bits)
    FOLDER.require_free(output, family.file_names(input_count, weights), overwrite)

    with _opened(model, checkpoint, factory_args, target) as opened:
        if calibration and isinstance(opened, nn.Module):
            _require_one_file_for_each_input(opened, input_count, calibration[0])
        result = converter.convert(opened, given, target, weights, portable, activation_bits, sensor)

    example = () if given is None else given.first_batch(result.encoding.shapes)
    if sensor:
        example = tuple(map(_as_float_data, result.inputs, example))
    return result, result.write(output, example, overwrite)


def _as_float_data(encoding: InputEncoding, batch: Array) -> Array:
    """The calibration of a stated sensor may hold its readings in any type, as a table does."""
    if encoding.sensor is None or not values.fits_type(batch, encoding.sensor.dtype):
        return batch
    return encoding.real(batch)


@contextmanager
def _opened(
    model: str,
    checkpoint: Path | None,
    factory_args: Mapping[str, Any],
    target: Target,
) -> Iterator[nn.Module | PathLike]:
    """The torch model with its weights, or the path of the ONNX or TFLite file."""
    path, _ = split_source(model)
    suffix = path.suffix.lower()
    if suffix == ".onnx" or names_tflite(model):
        if checkpoint or factory_args:
            raise InputError(f"{path}: holds its own weights and has no factory. Give it without -c and --arg.")
        yield model if names_tflite(model) else path
        return
    if checkpoint is None and suffix == ".py":
        raise InputError(f"{path}: no checkpoint is given, and its weights would be random. Add -c FILE.")
    # The model may have chip layers among its plain ones, and those can be built only for some chip.
    chip = target if isinstance(target, Device) else MAX78002
    with float_model(model, checkpoint or path, factory_args, provided(), chip) as module:
        yield module


def _require_one_file_for_each_input(model: nn.Module, count: int, path: Path) -> None:
    """Refuse a surplus file too, which `converter.convert` would take for labels."""
    try:
        inspect.signature(model.forward).bind(*range(count))
    except TypeError as error:
        raise InputError(
            f"{path}: the calibration has {count} input(s), which forward does not take ({error}). "
            "Give --calibration once for each input."
        ) from error
