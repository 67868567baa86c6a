"""Writing a trained model. Training cannot be repeated as an export can, so less may be replaced."""

import hashlib
from pathlib import Path

from bittrue.files import InputError
from bittrue.files.outputs import Kind, Overwrite, is_same_file
from bittrue.files.paths import write_file


def _checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()


class Saver:
    """It remembers what it has written, so that a training loop can save to one place again and again."""

    def __init__(self, source: Path | None) -> None:
        self._source = source
        self._written: dict[Path, bytes] = {}  # the checksum of each file

    def write(self, path: Path, content: bytes, force: bool) -> None:
        checksum = _checksum(content)
        if self._source is not None and path.is_file() and is_same_file(path, self._source):
            raise InputError(f"{path}: is the file that the model was read from, and would be lost. Save to another.")
        replaceable = (checksum, self._written.get(path.absolute()))
        own = Kind("what this module saved there", lambda found: _checksum(found.read_bytes()) in replaceable)
        Overwrite(force).require_file(path, own)
        write_file(path, content)
        self._written[path.absolute()] = checksum
