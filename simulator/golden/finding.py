"""Find the golden sets in a tree of folders.

A set that has lost files must be found too, so that it fails and does not vanish. Other tools' test data and ordinary
exports have files of the same names, so the files' first bytes decide. The pytest plugin asks while it collects tests,
so nothing heavy is imported.
"""

import hashlib
import json
import os
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from bittrue.files import InputError, shell, warn
from bittrue.files.paths import MAX_FILE_BYTES, PathLike, whole_copy

MANIFEST = "golden.json"
LAYERS = "layers.npz"
_MODEL = "model.onnx"
_TOLERANCES = "data.json"
OWN_FILES = (MANIFEST, LAYERS, _MODEL, _TOLERANCES, "test_data_set_*/*.pb")

FORMAT = "bittrue-golden"  # among the manifest's first bytes
STORED_MODEL_MARK = "The stored model of a bittrue golden set."  # its doc_string, which is among the first bytes
HEADER_MARK = "/* Golden vectors, written by bittrue."  # how a set's C header starts

# Files of these kinds beside a `model.onnx` show a folder in which somebody works on a model.
_WORKING_SUFFIXES = (".py", ".yaml", ".yml", ".tar", ".pth", ".pt", ".onnx", ".tflite", ".npy", ".npz")


def seal(manifest: dict[str, Any]) -> str:
    """The manifest's checksum. It covers the content and not the bytes, so white space does not count."""
    content = {key: value for key, value in manifest.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _first_bytes(path: Path, size: int = 200) -> bytes:
    """Empty if there is no such file."""
    if not path.is_file():
        return b""
    with path.open("rb") as stream:
        return stream.read(min(size, path.stat().st_size))


def _holds_only_layers(path: Path) -> bool:
    """Whether the archive's arrays are named as in a set's `layers.npz`."""
    try:
        with zipfile.ZipFile(path) as archive:
            prefixes = {name.partition("/")[0] for name in archive.namelist()}
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
        return False
    return prefixes in ({"layer"}, {"layer", "tail"})


def _lies_where_sets_do(folder: Path) -> bool:
    """Whether the folder lies beside a set, or up to two levels below a folder named `golden`."""
    folder = folder.resolve()
    return "golden" in folder.parts[-3:] or any(folder.parent.glob(f"*/{MANIFEST}"))


def _is_working_folder(model: Path) -> bool:
    """Whether the model's folder also has sources, data or other exports, and no header of golden vectors."""
    others = [path for path in model.parent.glob("[!.]*") if path.is_file() and path != model]
    if not any(path.suffix.lower() in _WORKING_SUFFIXES for path in others):
        return False
    headers = [path for path in others if path.suffix.lower() == ".h"]
    return not any(_first_bytes(path).startswith(HEADER_MARK.encode()) for path in headers)


def _is_stored_model(model: Path) -> bool:
    """Whether a `model.onnx` without a set around it is a set's, and no ordinary export.

    Since format 3 it says so. An earlier one is like any export of its release, so its surroundings decide.
    """
    start = _first_bytes(model)
    if STORED_MODEL_MARK.encode() in start:
        return True
    if b"bittrue" not in start or not _lies_where_sets_do(model.parent) or _is_working_folder(model):
        return False
    content = _first_bytes(model, MAX_FILE_BYTES)
    is_of_earlier_release = b"bittrue.graph" not in content or b'{"version":1,' in content
    return is_of_earlier_release


def _is_own_test_data(model: Path, vector_folders: list[Path]) -> bool:
    """For a folder of ONNX test data that has neither a manifest nor layers. A case of `--reduce` is no set."""
    start = _first_bytes(model)
    if start:
        return b"bittrue" in start and b"reduced layer" not in _first_bytes(model, MAX_FILE_BYTES)
    if not vector_folders:
        return True
    tensor_starts = (_first_bytes(path) for vector in vector_folders for path in vector.glob("*.pb"))
    return any(b"input0" in start or b"output0" in start for start in tensor_starts)


def holds_a_set(folder: Path) -> bool:
    """Whether the folder holds a golden set, or what is left of one."""
    folder = whole_copy(folder)
    manifest = folder / MANIFEST
    layers = folder / LAYERS
    model = folder / _MODEL
    if os.path.lexists(manifest) and (FORMAT.encode() in _first_bytes(manifest) or not manifest.is_file()):
        return True
    vector_folders = sorted(folder.glob("test_data_set_*/"))
    has_test_data = bool(vector_folders) or _first_bytes(folder / _TOLERANCES) == b'{"atol": 0, "rtol": 0}'
    parts_present = [os.path.lexists(manifest), os.path.lexists(layers), has_test_data or os.path.lexists(model)]
    if sum(parts_present) > 1:
        return True
    if layers.is_file():
        return _holds_only_layers(layers)
    if has_test_data:
        return _is_own_test_data(model, vector_folders)
    return _is_stored_model(model)


def _refuse_unreadable(error: OSError) -> None:
    raise InputError(
        f"{error.filename}: cannot be searched for golden sets ({error.strerror}). "
        "Make it readable, or name only the folders that hold sets."
    ) from error


def _visible(names: Iterable[str]) -> list[str]:
    return sorted(name for name in names if not name.startswith("."))


def _folders_below(top: Path) -> Iterator[Path]:
    """Each folder once, however many links lead to it. A link to a folder above itself is not followed."""
    visited = set()
    for name, children, files in os.walk(top, onerror=_refuse_unreadable, followlinks=True):
        folder = Path(name)
        real_folder = folder.resolve()
        if real_folder in visited:
            children.clear()
            continue
        visited.add(real_folder)
        children[:] = [
            child for child in _visible(children) if not real_folder.is_relative_to((folder / child).resolve())
        ]
        for file in _visible(files):
            path = folder / file
            if path.is_symlink() and not path.exists():
                warn(f"{path}: is a link that leads nowhere. If it led to a golden set, that set is not checked.")
        yield folder


def find(paths: Iterable[PathLike]) -> list[Path]:
    """The sets in and below these folders. Each path must lead to at least one."""
    by_real_path: dict[Path, Path] = {}
    for path in map(Path, paths):
        top = path.parent if path.name == MANIFEST else path
        if not top.is_dir():
            raise InputError(f"{path}: is no folder. Name one that holds golden sets.")
        sets = [folder for folder in _folders_below(top) if holds_a_set(folder)]
        if not sets:
            command = f"bittrue golden record MODEL ... -o {shell.quoted(top)}"
            raise InputError(f"{path}: holds no golden set. Record one with: {command}")
        by_real_path |= {folder.resolve(): folder for folder in sets}
    if not by_real_path:
        raise InputError("no folder is named, so there is no golden set to check.")
    return list(by_real_path.values())
