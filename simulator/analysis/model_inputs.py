"""What the numbers in input files mean to a model. Every command reads its data through this module.

Data is either *encoded*, that is, the model's own integers in its own layout, or *real*. A converted model's real data
is its float model's, and goes through `encode`. Any other standard int8 model's is quantized with its input's scale.

`--input-range` says which it is. Without that option, fractions are real, and int8 in the model's layout is encoded.
Whole numbers that can be either are refused, unless both readings give the model the same input. That goes for int8
too, if it lies in the range that the model was calibrated for, as small sensor counts do.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import numpy as np

from bittrue.files import InputError, listing, place, samples, values
from bittrue.files.samples import Belief, InputFiles
from bittrue.files.values import Array, Arrays, Batch, Shape
from bittrue.graph.coding import Coding
from bittrue.graph.model import Model

Shapes = tuple[Shape, ...]  # one for each of a model's inputs
Encoder = Callable[[Arrays], Batch]

_LARGEST_UNBATCHED = 2**23  # values; a larger file is a batch, and is not tried on `encode` as one input
_FAR_OUT = np.float32(1e9)  # past the range of any input


@dataclass(frozen=True)
class Origin:
    """What is known of the conversion that a model came from."""

    coding: Coding | None  # None if the model was separated from its `encode`
    samples: Sequence[Path] = ()  # the files that `convert` wrote beside the model


@dataclass(frozen=True)
class ModelInputs:
    """Files, and the one way in which they are read."""

    files: InputFiles
    model: Model
    shapes: Shapes  # of one input in the files
    coding: Coding | None = None  # that the data goes through

    @property
    def count(self) -> int:
        return self.files.count(self.shapes)

    def batches(self, rows: int | None = None) -> Iterator[Batch]:
        """The data as the model takes it."""
        for pieces in self.files.raw_batches(self.shapes, rows):
            if self.coding is None:
                yield tuple(self._converted(index, piece) for index, piece in enumerate(pieces))
                continue
            with place(self.files.arrays[0]):
                encoded = self.coding.encoded(self.coding.floats(pieces))
                batch = values.as_batch(encoded, self.model.input_shapes, self.model.input_types)
            yield tuple(map(np.ascontiguousarray, batch))

    def _converted(self, index: int, piece: Array) -> Array:
        input_range = self.files.input_range
        dtype = self.model.input_types[index] if self.model.input_types else None
        with place(self.files.arrays[index]):
            if input_range == "real":
                return _quantized(self.model, index, piece)
            if dtype is None:
                return self.files.to_chip(piece)
            if input_range in (None, "chip"):
                return values.to_type(piece, dtype)
            if dtype != "int8":
                raise InputError(f"the model takes {dtype}. Give that, or real values with --input-range real.")
            return values.to_chip(piece, input_range)


def _quantized(model: Model, index: int, real: Array) -> Array:
    if not model.input_types:
        raise InputError(
            "--input-range real is for a TFLite model or a converted one, whose input has a scale. "
            "Use unit or normalize."
        )
    dtype = model.input_types[index]
    if dtype == "float32":
        return values.to_type(real, dtype)
    port = list(model.graph.inputs.values())[index]  # a file without a graph has no scales, and is refused here
    assert port.scale is not None
    return values.quantize(real, port.scale, port.zero_point, dtype)


def _encoded_shapes(files: InputFiles, coding: Coding, required: bool = True) -> dict[Shapes, Shapes]:
    """For each way to read the files as the float model's inputs, the shapes that `encode` makes of them.

    If `required`, real data that `encode` takes in no shape is an error.
    """
    found = {}
    errors = []
    for shapes in files.possible_shapes(batched_first=True):
        if coding.shapes not in (None, shapes):
            continue
        if shapes[0] == files.arrays[0].shape and math.prod(shapes[0]) > _LARGEST_UNBATCHED and not coding.shapes:
            continue
        try:
            found[shapes] = values.shapes_of(coding.encoded([np.zeros((1, *shape), np.float32) for shape in shapes]))
        except InputError as error:
            errors.append(error)
    if required and errors and not found and _is_real_for_sure(files):
        with place(files.arrays[0]):
            raise errors[0]
    return found


def _is_real_for_sure(files: InputFiles) -> bool:
    return files.input_range == "real" or (files.input_range is None and files.has_fractions)


def _shapes_for_chip(files: InputFiles, coding: Coding) -> list[Shapes]:
    """The input shapes that a chip conversion may have, if it is to take these files."""
    encoded = list(_encoded_shapes(files, coding).values())
    if _is_real_for_sure(files):
        return encoded
    return list(dict.fromkeys([*encoded, *files.possible_shapes(batched_first=True)]))


def possible_shapes(
    named: Sequence[str], inputs: InputFiles | None, sample: InputFiles | None, origin: Origin | None = None
) -> tuple[list[Shapes], Belief]:
    """The input shapes to open a model with, the likeliest first. Beside `inputs`, a sample only narrows the choice."""
    stored, belief = samples.possible_shapes(named, inputs, sample)
    files = inputs or sample
    coding = origin.coding if origin else None
    # A TFLite file has its shapes; those of a chip conversion follow from what `encode` makes of the data.
    if files is None or coding is None or coding.shapes is not None or files.input_range not in (None, "real"):
        return stored, belief
    if named:  # which may be the chip's input or the float model's
        encoded = _encoded_shapes(files, coding)
        return [encoded[stored[0]], *stored] if stored[0] in encoded else stored, belief
    possible = _shapes_for_chip(files, coding)
    if inputs is None or sample is None:
        return possible, belief
    in_chip_layout = sample.in_layout("chw").possible_shapes()
    offered = [*_encoded_shapes(sample, coding, required=False).values(), *in_chip_layout]
    return samples.narrowed(possible, offered)


def read_for(model: Model, files: InputFiles, origin: Origin | None = None, is_decoded: bool = False) -> ModelInputs:
    """Decide how `files` are read. `is_decoded` says that real data would also change what is made of the outputs."""
    as_encoded = ModelInputs(files, model, model.input_shapes)
    if files.input_range not in (None, "real"):
        return as_encoded
    if origin is None:
        if files.input_range is None:
            _require_stored_integers(as_encoded)
        return as_encoded
    if files.input_range is None and _is_written_sample(files, origin):
        return as_encoded
    if origin.coding is None:
        _require_encoded_without_coding(as_encoded)
        return as_encoded

    as_real = _as_real(model, files, origin.coding)
    if _is_real_for_sure(files):
        is_in_own_layout = model.input_types and model.input_shapes in files.possible_shapes()
        if as_real is None and is_in_own_layout and files.input_range == "real" and not is_decoded:
            return as_encoded  # and quantized with the input's scale, as for any other TFLite file
        if as_real is None:
            _refuse_shape(model, files, origin.coding)
        return as_real
    return _read_whole_numbers(as_encoded, as_real, is_decoded)


def _as_real(model: Model, files: InputFiles, coding: Coding) -> ModelInputs | None:
    for shapes, encoded in _encoded_shapes(files, coding).items():
        if encoded == model.input_shapes:
            return ModelInputs(files, model, shapes, coding)
    return None


def _refuse_shape(model: Model, files: InputFiles, coding: Coding) -> NoReturn:
    array = files.arrays[0]
    if coding.shapes is not None:
        files.count(coding.shapes)  # raises, with a hint at the layout
    raise InputError(
        f"{array}: has shape {array.shape}, which encode does not turn into the model's {listing(model.input_shapes)}. "
        "Give a batch of the float model's inputs."
    )


def _read_whole_numbers(as_encoded: ModelInputs, as_real: ModelInputs | None, is_decoded: bool) -> ModelInputs:
    """For a converted model, without `--input-range`."""
    files = as_encoded.files
    if as_real is None:
        return as_encoded
    are_floats = any(array.dtype.kind == "f" for array in files.arrays)
    has_own_shape = as_encoded.shapes in files.possible_shapes()
    if not (has_own_shape and files.fits_int8):
        if are_floats:
            return as_real
        cause = "its shape is not the model's" if files.fits_int8 else "it goes outside -128..127"
        raise InputError(
            f"{files.arrays[0]}: holds integers, but is not encoded, since {cause}. If the float model takes these "
            "very numbers, pass --input-range real. If not, save the floats that it takes."
        )

    coding = as_real.coding
    assert coding is not None
    if _has_encoded_type(as_encoded) and _is_mostly_clipped(as_real, coding.encoded):
        return as_encoded
    if not is_decoded and _are_equal(as_encoded.shapes, as_real):
        return as_real
    raise InputError(
        f"{files.arrays[0]}: holds only whole numbers in -128..127, which can be encoded already or be the float "
        "model's data, and the results would differ. Pass --input-range chip if they are what encode gives, or "
        "--input-range real if the float model takes these very numbers."
    )


def _is_written_sample(files: InputFiles, origin: Origin) -> bool:
    """`convert` writes its samples encoded, as int64, which is what the vendor's generator reads."""
    written = {path.resolve() for path in origin.samples}
    return all(array.dtype == np.int64 and array.path.resolve() in written for array in files.arrays)


def _has_encoded_type(inputs: ModelInputs) -> bool:
    """Whether the files are as `encode` returns them, or as the generator's sample: one input, of int64."""
    dtypes = {array.dtype.name for array in inputs.files.arrays}
    return dtypes == {"int8"} or (dtypes == {"int64"} and inputs.count == 1)


def _are_equal(own_shapes: Shapes, as_real: ModelInputs) -> bool:
    rows = as_real.files.rows(own_shapes)
    pairs = zip(as_real.files.raw_batches(own_shapes, rows), as_real.batches(rows))
    return all(np.array_equal(x, y) for stored, encoded in pairs for x, y in zip(stored, encoded))


def _is_mostly_clipped(inputs: ModelInputs, encode: Encoder) -> bool:
    """Whether whole numbers are ruled out as real data: most of those that are not 0 lie outside the input's range.

    That range was calibrated to hold the real data but for rare outliers. A number lies outside it if its neighbour
    towards zero is already encoded as one that is infinitely far out. This needs no knowledge of the scales or layout.
    """
    nonzero_count = 0
    clipped_count = 0
    for pieces in inputs.files.raw_batches(inputs.shapes):
        real = [piece.astype(np.float32) for piece in pieces]
        far_out = encode([np.sign(x) * _FAR_OUT for x in real])
        opposite = encode([np.sign(x) * -_FAR_OUT for x in real])
        neighbours = encode([x - np.sign(x) for x in real])
        for limit, other_limit, neighbour in zip(far_out, opposite, neighbours):
            is_nonzero = limit != other_limit
            nonzero_count += int(np.count_nonzero(is_nonzero))
            clipped_count += int(np.count_nonzero(is_nonzero & (neighbour == limit)))
    return 2 * clipped_count > nonzero_count


def _require_encoded_without_coding(inputs: ModelInputs) -> None:
    """For a converted model that lacks its `encode`: an export, or a description in another folder."""
    files = inputs.files
    if files.input_range is None and _has_encoded_type(inputs):
        return
    if files.input_range == "real" and inputs.model.input_types and not any(map(_hides_its_layout, inputs.shapes)):
        return  # the input's scale serves in place of encode
    raise InputError(
        f"{files.arrays[0]}: may be the float model's data, and this converted model comes without its encode. "
        "If the data is encoded already, pass --input-range chip. If not, name the model in the folder that "
        "bittrue convert wrote, with --input-range real."
    )


def _hides_its_layout(shape: Shape) -> bool:
    """Whether data with its channels first has the same shape as with its channels last."""
    return len(shape) > 1 and len(set(shape)) == 1 and shape[0] > 1


def _require_stored_integers(inputs: ModelInputs) -> None:
    """Whole numbers of another type than a standard int8 model's own, such as binary images, may be real values."""
    model = inputs.model
    if not (model.input_types and model.has_graph):
        return
    inputs.files.count(inputs.shapes)
    for index, (array, dtype) in enumerate(zip(inputs.files.arrays, model.input_types)):
        if dtype in ("float32", array.dtype.name):
            continue
        alone = ModelInputs(inputs.files.only(index), model, (inputs.shapes[index],))

        def encode(real: Arrays, index: int = index) -> Batch:
            return (_quantized(model, index, real[0]),)

        differs = False
        for (piece,) in alone.files.raw_batches(alone.shapes):
            with place(array):
                differs |= not np.array_equal(values.to_type(piece, dtype), encode([piece])[0])
        if differs and not _is_mostly_clipped(alone, encode):
            raise InputError(
                f"{array}: holds whole numbers of type {array.dtype.name}, which can be the model's {dtype} or real "
                "values, and the results would differ. Pass --input-range chip to take them as they are, or "
                "--input-range real to quantize them with the input's scale."
            )
