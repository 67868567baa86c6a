"""Cropping, padding and shifting an image by convolutions whose kernels have a single tap of 1."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bittrue.conversion.float_graph.transposes import PADDING
from bittrue.files.values import Array, Shape

_MOST_LAYERS = 6
_MOST_LAYERS_THAT_ONLY_PAD = 32  # of a sequence, whose dilated convolutions ask for much padding


class Geometry(NamedTuple):
    kernel: int
    padding: int

    @property
    def growth(self) -> int:
        """By how much the result is longer than the operand."""
        return 2 * self.padding - self.kernel + 1


class Shift(NamedTuple):
    geometry: Geometry
    tap: Shape  # on each axis, the index of the tap that is 1


_GEOMETRIES_2D = (Geometry(3, 0), Geometry(3, 1), Geometry(3, 2))
_GEOMETRIES_1D = (*_GEOMETRIES_2D, Geometry(2, 0), Geometry(2, 1), Geometry(9, 0))


def find_shifts(
    sizes: Shape, wanted: Sequence[Array], step: int, may_pad: bool, accepts: Callable[[Shape], bool]
) -> list[Shift] | None:
    """The fewest layers after which every `step`th value of each axis is from the `wanted` position, or `PADDING`.

    There may be further values at the end, if the reader `accepts` a result of those sizes.
    """
    geometries = _GEOMETRIES_2D if len(sizes) == 2 else _GEOMETRIES_1D
    allowed = [geometry for geometry in geometries if may_pad or not geometry.padding]
    allowed.sort(key=lambda geometry: -geometry.growth)
    for layers in _stacks(allowed, is_sequence=len(sizes) == 1):
        growth = sum(layer.growth for layer in layers)
        if not accepts(tuple(math.ceil((size + growth) / step) for size in sizes)):
            continue
        taps_by_axis = [_taps(size, positions, step, layers) for size, positions in zip(sizes, wanted)]
        if None not in taps_by_axis:
            return [Shift(layer, tap) for layer, tap in zip(layers, zip(*taps_by_axis))]
    return None


def _stacks(allowed: Sequence[Geometry], is_sequence: bool) -> Iterator[tuple[Geometry, ...]]:
    """The stacks of layers that are worth trying, the shortest first."""
    for count in range(_MOST_LAYERS + 1):
        yield from itertools.combinations_with_replacement(allowed, count)
    if is_sequence:
        padding = [geometry for geometry in allowed if geometry.growth > 0]
        for count in range(_MOST_LAYERS + 1, _MOST_LAYERS_THAT_ONLY_PAD + 1):
            yield from itertools.combinations_with_replacement(padding, count)


def _taps(size: int, wanted: Array, step: int, layers: Sequence[Geometry]) -> list[int] | None:
    """Along one axis, a tap for each layer that brings the wanted positions into place. None if there are none."""
    first_value = int(np.argmax(wanted != PADDING))
    remaining_shift = int(wanted[first_value]) - first_value * step + sum(layer.padding for layer in layers)
    positions = np.arange(size)
    taps = []
    for layer in layers:
        tap = min(max(remaining_shift, 0), layer.kernel - 1)
        taps.append(tap)
        remaining_shift -= tap
        length = max(len(positions) + layer.growth, 0)
        positions = np.pad(positions, layer.padding, constant_values=PADDING)[tap : tap + length]
    return taps if np.array_equal(positions[::step][: len(wanted)], wanted) else None
