"""Where each value of a tensor comes from, however the reshapes, slices and joins that put it there are spelt.

A *source* is a tensor that is computed, such as a layer's result. Each of its values gets a *label* of its own, and the
steps that only move values are run on the labels. The labels that come out then tell the arrangement. They are
imaginary numbers, so that the constants which a step mixes in, such as padding, stay apart from them as real numbers.
"""

import hashlib
import math

import numpy as np
from numpy.typing import NDArray

from bittrue.files import sizes_text
from bittrue.files.values import Array, Shape

Labels = NDArray[np.complex128]
Origin = str | Labels  # a source's name, or the labels of a rearranged tensor
_LONGEST_TEXT = 400  # an expression that uses its parts twice would double at each step
_CONSTANTS = 0  # the number of the pseudo-source that all constants belong to. Their label is 0


def shortened(text: str) -> str:
    """A long expression is cut, and ends in a digest of the whole."""
    if len(text) <= _LONGEST_TEXT:
        return text
    whole = hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()
    return f"{text[: _LONGEST_TEXT // 2]}... #{whole[:16]}"


def digest(values: Array, dtype: str) -> str:
    return hashlib.sha256(values.astype(dtype).tobytes()).hexdigest()


class Sources:
    """Hands out labels, and reads them back. Shapes include the batch axis."""

    def __init__(self, batch: int) -> None:
        self._batch = batch
        self._sources: list[tuple[str, Shape]] = [("", ())]  # the name and shape of each, by its number
        self._first_labels = [0, 1]  # of each source, and at the end the next free label

    def labels(self, origin: Origin, shape: Shape) -> Labels:
        """The labels of a tensor. A source gets its own when it is first asked for."""
        if not isinstance(origin, str):
            return origin
        size = math.prod(shape)
        if (origin, shape) not in self._sources:
            self._sources.append((origin, shape))
            self._first_labels.append(self._first_labels[-1] + size)
        first = self._first_labels[self._sources.index((origin, shape))]
        return np.asarray(np.arange(first, first + size).reshape(shape) * 1j, np.complex128)

    def _one_input_if_all_alike(self, table: Array, source_sizes: Array) -> Array:
        """If every input of the batch is arranged alike, the table of the first, so that the batch size leaves no mark.

        `source_sizes` has the size of each value's source, or 0 for a constant.
        """
        by_input = table.reshape(3, self._batch, -1).copy()
        values_per_input = (source_sizes // self._batch).reshape(self._batch, -1)
        by_input[1] -= np.arange(self._batch)[:, None] * values_per_input  # positions within the value's own input
        are_alike = (by_input == by_input[:, :1]).all()
        return by_input[:, 0] if are_alike else table

    def text(self, origin: Origin) -> str:
        """The same for two tensors only if each of their values comes from the same place."""
        if isinstance(origin, str):
            return origin
        first_labels = np.array(self._first_labels)
        sizes = np.diff(first_labels)
        labels = origin.imag.astype(np.int64).ravel()
        source_numbers = np.searchsorted(first_labels, labels, "right") - 1
        positions = labels - first_labels[source_numbers]
        is_constant = source_numbers == _CONSTANTS
        used = sorted(np.unique(source_numbers[~is_constant]).tolist(), key=lambda number: self._sources[number])
        has_batch_axis = origin.shape[:1] == (self._batch,)
        shape_text = sizes_text(("N", *origin.shape[1:]) if has_batch_axis else origin.shape)

        is_one_source = len(used) == 1 and not is_constant.any()
        if is_one_source and np.array_equal(positions, np.arange(sizes[used[0]])):
            name, source_shape = self._sources[used[0]]
            return name if origin.shape == source_shape else f"reshape({name}, {shape_text})"

        # A source's number depends on the order of the steps, so the table has its rank by name instead.
        ranks = np.zeros(len(first_labels))
        ranks[used] = np.arange(1, len(used) + 1)
        constants = origin.real.ravel() + 0.0  # adding 0 turns -0.0 into 0.0
        table = np.stack([ranks[source_numbers], positions, constants])
        if has_batch_axis and origin.size:
            table = self._one_input_if_all_alike(table, np.where(is_constant, 0, sizes[source_numbers]))
        names = [self._sources[number][0] for number in used]
        return f"arrange({', '.join([*names, shape_text])}, #{digest(table, '<f8')[:16]})"
