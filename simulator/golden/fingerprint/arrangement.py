"""Where each value of a tensor comes from, however the reshapes, slices and joins that put it there are spelt.

Such steps are run on tensors of labels, a different one for each value of each source. Labels are imaginary numbers,
so that the constants which a step mixes in, such as padding, stay apart from them as real ones.
"""

import hashlib
import math

import numpy as np
from numpy.typing import NDArray

from bittrue.files import sizes_text
from bittrue.files.values import Array, Shape

Labels = NDArray[np.complex128]
Origin = str | Labels  # a source's name, or values of sources in another order
_LONGEST = 400  # an expression that uses its parts twice would double at each step


def shortened(text: str) -> str:
    """A long expression is cut, and ends in a digest of the whole."""
    if len(text) <= _LONGEST:
        return text
    return f"{text[: _LONGEST // 2]}... #{hashlib.sha256(text.encode(errors='backslashreplace')).hexdigest()[:16]}"


def digest(values: Array, dtype: str) -> str:
    return hashlib.sha256(values.astype(dtype).tobytes()).hexdigest()


class Sources:
    """Hands out labels, and reads them back. Shapes include the batch axis."""

    def __init__(self, batch: int) -> None:
        self._batch = batch
        self._sources: list[tuple[str, Shape]] = [("", ())]  # the first stands for the constants
        self._starts = [0, 1]  # each source's first label, and the next free one

    def labels(self, origin: Origin, shape: Shape) -> Labels:
        if not isinstance(origin, str):
            return origin
        if (origin, shape) not in self._sources:
            self._sources.append((origin, shape))
            self._starts.append(self._starts[-1] + math.prod(shape))
        start = self._starts[self._sources.index((origin, shape))]
        return np.asarray(np.arange(start, start + math.prod(shape)).reshape(shape) * 1j, np.complex128)

    def text(self, origin: Origin) -> str:
        """The same for two tensors only if each of their values comes from the same place."""
        if isinstance(origin, str):
            return origin
        starts, labels = np.array(self._starts), origin.imag.astype(np.int64).ravel()
        source = np.searchsorted(starts, labels, "right") - 1
        position, lengths = labels - starts[source], np.diff(starts)
        used = sorted(set(np.unique(source).tolist()) - {0}, key=self._sources.__getitem__)
        names = [self._sources[index][0] for index in used]
        batched = origin.shape[:1] == (self._batch,)
        shape = sizes_text(("N", *origin.shape[1:]) if batched else origin.shape)
        if len(used) == 1 and source.all() and np.array_equal(position, np.arange(lengths[used[0]])):
            return names[0] if origin.shape == self._sources[used[0]][1] else f"reshape({names[0]}, {shape})"
        rank = np.zeros(len(starts))
        rank[used] = np.arange(1, len(used) + 1)
        table = np.stack([rank[source], position, origin.real.ravel() + 0.0])  # adding 0 turns -0.0 into 0.0
        if batched and origin.size:  # if all inputs are treated alike, the batch's size is to leave no mark
            rows = table.reshape(3, self._batch, -1).copy()
            row_lengths = (lengths[source] // self._batch * (source > 0)).reshape(self._batch, -1)
            rows[1] -= np.arange(self._batch)[:, None] * row_lengths
            table = rows[:, 0] if (rows == rows[:, :1]).all() else table
        return f"arrange({', '.join([*names, shape])}, #{digest(table, '<f8')[:16]})"
