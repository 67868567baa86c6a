"""Data that leaves the shape of an input to the model: a row of a table, an image, a sound.

An image is the same image whether a model takes it with its channels first or last. A *form* says which input shapes
such data fits, and arranges the values in one of them. Nothing is ever resized.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bittrue.files.errors import InputError, sizes_text
from bittrue.files.values import Array, Shape

BY_DATASET = "in a dataset of your own, and name that as FILE.py:NAME"
_USUAL_FORMULAS = {"int16": "int16:x/32768", "uint16": "uint16:x/65535"}


def usual_formula(dtype: str) -> str:
    """For messages: the `--sensor` that most float models need for images or sounds of this type."""
    return _USUAL_FORMULAS.get(dtype, "x/255")


class Form:
    """In all methods, `stored` is the shape in which one input was read, and `shape` that of the model's input."""

    def usual_shapes(self, stored: Shape) -> list[Shape]:
        """Shapes that the data fits, for a model that does not state its own. The likeliest comes first."""
        raise NotImplementedError

    def fits(self, stored: Shape, shape: Shape) -> bool:
        raise NotImplementedError

    def arranged(self, batch: Array, shape: Shape, channels_last: bool) -> Array:
        """The batch in a shape that it fits. `channels_last` is what `--layout` says."""
        raise NotImplementedError

    def misfit(self, stored: Shape, shape: Shape) -> str:
        """The error message for a shape that the data does not fit."""
        raise NotImplementedError

    def origin(self, stored: Shape) -> str:
        """A note for a model that fails on the shape which this data gave it."""
        raise NotImplementedError


@dataclass(frozen=True)
class Rows(Form):
    """Each input is a flat row of a table."""

    file: str
    columns: Sequence[str]  # how a key names each of them
    key_start: str = ""  # what a key must say first

    def _selecting(self, first: int, last: int) -> str:
        return f"{self.file}:{self.key_start}{self.columns[first]}..{self.columns[last]}"

    def usual_shapes(self, stored: Shape) -> list[Shape]:
        return [stored]

    def fits(self, stored: Shape, shape: Shape) -> bool:
        return math.prod(stored) == math.prod(shape)

    def arranged(self, batch: Array, shape: Shape, channels_last: bool) -> Array:
        if channels_last and shape[0] > 1 and len(shape) > 1:
            if shape[-1] <= shape[0]:
                raise InputError(
                    f"{self.file}: --layout hwc moves the channels first, and the model's input of {shape} may have "
                    "them last already. If so, leave that option out. If not, save the data as an .npy file."
                )
            return np.moveaxis(batch.reshape(len(batch), *shape[1:], shape[0]), -1, 1)
        return batch.reshape(len(batch), *shape)

    def misfit(self, stored: Shape, shape: Shape) -> str:
        (width,) = stored
        wanted = math.prod(shape)
        cause = f"{self.file}: has {width} values to a row, and the model takes inputs of {shape}, which have {wanted}."
        if width <= wanted:
            return f"{cause} Put one whole input in each row."
        return (
            f"{cause} If the other columns hold labels or an index, name the input's columns, as in "
            f"{self._selecting(0, wanted - 1)} or {self._selecting(-wanted, -1)}."
        )

    def origin(self, stored: Shape) -> str:
        (width,) = stored
        all_but_first = self._selecting(min(1, width - 1), -1)
        return (
            f"{self.file} has {width} values to a row. If an input has several axes, add --input-shape, such as "
            f"3,32,32. If a column holds labels or an index, name the others, as in {all_but_first}."
        )


@dataclass(frozen=True)
class Recording(Form):
    """What a sensor gave, with the channels last: an image as (H, W, C), or a sound as (frames, C)."""

    file: str  # the first, if there are several

    def size_in_words(self, stored: Shape) -> str:
        raise NotImplementedError

    def _channels_first(self, stored: Shape) -> list[Shape]:
        return [(stored[-1], *stored[:-1])]

    def usual_shapes(self, stored: Shape) -> list[Shape]:
        *sizes, channels = stored
        without_channels = [tuple(sizes), (math.prod(sizes),)] if channels == 1 else []
        return list(dict.fromkeys([*self._channels_first(stored), *without_channels, stored]))

    def fits(self, stored: Shape, shape: Shape) -> bool:
        return shape in self.usual_shapes(stored)

    def arranged(self, batch: Array, shape: Shape, channels_last: bool) -> Array:
        stored = batch.shape[1:]
        has_channels_first = shape in self._channels_first(stored)
        if has_channels_first and shape == stored and math.prod(shape) > 1:
            raise InputError(
                f"{self.file}: fits the model's input of {shape} with its channels first and with them last. Save the "
                f"data as an .npy file in the model's layout, or arrange it {BY_DATASET}."
            )
        ordered = np.moveaxis(batch, -1, 1) if has_channels_first else batch
        return ordered.reshape(len(batch), *shape)

    def misfit(self, stored: Shape, shape: Shape) -> str:
        return (
            f"{self.file}: is {self.size_in_words(stored)}, and the model takes inputs of {shape}. Nothing is resized "
            f"or converted unasked. Save the data in the model's size, or prepare it {BY_DATASET}."
        )

    def origin(self, stored: Shape) -> str:
        return f"{self.file} is {self.size_in_words(stored)}, and is not resized. Is that the model's size?"


class Images(Recording):
    def size_in_words(self, stored: Shape) -> str:
        height, width, channels = stored
        kind = {1: "grey", 2: "grey and alpha", 3: "RGB", 4: "RGB and alpha"}[channels]
        return f"an image of {sizes_text((height, width))} (height x width) with {channels} channel(s), {kind}"


class Sounds(Recording):
    def size_in_words(self, stored: Shape) -> str:
        frames, channels = stored
        return f"a sound of {frames} frames with {channels} channel(s)"

    def _channels_first(self, stored: Shape) -> list[Shape]:
        frames, channels = stored
        return [(channels, frames), (channels, frames, 1), (channels, 1, frames)]

    def usual_shapes(self, stored: Shape) -> list[Shape]:
        frames, channels = stored
        as_image_with_channels_last = [(frames, 1, channels), (1, frames, channels)]
        return list(dict.fromkeys([*super().usual_shapes(stored), *as_image_with_channels_last]))
