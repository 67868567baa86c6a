"""Opening users' files within limits, and writing files so that a failure loses nothing."""

import ctypes
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from bittrue.graph.errors import BittrueError, InputError, brief

PathLike = str | os.PathLike[str]

MIB = 2**20
MAX_FILE_BYTES = 2048 * MIB  # of anything that is read whole, also after unpacking
MAX_TEXT_BYTES = 8 * MIB
MAX_TENSOR_VALUES = 2**26  # of one weight, or of one input's tensor


def existing(path: PathLike, what: str, limit: int | None = MAX_FILE_BYTES) -> Path:
    file = Path(path)
    if not file.is_file():
        found = "is a folder" if file.is_dir() else "is no regular file" if file.exists() else "does not exist"
        raise InputError(f"{file}: the {what} {found}. Check the path.")
    size = file.stat().st_size
    if not size:
        raise InputError(f"{file}: the {what} is empty. Copy or write it again.")
    if limit is not None and size > limit:
        raise InputError(f"{file}: the {what} has {size // MIB} MiB, past the limit of {limit // MIB} MiB.")
    return file


@contextmanager
def reading(path: PathLike, what: str) -> Iterator[None]:
    """Report whatever a parser raises on a damaged file as the user's error that it is."""
    try:
        yield
    except BittrueError:
        raise
    except Exception as error:
        raise InputError(
            f"{path}: cannot be read as {what} ({brief(error)}). It is damaged, cut short or of another type."
        ) from error


def inside(folder: Path, relative: str, what: str) -> Path:
    """A path that a data file names, which must not lead out of that file's folder."""
    target = folder / relative
    if "\0" in relative or not target.resolve().is_relative_to(folder.resolve()):
        raise InputError(f"{what} '{relative}' lies outside {folder}. Move it in there.")
    return target


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}.{suffix}")


@contextmanager
def _writing(path: PathLike) -> Iterator[Path]:
    try:
        target = Path(path).resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        yield target
    except OSError as error:
        raise InputError(
            f"{path}: cannot be written ({error.strerror or error}). Nothing there was changed."
        ) from error


@contextmanager
def _durable(path: Path) -> Iterator[BinaryIO]:
    with path.open("xb") as stream:
        yield stream
        stream.flush()
        os.fsync(stream.fileno())


@contextmanager
def atomic_file(path: PathLike) -> Iterator[BinaryIO]:
    """A stream whose content takes the place of `path` only once it is complete."""
    with _writing(path) as target:
        if target.exists() and not target.is_file():
            raise InputError(f"{path}: is a folder or a device. Name a file to write.")
        partial = _beside(target, "partial")
        try:
            with _durable(partial) as stream:
                yield stream
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


def write_file(path: PathLike, content: bytes | str) -> None:
    with atomic_file(path) as stream:
        stream.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)


def _exchange(one: Path, other: Path) -> bool:
    """Swap two folders in one step, where the system can: not even a kill can come between."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    at_cwd, exchange = -100, 2
    return rename is not None and rename(at_cwd, os.fsencode(one), at_cwd, os.fsencode(other), exchange) == 0


def write_folder(path: PathLike, files: dict[str, bytes], drop: tuple[str, ...] = ()) -> None:
    """Put these files in a folder, all or none. What else it holds stays, but for names that match `drop`."""
    with _writing(path) as target:
        if target.exists() and not target.is_dir():
            raise InputError(f"{path}: is a file. Name a folder to write.")
        staging, tops = _beside(target, "partial"), list(dict.fromkeys(Path(name).parts[0] for name in files))
        new, old = staging / "new", staging / "old"
        moves: list[tuple[Path, Path]] = []
        try:
            for name, content in files.items():
                (new / name).parent.mkdir(parents=True, exist_ok=True)
                with _durable(new / name) as stream:
                    stream.write(content)
            if not target.exists():
                new.replace(target)
                return
            outdated = {*(target / top for top in tops), *(entry for pattern in drop for entry in target.glob(pattern))}
            if {*target.iterdir()} <= outdated and not Path.cwd().is_relative_to(target) and _exchange(new, target):
                return
            # The folder holds other files, or is a shell's working directory: swap its entries one by one.
            old.mkdir()
            plan = [(entry, old / entry.name) for entry in sorted(outdated) if os.path.lexists(entry)]
            for move in (*plan, *((new / top, target / top) for top in tops)):
                moves.append(move)
                move[0].replace(move[1])
            moves.clear()
        finally:
            for source, destination in reversed(moves):
                if os.path.lexists(destination) and not os.path.lexists(source):
                    destination.rename(source)
            shutil.rmtree(staging, ignore_errors=True)
