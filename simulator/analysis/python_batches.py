"""Reads the batches that `bittrue.evaluate` is given for a loaded model, which may be *encoded* or *real*.

Unlike a file, such a batch is encoded in any type, unless `input_range` says otherwise. It is refused only if it can be
real data too: because the model was calibrated on whole numbers, or because the input's range does not rule that out.
"""

import functools
from typing import Any

import numpy as np

from bittrue.files import InputError, values
from bittrue.files.values import Array, Arrays
from bittrue.graph.coding import Coding
from bittrue.graph.conversion_record import CalibrationKind
from bittrue.graph.encoding import Encoding
from bittrue.graph.model import Model
from bittrue.simulator.analysis.encoded_or_real import (
    are_real_beside_indices,
    encoded_type,
    is_mostly_clipped,
    quantize_one_input,
    takes_indices,
    type_rules_out_real_data,
)
from bittrue.simulator.analysis.model_inputs import quantize_input


def require_encoded(inputs: Arrays, dtype: str = "int8") -> None:
    """For a batch that a converted model is given as encoded data."""
    if not all(values.fits_type(array, dtype) for array in inputs):
        raise InputError(
            "the input is not encoded, since it holds other values than whole numbers in "
            f"{values.range_of_type(dtype)}. If it is the float model's data, pass input_range='real'."
        )


def has_fractions(array: Array) -> bool:
    return array.dtype.kind == "f" and bool((array != np.floor(array)).any())


def is_plainly_real(encoding: Encoding, inputs: Arrays) -> bool:
    """Whether a converted model's batch has the float model's shapes, and cannot be what `encode` gives.

    That is so if it has fractions or the sensor's type, or if `encode` gives other shapes.
    """
    if tuple(array.shape[1:] for array in inputs) != encoding.shapes:
        return False
    for array, port in zip(inputs, encoding.inputs):
        is_of_sensor = port.sensor is not None and array.dtype.name == port.sensor.dtype != port.dtype
        if is_of_sensor or has_fractions(array):
            return True
    have_no_sensor = all(port.sensor is None or port.sensor.is_identity for port in encoding.inputs)
    return encoding.shapes != encoding.encoded_shapes and have_no_sensor


def require_no_real_data(encoding: Encoding | None, inputs: Any, taker: str = "simulator") -> None:
    """A simulator or a module takes only a converted model's own integers. A dark image would pass for those."""
    arrays = values.as_arrays(inputs)
    is_real = encoding is not None and is_plainly_real(encoding, arrays)
    if is_real or any(array.dtype == np.uint8 for array in arrays):
        raise InputError(
            f"the input is real data or uint8, and a {taker} takes the model's own integers. Give "
            f"{taker}.encoding.encode(x), and pass the outputs to {taker}.encoding.decode."
        )


def _has_other_real_reading(model: Model, coding: Coding, is_decoded: bool, inputs: Arrays) -> bool:
    try:
        encoded = values.as_shaped(coding.encoded(coding.floats(tuple(inputs))), model.input_shapes)
    except InputError:  # the float model's data has another shape
        return False
    return is_decoded or not all(map(np.array_equal, inputs, encoded))


def _may_be_real_for_conversion(model: Model, coding: Coding | None, is_decoded: bool, inputs: Arrays) -> bool:
    assert model.conversion is not None
    calibration = model.conversion.calibration
    dtype = encoded_type(model)
    ports = () if coding is None or coding.encoding is None else coding.encoding.inputs
    if coding is not None and any(port.sensor is not None and port.sensor.dtype == dtype for port in ports):
        is_of_sensor = any(array.dtype == dtype for array in inputs)
        if is_of_sensor and _has_other_real_reading(model, coding, is_decoded, inputs):
            return True
    if all(array.dtype == dtype for array in inputs) and type_rules_out_real_data(dtype, calibration):
        return False
    if any(array.dtype == np.uint8 for array in inputs):  # such as a dark image
        return True
    had_whole_numbers = calibration in (CalibrationKind.INT8, CalibrationKind.INTEGERS)
    if coding is None:
        return had_whole_numbers
    if not _has_other_real_reading(model, coding, is_decoded, inputs):
        return False
    return had_whole_numbers or not is_mostly_clipped([tuple(inputs)], coding.encoded)


def _may_be_real_for_file(model: Model, inputs: Arrays) -> bool:
    """Whole numbers of another type than a standard int8 model's own, such as binary images, may be real values."""
    if not (model.input_types and model.has_graph):
        return False
    for index, (array, dtype) in enumerate(zip(inputs, model.input_types)):
        if dtype in ("float32", array.dtype.name):
            continue
        readings_differ = not np.array_equal(values.to_type(array, dtype), quantize_input(model, index, array))
        if readings_differ and not is_mostly_clipped([(array,)], functools.partial(quantize_one_input, model, index)):
            return True
    return False


def as_encoded(model: Model, coding: Coding | None, is_decoded: bool, inputs: Arrays) -> Arrays:
    """The batch itself, unless it may be real. `is_decoded` says that real data would also have its outputs decoded."""
    if model.conversion is None:
        may_be_real = _may_be_real_for_file(model, inputs)
    elif takes_indices(model):
        has_others = set(model.input_types or ()) != {"int32"}
        may_be_real = are_real_beside_indices(model, [array.dtype for array in inputs]) and has_others
    else:
        require_encoded(inputs, encoded_type(model))
        may_be_real = _may_be_real_for_conversion(model, coding, is_decoded, inputs)
    if may_be_real:
        raise InputError(
            "the input holds only whole numbers, which can be encoded already or be real data, and the results would "
            "differ. Pass input_range='chip' to take them as they are, or input_range='real' if the float model takes "
            "these very numbers."
        )
    return inputs


def quantized(model: Model, inputs: Arrays) -> Arrays:
    """Real values for a standard int8 model that is no conversion."""
    return [quantize_input(model, index, array) for index, array in enumerate(inputs)]
