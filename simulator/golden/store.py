"""Read and write a golden set's files. `docs/golden.md` describes the format, and every later release must read it.

The *manifest*, `golden.json`, describes the set and holds a checksum of each other file and of itself. Nothing is used
before its checksum is found right.
"""

import hashlib
import json
import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from bittrue.exporter.firmware.names import require_name
from bittrue.files import InputError, arrays, listing, onnx_cases, shell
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
from bittrue.files.seals import with_unix_line_endings
from bittrue.files.values import Array, Batch, Shape, shapes_of, to_chip
from bittrue.graph.model import Interface, Run
from bittrue.simulator.golden.finding import FORMAT, LAYERS, MANIFEST, OWN_FILES, holds_a_set, seal
from bittrue.simulator.golden.locations import source_files
from bittrue.targets.finding import find_target
from bittrue.targets.tflite_micro.target import renamed_since_d5b9320

VERSION = 3
SEQUENCE_VERSION = 4  # only a sequence has it, since an earlier release would start each of its vectors afresh
LAYER_PREFIX = "layer/"  # of the arrays in layers.npz
TAIL_PREFIX = "tail/output"
_VECTOR_FILES = f"{onnx_cases.VECTOR_FOLDERS}/*.pb"
_RESTORE = "Restore the set from version control, or record it again with `bittrue golden record --force`."

Manifest = dict[str, Any]


@dataclass(frozen=True)
class GoldenSet:
    folder: Path
    manifest: Manifest
    model: onnx.ModelProto  # the *stored model*, model.onnx
    inputs: Batch
    expected: Run  # the stored model's outputs, and every layer
    tail_results: dict[int, Array]  # by output: the integers and truth values that the stored model stops before

    @property
    def version(self) -> int:
        """Of its format."""
        return self.manifest["version"]

    @property
    def is_sequence(self) -> bool:
        """Whether each vector finds the state that the one before it left."""
        return "states" in self.manifest

    @property
    def count(self) -> int:
        """Of its vectors."""
        return len(self.inputs[0])

    @property
    def input_shapes(self) -> tuple[Shape, ...]:
        return shapes_of(self.inputs)

    @property
    def interface(self) -> Interface:
        return Interface(
            input_shapes=self.input_shapes,
            output_shapes=tuple(values.shape[1:] for values in self.expected.outputs),
            layer_shapes={name: values.shape[1:] for name, values in self.expected.layers.items()},
            input_types=None if self.has_simulate_mode else tuple(values.dtype.name for values in self.inputs),
        )

    @property
    def has_simulate_mode(self) -> bool:
        """Whether its target has that. If not, its inputs and outputs have the model's own types."""
        return _has_simulate_mode(self.manifest)

    @property
    def hosted_outputs(self) -> list[int]:
        """The outputs of the stored model that the host computes."""
        return [index for index, output in enumerate(self.manifest["outputs"]) if output["host"]]

    @property
    def stops_before_tail(self) -> bool:
        """Whether the model has a tail that the stored model lacks."""
        return self.manifest["stops_before_tail"]

    @property
    def has_tail(self) -> bool:
        return self.stops_before_tail or bool(self.hosted_outputs)

    @property
    def tail_checksum(self) -> str:
        """The start of the checksum of the tail's nodes, if the set was recorded from a file that holds them."""
        returns = self.manifest.get("returns")
        expression = returns[0]["value"] if returns else ""
        if not expression.startswith("onnx("):
            return ""
        _, _, checksum = expression.rpartition("#")
        return checksum.rstrip(")")


def _has_simulate_mode(manifest: Manifest) -> bool:
    return find_target(manifest["options"]["device"]).has_simulate_mode


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def update_advice(golden: GoldenSet) -> str:
    """How to update the set, as the start of a sentence that goes on with "to" or "if"."""
    if golden.manifest["sources"] is None:
        return (
            "With no sources for `bittrue golden update` to load, run `pytest --golden-update` "
            "or pass the model to `bittrue.golden.update`"
        )
    return f"Run `bittrue golden update {shell.quoted(golden.folder)}`"


def require_vacant(folder: Path) -> None:
    """Refuse to record into a folder that has a file with one of a set's names."""
    whole = whole_copy(folder)
    taken = [path.relative_to(whole) for pattern in OWN_FILES for path in whole.glob(pattern)]
    if not taken:
        return
    remedy = "Name another folder, or use --force (force=True) to replace that."
    if holds_a_set(folder):
        remedy = "Use --force (force=True) to start afresh."
        with suppress(InputError):
            remedy += f" {update_advice(read(folder))} to record the same inputs again."
    raise InputError(f"{folder}: holds {taken[0]} already. {remedy}")


def write(folder: PathLike, manifest: Manifest, files: dict[str, bytes], headers: dict[str, bytes]) -> None:
    """Complete the manifest and replace the set at once. `headers` are written with it, but are no part of it."""
    checksums = {name: sha256(content) for name, content in files.items()}
    version = SEQUENCE_VERSION if "states" in manifest else VERSION
    complete = {"format": FORMAT, "version": version, **manifest, "files": checksums}
    text = json.dumps({**complete, "checksum": seal(complete)}, indent=1) + "\n"
    if len(text) > MAX_TEXT_BYTES:
        raise InputError(f"{folder}: its {MANIFEST} would be past the limit of {MAX_TEXT_BYTES // 2**20} MiB.")
    write_folder(folder, {**headers, **files, MANIFEST: text.encode()}, drop=(_VECTOR_FILES,))


def _require_all(kind: type, values: Iterable[object]) -> None:
    if not all(isinstance(value, kind) for value in values):
        raise ValueError("a value is malformed")


def _require_types(manifest: Manifest) -> None:
    """Once the checksum is right, only a forged manifest fails here."""
    options = manifest["options"]
    _require_all(str, [manifest["mode"], options["device"], manifest.get("c_header") or ""])
    if "c_name" in manifest:
        require_name(manifest["c_name"])
    _require_all(str, [*manifest["tail"], *manifest["vectors"]])
    _require_all(str, [*manifest["libraries"].values(), *manifest["files"].values()])
    _require_all(str, (manifest.get("coding") or {}).values())
    _require_all(bool, [options["avg_pool_rounding"], manifest["stops_before_tail"]])
    _require_all(int, [manifest["inputs"]])
    _require_all(dict, manifest["layers"].values())
    _require_all(str, manifest.get("states", ()))
    if manifest["version"] > 1:
        for returned in manifest["returns"]:
            _require_all(str, [returned["name"], returned["value"]])
    sources = manifest["sources"]
    if sources is not None:
        _require_all(str, [sources["model"], sources["checkpoint"] or "", sources["factory"] or ""])
        _require_all(str, [*sources["args"].values(), *sources["checksums"].values()])
    for output in manifest["outputs"]:
        _require_all(bool, [output["host"]])
        if output["final_scale"] not in range(-64, 65):
            raise ValueError("a value is malformed")


def _upgrade_format_2(manifest: Manifest) -> None:
    """For standard int8, that format meant another device by `tflite-micro`, and wrote layers without brackets."""
    recorded_device = manifest["options"]["device"]
    device = renamed_since_d5b9320(recorded_device)
    if device == recorded_device:
        return
    manifest["options"]["device"] = device
    for returned in manifest["returns"]:
        returned["value"] = f"<{returned['value']}>"


def _present(path: Path, limit: int = MAX_FILE_BYTES) -> Path:
    if not path.is_file():
        raise InputError(f"{path}: is missing. {_RESTORE}")
    if not path.stat().st_size:
        raise InputError(f"{path}: is empty. {_RESTORE}")
    return existing(path, "golden file", limit)


def read_manifest(folder: Path) -> Manifest:
    folder = whole_copy(folder)
    remaining = [pattern for pattern in OWN_FILES if any(folder.glob(pattern))]
    if remaining == [onnx_cases.MODEL]:
        raise InputError(
            f"{folder / MANIFEST}: is missing, and only {onnx_cases.MODEL} is left. {_RESTORE} "
            "If that file is meant to stand alone, give it another name."
        )
    path = _present(folder / MANIFEST, MAX_TEXT_BYTES)
    with reading(path, "a golden set's manifest"):
        manifest = json.loads(path.read_bytes())
        if manifest["format"] != FORMAT:
            raise ValueError("bittrue did not write it")
        if manifest["version"] not in range(1, SEQUENCE_VERSION + 1):
            raise InputError(
                f"{path}: has format version {manifest['version']}, and this bittrue reads 1 to {SEQUENCE_VERSION}. "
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
    """The set's source files, as far as they can be made out, even if it was edited or is of a later format."""
    try:
        manifest = json.loads(_present(whole_copy(folder) / MANIFEST, MAX_TEXT_BYTES).read_bytes())
        return [path.resolve() for path in source_files(folder, manifest["sources"])]  # an impossible name fails here
    except (InputError, OSError, ValueError, KeyError, TypeError, RecursionError):
        return []


def _recorded_content(path: Path, checksum: str) -> bytes:
    """The file as it was recorded. Git takes some vectors of earlier releases for text, and gives them CRLF."""
    content = _present(path).read_bytes()
    if sha256(content) == checksum:
        return content
    restored = with_unix_line_endings(content)
    if path.suffix == ".pb" and sha256(restored) == checksum:
        return restored
    raise InputError(f"{path}: was edited or cut short: its checksum is wrong. {_RESTORE}")


def _require_intact(folder: Path, checksums: dict[str, str]) -> None:
    """Every listed file must be unchanged, and there must be no further vector."""
    for name, checksum in checksums.items():
        _recorded_content(folder / name, checksum)
    vector_files = [path.relative_to(folder).as_posix() for path in sorted(folder.glob(_VECTOR_FILES))]
    unlisted = [name for name in vector_files if name not in checksums]
    if unlisted:
        raise InputError(f"{folder}: {listing(unlisted)} is not part of the recording. {_RESTORE}")


def _read_layers(path: Path) -> tuple[dict[str, Array], dict[int, Array]]:
    """Each layer's results by its name, and the tail's by their output."""
    stored = arrays.stored_arrays(path)
    unpacked_bytes = sum(math.prod(array.shape) * array.dtype.itemsize for array in stored.values())
    if unpacked_bytes > MAX_FILE_BYTES:
        raise InputError(f"{path}: unpacks to more than the limit of {MAX_FILE_BYTES // 2**20} MiB.")
    layers = {}
    tail_results = {}
    for name, array in stored.items():
        if name.startswith(LAYER_PREFIX):
            layers[name.removeprefix(LAYER_PREFIX)] = array.whole()
        elif name.startswith(TAIL_PREFIX):
            tail_results[int(name.removeprefix(TAIL_PREFIX))] = array.whole()
    return layers, tail_results


def read(folder: Path) -> GoldenSet:
    """After an interrupted write, the files come from the whole copy inside the folder."""
    manifest = read_manifest(folder)
    whole = whole_copy(folder)
    _require_intact(whole, manifest["files"])
    count = len(manifest["vectors"])

    def verified_file(name: str) -> Path:
        if name not in manifest["files"]:
            raise ValueError(f"it has no checksum for {name}")
        return whole / name

    def content_of(name: str) -> bytes:
        return _recorded_content(verified_file(name), manifest["files"][name])

    with reading(whole / MANIFEST, "a golden set"):
        inputs = tuple(onnx_cases.stacked(content_of, "input", manifest["inputs"], count))
        if _has_simulate_mode(manifest):
            inputs = tuple(map(to_chip, inputs))
        outputs = onnx_cases.stacked(content_of, "output", len(manifest["outputs"]), count)
        layers, tail_results = _read_layers(verified_file(LAYERS))
        has_every_layer = layers.keys() == manifest["layers"].keys()
        has_every_vector = {len(values) for values in layers.values()} == {count}
        has_known_outputs = all(0 <= index < len(manifest.get("returns", ())) for index in tail_results)
        if not (inputs and outputs and has_every_layer and has_every_vector and has_known_outputs):
            raise ValueError("its layers and vectors do not agree")
        model = read_onnx(verified_file(onnx_cases.MODEL))
    return GoldenSet(folder, manifest, model, inputs, Run(outputs, layers), tail_results)
