"""A golden set on disk. `docs/golden.md` describes the format; every later release must read it."""

import hashlib
import json
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from bittrue.graph.errors import InputError, listing
from bittrue.graph.ops import Shape
from bittrue.importer import arrays
from bittrue.importer.files import MAX_FILE_BYTES, MAX_TEXT_BYTES, PathLike, existing, inside, reading, write_folder
from bittrue.importer.values import Batch, shapes_of, to_chip
from bittrue.simulator import test_data
from bittrue.simulator.golden.seal import seal
from bittrue.simulator.module_runner import Run
from bittrue.simulator.onnx_file import read_onnx

MANIFEST, LAYERS = "golden.json", "layers.npz"
_OWN = (MANIFEST, LAYERS, test_data.MODEL, test_data.TOLERANCES, test_data.VECTOR_FOLDERS)
FORMAT, VERSION = "bittrue-golden", 1
_RESTORE = "Restore the set from version control, or record it again with --force."
# A type stands for itself, a list for its elements, a dict for these keys, and the key `...` for any key.
_SCHEMA: dict[Any, Any] = {
    "options": {"device": str, "avg_pool_rounding": bool},
    "libraries": {...: str},
    "mode": str,
    "inputs": int,
    "outputs": [{"final_scale": range(-64, 65), "host": bool}],
    "stops_before_tail": bool,
    "tail": [str],
    "vectors": [str],
    "layers": {...: {...: str | int | list | None}},
    "files": {...: str},
}
_SOURCES = {"model": str, "checkpoint": str, "factory": str | None, "args": {...: str}, "checksums": {...: str}}


@dataclass(frozen=True)
class GoldenSet:
    folder: Path
    manifest: dict[str, Any]
    model: onnx.ModelProto
    inputs: Batch
    expected: Run

    @property
    def input_shapes(self) -> tuple[Shape, ...]:
        return shapes_of(self.inputs)

    @property
    def output_shapes(self) -> set[Shape]:
        return {y.shape[1:] for y in self.expected.outputs}

    @property
    def layer_names(self) -> list[str]:
        return list(self.expected.layers)

    @property
    def has_tail(self) -> bool:
        return self.manifest["stops_before_tail"] or any(x["host"] for x in self.manifest["outputs"])


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def write(folder: PathLike, manifest: dict[str, Any], files: dict[str, bytes]) -> None:
    whole = {"format": FORMAT, "version": VERSION, **manifest, "files": {name: sha256(x) for name, x in files.items()}}
    text = json.dumps({**whole, "checksum": seal(whole)}, indent=1) + "\n"
    write_folder(folder, {**files, MANIFEST: text.encode()}, drop=(test_data.VECTOR_FOLDERS,))


def require_vacant(folder: Path) -> None:
    if taken := [path.name for pattern in _OWN for path in folder.glob(pattern)]:
        raise InputError(
            f"{folder}: holds {taken[0]} already. Use `golden update` to record the same inputs again, "
            "or --force (force=True) to start afresh."
        )


def source_files(folder: Path, sources: dict[str, Any] | None) -> list[Path]:
    """The model file and the checkpoint, if there are sources."""
    return [Path(os.path.normpath(folder.resolve() / sources[key])) for key in ("model", "checkpoint") if sources]


def require_apart(folder: Path, *written: PathLike | None, sources: Sequence[Path] = ()) -> None:
    """A report or a header may lie in a set's folder, but not in the place of one of its files or of a source."""
    for path in filter(None, written):
        target = Path(path).resolve()
        if target in (x.resolve() for x in sources):
            raise InputError(f"{path}: is a source of {folder}, and would be overwritten. Write to another file.")
        if any(x.parent == folder.resolve() and x.match(own) for x in (target, target.parent) for own in _OWN):
            raise InputError(f"{path}: is a file of the golden set, and would be overwritten. Write to another file.")


def holds_a_set(folder: Path) -> bool:
    """Also one that has lost files; not another tool's `golden.json`."""
    present = [(folder / name).exists() for name in (MANIFEST, LAYERS, test_data.MODEL, "test_data_set_0")]
    if present[0] and (any(present[1:]) or not (folder / MANIFEST).is_file()):
        return True
    if present[0]:
        with (folder / MANIFEST).open("rb") as stream:
            return FORMAT.encode() in stream.read(200)
    return present[1] and any(present[2:])


def find(paths: Iterable[PathLike]) -> list[Path]:
    """The sets in and below these folders. Each path must lead to at least one."""
    found: list[Path] = []
    for path in map(Path, paths):
        top = path.parent if path.name == MANIFEST else path
        if not top.is_dir():
            raise InputError(f"{path}: is no folder. Name one that holds golden sets.")
        below = []
        for folder, children, _ in os.walk(top):
            children[:] = sorted(child for child in children if not child.startswith("."))
            below += [Path(folder)] if holds_a_set(Path(folder)) else []
        if not below:
            raise InputError(f"{path}: holds no golden set. Record one with: bittrue golden record MODEL ... -o {path}")
        found += below
    if not found:
        raise InputError("no folder is named, so there is no golden set to check.")
    return list({folder.resolve(): folder for folder in found}.values())


def _conforms(value: Any, form: Any) -> bool:
    if isinstance(form, list):
        return isinstance(value, list) and all(_conforms(element, form[0]) for element in value)
    if isinstance(form, dict):
        wanted = dict.fromkeys(value, form[...]) if ... in form and isinstance(value, dict) else form
        return isinstance(value, dict) and all(key in value and _conforms(value[key], x) for key, x in wanted.items())
    return value in form if isinstance(form, range) else isinstance(value, form)


def read_manifest(folder: Path) -> dict[str, Any]:
    path = existing(folder / MANIFEST, "golden set's manifest", MAX_TEXT_BYTES)
    with reading(path, "a golden set's manifest"):
        manifest = json.loads(path.read_bytes())
        if manifest["format"] != FORMAT:
            raise ValueError("bittrue did not write it")
        if manifest["version"] != VERSION:
            raise InputError(
                f"{path}: has format version {manifest['version']}, and this bittrue reads {VERSION}. Upgrade bittrue."
            )
        for name in manifest["files"]:
            inside(folder, name, f"{path}: its file")
        if manifest["checksum"] != seal(manifest):
            raise InputError(f"{path}: was edited: its checksum is wrong. {_RESTORE}")
        schema = _SCHEMA if manifest["sources"] is None else {**_SCHEMA, "sources": _SOURCES}
        if wrong := [key for key, form in schema.items() if not _conforms(manifest[key], form)]:
            raise ValueError(f"{listing(wrong)} is malformed")
    return manifest


def named_sources(folder: Path) -> list[Path]:
    """Even those of a set that was edited or is of a later format, as far as they can be made out."""
    try:
        sources = json.loads(existing(folder / MANIFEST, "manifest", MAX_TEXT_BYTES).read_bytes())["sources"]
        return [path.resolve() for path in source_files(folder, sources)]  # fails here for an impossible name
    except (InputError, OSError, ValueError, KeyError, TypeError, RecursionError):
        return []


def read(folder: Path) -> GoldenSet:
    manifest = read_manifest(folder)
    count, listed = len(manifest["vectors"]), manifest["files"]
    for name, checksum in listed.items():
        if sha256(existing(folder / name, "golden file").read_bytes()) != checksum:
            raise InputError(f"{folder / name}: was edited or cut short: its checksum is wrong. {_RESTORE}")
    present = (path.relative_to(folder).as_posix() for path in sorted(folder.glob(f"{test_data.VECTOR_FOLDERS}/*.pb")))
    if strangers := [name for name in present if name not in listed]:
        raise InputError(f"{folder}: {listing(strangers)} is not part of the recording. {_RESTORE}")

    def vouched(name: str) -> Path:
        if name not in listed:
            raise ValueError(f"it has no checksum for {name}")
        return folder / name

    def stacked(side: str, index: int) -> np.ndarray:
        paths = (vouched(test_data.tensor_file(vector, side, index)) for vector in range(count))
        return np.concatenate([test_data.read_tensor(path.read_bytes()) for path in paths])

    with reading(folder / MANIFEST, "a golden set"):
        inputs = tuple(to_chip(stacked("input", index)) for index in range(manifest["inputs"]))
        outputs = [stacked("output", index) for index in range(len(manifest["outputs"]))]
        stored = arrays.stored_arrays(vouched(LAYERS))
        if sum(math.prod(x.shape) * x.dtype.itemsize for x in stored.values()) > MAX_FILE_BYTES:
            raise InputError(f"{folder / LAYERS}: unpacks to more than the limit of {MAX_FILE_BYTES // 2**20} MiB.")
        layers = {name.removeprefix("layer/"): array.whole() for name, array in stored.items()}
        if (
            not (inputs and outputs)
            or layers.keys() != manifest["layers"].keys()
            or {len(x) for x in layers.values()} != {count}
        ):
            raise ValueError("its layers and vectors do not agree")
        return GoldenSet(folder, manifest, read_onnx(vouched(test_data.MODEL)), inputs, Run(outputs, layers))
