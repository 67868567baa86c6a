"""Files of inputs, in the shapes, ranges and layouts that users save them in."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from bittrue.files import values
from bittrue.files.arrays import StoredArray, pick
from bittrue.files.errors import InputError, choose, listing, place
from bittrue.files.paths import PathLike
from bittrue.files.values import Array, Batch, Shape

LAYOUTS = {"chw": False, "hwc": True}  # whether the channels come last


# How far the first of several possible shapes is to be believed: the user named it, it is the usual reading, or neither
Belief = Literal["named", "likely", "open"]


@dataclass(frozen=True)
class Reading:
    """One way to take an array: as one input or a batch of them, each of this shape."""

    shape: Shape
    batched: bool


def readings(shape: Shape, channels_last: bool = False) -> list[Reading]:
    """The ways to take an array of this shape, the likeliest for a file first."""
    found = []
    for batched in (False, True):
        one = shape[1:] if batched else shape
        if channels_last:
            options = [(one[-1], *one[:-1]), (1, *one)] if one else []  # a grey image may lack its channel axis
        else:
            options = [one, *([one[:-1]] if len(one) == 3 and one[-1] == 1 else [])]  # 1D data as (C, L, 1)
        found += [Reading(option, batched) for option in options if option]
    return found


def joint_readings(shapes: Sequence[Shape], channels_last: bool = False) -> list[tuple[Reading, ...]]:
    """The same for several inputs, all of which are batches or none."""
    each = [readings(shape, channels_last) for shape in shapes]
    return [
        (first, *(next(other for other in rest if other.batched == first.batched) for rest in each[1:]))
        for first in each[0]
        if all(any(other.batched == first.batched for other in rest) for rest in each[1:])
    ]


def shapes_of(options: Sequence[tuple[Reading, ...]], batched_first: bool = False) -> list[tuple[Shape, ...]]:
    ordered = sorted(options, key=lambda option: batched_first and not option[0].batched)
    return [tuple(reading.shape for reading in option) for option in ordered]


def ambiguous_shape(first: tuple[Shape, ...], second: tuple[Shape, ...]) -> InputError:
    """The error for data that a model takes both as one input and as a batch."""
    batched, single = sorted((first, second), key=lambda shapes: math.prod(shapes[0]))
    return InputError(
        f"the data can be one input of shape {listing(single)} or a batch of {listing(batched)}, and the model takes "
        f"both. Add {_shape_options(single)} for the first, or {_shape_options(batched)} for the second."
    )


def _shape_options(shapes: tuple[Shape, ...]) -> str:
    return " ".join(f"--input-shape {','.join(map(str, shape))}" for shape in shapes)


def parse_shape(text: str) -> Shape:
    sizes = text.strip("()[] ").lower().replace("x", ",").removesuffix(",").split(",")
    if not all(size.strip().isdecimal() and len(size) < 12 and int(size) for size in sizes):
        raise InputError(f"--input-shape {text}: is not a list of positive sizes. Write it as 3,32,32.")
    return tuple(map(int, sizes))


class InputFiles:
    """A file for each of the model's inputs, or one `.npz` that holds them all."""

    def __init__(
        self, paths: Sequence[PathLike | StoredArray], input_range: str | None = None, layout: str = "chw"
    ) -> None:
        names = ("input", "x", "sample", "data", "images")
        self.arrays = [array for x in paths for array in ([x] if isinstance(x, StoredArray) else pick(x, *names))]
        self.input_range = None if input_range is None else input_range.lower()
        self._layout = layout
        self._channels_last = choose("layout", layout, LAYOUTS)
        choose("input range", "chip" if input_range is None else input_range, {**values.RANGES, "real": None})
        for array in self.arrays:
            if not array.shape or not math.prod(array.shape):
                raise InputError(f"{array}: has shape {array.shape}, and so holds no input.")

    def in_layout(self, layout: str) -> "InputFiles":
        return InputFiles(self.arrays, self.input_range, layout)

    def in_range(self, input_range: str) -> "InputFiles":
        return InputFiles(self.arrays, input_range, self._layout)

    def only(self, index: int) -> "InputFiles":
        """The file of one of the model's inputs."""
        return InputFiles([self.arrays[index]], self.input_range, self._layout)

    def _stored_pieces(self, array: StoredArray) -> Iterator[Array]:
        return array.pieces(max(1, 2**21 // math.prod(array.shape[1:])))

    @functools.cached_property
    def has_fractions(self) -> bool:
        floats = [array for array in self.arrays if array.dtype.kind == "f"]
        return any((piece != np.floor(piece)).any() for array in floats for piece in self._stored_pieces(array))

    @functools.cached_property
    def fits_int8(self) -> bool:
        others = [array for array in self.arrays if array.dtype != np.int8]
        return all(values.as_bytes(piece) is not None for array in others for piece in self._stored_pieces(array))

    def for_calibration(self) -> "InputFiles":
        """Calibration also takes floats in the training range -1..1, where no other range could be meant."""
        if self.input_range is not None or any(array.dtype.kind != "f" for array in self.arrays):
            return self
        spans = [(piece.min(), piece.max()) for array in self.arrays for piece in self._stored_pieces(array)]
        if not all(low >= -1 and high <= 1 for low, high in spans):
            return self
        if all(low >= 0 for low, _ in spans):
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
        return self.in_range("unit")

    def possible_shapes(self, batched_first: bool = False) -> list[tuple[Shape, ...]]:
        return shapes_of(joint_readings([array.shape for array in self.arrays], self._channels_last), batched_first)

    def require_channel_axis(self, shapes: Sequence[Shape]) -> None:
        """A colour image, (H, W, 3), must not pass for H grey images of three columns because the model takes those."""
        for array, shape in zip(self.arrays, shapes):
            is_colour_image = self._channels_last and len(array.shape) == 3 and array.shape[2] == 3
            if is_colour_image and array.shape[0] > 1 and shape == (1, *array.shape[1:]):
                raise InputError(
                    f"{array}: can be one image with 3 channels, which the model does not take, or {array.shape[0]} "
                    f"grey images of shape {shape}. Add {_shape_options((shape,))} if it is those."
                )

    def _readings(self, shapes: Sequence[Shape]) -> list[Reading]:
        if len(shapes) != len(self.arrays):
            raise InputError(
                f"{self.arrays[0].path}: the model has {len(shapes)} input(s), and {len(self.arrays)} were given."
            )
        found = []
        for array, shape in zip(self.arrays, shapes):
            fitting = [reading for reading in readings(array.shape, self._channels_last) if reading.shape == shape]
            if not fitting:
                hint = "Is --layout hwc right?" if self._channels_last else values.shape_hint(array.shape, shape)
                raise InputError(f"{array}: has shape {array.shape}, and the model takes inputs of {shape}. {hint}")
            found.append(fitting[0])
        return found

    def count(self, shapes: Sequence[Shape]) -> int:
        counts = [
            array.shape[0] if reading.batched else 1 for array, reading in zip(self.arrays, self._readings(shapes))
        ]
        if len(set(counts)) > 1:
            raise InputError(f"{self.arrays[0].path}: the inputs have batch sizes {counts}. Give as many of each.")
        return counts[0]

    def _pieces(self, array: StoredArray, reading: Reading, rows: int) -> Iterator[Array]:
        for piece in array.pieces(rows) if reading.batched else [array.whole()[None]]:
            if self._channels_last and piece.ndim == len(reading.shape) + 1:
                piece = np.moveaxis(piece, -1, 1)
            yield np.ascontiguousarray(piece).reshape(len(piece), *reading.shape)

    @staticmethod
    def rows(shapes: Sequence[Shape]) -> int:
        """A batch size that keeps the engines busy and the memory small."""
        return max(1, min(64, 2**21 // sum(map(math.prod, shapes))))

    def raw_batches(self, shapes: Sequence[Shape], rows: int | None = None) -> Iterator[tuple[Array, ...]]:
        """Batches with the values as they are stored."""
        self.count(shapes)
        rows = rows or self.rows(shapes)
        return zip(*(self._pieces(array, reading, rows) for array, reading in zip(self.arrays, self._readings(shapes))))

    def to_chip(self, piece: Array) -> Array:
        """A piece of these files as a MAX7800x's input."""
        converted = values.to_chip(piece, self.input_range)
        if self.input_range is None and piece.dtype == np.uint8:
            raise InputError(
                "is uint8, and can be an image in 0..255 or the chip's integers. Pass --input-range uint8 to subtract "
                "128, or --input-range chip to take it as it is."
            )
        return converted

    def batches(self, shapes: Sequence[Shape], rows: int | None = None) -> Iterator[Batch]:
        """Batches of a MAX7800x's inputs."""
        for pieces in self.raw_batches(shapes, rows):
            batch = []
            for array, piece in zip(self.arrays, pieces):
                with place(array):
                    batch.append(self.to_chip(piece))
            yield tuple(batch)


def narrowed(
    possible: Sequence[tuple[Shape, ...]], offered: Sequence[tuple[Shape, ...]]
) -> tuple[list[tuple[Shape, ...]], Belief]:
    """Of the shapes that the inputs may have, those that a sample beside them offers too."""
    common = list(dict.fromkeys(shapes for shapes in possible if shapes in offered))
    if len({math.prod(shapes[0]) for shapes in common}) > 1:
        return common, "open"
    # With the sample's other shapes the model still opens, so that it is the inputs that an error is about.
    return list(dict.fromkeys([*common, *offered])), "likely"


def possible_shapes(
    named: Sequence[str], inputs: InputFiles | None, sample: InputFiles | None
) -> tuple[list[tuple[Shape, ...]], Belief]:
    """What a model's inputs may look like, the likeliest first."""
    if named:
        return shapes_of(joint_readings([parse_shape(text) for text in named])), "named"
    if inputs is None:
        return sample.possible_shapes() if sample else [], "open"
    possible = inputs.possible_shapes(batched_first=True)
    if sample is None:
        return possible, "open"
    # The sample only gives the shape, and may be in the chip's layout whatever that of the inputs is.
    return narrowed(possible, [*sample.possible_shapes(), *sample.in_layout("chw").possible_shapes()])
