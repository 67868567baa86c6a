"""Decides whether input files hold a model's own integers (*encoded*) or its float model's data (*real*).

`--input-range` says which it is. Without that option:

- Fractions are real. So are images, sounds and arrays of a sensor's type, through the sensor: see `sensor_readings.py`.
- For a converted model, int8 is encoded, unless the float model's own data could be stored as int8. The conversion
  recorded that from its calibration, so the values of the data have no part in the decision. The same goes for int16,
  if the model takes that.
- The indices of an embedding are the same in both readings, so only the model's other inputs decide.
- Integers that cannot be encoded are real if the calibration had such integers too, as a table of pixels has.
- Other whole numbers can be either. They are refused, unless both readings give the model the same input.

Where no record exists, the input's scale can still rule the real reading out: see `is_mostly_clipped`.

`python_batches.py` has the same question for batches that are passed in Python.
"""

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NoReturn

import numpy as np

from bittrue.files import InputError, listing, output_folders, place, values
from bittrue.files.samples import InputFiles
from bittrue.files.stored import StoredArray
from bittrue.files.values import Arrays, Batch, Shape
from bittrue.graph.coding import Coding
from bittrue.graph.conversion_record import CalibrationKind
from bittrue.graph.model import Model
from bittrue.importer.conversion_record import is_from_conversion
from bittrue.simulator.analysis import sensor_readings
from bittrue.simulator.analysis.input_shapes import encoded_shapes
from bittrue.simulator.analysis.model_inputs import ModelInputs, quantize_input

Encoder = Callable[[Arrays], Batch]

_FAR_OUT = np.float32(1e9)  # past the range of any input
_NARROW_RANGE = 8  # an input that saturates within +-8 has room for only a few whole numbers
_SAMPLE_NAME = re.compile(r"(generator_)?sample\d*\.npy")


def read_for(model: Model, files: InputFiles, coding: Coding | None, is_decoded: bool = False) -> ModelInputs:
    """Decide how `files` are read. `coding` is None unless the model is a converted one that has its `encode`.

    `is_decoded` says that real data would also change what is made of the outputs.
    """
    as_encoded = ModelInputs(files, model, model.input_shapes)
    if model.conversion is None and files.input_range == "sensor":
        raise InputError("--input-range sensor is for a model that bittrue convert made. Use uint8, chip or real.")
    if model.conversion is not None and sensor_readings.hold_readings(model, files):
        assert coding is not None  # a sensor is part of an encoding
        return _as_real(model, files, coding) or _refuse_shape(model, files, coding)
    if files.input_range not in (None, "real"):
        return as_encoded
    if model.conversion is None:
        if files.input_range is None:
            _require_one_reading_for_tflite(as_encoded)
        return as_encoded
    if files.input_range is None and all(_is_written_sample(array) for array in files.arrays):
        return as_encoded
    if files.input_range is None and takes_indices(model) and not files.has_fractions:
        is_real = are_real_beside_indices(model, [array.dtype for array in files.arrays])
        if is_real and coding is not None:
            return _as_real(model, files, coding) or _refuse_shape(model, files, coding)
        if not is_real:
            return as_encoded
    if coding is None:
        _require_no_need_of_encode(as_encoded)
        return as_encoded

    as_real = _as_real(model, files, coding)
    if not files.is_certainly_real:
        return as_encoded if as_real is None else _read_whole_numbers(as_encoded, as_real, is_decoded)
    if as_real is not None:
        return as_real
    is_in_own_layout = model.input_types and model.input_shapes in files.possible_shapes()
    if is_in_own_layout and _has_only_scales_of_ports(coding) and files.input_range == "real" and not is_decoded:
        return as_encoded  # which quantizes with the input's scale, as for any other TFLite file
    _refuse_shape(model, files, coding)


def _has_only_scales_of_ports(coding: Coding) -> bool:
    """False if `encode` shifts an input or scales its channels apart, which the input's own scale does not tell."""
    inputs = () if coding.encoding is None else coding.encoding.inputs
    return all(encoding.origin == 0 and not isinstance(encoding.scale, list) for encoding in inputs)


def _as_real(model: Model, files: InputFiles, coding: Coding) -> ModelInputs | None:
    """The files as the float model's data. None if they do not have its shape."""
    for real_shapes, chip_shapes in encoded_shapes(files, coding).items():
        if chip_shapes == model.input_shapes:
            return ModelInputs(files, model, real_shapes, coding)
    return None


def _refuse_shape(model: Model, files: InputFiles, coding: Coding) -> NoReturn:
    if coding.shapes is not None:
        files.count(coding.shapes)  # raises, with a hint at the layout
    array = files.arrays[0]
    raise InputError(
        f"{array}: has shape {array.shape}, which encode does not turn into the model's {listing(model.input_shapes)}. "
        "Give a batch of the float model's inputs."
    )


def _is_written_sample(array: StoredArray) -> bool:
    """`convert` and `describe` write their samples encoded, as int64, which is what the vendor's generator reads."""
    path = array.path
    if array.dtype != np.int64 or not _SAMPLE_NAME.fullmatch(path.name):
        return False
    is_beside_conversion = any(is_from_conversion(path.with_name(name)) for name in ("model.py", "network.yaml"))
    return is_beside_conversion and not output_folders.differs_from_record(path, ("convert", "describe"))


def encoded_type(model: Model) -> str:
    """The type that a converted model's `encode` returns."""
    return "int16" if model.input_types and "int16" in model.input_types else "int8"


def takes_indices(model: Model) -> bool:
    """For a converted model, whose only int32 inputs are those of embeddings."""
    return "int32" in (model.input_types or ())


def are_real_beside_indices(model: Model, dtypes: Sequence[np.dtype]) -> bool:
    """Whether inputs of these types are real. Indices alone count as that, so that `encode` checks their range."""
    assert model.conversion is not None and model.input_types is not None
    others = [dtype for dtype, taken in zip(dtypes, model.input_types) if taken != "int32"]
    if all(dtype.kind == "f" for dtype in others):
        return True
    own_type = encoded_type(model)
    if all(dtype == own_type for dtype in others) and type_rules_out_real_data(own_type, model.conversion.calibration):
        return False
    raise InputError(
        "the inputs beside the indices hold integers, which can be encoded already or be the float model's data. Pass "
        "--input-range chip if they are what encode gives, or --input-range real (input_range= in Python)."
    )


def type_rules_out_real_data(dtype: str, calibration: CalibrationKind | None) -> bool:
    """Whether the data of a float model with this calibration cannot be stored in this integer type."""
    return calibration is CalibrationKind.FRACTIONS or (dtype == "int8" and calibration is CalibrationKind.INTEGERS)


def _has_encoded_type(inputs: ModelInputs) -> bool:
    """Whether the files are as `encode` returns them, or as the generator's sample: one input, of int64."""
    dtypes = {array.dtype.name for array in inputs.files.arrays}
    return dtypes == {encoded_type(inputs.model)} or (dtypes == {"int64"} and inputs.count == 1)


def _calibration_kind(inputs: ModelInputs) -> CalibrationKind | None:
    assert inputs.model.conversion is not None
    return inputs.model.conversion.calibration


def _is_encoded_by_record(inputs: ModelInputs) -> bool:
    """Whether the files have the type of encoded data, and the float model's data cannot have that type."""
    dtype = inputs.files.arrays[0].dtype.name
    return _has_encoded_type(inputs) and type_rules_out_real_data(dtype, _calibration_kind(inputs))


def _are_integers_of_float_model(inputs: ModelInputs) -> bool:
    """Whether the float model was calibrated on whole numbers, and these lie within the type that those came from."""
    calibration = _calibration_kind(inputs)
    if calibration is CalibrationKind.INT8:
        return inputs.files.fits_type("int8")
    if calibration is not CalibrationKind.INTEGERS or _is_encoded_by_record(inputs):
        return False
    return sensor_readings.fit_their_sensors(inputs.model, inputs.files)


def _read_whole_numbers(as_encoded: ModelInputs, as_real: ModelInputs, is_decoded: bool) -> ModelInputs:
    """For a converted model, and files that have the shape of its real data, without `--input-range`."""
    files = as_encoded.files
    has_chip_shape = as_encoded.shapes in files.possible_shapes()
    dtype = encoded_type(as_encoded.model)
    fits_type = files.fits_type(dtype)
    sensor_readings.require_no_possible_readings(as_encoded.model, files)
    if not (has_chip_shape and fits_type):
        are_floats = any(array.dtype.kind == "f" for array in files.arrays)
        if are_floats or _are_integers_of_float_model(as_real):
            return as_real
        cause = "its shape is not the model's" if fits_type else f"it goes outside {values.range_of_type(dtype)}"
        raise InputError(
            f"{files.arrays[0]}: holds integers, but is not encoded, since {cause}. If the float model takes these "
            "very numbers, pass --input-range real. If not, save the floats that it takes, or convert it again with "
            "--sensor."
        )

    if _is_encoded_by_record(as_encoded):
        return as_encoded
    if _calibration_kind(as_encoded) is None and _has_encoded_type(as_encoded) and _is_ruled_out_by_scale(as_real):
        return as_encoded
    if not is_decoded and _give_same_input(as_encoded, as_real):
        return as_real
    raise InputError(
        f"{files.arrays[0]}: holds only whole numbers in {values.range_of_type(dtype)}, which can be encoded already "
        "or be the float model's data, and the results would differ. Pass --input-range chip if they are what encode "
        "gives, or --input-range real if the float model takes these very numbers."
    )


def _give_same_input(as_encoded: ModelInputs, as_real: ModelInputs) -> bool:
    files = as_encoded.files
    rows = files.rows(as_encoded.shapes)
    for stored_batch, encoded_batch in zip(files.raw_batches(as_encoded.shapes, rows), as_real.batches(rows)):
        if not all(np.array_equal(stored, encoded) for stored, encoded in zip(stored_batch, encoded_batch)):
            return False
    return True


def _is_ruled_out_by_scale(as_real: ModelInputs) -> bool:
    """For a conversion without a record: whether the files cannot be real data.

    That takes an input range too narrow for counts, and values that mostly lie outside it, as binary images do not.
    """
    assert as_real.coding is not None
    encode = as_real.coding.encoded

    def encode_constant(value: float) -> Batch:
        return encode([np.full((1, *shape), value, np.float32) for shape in as_real.shapes])

    for sign in (-1, 1):
        at_edge = encode_constant(sign * _NARROW_RANGE)
        saturated = encode_constant(sign * float(_FAR_OUT))
        if not all(np.array_equal(edge, limit) for edge, limit in zip(at_edge, saturated)):
            return False
    return is_mostly_clipped(as_real.files.raw_batches(as_real.shapes), encode)


def is_mostly_clipped(batches: Iterable[Batch], encode: Encoder) -> bool:
    """Whether most of the whole numbers that are not 0 would lie outside the input's range, if they were real.

    That range was calibrated to hold the real data but for rare outliers. A number lies outside it if its neighbour
    towards zero is already encoded as one that is infinitely far out. This needs no knowledge of the scales or layout.
    """
    nonzero_count = 0
    clipped_count = 0
    for stored in batches:
        real = [array.astype(np.float32) for array in stored]
        limits = encode([np.sign(array) * _FAR_OUT for array in real])
        opposite_limits = encode([np.sign(array) * -_FAR_OUT for array in real])
        neighbours = encode([array - np.sign(array) for array in real])
        for limit, opposite_limit, neighbour in zip(limits, opposite_limits, neighbours):
            is_nonzero = limit != opposite_limit
            nonzero_count += int(np.count_nonzero(is_nonzero))
            clipped_count += int(np.count_nonzero(is_nonzero & (neighbour == limit)))
    return 2 * clipped_count > nonzero_count


def _hides_its_layout(shape: Shape) -> bool:
    """Whether data with its channels first has the same shape as with its channels last."""
    return len(shape) > 1 and len(set(shape)) == 1 and shape[0] > 1


def _require_no_need_of_encode(inputs: ModelInputs) -> None:
    """For a converted model that lacks its `encode`: an export, or a description in another folder."""
    files = inputs.files
    if files.input_range is None and _is_encoded_by_record(inputs):
        return
    has_input_scale = bool(inputs.model.input_types)
    if files.input_range == "real" and has_input_scale and not any(map(_hides_its_layout, inputs.shapes)):
        return  # the input's scale serves in place of encode
    raise InputError(
        f"{files.arrays[0]}: may be the float model's data, and this converted model comes without its encode. "
        "If the data is encoded already, pass --input-range chip. If not, name the model in the folder that "
        "bittrue convert wrote, with --input-range real."
    )


def quantize_one_input(model: Model, index: int, real: Arrays) -> Batch:
    return (quantize_input(model, index, real[0]),)


def _require_one_reading_for_tflite(inputs: ModelInputs) -> None:
    """Whole numbers of another type than a standard int8 model's own, such as binary images, may be real values."""
    model = inputs.model
    if not (model.input_types and model.has_graph):
        return
    inputs.files.count(inputs.shapes)  # reports a wrong shape first
    for index, (array, dtype) in enumerate(zip(inputs.files.arrays, model.input_types)):
        has_scale = list(model.graph.inputs.values())[index].scale is not None
        if dtype in ("float32", array.dtype.name) or not has_scale:
            continue
        this_input = ModelInputs(inputs.files.only(index), model, (inputs.shapes[index],))
        readings_differ = False
        for (stored,) in this_input.files.raw_batches(this_input.shapes):
            with place(array):
                if not np.array_equal(values.to_type(stored, dtype), quantize_input(model, index, stored)):
                    readings_differ = True
        encode = functools.partial(quantize_one_input, model, index)
        if readings_differ and not is_mostly_clipped(this_input.files.raw_batches(this_input.shapes), encode):
            raise InputError(
                f"{array}: holds whole numbers of type {array.dtype.name}, which can be the model's {dtype} or real "
                "values, and the results would differ. Pass --input-range chip to take them as they are, or "
                "--input-range real to quantize them with the input's scale."
            )
