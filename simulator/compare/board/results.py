"""What a board gave, whatever the form of the file that it was read from.

A *result* is what one inference gives: the values of every output, one output after the other. A *vector* is one of
the inputs that the board was to run, and is known by its number.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bittrue.files.values import Array, Arrays, Shape


@dataclass(frozen=True)
class Wanted:
    """What a file of results should hold. The types are those of the board's own arrays."""

    vector_count: int
    shapes: Sequence[Shape]  # of each output, for one vector
    dtypes: Sequence[np.dtype]

    @classmethod
    def like(cls, outputs: Arrays, vector_count: int) -> "Wanted":
        return cls(vector_count, [output.shape[1:] for output in outputs], [output.dtype for output in outputs])

    @property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes]

    @property
    def size(self) -> int:
        """Of one result."""
        return sum(self.sizes)

    def by_output(self, table: Array) -> Arrays:
        """Each output's columns of a table that has a row for each result, in the output's shape."""
        parts = np.split(table, np.cumsum(self.sizes)[:-1], axis=1)
        return [part.reshape(len(table), *shape) for part, shape in zip(parts, self.shapes)]


@dataclass(frozen=True)
class BoardResults:
    """The arrays have a row for each result that the board began. A vector that was run twice has two rows."""

    path: Path
    vectors: NDArray[np.int64]  # the vector that each row is for
    values: Array
    present: NDArray[np.bool_]  # False where the file lacks a value
    has_floats: bool = False  # whether the file stores or writes any number as a float, whatever its value
    layers: dict[str, Array] = field(default_factory=dict)
    missing: str | None = None  # a sentence that says what is lacking
    failure: str | None = None  # where the board itself says that it failed
    is_print_out: bool = False  # whether it has the lines of the MAX7800x's generated firmware
    hints: Sequence[str] = ()  # on how the file was read, to be shown if its values differ


def as_rows(numbers: Array, size: int) -> tuple[Array, NDArray[np.bool_]]:
    """The numbers in rows of this size, of which the last is filled up, and which places hold one of them."""
    shape = (math.ceil(len(numbers) / size), size)
    present = np.arange(math.prod(shape)).reshape(shape) < len(numbers)
    values = np.zeros(shape)
    values[present] = numbers
    return values, present
