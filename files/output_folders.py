"""Folders of outputs, in which only what bittrue wrote and nobody has changed is replaced.

Each command keeps a record in the folder, `.bittrue-COMMAND.json`, with a checksum of each file that it wrote. The next
run replaces or removes the files that still match. Files of other names are the user's, and are left alone.
"""

import glob
import hashlib
import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from bittrue.files.errors import InputError, listing
from bittrue.files.outputs import FORCE, Overwrite, examining
from bittrue.files.paths import MAX_FILE_BYTES, MAX_TEXT_BYTES, whole_copy, write_folder
from bittrue.files.seals import with_unix_line_endings

_FORMAT = "bittrue-written-files"
_VERSION = 1
_TEXT_SUFFIXES = (".py", ".yaml", ".json", ".c", ".cpp", ".h")
_FINE_TUNED = "fine-tuned"  # in place of a checksum, so that the file counts as changed


def _checksum(name: str, content: bytes) -> str:
    if name.endswith(_TEXT_SUFFIXES):
        content = with_unix_line_endings(content)
    return hashlib.sha256(content).hexdigest()


def _is_behind_a_link(folder: Path, name: str) -> bool:
    """bittrue makes no links, so this one is the user's work, whatever it leads to."""
    return Path(os.path.realpath(folder / name)) != Path(os.path.realpath(folder), name)


def _checksum_of_file(folder: Path, name: str) -> str | None:
    path = folder / name
    if _is_behind_a_link(folder, name) or not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
        return None
    return _checksum(name, path.read_bytes())


def _is_taken(folder: Path, name: str) -> bool:
    """Whether writing this file would replace something: the file itself, or what stands where its folder goes."""
    parent = (folder / name).parent
    blocks_parent = parent != folder and (parent.is_symlink() or parent.is_file())
    return blocks_parent or os.path.lexists(folder / name)


def _none_found(folder: Path) -> Mapping[str, bool]:
    return {}


@dataclass(frozen=True)
class FolderKind:
    """The folders that one command writes."""

    command: str
    names: str  # a regular expression for every file that it can write. No record makes it touch another.
    # For a folder without a record, as releases 0.1.0 wrote them: the command's files, and whether each is unchanged
    find_unrecorded: Callable[[Path], Mapping[str, bool]] = _none_found
    member: str = ""  # where several of the command's outputs may share a folder, the name of this one

    @property
    def record_name(self) -> str:
        return f".bittrue-{self.command}-{self.member}.json" if self.member else f".bittrue-{self.command}.json"

    def _read_record(self, folder: Path) -> dict[str, str]:
        """The checksums by file name. A record that is missing or damaged vouches for nothing."""
        if not (folder / self.record_name).is_file():
            return {}
        try:
            with (folder / self.record_name).open("rb") as stream:
                record = json.loads(stream.read(MAX_TEXT_BYTES))
            if (record["format"], record["version"]) != (_FORMAT, _VERSION):
                return {}
            return {name: value for name, value in record["files"].items() if re.fullmatch(self.names, name)}
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
            return {}

    def _earlier_files(self, folder: Path) -> dict[str, bool]:
        """The files that an earlier run has left, and whether each is unchanged."""
        # After an interrupted write, some files are those of the committed copy, which has its own record.
        records = [self._read_record(folder), self._read_record(whole_copy(folder))]
        earlier = {} if records[0] else dict(self.find_unrecorded(folder))
        for record in records:
            for name, checksum in record.items():
                if os.path.lexists(folder / name) and not earlier.get(name):
                    earlier[name] = _checksum_of_file(folder, name) == checksum
        return earlier

    def _refuse(self, folder: Path, foreign: list[str], changed: list[str]) -> None:
        record = self._read_record(folder)
        fine_tuned = [name for name in changed if record.get(name) == _FINE_TUNED]
        edited = [name for name in changed if name not in fine_tuned]
        causes = []
        if foreign:
            causes.append(f"{listing(foreign)} (not known to be written by bittrue {self.command})")
        if fine_tuned:
            causes.append(f"{listing(fine_tuned)} (fine-tuned)")
        if edited and record:
            causes.append(f"{listing(edited)} (changed since bittrue wrote it)")
        elif edited:
            causes.append(f"{listing(edited)} (changed, or with no record to show that it is not)")
        raise InputError(
            f"{folder}: holds {' and '.join(causes)}, which would be overwritten or removed. "
            f"Write to another folder, or add {FORCE}."
        )

    def require_free(
        self, folder: Path, names: Collection[str], overwrite: Overwrite, identical: Collection[str] = ()
    ) -> list[str]:
        """Refuse unless files of these names may be written. Returns the earlier files that would then be stale.

        `identical` names the files that are known to get the content which they have.
        """
        for name in (*names, self.record_name):
            overwrite.require_unprotected(folder / name)
        with examining(folder):
            if folder.exists() and not folder.is_dir():
                raise InputError(f"{folder}: is a file. Name a folder to write.")
            earlier = self._earlier_files(folder)
        stale = [name for name in earlier if name not in names and not overwrite.protects(folder / name)]
        at_risk = [name for name in (*names, *stale) if _is_taken(folder, name) and name not in identical]
        for name in at_risk:
            if (folder / name).is_dir() and not (folder / name).is_symlink():
                raise InputError(f"{folder / name}: is a folder, where a file belongs. Move it away.")
        foreign = [name for name in at_risk if name not in earlier]
        changed = [name for name in at_risk if name in earlier and not earlier[name]]
        if (foreign or changed) and not overwrite.force:
            self._refuse(folder, foreign, changed)
        return stale

    def write(
        self, folder: Path, files: Mapping[str, bytes], overwrite: Overwrite, fine_tuned: Iterable[str] = ()
    ) -> list[str]:
        """Write the files and their record, and remove the earlier run's other files, all or none. Returns those.

        Those named in `fine_tuned` hold the user's own work, so they count as changed from the start.
        """
        checksums = {name: _checksum(name, content) for name, content in files.items()}
        with examining(folder):
            identical = [name for name in files if _checksum_of_file(folder, name) == checksums[name]]
        stale = self.require_free(folder, files, overwrite, identical)
        # An earlier file that is an input of this run stays, and so does its entry.
        kept = {name: value for name, value in self._read_record(folder).items() if overwrite.protects(folder / name)}
        entries = kept | checksums | dict.fromkeys(fine_tuned, _FINE_TUNED)
        record = json.dumps({"format": _FORMAT, "version": _VERSION, "files": entries}, indent=1) + "\n"
        write_folder(folder, {**files, self.record_name: record.encode()}, drop=tuple(map(glob.escape, stale)))
        return stale


def differs_from_record(path: Path, commands: Iterable[str]) -> bool:
    """Whether the folder's records of these commands list the file, and it is as none of them wrote it."""
    kinds = [FolderKind(command, re.escape(path.name)) for command in commands]
    recorded = [checksum for kind in kinds for checksum in kind._read_record(path.parent).values()]
    return bool(recorded) and _checksum(path.name, path.read_bytes()) not in recorded
