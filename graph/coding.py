"""The way from a float model's data to its converted model, and back, as the two functions that commands call.

They are those of the model's `Encoding`. Only a `model.py` that was edited, or that an earlier release wrote, has
functions that no encoding describes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from bittrue.files import values
from bittrue.files.values import Arrays, Shape
from bittrue.graph.encoding import Encoding


@dataclass(frozen=True)
class Coding:
    encode: Callable[[Any], Any]  # a batch of floats as the model's input. A tuple stands for several, both ways
    decode: Callable[[Arrays], Any]  # the list of an engine's outputs, as a list of the float model's
    encoding: Encoding | None = None  # what is known of the two as data

    @classmethod
    def of(cls, encoding: Encoding) -> Self:
        return cls(encoding.encode, encoding.decode, encoding)

    @property
    def shapes(self) -> tuple[Shape, ...] | None:
        """Of the float model's inputs, if they are known."""
        return None if self.encoding is None else self.encoding.shapes

    @property
    def left_out(self) -> tuple[tuple[str, ...], ...]:
        """For each output, the float model's last calls that `decode` lacks."""
        return () if self.encoding is None else tuple(decoding.left_out for decoding in self.encoding.outputs)

    def floats(self, inputs: Any) -> Arrays:
        """A batch of the float model's inputs, checked. One of the sensor's type is taken as its readings.

        The results are copies, since torch warns of a file's read-only arrays.
        """
        arrays = values.as_shaped(inputs, self.shapes or [x.shape[1:] for x in values.as_arrays(inputs)])
        if self.encoding is None:
            return [values.to_type(x, "float32").copy() for x in arrays]
        return [encoding.as_float_model_takes(x) for encoding, x in zip(self.encoding.inputs, arrays)]

    def encoded(self, floats: Arrays) -> tuple[Any, ...]:
        return tuple(values.as_arrays(self.encode(floats[0] if len(floats) == 1 else tuple(floats))))

    def decoded(self, outputs: Arrays) -> Arrays:
        return [values.as_array(y) for y in self.decode(outputs)]
