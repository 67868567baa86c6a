"""The way from a float model's data to its converted model, and back.

A chip conversion has `encode` and `decode` in its `model.py`. For a converted TFLite file, the importer builds them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from bittrue.files import values
from bittrue.files.values import Arrays, Shape


@dataclass(frozen=True)
class Coding:
    encode: Callable[[Any], Any]  # a batch of floats as the model's input. A tuple stands for several, both ways
    decode: Callable[[Arrays], Any]  # the list of an engine's outputs, as a list of the float model's
    shapes: tuple[Shape, ...] | None = None  # of the float model's inputs, if they are known
    left_out: tuple[tuple[str, ...], ...] = ()  # for each output, the float model's last calls that `decode` lacks

    def floats(self, inputs: Any) -> Arrays:
        """A batch of the float model's inputs, checked. They are copies: torch warns of a file's read-only arrays."""
        arrays = values.as_shaped(inputs, self.shapes or [x.shape[1:] for x in values.as_arrays(inputs)])
        return [values.to_type(x, "float32").copy() for x in arrays]

    def encoded(self, floats: Arrays) -> tuple[Any, ...]:
        return tuple(values.as_arrays(self.encode(floats[0] if len(floats) == 1 else tuple(floats))))

    def decoded(self, outputs: Arrays) -> Arrays:
        return [values.as_array(y) for y in self.decode(outputs)]
