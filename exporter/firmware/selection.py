"""For each value of a tensor, where it comes from: a position in some array, or a constant.

Moving values is followed by moving their *codes*. A constant is its own code, so that padding needs no special case.
Any other code is larger than every constant, and holds the number of a `Source` and a position in that.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from bittrue.files.values import Array, Shape
from bittrue.graph import interpreter, ops
from bittrue.graph.encoding import Move

_POSITION_BITS = 40
_FIRST_SOURCE_CODE = 1 << _POSITION_BITS

Adjustment = ops.Clamp | ops.Rescale  # a `Rescale` here is only ever a left shift


@dataclass(frozen=True)
class Source:
    array: int  # its number among the arrays that are read
    adjustments: tuple[Adjustment, ...] = ()  # what is done to each value that is read


class Copies(NamedTuple):
    """The values that come from one source, by their positions in the flattened tensors."""

    source: Source
    destinations: Array
    positions: Array


@dataclass(frozen=True)
class Selection:
    codes: Array  # in the shape of the tensor, without a batch axis
    sources: tuple[Source, ...]

    @classmethod
    def at(cls, positions: Array, array: int = 0) -> Self:
        return cls(positions.astype(np.int64) + _FIRST_SOURCE_CODE, (Source(array),))

    @classmethod
    def whole(cls, shape: Shape, array: int = 0) -> Self:
        return cls.at(np.arange(math.prod(shape)).reshape(shape), array)

    @classmethod
    def joined(cls, parts: Sequence["Selection"], axis: int) -> Self:
        sources: list[Source] = []
        renumbered = []
        for part in parts:
            offset = len(sources) << _POSITION_BITS
            renumbered.append(np.where(part.is_constant, part.codes, part.codes + offset))
            sources += part.sources
        return cls(np.concatenate(renumbered, axis), tuple(sources))

    @property
    def size(self) -> int:
        return self.codes.size

    @property
    def is_constant(self) -> Array:
        return self.codes < _FIRST_SOURCE_CODE

    def rearranged(self, rearrange: Callable[[Array], Array]) -> Self:
        """`rearrange` takes and returns a batch."""
        return replace(self, codes=rearrange(self.codes[None])[0])

    def moved(self, moves: Iterable[Move]) -> Self:
        selection = self
        for move in moves:
            selection = selection.rearranged(move)
        return selection

    def adjusted(self, adjustment: Adjustment) -> Self:
        constants = np.where(self.is_constant, self.codes, 0)
        if isinstance(adjustment, ops.Clamp):
            constants = np.clip(constants, adjustment.low, adjustment.high)
        else:
            constants = interpreter.rescale(adjustment, constants)
        sources = tuple(replace(source, adjustments=(*source.adjustments, adjustment)) for source in self.sources)
        return replace(self, codes=np.where(self.is_constant, constants, self.codes), sources=sources)

    def copies(self) -> Iterator[Copies]:
        codes = self.codes.ravel()
        for number, source in enumerate(self.sources, 1):
            destinations = np.flatnonzero(codes >> _POSITION_BITS == number)
            if destinations.size:
                yield Copies(source, destinations, codes[destinations] - (number << _POSITION_BITS))

    def constants(self) -> dict[int, Array]:
        """The destinations of each constant, the most frequent constant first."""
        codes = self.codes.ravel()
        distinct, counts = np.unique(codes[codes < _FIRST_SOURCE_CODE], return_counts=True)
        by_frequency = distinct[np.argsort(-counts, kind="stable")].tolist()
        return {constant: np.flatnonzero(codes == constant) for constant in by_frequency}
