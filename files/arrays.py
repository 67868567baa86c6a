"""`.npy` and `.npz` files, read and written a piece at a time, so that memory does not grow with them."""

import math
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from bittrue.files import parsing
from bittrue.files.errors import InputError, listing
from bittrue.files.paths import MAX_FILE_BYTES, PathLike, existing, reading
from bittrue.files.stored import StoredArray
from bittrue.files.values import Array, Shape

_WHAT = "a NumPy array file"
_UNIX = 3  # as the zip format numbers it


@contextmanager
def _opened(path: Path, member: str | None) -> Iterator[IO[bytes]]:
    with reading(path, _WHAT), ExitStack() as stack:
        yield stack.enter_context(
            stack.enter_context(zipfile.ZipFile(path)).open(member) if member else path.open("rb")
        )


@dataclass(frozen=True)
class NumpyArray(StoredArray):
    fortran: bool
    start: int

    @property
    def member(self) -> str | None:
        """Its file within an `.npz`."""
        return None if self.key is None else self.key + ".npy"

    def whole(self) -> Array:
        size = math.prod(self.shape) * self.dtype.itemsize
        if size > MAX_FILE_BYTES:
            raise InputError(
                f"{self}: is past the limit of {MAX_FILE_BYTES // 2**20} MiB for an array that is read whole."
            )
        with _opened(self.path, self.member) as stream:
            stream.seek(self.start)
            return np.frombuffer(stream.read(size), self.dtype).reshape(self.shape, order="F" if self.fortran else "C")

    def pieces(self, rows: int) -> Iterator[Array]:
        count, *shape = self.shape
        if self.fortran:
            array = self.whole() if self.member else np.memmap(self.path, self.dtype, "r", self.start, self.shape, "F")
            yield from (np.ascontiguousarray(array[at : at + rows]) for at in range(0, count, rows))
            return
        with _opened(self.path, self.member) as stream:
            stream.seek(self.start)
            for at in range(0, count, rows):
                size = min(rows, count - at)
                content = stream.read(size * math.prod(shape) * self.dtype.itemsize)
                yield np.frombuffer(content, self.dtype).reshape(size, *shape)


def _describe(path: Path, member: str | None, size: int) -> StoredArray:
    with _opened(path, member) as stream:
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        with parsing.undisturbed():
            shape, fortran, dtype = read_header(stream)
        key = None if member is None else member.removesuffix(".npy")
        array = NumpyArray(path, key, shape, dtype, fortran, stream.tell())
        if dtype.kind in "biufUS" and (
            min(shape, default=0) < 0 or array.start + math.prod(shape) * dtype.itemsize > size
        ):
            raise ValueError(f"it is too short for its shape {shape}")
    return array


def stored_arrays(path: PathLike) -> dict[str, StoredArray]:
    """The arrays in a file by name, without their data. That of an `.npy` has the name ''."""
    file = existing(path, "array file", limit=None)
    with _opened(file, None) as stream:
        if stream.read(2) != b"PK":
            return {"": _describe(file, None, file.stat().st_size)}
        entries = [entry for entry in zipfile.ZipFile(stream).infolist() if entry.filename.endswith(".npy")]
        if not entries:
            raise ValueError("a zip archive without arrays")
    return {entry.filename[:-4]: _describe(file, entry.filename, entry.file_size) for entry in entries}


def called(arrays: Mapping[str, StoredArray], stem: str, *synonyms: str) -> list[StoredArray]:
    """The only array, or those called `stem0`, `stem1`, ..., or the one called `stem` or a synonym, or none."""
    if len(arrays) == 1:
        return list(arrays.values())
    numbered = {}
    for name, array in arrays.items():
        match = re.fullmatch(stem + r"_?(\d{1,6})", name)
        if match:
            numbered[int(match[1])] = array
    if numbered:
        return [numbered[number] for number in sorted(numbered)]
    named = [arrays[name] for name in (stem, stem + "s", *synonyms) if name in arrays]
    return named[:1]


def require_numbers(array: StoredArray) -> None:
    if array.dtype.kind not in "biuf":
        raise InputError(
            f"{array}: holds {array.dtype} rather than real numbers. Save a numeric array with numpy.save."
        )


def pick(path: PathLike, stem: str) -> list[StoredArray]:
    """The arrays of numbers in a file that are `called` so."""
    arrays = stored_arrays(path)
    chosen = called(arrays, stem)
    if not chosen:
        raise InputError(f"{path}: holds {listing(arrays)}, and no name tells which to use. Call it '{stem}'.")
    for array in chosen:
        require_numbers(array)
    return chosen


def write_npz(
    stream: IO[bytes], pieces: Iterable[Mapping[str, Array]], compress: bool = False, comment: bytes = b""
) -> dict[str, Shape]:
    """Join pieces along their first axis into an `.npz` whose bytes depend on the arrays alone. Returns the shapes."""
    with ExitStack() as stack:
        spools: dict[str, IO[bytes]] = {}
        shapes: dict[str, Shape] = {}
        dtypes = {}
        for piece in pieces:
            if spools and spools.keys() != piece.keys():
                raise InputError(f"only some inputs give {listing(spools.keys() ^ piece.keys())}. Run one at a time.")
            for name, array in piece.items():
                if name not in spools:
                    spools[name] = stack.enter_context(tempfile.TemporaryFile())
                    shapes[name] = (0, *array.shape[1:])
                    dtypes[name] = array.dtype
                spools[name].write(array.astype(dtypes[name], casting="safe", copy=False).tobytes())
                shapes[name] = (shapes[name][0] + len(array), *array.shape[1:])
        archive = stack.enter_context(zipfile.ZipFile(stream, "w"))
        archive.comment = comment
        for name, spool in spools.items():
            entry = zipfile.ZipInfo(name + ".npy")  # dated 1980, whenever it is written
            entry.create_system = _UNIX  # the default is the system that writes it
            entry.compress_type = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
            with archive.open(entry, "w", force_zip64=True) as member:
                header = {"descr": npy.dtype_to_descr(dtypes[name]), "fortran_order": False, "shape": shapes[name]}
                npy.write_array_header_1_0(member, header)
                spool.seek(0)
                shutil.copyfileobj(spool, member)
    return shapes
