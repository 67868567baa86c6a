"""Files of inputs, in the shapes, ranges and layouts that users save them in.

An array does not say whether it is one input or a batch. This module lists its *interpretations*, and whoever opens the
model picks the one that the model takes. `InputFiles` then streams the data in that shape, with the channels first.

A row of a table, an image or a sound has a *form* instead (see `forms.py`), and takes the shape that the model expects.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from bittrue.files import values
from bittrue.files.errors import InputError, choose, listing, place
from bittrue.files.forms import BY_DATASET, Recording
from bittrue.files.stored import StoredArray
from bittrue.files.values import Array, Batch, Shape

Shapes = tuple[Shape, ...]  # one for each of a model's inputs, without the batch axis

# How sure the first of several possible shapes is.
#   "named":  the user gave it.
#   "likely": it is the usual interpretation, so the first shape that the model takes is used.
#   "open":   nothing tells one input from a batch, so a model that takes both is refused.
Belief = Literal["named", "likely", "open"]

_HAS_CHANNELS_LAST = {"chw": False, "hwc": True}  # by layout
_VALUES_PER_BATCH = 2**21
_MOST_ROWS = 64


@dataclass(frozen=True)
class Interpretation:
    """One way to take an array: as one input or as a batch of them, each of this shape, with the channels first."""

    shape: Shape
    is_batch: bool


def _shapes_of_one_input(stored: Shape, channels_last: bool) -> list[Shape]:
    if not stored:
        return []
    if channels_last:
        channels_first = (stored[-1], *stored[:-1])
        grey_image = (1, *stored)  # which may lack its channel axis
        return [channels_first, grey_image]
    if len(stored) == 3 and stored[-1] == 1:  # the vendor stores 1D data as (C, L, 1)
        return [stored, stored[:-1]]
    return [stored]


def _interpretations(stored: Shape, channels_last: bool) -> list[Interpretation]:
    """The ways to take an array of this shape, those as one input first."""
    as_one = [Interpretation(shape, is_batch=False) for shape in _shapes_of_one_input(stored, channels_last)]
    as_batch = [Interpretation(shape, is_batch=True) for shape in _shapes_of_one_input(stored[1:], channels_last)]
    return [*as_one, *as_batch]


def _splits_colour_image(stored: Shape, shape: Shape) -> bool:
    """Whether inputs of this shape make H grey images of three columns of a channels-last colour image, (H, W, 3)."""
    is_colour_image = len(stored) == 3 and stored[0] > 1 and stored[2] == 3
    return is_colour_image and shape == (1, *stored[1:])


def shapes_for(stored: Sequence[Shape], channels_last: bool = False, batched_first: bool = False) -> list[Shapes]:
    """The input shapes that arrays of these shapes may stand for. There is an array for each of a model's inputs.

    Either all the arrays are batches or none is. Only the first array's interpretations are all listed: each other
    array goes along with its likeliest one.
    """
    options = [_interpretations(shape, channels_last) for shape in stored]
    return _combined(options, stored[0], channels_last, batched_first)


def _combined(
    options: Sequence[list[Interpretation]], first_stored: Shape, channels_last: bool, batched_first: bool
) -> list[Shapes]:
    first_input, *other_inputs = options
    if batched_first:
        first_input.sort(key=lambda interpretation: not interpretation.is_batch)
    if channels_last:
        first_input.sort(key=lambda interpretation: _splits_colour_image(first_stored, interpretation.shape))
    possible = []
    for first in first_input:
        others = [[other.shape for other in ways if other.is_batch == first.is_batch] for ways in other_inputs]
        if all(others):
            possible.append((first.shape, *(shapes[0] for shapes in others)))
    return possible


def shape_options(shapes: Shapes) -> str:
    """The command-line options that name these shapes."""
    return " ".join(f"--input-shape {','.join(map(str, shape))}" for shape in shapes)


def ambiguous_shape(first: Shapes, second: Shapes) -> InputError:
    """The error for data that a model takes both as one input and as a batch."""
    batched, single = sorted((first, second), key=lambda shapes: math.prod(shapes[0]))
    return InputError(
        f"the data can be one input of shape {listing(single)} or a batch of {listing(batched)}, and the model takes "
        f"both. Add {shape_options(single)} for the first, or {shape_options(batched)} for the second."
    )


def _is_positive_size(text: str) -> bool:
    return text.strip().isdecimal() and len(text) < 12 and int(text) > 0


def parse_shape(text: str) -> Shape:
    """Takes 3,32,32 and 3x32x32, with or without brackets."""
    sizes = text.strip("()[] ").lower().replace("x", ",").removesuffix(",").split(",")
    if not all(_is_positive_size(size) for size in sizes):
        raise InputError(f"--input-shape {text}: is not a list of positive sizes. Write it as 3,32,32.")
    return tuple(int(size) for size in sizes)


def _stored_pieces(arrays: Sequence[StoredArray]) -> Iterator[Array]:
    """All the values of these arrays, in pieces of bounded size."""
    for array in arrays:
        yield from array.bounded_pieces()


def _shape_hint(array: StoredArray, wanted: Shape) -> str:
    """A dataset or a folder is joined from parts, which may have an axis too few or too many."""
    if array.is_batch and array.shape[1:] == wanted[1:]:
        return "If it gives single inputs, give each a batch axis, as in x[None]."
    if array.is_batch and array.shape[2:] == wanted:
        return "Each file of a folder, and each sample of a dataset, is one input. Leave out its batch axis."
    return values.shape_hint(array.shape, wanted)


class InputFiles:
    """An array for each of the model's inputs."""

    def __init__(
        self,
        arrays: Sequence[StoredArray],
        input_range: str | None = None,
        layout: str = "chw",
        expected: Sequence[Shapes] = (),
    ) -> None:
        self.arrays = list(arrays)
        self._expected = expected
        self.input_range = None if input_range is None else input_range.lower()
        self._layout = layout
        self._channels_last = choose("layout", layout, _HAS_CHANNELS_LAST)
        if input_range is not None:
            choose("input range", input_range, {**values.RANGES, "real": None, "sensor": None})
        for array in self.arrays:
            if not array.shape or not math.prod(array.shape):
                raise InputError(f"{array}: has shape {array.shape}, and so holds no input.")

    def in_layout(self, layout: str) -> "InputFiles":
        return InputFiles(self.arrays, self.input_range, layout, self._expected)

    def only(self, index: int) -> "InputFiles":
        """The file of one of the model's inputs."""
        return InputFiles([self.arrays[index]], self.input_range, self._layout)

    def expecting(self, expected: Iterable[Shapes]) -> "InputFiles":
        """Tell data that has a form about shapes that the model may take. It then offers those of them that it fits."""
        return InputFiles(self.arrays, self.input_range, self._layout, [*self._expected, *expected])

    @property
    def are_recordings(self) -> bool:
        """Whether there are image or WAV files, whose integers are a sensor's, and need not be a model's own."""
        return any(isinstance(array.form, Recording) for array in self.arrays)

    @functools.cached_property
    def has_fractions(self) -> bool:
        floats = [array for array in self.arrays if array.dtype.kind == "f"]
        return any((piece != np.floor(piece)).any() for piece in _stored_pieces(floats))

    def fits_type(self, dtype: str) -> bool:
        """Whether all the values are whole numbers that this integer type holds."""
        of_other_types = [array for array in self.arrays if array.dtype != dtype]
        return all(values.fits_type(piece, dtype) for piece in _stored_pieces(of_other_types))

    @property
    def is_certainly_real(self) -> bool:
        """Whether the data can only be a float model's, and not a quantized model's own integers."""
        return self.input_range == "real" or (self.input_range is None and self.has_fractions)

    def for_calibration(self) -> "InputFiles":
        """Calibration also takes floats in the training range -1..1, where no other range could be meant."""
        if self.input_range is not None or any(array.dtype.kind != "f" for array in self.arrays):
            return self
        spans = [(piece.min(), piece.max()) for piece in _stored_pieces(self.arrays)]
        if not all(lowest >= -1 and highest <= 1 for lowest, highest in spans):
            return self
        if all(lowest >= 0 for lowest, _ in spans):
            raise InputError(
                f"{self.arrays[0]}: lies within 0..1, so its range cannot be told. Pass --input-range normalize for "
                "images that are still to go through ai8x.normalize, or --input-range unit if the model was trained "
                "on these very numbers."
            )
        if not self.has_fractions:
            raise InputError(
                f"{self.arrays[0]}: holds only -1, 0 and 1, so its range cannot be told. Pass --input-range unit if "
                "the model was trained on these very numbers, or --input-range chip if they are the chip's integers."
            )
        return InputFiles(self.arrays, "unit", self._layout, self._expected)

    def possible_shapes(self, batched_first: bool = False) -> list[Shapes]:
        if any(array.form for array in self.arrays):
            fitting = [shapes for shapes in dict.fromkeys(self._expected) if self.fit(shapes)]
            if fitting:
                return fitting
        options = [self._interpretations(array) for array in self.arrays]
        return _combined(options, self.arrays[0].shape, self._channels_last, batched_first)

    def fit(self, shapes: Shapes) -> bool:
        """Whether the files hold inputs of these shapes."""
        try:
            self.count(shapes)
        except InputError:
            return False
        return True

    def _interpretations(self, array: StoredArray) -> list[Interpretation]:
        if array.form is not None:
            return [Interpretation(array.form.usual_shapes(array.shape[1:])[0], is_batch=True)]
        interpretations = _interpretations(array.shape, self._channels_last)
        return [one for one in interpretations if one.is_batch or not array.is_batch]

    def colour_image_taken_as_grey(self, shapes: Shapes) -> InputError | None:
        """The error for a colour image, (H, W, 3), if these input shapes make H grey images of three columns of it."""
        for array, shape in zip(self.arrays, shapes):
            if self._channels_last and _splits_colour_image(array.shape, shape):
                return InputError(
                    f"{array}: can be one image with 3 channels, which the model does not take, or {array.shape[0]} "
                    f"grey images of shape {shape}. Add {shape_options((shape,))} if it is those."
                )
        return None

    def _interpretation(self, array: StoredArray, shape: Shape) -> Interpretation:
        if array.form is not None:
            if not array.form.fits(array.shape[1:], shape):
                raise InputError(array.form.misfit(array.shape[1:], shape))
            return Interpretation(shape, is_batch=True)
        for interpretation in self._interpretations(array):
            if interpretation.shape == shape:
                return interpretation
        hint = "Is --layout hwc right?" if self._channels_last else _shape_hint(array, shape)
        raise InputError(f"{array}: has shape {array.shape}, and the model takes inputs of {shape}. {hint}")

    def count(self, shapes: Sequence[Shape]) -> int:
        """How many inputs of these shapes the files hold. Raises if they hold no such inputs."""
        first_path = self.arrays[0].path
        if len(shapes) != len(self.arrays):
            raise InputError(f"{first_path}: the model has {len(shapes)} input(s), and {len(self.arrays)} were given.")
        counts = []
        for array, shape in zip(self.arrays, shapes):
            is_batch = self._interpretation(array, shape).is_batch
            counts.append(array.shape[0] if is_batch else 1)
        if len(set(counts)) > 1:
            raise InputError(f"{first_path}: the inputs have batch sizes {counts}. Give as many of each.")
        return counts[0]

    @staticmethod
    def rows(shapes: Sequence[Shape]) -> int:
        """A batch size that keeps the engines busy and the memory small."""
        values_per_input = sum(math.prod(shape) for shape in shapes)
        return max(1, min(_MOST_ROWS, _VALUES_PER_BATCH // values_per_input))

    def _batches_of(self, array: StoredArray, shape: Shape, rows: int) -> Iterator[Array]:
        is_batch = self._interpretation(array, shape).is_batch
        pieces = array.pieces(rows) if is_batch else [array.whole()[None]]
        for piece in pieces:
            has_channel_axis = piece.ndim == len(shape) + 1
            if array.form is not None:
                piece = array.form.arranged(piece, shape, self._channels_last)
            elif self._channels_last and has_channel_axis:
                piece = np.moveaxis(piece, -1, 1)
            yield np.ascontiguousarray(piece).reshape(len(piece), *shape)

    def raw_batches(self, shapes: Sequence[Shape], rows: int | None = None) -> Iterator[Batch]:
        """Batches of up to `rows` inputs of these shapes, with the values as they are stored."""
        self.count(shapes)  # reports a wrong shape now, and not at the first batch
        rows = rows or self.rows(shapes)
        return zip(*(self._batches_of(array, shape, rows) for array, shape in zip(self.arrays, shapes)))

    def to_chip(self, stored: Array) -> Array:
        """A batch from these files as a MAX7800x's input."""
        converted = values.to_chip(stored, self.input_range)
        if self.input_range is None and stored.dtype == np.uint8:
            raise InputError(
                "is uint8, and can be an image in 0..255 or the chip's integers. Pass --input-range uint8 to subtract "
                "128, or --input-range chip to take it as it is."
            )
        if self.input_range is None and self.are_recordings and stored.dtype.kind != "f":
            raise InputError(
                f"holds a sensor's {stored.dtype.name}, and the chip takes int8. Pass --input-range chip to take the "
                f"numbers as they are. If they are to be scaled first, do that {BY_DATASET}."
            )
        return converted

    def batches(self, shapes: Sequence[Shape], rows: int | None = None) -> Iterator[Batch]:
        """Batches of a MAX7800x's inputs."""
        for stored_batch in self.raw_batches(shapes, rows):
            batch = []
            for array, stored in zip(self.arrays, stored_batch):
                with place(array):
                    batch.append(self.to_chip(stored))
            yield tuple(batch)


def narrowed(of_inputs: Sequence[Shapes], of_sample: Sequence[Shapes]) -> tuple[list[Shapes], Belief]:
    """Of the shapes that the inputs may have, those that the sample beside them may have too."""
    common = list(dict.fromkeys(shapes for shapes in of_inputs if shapes in of_sample))
    distinct_sizes = {math.prod(shapes[0]) for shapes in common}
    if len(distinct_sizes) > 1:  # both files can be one input or a batch
        return common, "open"
    # With the sample's other shapes the model still opens, so that it is the inputs that an error is about.
    return list(dict.fromkeys([*common, *of_sample])), "likely"


def possible_shapes(
    named: Sequence[str], inputs: InputFiles | None, sample: InputFiles | None
) -> tuple[list[Shapes], Belief]:
    """The shapes that a model's inputs may have, the likeliest first. `named` has the texts of --input-shape."""
    if named:
        return shapes_for([parse_shape(text) for text in named]), "named"
    if inputs is None:
        return ([] if sample is None else sample.possible_shapes()), "open"
    of_inputs = inputs.possible_shapes(batched_first=True)
    if sample is None:
        return of_inputs, "open"
    # The sample only gives the shape, and may be in the chip's layout whatever that of the inputs is.
    of_sample = [*sample.possible_shapes(), *sample.in_layout("chw").possible_shapes()]
    return narrowed(of_inputs, of_sample)
