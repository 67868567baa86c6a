"""What makes a folder a golden set. The pytest plugin asks while collecting, so nothing heavy is imported."""

import hashlib
import json
import os
import zipfile
from collections.abc import Iterable, Iterator
from numbers import Integral
from pathlib import Path
from typing import Any

from bittrue.files import InputError, warn
from bittrue.files.paths import MAX_FILE_BYTES, PathLike, whole_copy

MANIFEST, LAYERS, FORMAT = "golden.json", "layers.npz", "bittrue-golden"
MOST_VECTORS = 1024
STORED_MODEL = "The stored model of a bittrue golden set."  # its doc_string, which is among the first bytes
OWN_FILES = (MANIFEST, LAYERS, "model.onnx", "data.json", "test_data_set_*/*.pb")


def _start(path: Path, size: int = 200) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as stream:
        return stream.read(min(size, path.stat().st_size))


def _holds_only_layers(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return {name.partition("/")[0] for name in archive.namelist()} - {"tail"} == {"layer"}
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
        return False


def _is_stored_model(model: Path) -> bool:
    """Whether a `model.onnx` without a set around it is a set's, and no ordinary export.

    Since format 3 it says so. An earlier one is like any export of its release, so it is taken for a set's if it is
    alone in its folder, and that folder lies beside a set or in a folder named `golden`.
    """
    start = _start(model)
    if STORED_MODEL.encode() in start:
        return True
    if b"bittrue" not in start or any(path.is_file() and path != model for path in model.parent.glob("[!.]*")):
        return False
    folder = model.parent.resolve()
    if "golden" not in folder.parts[-3:] and not any(folder.parent.glob(f"*/{MANIFEST}")):
        return False
    content = _start(model, MAX_FILE_BYTES)
    return b"bittrue.graph" not in content or b'{"version":1,' in content


def holds_a_set(folder: Path) -> bool:
    """Also one that has lost files; not another tool's `golden.json` or test data, nor a case of `--reduce`."""
    folder = whole_copy(folder)
    manifest, layers, model, tolerances = (folder / name for name in OWN_FILES[:4])
    vectors = sorted(folder.glob("test_data_set_*/"))
    has_test_data = bool(vectors) or _start(tolerances) == b'{"atol": 0, "rtol": 0}'
    if os.path.lexists(manifest) and (FORMAT.encode() in _start(manifest) or not manifest.is_file()):
        return True
    if sum(map(os.path.lexists, (manifest, layers))) + (has_test_data or os.path.lexists(model)) > 1:
        return True
    if layers.is_file():
        return _holds_only_layers(layers)
    if not has_test_data:
        return _is_stored_model(model)
    if _start(model):
        return b"bittrue" in _start(model) and b"reduced layer" not in _start(model, MAX_FILE_BYTES)
    tensors = (_start(path) for vector in vectors for path in vector.glob("*.pb"))
    return not vectors or any(b"input0" in x or b"output0" in x for x in tensors)


def _folders(top: Path) -> Iterator[Path]:
    """Each folder once, however many links lead to it."""

    def unreadable(error: OSError) -> None:
        raise InputError(
            f"{error.filename}: cannot be searched for golden sets ({error.strerror}). "
            "Make it readable, or name only the folders that hold sets."
        ) from error

    seen = set()
    for name, children, files in os.walk(top, onerror=unreadable, followlinks=True):
        folder = Path(name)
        real = folder.resolve()
        if real in seen:
            children.clear()
            continue
        seen.add(real)
        children[:] = sorted(x for x in children if x[0] != "." and not real.is_relative_to((folder / x).resolve()))
        for path in (folder / x for x in sorted(files) if x[0] != "."):
            if path.is_symlink() and not path.exists():
                warn(f"{path}: is a link that leads nowhere. If it led to a golden set, that set is not checked.")
        yield folder


def find(paths: Iterable[PathLike]) -> list[Path]:
    """The sets in and below these folders. Each path must lead to at least one."""
    found: dict[Path, Path] = {}
    for path in map(Path, paths):
        top = path.parent if path.name == MANIFEST else path
        if not top.is_dir():
            raise InputError(f"{path}: is no folder. Name one that holds golden sets.")
        below = list(filter(holds_a_set, _folders(top)))
        if not below:
            raise InputError(f"{path}: holds no golden set. Record one with: bittrue golden record MODEL ... -o {top}")
        found |= {folder.resolve(): folder for folder in below}
    if not found:
        raise InputError("no folder is named, so there is no golden set to check.")
    return list(found.values())


def seal(manifest: dict[str, Any]) -> str:
    """Of the content rather than the bytes, so that line endings and a formatter's white space do not matter."""
    content = json.dumps({key: value for key, value in manifest.items() if key != "checksum"}, sort_keys=True)
    return hashlib.sha256(content.encode()).hexdigest()


def require_count(vectors: object) -> None:
    if not isinstance(vectors, Integral) or not 1 <= int(vectors) <= MOST_VECTORS:
        raise InputError(f"vectors is {vectors!r}, and a golden set holds 1 to {MOST_VECTORS:,}.")
