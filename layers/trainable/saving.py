"""What the `save` of a trainable model may replace.

A training loop saves to one place again and again, and so does a script that is run anew. Any other file may be all
that is left of another model.
"""

import hashlib
from pathlib import Path

from bittrue.files import InputError
from bittrue.files.outputs import Kind, Overwrite, is_same_file
from bittrue.files.paths import write_file
from bittrue.layers.trainable.stored import WeightFile

_checksums: dict[Path, bytes] = {}  # of each file that this program has saved


def _checksum(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()


def remember_as_saved(path: Path) -> None:
    _checksums[path.resolve()] = _checksum(path)


def is_as_saved(path: Path) -> bool:
    """Whether this program has saved the file, and nobody has changed it since."""
    return path.resolve() in _checksums and path.is_file() and _checksums[path.resolve()] == _checksum(path)


def save_file(file: WeightFile, path: Path, content: bytes, force: bool) -> None:
    """`content` is that of `file` with trained weights."""
    is_source = file.source is not None and path.is_file() and is_same_file(path, file.source)
    if is_source and path.read_bytes() == content:
        return
    if is_source and not is_as_saved(path):
        raise InputError(f"{path}: is the file that the model was read from, and would be lost. Save to another.")
    replaceable = Kind("this model with other weights", lambda found: is_as_saved(found) or file.is_alike(found))
    Overwrite(force).require_file(path, replaceable)
    write_file(path, content)
    remember_as_saved(path)
