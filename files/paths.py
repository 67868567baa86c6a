"""Opening users' files within limits, and writing files so that a failure loses nothing."""

import glob
import os
import re
import secrets
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PureWindowsPath
from typing import BinaryIO

from bittrue.files.errors import BittrueError, InputError, brief

PathLike = str | os.PathLike[str]

MIB = 2**20
MAX_FILE_BYTES = 2048 * MIB  # of anything that is read whole, also after unpacking
MAX_TEXT_BYTES = 8 * MIB

# While a folder is being written, a hidden folder inside it holds two copies of the new files.
_COMMITTED = ".bittrue-committed"
_WHOLE = "whole"  # this copy stays complete, for readers
_MOVING = "moving"  # the files of this copy are moved into place, one by one

WINDOWS_DEVICES = r"con|prn|aux|nul|com\d|lpt\d"
_ILLEGAL_ON_WINDOWS = re.compile(rf'({WINDOWS_DEVICES}) *(\..*)?|.*[<>:"|?*].*|.*[. ]', re.IGNORECASE)
_RENAME_PAUSES = (0.01, 0.05, 0.2, 0.5, 1.0)  # in seconds


def whole_copy(folder: Path) -> Path:
    """The folder that has all the files of the last `write_folder`: this one, unless that write was interrupted."""
    committed = folder / _COMMITTED
    with suppress(OSError):
        if (committed / _WHOLE).is_dir() and not any((committed / x).is_symlink() for x in ("", _WHOLE, _MOVING)):
            return committed / _WHOLE
    return folder


def existing(path: PathLike, what: str, limit: int | None = MAX_FILE_BYTES) -> Path:
    """The path, once it is seen to be a file of 1 to `limit` bytes. `what` names the kind of file in errors."""
    file = Path(path)
    copy = whole_copy(file.parent)
    if copy != file.parent and (copy / file.name).is_file():
        raise InputError(f"{file}: writing its folder was interrupted. Run the command that wrote it again.")
    if file.is_dir():
        raise InputError(f"{file}: the {what} is a folder. Check the path.")
    if not file.is_file():
        found = "is no regular file" if file.exists() else "does not exist"
        raise InputError(f"{file}: the {what} {found}. Check the path.")
    size = file.stat().st_size
    if not size:
        raise InputError(f"{file}: the {what} is empty. Copy or write it again.")
    if limit is not None and size > limit:
        raise InputError(f"{file}: the {what} has {size // MIB} MiB, past the limit of {limit // MIB} MiB.")
    return file


def read_ascii(path: Path, what: str) -> str:
    """For a file in which only the ASCII matters. Latin-1 takes any bytes, and dropping zeros makes UTF-16 readable."""
    content = existing(path, what).read_bytes()
    return content.replace(b"\0", b"").decode("latin-1")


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


def require_legal_name(path: PathLike) -> None:
    """Windows would refuse such a name, or write to a device, to a hidden stream or under another name."""
    if sys.platform == "win32":
        parsed = PureWindowsPath(path)
        for name in parsed.parts[1:] if parsed.anchor else parsed.parts:
            if name != ".." and _ILLEGAL_ON_WINDOWS.fullmatch(name):
                raise InputError(
                    f"{path}: cannot be written, because Windows does not allow the name '{name}'. Choose one that is "
                    'no device such as aux or nul, has none of <>:"|?* and does not end in a dot or a space.'
                )


def _rename(source: Path, target: Path) -> None:
    """Windows refuses while any process has a file open, as a virus scanner briefly has each new one."""
    for pause in _RENAME_PAUSES if sys.platform == "win32" else ():
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(pause)
    source.replace(target)


def _cause(error: OSError) -> str:
    cause = error.strerror or str(error)
    may_be_in_use = sys.platform == "win32" and isinstance(error, PermissionError)
    return f"{cause}; close any program that has it open" if may_be_in_use else cause


def _partial(path: Path) -> Path:
    """A new temporary name beside `path`, to write to before renaming."""
    return path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}.partial")


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def remove_partials(path: Path) -> None:
    """Remove the temporary files that interrupted writers of `path` have left beside it."""
    for partial in list(path.parent.glob(f".{glob.escape(path.name[:100])}.{'[0-9a-f]' * 8}.partial")):
        _remove(partial)


@contextmanager
def _writing(path: PathLike) -> Iterator[Path]:
    require_legal_name(path)
    try:
        target = Path(path).resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        yield target
    except OSError as error:
        raise InputError(f"{path}: cannot be written ({_cause(error)}). Nothing there was changed.") from error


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
        partial = _partial(target)
        try:
            with _durable(partial) as stream:
                yield stream
            _rename(partial, target)
        finally:
            partial.unlink(missing_ok=True)


def write_file(path: PathLike, content: bytes | str) -> None:
    with atomic_file(path) as stream:
        stream.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)


def _drop(folder: Path, pattern: str, kept: Path) -> None:
    """Remove what matches, or lies in a folder that does, unless `kept` has it too. No link is followed."""
    top = Path(pattern).parts[0]
    for entry in sorted({*folder.glob(pattern), *folder.glob(f"{pattern}/*")}):
        relative = entry.relative_to(folder)
        if not os.path.lexists(kept / relative):
            _remove(next((folder / x for x in relative.parents if (folder / x).is_symlink()), entry))
    for entry in list(folder.glob(top)):
        with suppress(OSError):
            entry.rmdir()  # if that has left it empty


def _install(folder: Path, drop: tuple[str, ...]) -> None:
    """Move a committed copy's files into place. Wherever this is stopped, it can be run again."""
    committed = folder / _COMMITTED
    whole = whole_copy(folder)
    if whole != folder:
        for pattern in drop:
            _drop(folder, pattern, whole)
        # Each folder comes before its files. The record of an output folder comes last: until then, the older record
        # must vouch for the older files.
        sources = sorted((committed / _MOVING).rglob("*"), key=lambda path: (path.name.startswith(".bittrue-"), path))
        for source in sources:
            place = folder / source.relative_to(committed / _MOVING)
            if source.is_dir() != (place.is_dir() and not place.is_symlink()):
                _remove(place)
            if source.is_dir():
                place.mkdir(exist_ok=True)
            else:
                _rename(source, place)
    if os.path.lexists(committed):
        _rename(committed, _partial(committed))  # so that no reader meets half of it
    remove_partials(committed)


def _commit(folder: Path, files: dict[str, bytes]) -> None:
    staging = _partial(folder / _COMMITTED)
    try:
        for name, content in files.items():
            for path in (staging / _WHOLE / name, staging / _MOVING / name):
                path.parent.mkdir(parents=True, exist_ok=True)
                with _durable(path) as stream:
                    stream.write(content)
        _rename(staging, folder / _COMMITTED)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def write_folder(path: PathLike, files: dict[str, bytes], drop: tuple[str, ...] = ()) -> None:
    """Put these files in a folder, all or none. What else it holds stays, but for paths that match `drop`.

    One rename commits a complete copy inside the folder. Its files then replace the old ones, which takes no more
    space. If the process is killed meanwhile, `whole_copy` leads readers to the copy, and the next write finishes it.
    """
    with _writing(path) as target:
        if target.exists() and not target.is_dir():
            raise InputError(f"{path}: is a file. Name a folder to write.")
        is_new = not target.exists()
        target.mkdir(exist_ok=True)
        _install(target, drop)
        try:
            _commit(target, files)
            _install(target, drop)
        except BaseException as cause:
            is_committed = whole_copy(target) != target
            with suppress(OSError):
                _install(target, drop)  # after Ctrl-C, there is time to finish
                if is_new:
                    target.rmdir()  # if nothing was committed
            if is_committed and isinstance(cause, OSError):
                raise InputError(
                    f"{path}: not all of its files could be replaced ({cause}). Put that right, and write it again."
                ) from cause
            raise
