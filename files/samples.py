"""Files of inputs, in the shapes, ranges and layouts that users save them in."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from bittrue.files import values
from bittrue.files.arrays import StoredArray, pick
from bittrue.files.errors import InputError, choose, place, warn
from bittrue.files.paths import PathLike
from bittrue.files.values import Array, Batch, Shape

LAYOUTS = {"chw": False, "hwc": True}  # whether the channels come last


# How far the first of several possible shapes is to be believed: the user named it, it is the usual reading, or neither
Belief = Literal["named", "likely", "open"]


@dataclass(frozen=True)
class Port:
    """An input that has a type, and perhaps a scale."""

    dtype: str
    scale: float | None = None
    zero_point: int = 0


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
        self.ports: Sequence[Port] = ()  # the model's inputs, where they have types
        self.are_encoded = False  # by a converted model's own `encode`, so that the usual ranges mean nothing
        self._range, self._channels_last = input_range, choose("layout", layout, LAYOUTS)
        choose("input range", input_range or "chip", {**values.RANGES, "real": None})
        for array in self.arrays:
            if not array.shape or not math.prod(array.shape):
                raise InputError(f"{array}: has shape {array.shape}, and so holds no input.")

    def possible_shapes(self, batched_first: bool = False) -> list[tuple[Shape, ...]]:
        return shapes_of(joint_readings([array.shape for array in self.arrays], self._channels_last), batched_first)

    def shapes_beside(self, sample: "InputFiles") -> list[tuple[Shape, ...]]:
        """The sample only gives the shape, and may be in the chip's layout whatever that of these files is."""
        stored = shapes_of(joint_readings([array.shape for array in sample.arrays]))
        offered = [*sample.possible_shapes(), *stored]
        common = [shapes for shapes in self.possible_shapes(batched_first=True) if shapes in offered]
        return list(dict.fromkeys([*common, *offered]))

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

    def _converted(self, piece: Array, port: Port | None) -> Array:
        is_real = (self._range or "").lower() == "real"
        if self.are_encoded and (is_real or (self._range is None and values.as_bytes(piece) is None)):
            raise InputError(
                "a converted model takes the integers that encode in its model.py gives. Save encode(x), and give "
                "that. Only evaluate takes the float model's data."
            )
        if not is_real:
            is_own = port and (self._range is None or port.dtype != "int8")
            if port and is_own and self._range:
                raise InputError(f"the model takes {port.dtype}. Give that, or real values with --input-range real.")
            return values.to_type(piece, port.dtype) if port and is_own else values.to_chip(piece, self._range)
        if port is None:
            raise InputError(
                "--input-range real is for a TFLite model, whose input has a scale. Use unit or normalize."
            )
        real = values.to_type(piece, "float32")
        if port.scale is None:
            return values.to_type(piece, port.dtype)
        limits = np.iinfo(port.dtype)
        steps = (real / np.float32(port.scale)).astype(np.float64)  # as the QUANTIZE operator has it
        return (
            (np.trunc(steps + np.copysign(0.5, steps)) + port.zero_point)
            .clip(limits.min, limits.max)
            .astype(port.dtype)
        )

    def batches(self, shapes: Sequence[Shape], rows: int | None = None) -> Iterator[Batch]:
        for index, pieces in enumerate(self.raw_batches(shapes, rows)):
            batch = []
            for array, piece, port in itertools.zip_longest(self.arrays, pieces, self.ports):
                with place(array):
                    batch.append(self._converted(piece, port))
                if not (index or port) and self._range is None and array.dtype == np.uint8:
                    warn(f"{array}: is uint8, and is taken as it is. For an image in 0..255, pass --input-range uint8.")
            yield tuple(batch)


def possible_shapes(
    named: Sequence[str], inputs: InputFiles | None, sample: InputFiles | None
) -> tuple[list[tuple[Shape, ...]], Belief]:
    """What a model's inputs may look like, the likeliest first."""
    if named:
        return shapes_of(joint_readings([parse_shape(text) for text in named])), "named"
    if inputs is not None:
        return inputs.shapes_beside(sample) if sample else inputs.possible_shapes(True), "likely"
    return sample.possible_shapes() if sample else [], "open"
