"""How a set names files outside itself, and the rule that nothing is written over a set's files or its sources."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from bittrue.files import InputError, PathLike, onnx_cases
from bittrue.simulator.golden.finding import OWN_FILES


def to_stored_path(folder: Path, file: Path) -> str:
    """How the set in `folder` names a file. A link to a file stays a link.

    The folders are resolved, because `..` follows the real ones.
    """
    path = file.parent.resolve() / file.name
    with suppress(ValueError):  # on Windows, no relative path leads to another drive
        path = Path(os.path.relpath(path, folder.resolve()))
    return path.as_posix()


def from_stored_path(folder: Path, stored: str) -> Path:
    """The file that the set in `folder` names so."""
    return Path(os.path.normpath(folder.resolve() / stored))


def source_files(folder: Path, sources: dict[str, Any] | None) -> list[Path]:
    """The model file and then any checkpoint. `sources` is the manifest's entry of that name."""
    if not sources:
        return []
    return [from_stored_path(folder, sources[key]) for key in ("model", "checkpoint") if sources[key]]


def _is_part_of_set(path: Path, folder: Path) -> bool:
    """Whether the path is that of one of the set's files or vector folders, or lies in one. Both are resolved."""
    patterns = (*OWN_FILES, onnx_cases.VECTOR_FOLDERS)
    entries = [entry for entry in (path, path.parent) if entry.parent == folder]
    return any(entry.match(pattern) for entry in entries for pattern in patterns)


def require_apart(folder: Path, *written: PathLike | None, sources: Sequence[Path] = ()) -> None:
    """A report or a header may lie in a set's folder, but not in the place of one of its files or of a source."""
    for path in filter(None, written):
        real_path = Path(path).resolve()
        if any(real_path == source.resolve() for source in sources):
            raise InputError(f"{path}: is a source of {folder}, and would be overwritten. Write to another file.")
        if _is_part_of_set(real_path, folder.resolve()):
            raise InputError(f"{path}: is a file of the golden set, and would be overwritten. Write to another file.")
