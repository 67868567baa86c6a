"""Arrays that lie in files of any format, and are read a piece at a time, so that memory does not grow with them."""

import math
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bittrue.files.errors import InputError
from bittrue.files.forms import Form
from bittrue.files.paths import MIB
from bittrue.files.values import Array, Shape

_VALUES_PER_PIECE = 2**21
_MOST_SPOOLED_BYTES = 16 * 1024 * MIB  # so that a generator without an end does not fill the disk


@dataclass(frozen=True)
class StoredArray:
    path: Path
    key: str | None  # its name, in a file that holds several
    shape: Shape
    dtype: np.dtype[Any]
    _: KW_ONLY
    is_batch: bool = False  # whether the format says that the first axis counts inputs. A plain array does not.
    form: Form | None = None  # set if the format leaves each input's shape to the model

    def __str__(self) -> str:
        return f"{self.path}[{self.key}]" if self.key else str(self.path)

    def whole(self) -> Array:
        return next(self.pieces(self.shape[0]))

    def pieces(self, rows: int) -> Iterator[Array]:
        """`rows` entries of the first axis at a time. The last piece may have fewer."""
        raise NotImplementedError

    def bounded_pieces(self) -> Iterator[Array]:
        """All the values, in pieces that fit in memory."""
        return self.pieces(max(1, _VALUES_PER_PIECE // math.prod(self.shape[1:])))


@dataclass(frozen=True)
class HeldArray(StoredArray):
    """One that is in memory, or is mapped into it."""

    values: Array

    @classmethod
    def of(cls, path: Path, key: str | None, values: Array) -> "HeldArray":
        return cls(path, key, values.shape, values.dtype, values)

    def whole(self) -> Array:
        return self.values

    def pieces(self, rows: int) -> Iterator[Array]:
        return (self.values[at : at + rows] for at in range(0, len(self.values), rows))


def regrouped(pieces: Iterable[Array], rows: int) -> Iterator[Array]:
    """The same entries, `rows` at a time."""
    pending: list[Array] = []
    room = rows
    for piece in pieces:
        while len(piece) >= room:
            yield np.concatenate([*pending, piece[:room]])
            piece = piece[room:]
            pending = []
            room = rows
        if len(piece):
            pending.append(piece)
            room -= len(piece)
    if pending:
        yield np.concatenate(pending)


@dataclass
class _Run:
    """Consecutive entries of one type, in a spool."""

    dtype: np.dtype[Any]
    count: int


class Spool:
    """A temporary file for data that is slow to parse or can be read only once, and whose length is not known."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it is closed with this object)
        weakref.finalize(self, self._file.close)
        self._runs: list[_Run] = []
        self._entry_shape: Shape = ()
        self.count = 0

    def append(self, piece: Array) -> None:
        """Add entries along the first axis. All must be added before any is read."""
        if self._runs and piece.shape[1:] != self._entry_shape:
            raise InputError(
                f"has shape {piece.shape[1:]}, and those before it have {self._entry_shape}. Give them all one shape."
            )
        if self._file.tell() + piece.nbytes > _MOST_SPOOLED_BYTES:
            raise InputError(
                f"the data goes on past the limit of {_MOST_SPOOLED_BYTES // MIB} MiB. If it has no end, give it one. "
                "If it is that large, save it as an .npy file."
            )
        try:
            self._file.write(piece.tobytes())
            self._file.flush()
        except OSError as error:
            raise InputError(
                f"the data cannot be kept in {tempfile.gettempdir()} ({error.strerror}). Set TMPDIR to a folder with "
                "more room."
            ) from error
        if not self._runs or self._runs[-1].dtype != piece.dtype:
            self._runs.append(_Run(piece.dtype, 0))
        self._runs[-1].count += len(piece)
        self._entry_shape = piece.shape[1:]
        self.count += len(piece)

    def read(self, rows: int) -> Iterator[Array]:
        """Up to `rows` entries at a time, in the types that they came in. Several readers may take turns."""
        position = 0
        for run in self._runs:
            for at in range(0, run.count, rows):
                shape = (min(rows, run.count - at), *self._entry_shape)
                self._file.seek(position)
                content = self._file.read(math.prod(shape) * run.dtype.itemsize)
                position += len(content)
                yield np.frombuffer(content, run.dtype).reshape(shape)

    def as_array(self, path: Path, key: str | None, dtype: Any = None, form: Form | None = None) -> "SpooledArray":
        """All that was added, as `dtype`, or else in a type that holds every piece."""
        common = np.result_type(*{run.dtype for run in self._runs}) if dtype is None else np.dtype(dtype)
        return SpooledArray(path, key, (self.count, *self._entry_shape), common, self, is_batch=True, form=form)


@dataclass(frozen=True)
class SpooledArray(StoredArray):
    spool: Spool

    def pieces(self, rows: int) -> Iterator[Array]:
        return regrouped((piece.astype(self.dtype, copy=False) for piece in self.spool.read(rows)), rows)
