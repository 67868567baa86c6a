"""The one rule on what an output may replace. Every writer asks here before it starts its work.

- A file may replace an earlier output of its kind, which is told by the content. `output_kinds.py` has the kinds.
- In a folder, only what bittrue wrote and nobody has changed is replaced. `output_folders.py` keeps that record.
- `force` lifts both conditions, but never lets an output replace an input.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from bittrue.files.errors import InputError
from bittrue.files.paths import PathLike, require_legal_name

FORCE = "--force (force=True in Python)"


@dataclass(frozen=True)
class Kind:
    """A kind of output file."""

    description: str  # completes the sentence "The file is not ..."
    recognizes: Callable[[Path], bool]  # by the content. It may raise anything for a file of another format.

    def includes(self, path: Path) -> bool:
        try:
            return self.recognizes(path)
        except Exception:  # a parser has failed, so the file is damaged or something else
            return False


def _comparable(path: Path) -> str:
    """For a file that does not exist yet. The usual file systems of Windows and macOS ignore letter case."""
    real_path = os.path.realpath(path)
    return real_path.lower() if sys.platform in ("win32", "darwin") else real_path


def is_same_file(first: Path, second: Path) -> bool:
    """Also through links, in another letter case where the file system ignores that, and before either exists."""
    try:
        return first.samefile(second)
    except OSError:
        return _comparable(first) == _comparable(second)


@contextmanager
def examining(path: Path) -> Iterator[None]:
    """Around the checks of an output's place. Missing folders are no obstacle: they are made when it is written."""
    require_legal_name(path)
    try:
        for parent in path.parents:
            if parent.is_file():
                raise InputError(f"{path}: cannot be written, because {parent} is a file. Name another place.")
        yield
    except OSError as error:
        raise InputError(f"{path}: cannot be written ({error.strerror}). Nothing there was changed.") from error


@dataclass(frozen=True)
class Overwrite:
    """What one command or call may overwrite."""

    force: bool = False
    protected: tuple[Path, ...] = ()  # its inputs, and its other outputs

    def protecting(self, *paths: PathLike | None) -> "Overwrite":
        added = [Path(path) for path in paths if path is not None]
        return replace(self, protected=(*self.protected, *added))

    def protects(self, path: PathLike) -> bool:
        return any(is_same_file(Path(path), other) for other in self.protected)

    def require_unprotected(self, path: PathLike) -> None:
        if self.protects(path):
            raise InputError(
                f"{path}: is named twice in this command, and would be overwritten. Write to another place."
            )

    def require_file(self, path: PathLike, kind: Kind) -> None:
        """Refuse unless an output of this kind may be written at `path`. A link is judged by what it leads to."""
        file = Path(path)
        self.require_unprotected(file)
        with examining(file):
            if not file.exists():
                return
            if not file.is_file():
                raise InputError(f"{file}: is a folder or a device. Name a file to write.")
            is_empty = file.stat().st_size == 0  # as from mktemp: there is nothing to lose
        if self.force or is_empty or kind.includes(file):
            return
        raise InputError(
            f"{file}: is not {kind.description}, and would be overwritten. Write to another file, or add {FORCE}."
        )


UNFORCED = Overwrite()
