"""A golden set on disk. `docs/golden.md` describes the format; every later release must read it."""

import hashlib
import json
import math
import os
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from bittrue.files import InputError, arrays, listing, onnx_cases
from bittrue.files.onnx_reading import read_onnx
from bittrue.files.paths import (
    MAX_FILE_BYTES,
    MAX_TEXT_BYTES,
    PathLike,
    existing,
    inside,
    reading,
    whole_copy,
    write_folder,
)
from bittrue.files.values import Array, Arrays, Batch, Shape, shapes_of, to_chip
from bittrue.graph.model import Interface, Run
from bittrue.simulator.golden.finding import FORMAT, LAYERS, MANIFEST, OWN_FILES, holds_a_set, seal
from bittrue.targets.finding import find_target
from bittrue.targets.tflite_micro.target import renamed_since_d5b9320

VERSION = 3
_VECTOR_FILES = f"{onnx_cases.VECTOR_FOLDERS}/*.pb"
_RESTORE = "Restore the set from version control, or record it again with `bittrue golden record --force`."


@dataclass(frozen=True)
class GoldenSet:
    folder: Path
    manifest: dict[str, Any]
    model: onnx.ModelProto
    inputs: Batch
    expected: Run
    tail_results: dict[int, Array]  # by output: the integers and truth values that the stored model stops before

    @property
    def input_shapes(self) -> tuple[Shape, ...]:
        return shapes_of(self.inputs)

    @property
    def interface(self) -> Interface:
        layers = {name: y.shape[1:] for name, y in self.expected.layers.items()}
        types = tuple(x.dtype.name for x in self.inputs) if self.keeps_types else None
        return Interface(self.input_shapes, tuple(y.shape[1:] for y in self.expected.outputs), layers, types)

    @property
    def keeps_types(self) -> bool:
        """Whether its inputs and outputs have the model's own types, and not those of simulate mode."""
        return _keeps_types(self.manifest)

    @property
    def has_tail(self) -> bool:
        return self.manifest["stops_before_tail"] or any(x["host"] for x in self.manifest["outputs"])

    @property
    def tail_checksum(self) -> str:
        """The start of the checksum of the tail's nodes, if it was recorded from a file that holds them."""
        value = next((x["value"] for x in self.manifest.get("returns", ())), "")
        return value.rpartition("#")[2].rstrip(")") if value.startswith("onnx(") else ""


def _keeps_types(manifest: dict[str, Any]) -> bool:
    return not find_target(manifest["options"]["device"]).has_simulate_mode


def _upgrade_format_2(manifest: dict[str, Any]) -> None:
    """For standard int8, that format had another meaning of the device's name, and no brackets around a layer's."""
    device = manifest["options"]["device"]
    manifest["options"]["device"] = renamed_since_d5b9320(device)
    if manifest["options"]["device"] != device:
        for output in manifest["returns"]:
            output["value"] = f"<{output['value']}>"


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def write(folder: PathLike, manifest: dict[str, Any], files: dict[str, bytes], headers: dict[str, bytes]) -> None:
    """`headers` are written together with the set, but are no part of it."""
    whole = {"format": FORMAT, "version": VERSION, **manifest, "files": {name: sha256(x) for name, x in files.items()}}
    text = json.dumps({**whole, "checksum": seal(whole)}, indent=1) + "\n"
    if len(text) > MAX_TEXT_BYTES:
        raise InputError(f"{folder}: its {MANIFEST} would be past the limit of {MAX_TEXT_BYTES // 2**20} MiB.")
    write_folder(folder, {**headers, **files, MANIFEST: text.encode()}, drop=(_VECTOR_FILES,))


def require_vacant(folder: Path) -> None:
    taken = [path.relative_to(whole_copy(folder)) for own in OWN_FILES for path in whole_copy(folder).glob(own)]
    if not taken:
        return
    remedy = "Name another folder, or use --force (force=True) to replace that."
    if holds_a_set(folder):
        remedy = "Use --force (force=True) to start afresh."
        with suppress(InputError):
            remedy += f" {update_advice(read(folder))} to record the same inputs again."
    raise InputError(f"{folder}: holds {taken[0]} already. {remedy}")


def update_advice(golden: GoldenSet) -> str:
    """The start of a sentence. Without sources, the command has nothing to load."""
    if golden.manifest["sources"] is None:
        return (
            "With no sources for `bittrue golden update` to load, run `pytest --golden-update` "
            "or pass the model to `bittrue.golden.update`"
        )
    return f"Run `bittrue golden update {shlex.quote(golden.folder.as_posix())}`"


def path_from(folder: Path, file: Path) -> str:
    """How a set names a file. A link to a file stays a link; the folders are resolved, as `..` follows real ones."""
    path = file.parent.resolve() / file.name
    with suppress(ValueError):  # on Windows, no relative path leads to another drive
        path = Path(os.path.relpath(path, folder.resolve()))
    return path.as_posix()


def path_in(folder: Path, stored: str) -> Path:
    """The file that a set names so."""
    return Path(os.path.normpath(folder.resolve() / stored))


def source_files(folder: Path, sources: dict[str, Any] | None) -> list[Path]:
    """The model file and the checkpoint, if there are sources."""
    return [path_in(folder, sources[key]) for key in ("model", "checkpoint") if sources and sources[key]]


def require_apart(folder: Path, *written: PathLike | None, sources: Sequence[Path] = ()) -> None:
    """A report or a header may lie in a set's folder, but not in the place of one of its files or of a source."""
    for path in filter(None, written):
        target = Path(path).resolve()
        if target in (x.resolve() for x in sources):
            raise InputError(f"{path}: is a source of {folder}, and would be overwritten. Write to another file.")
        own = (*OWN_FILES, onnx_cases.VECTOR_FOLDERS)
        if any(x.parent == folder.resolve() and x.match(name) for x in (target, target.parent) for name in own):
            raise InputError(f"{path}: is a file of the golden set, and would be overwritten. Write to another file.")


def _require_types(manifest: dict[str, Any]) -> None:
    """Past the checksum, only a forged manifest fails here."""
    options, sources, outputs = manifest["options"], manifest["sources"], manifest["outputs"]
    texts = [
        manifest["mode"],
        options["device"],
        manifest.get("c_header") or "",
        *manifest["tail"],
        *manifest["vectors"],
    ]
    texts += [*manifest["libraries"].values(), *manifest["files"].values()]
    texts += [x[key] for x in (manifest["returns"] if manifest["version"] > 1 else ()) for key in ("name", "value")]
    if sources is not None:
        texts += [sources["model"], sources["checkpoint"] or "", sources["factory"] or ""]
        texts += [*sources["args"].values(), *sources["checksums"].values()]
    flags = [options["avg_pool_rounding"], manifest["stops_before_tail"], *(x["host"] for x in outputs)]
    kinds = [(str, texts), (bool, flags), (dict, manifest["layers"].values()), (int, [manifest["inputs"]])]
    scales_hold = all(x["final_scale"] in range(-64, 65) for x in outputs)
    if not (scales_hold and all(isinstance(x, kind) for kind, found in kinds for x in found)):
        raise ValueError("a value is malformed")


def _present(path: Path, limit: int = MAX_FILE_BYTES) -> Path:
    if not path.is_file() or not path.stat().st_size:
        raise InputError(f"{path}: is {'empty' if path.is_file() else 'missing'}. {_RESTORE}")
    return existing(path, "golden file", limit)


def read_manifest(folder: Path) -> dict[str, Any]:
    folder = whole_copy(folder)
    if [own for own in OWN_FILES if any(folder.glob(own))] == [onnx_cases.MODEL]:
        raise InputError(
            f"{folder / MANIFEST}: is missing, and only {onnx_cases.MODEL} is left. {_RESTORE} "
            "If that file is meant to stand alone, give it another name."
        )
    path = _present(folder / MANIFEST, MAX_TEXT_BYTES)
    with reading(path, "a golden set's manifest"):
        manifest = json.loads(path.read_bytes())
        if manifest["format"] != FORMAT:
            raise ValueError("bittrue did not write it")
        if manifest["version"] not in range(1, VERSION + 1):
            raise InputError(
                f"{path}: has format version {manifest['version']}, and this bittrue reads 1 to {VERSION}. "
                "Upgrade bittrue."
            )
        for name in manifest["files"]:
            inside(folder, name, f"{path}: its file")
        if manifest["checksum"] != seal(manifest):
            raise InputError(f"{path}: was edited: its checksum is wrong. {_RESTORE}")
        _require_types(manifest)
    if manifest["version"] == 2:
        _upgrade_format_2(manifest)
    return manifest


def named_sources(folder: Path) -> list[Path]:
    """Even those of a set that was edited or is of a later format, as far as they can be made out."""
    try:
        sources = json.loads(_present(whole_copy(folder) / MANIFEST, MAX_TEXT_BYTES).read_bytes())["sources"]
        return [path.resolve() for path in source_files(folder, sources)]  # fails here for an impossible name
    except (InputError, OSError, ValueError, KeyError, TypeError, RecursionError):
        return []


def read(home: Path) -> GoldenSet:
    manifest, folder = read_manifest(home), whole_copy(home)
    count, listed = len(manifest["vectors"]), manifest["files"]
    for name, checksum in listed.items():
        if sha256(_present(folder / name).read_bytes()) != checksum:
            raise InputError(f"{folder / name}: was edited or cut short: its checksum is wrong. {_RESTORE}")
    present = (path.relative_to(folder).as_posix() for path in sorted(folder.glob(_VECTOR_FILES)))
    if strangers := [name for name in present if name not in listed]:
        raise InputError(f"{folder}: {listing(strangers)} is not part of the recording. {_RESTORE}")

    def vouched(name: str) -> Path:
        if name not in listed:
            raise ValueError(f"it has no checksum for {name}")
        return folder / name

    def stacked(side: str, tensors: int) -> Arrays:
        return onnx_cases.stacked(lambda name: vouched(name).read_bytes(), side, tensors, count)

    with reading(folder / MANIFEST, "a golden set"):
        inputs = tuple(stacked("input", manifest["inputs"]))
        inputs = inputs if _keeps_types(manifest) else tuple(map(to_chip, inputs))
        outputs = stacked("output", len(manifest["outputs"]))
        stored = arrays.stored_arrays(vouched(LAYERS))
        if sum(math.prod(x.shape) * x.dtype.itemsize for x in stored.values()) > MAX_FILE_BYTES:
            raise InputError(f"{folder / LAYERS}: unpacks to more than the limit of {MAX_FILE_BYTES // 2**20} MiB.")
        layers = {name.removeprefix("layer/"): x.whole() for name, x in stored.items() if name.startswith("layer/")}
        tail = {int(name.removeprefix("tail/output")): x.whole() for name, x in stored.items() if name[:5] == "tail/"}
        agree = layers.keys() == manifest["layers"].keys() and {len(x) for x in layers.values()} == {count}
        if not (inputs and outputs and agree and tail.keys() <= set(range(len(manifest.get("returns", ()))))):
            raise ValueError("its layers and vectors do not agree")
        return GoldenSet(home, manifest, read_onnx(vouched(onnx_cases.MODEL)), inputs, Run(outputs, layers), tail)
