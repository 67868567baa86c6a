"""A folder of files of data. If it has subfolders, those are the classes, in sorted order and empty or not."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bittrue.files import InputError, listing, warn
from bittrue.files.labels import Classes, Labels
from bittrue.files.stored import HeldArray

_MADE_BY_THE_SYSTEM = ("__macosx", "__pycache__", "thumbs.db", "desktop.ini")


def _entries(folder: Path) -> list[Path]:
    """Sorted by name as Python sorts text, and so as torchvision's ImageFolder does, on every system."""
    try:
        entries = sorted(folder.iterdir(), key=lambda entry: entry.name)
    except OSError as error:
        raise InputError(f"{folder}: cannot be listed ({error.strerror}). Check its permissions.") from error
    return [entry for entry in entries if entry.name[0] != "." and entry.name.lower() not in _MADE_BY_THE_SYSTEM]


def files_in(folder: Path, parents: tuple[Path, ...] = ()) -> Iterator[Path]:
    """All files that are not hidden, at any depth. A folder's own come before those of its subfolders."""
    resolved = folder.resolve()
    if resolved in parents:
        raise InputError(f"{folder}: is a link to a folder that it lies in. Remove the link.")
    entries = _entries(folder)
    subfolders = [entry for entry in entries if entry.is_dir()]
    yield from (entry for entry in entries if not entry.is_dir())
    for subfolder in subfolders:
        yield from files_in(subfolder, (*parents, resolved))


@dataclass(frozen=True)
class DataFolder:
    path: Path
    files: Sequence[Path]  # of data

    def _class_names(self) -> tuple[str, ...]:
        names = tuple(entry.name for entry in _entries(self.path) if entry.is_dir())
        if not names:
            raise InputError(
                f"{self.path}: has no subfolders, and so gives no labels. Put the files of each class in a subfolder, "
                "or name a file of labels with --labels."
            )
        return names

    def _doubt(self) -> str | None:
        """Subfolders such as train/ and test/ each hold the same classes."""
        inner_folders: dict[str, set[str]] = {}
        for file in self.files:
            outer, *inner = file.relative_to(self.path).parts
            if len(inner) < 2:
                return None
            inner_folders.setdefault(outer, set()).add(inner[0])
        shared = set.intersection(*inner_folders.values())
        if len(shared) < 2:
            return None
        return (
            f"its classes can be {listing(inner_folders, 4)} or, one level down, {listing(sorted(shared), 4)}. List "
            f"the first with --classes, or for the second name one subfolder, such as {self.path / min(inner_folders)}."
        )

    def labels(self, counts: Sequence[int]) -> Labels:
        """`counts` has the number of inputs in each file."""
        remedy = "Give each of the model's classes one subfolder, even an empty one, or list them with --classes."
        classes = Classes(self._class_names(), str(self.path), remedy, self._doubt())
        unclassified = [file for file in self.files if file.parent == self.path]
        if unclassified:
            raise InputError(
                f"{unclassified[0]}: lies in no class's subfolder. Move it into one, or out of the folder."
            )
        names = [file.relative_to(self.path).parts[0] for file in self.files]
        return Labels([HeldArray.of(self.path, None, np.repeat(names, counts))], classes)


def with_files_of(path: Path, files: Sequence[Path], suffixes: Collection[str]) -> DataFolder:
    """The folder, with those of its `files` that have these suffixes."""
    strays = [file.relative_to(path) for file in files if file.suffix.lower() not in suffixes]
    if strays:
        warn(f"{path}: {len(strays)} file(s) of other types are left out: {listing(strays, 3)}.")
    return DataFolder(path, [file for file in files if file.suffix.lower() in suffixes])
