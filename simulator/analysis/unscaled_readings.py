"""Refuses a sensor's integers, such as pixels, for a model that does not say how they become its input.

A TFLite or ONNX file that `convert` did not write states its input's type and scale, but not whether
its float model took a pixel as 0..255, 0..1 or -1..1. The values cannot tell either: a dark image fits into int8.
`sensor_readings.py` is about converted models, which can say it.
"""

import functools
import itertools

import numpy as np

from bittrue.files import InputError
from bittrue.files.forms import BY_DATASET, Recording
from bittrue.files.samples import InputFiles
from bittrue.files.stored import StoredArray
from bittrue.graph.conversion_record import CalibrationKind
from bittrue.graph.model import Model
from bittrue.simulator.analysis.encoded_or_real import is_mostly_clipped, quantize_one_input
from bittrue.simulator.analysis.model_inputs import ModelInputs


def _is_doubtful(array: StoredArray, input_type: str) -> bool:
    if array.dtype.name == input_type or array.dtype.kind == "f":
        return False
    return isinstance(array.form, Recording) or (array.dtype == np.uint8 and input_type == "int8")


def _remedy(array: StoredArray, input_type: str) -> str:
    if input_type == "float32":
        return "Pass --input-range real if it takes these very numbers."
    subtracting = "--input-range uint8 to subtract 128, " if array.dtype == np.uint8 and input_type == "int8" else ""
    return (
        f"Pass {subtracting}--input-range chip to take them as they are, or --input-range real to quantize these very "
        "numbers with the input's scale."
    )


def require_stated_range(model: Model, files: InputFiles) -> None:
    if model.conversion is not None or files.input_range is not None or not model.input_types:
        return
    files.count(model.input_shapes)  # reports a wrong shape first
    for array, input_type in zip(files.arrays, model.input_types):
        if _is_doubtful(array, input_type):
            raise InputError(
                f"{array}: holds {array.dtype.name}, and the model takes {input_type}. {_remedy(array, input_type)} "
                f"If they are to be scaled first, as by x / 255, do that {BY_DATASET}."
            )


def _mostly_saturate(inputs: ModelInputs) -> bool:
    """Whether most values of the first batch lie outside the range of a model that has one input and no sensor."""
    model = inputs.model
    first_batch = itertools.islice(inputs.files.raw_batches(inputs.shapes), 1)
    if inputs.coding is None:
        has_range = model.input_types not in (None, ("float32",))
        return has_range and is_mostly_clipped(first_batch, functools.partial(quantize_one_input, model, 0))
    has_sensor = model.encoding is not None and model.encoding.inputs[0].sensor is not None
    takes_fractions = model.conversion is not None and model.conversion.calibration is CalibrationKind.FRACTIONS
    return takes_fractions and not has_sensor and is_mostly_clipped(first_batch, inputs.coding.encoded)


def require_within_range(inputs: ModelInputs) -> None:
    """`--input-range real` is an easy mistake for images or sounds that the float model took as x / 255 or the like."""
    files = inputs.files
    array, *others = files.arrays
    if others or files.input_range != "real" or not files.are_recordings or array.dtype.kind == "f":
        return
    if _mostly_saturate(inputs):
        converting = "" if inputs.coding is None else ", or convert the model again with --sensor"
        raise InputError(
            f"{array}: as real values, most of its integers lie outside the range of the model's input. Scale them as "
            f"the float model took them {BY_DATASET}{converting}."
        )
