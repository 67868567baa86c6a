"""What a set was recorded from: its *sources* (a model file and a checkpoint), the options, and the libraries."""

import ast
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

from bittrue.files import InputError, c_arrays, parsing
from bittrue.files.seals import with_unix_line_endings
from bittrue.graph import in_onnx
from bittrue.graph.model import Model
from bittrue.graph.port_quantization import PortQuantization
from bittrue.importer.source import Source, names_tflite, split_source
from bittrue.simulator.compare.results import Change
from bittrue.simulator.engines.litert.standard_file import StandardFile
from bittrue.simulator.golden.locations import from_stored_path, source_files, to_stored_path
from bittrue.simulator.golden.store import GoldenSet, sha256
from bittrue.simulator.loading.integer_files import standard_model
from bittrue.targets.finding import find_target
from bittrue.targets.tflite_micro.target import renamed_since_d5b9320

_LIBRARIES = ("bittrue", "torch", "onnx", "onnxruntime", "onnxsim", "numpy")
_TEXT_SUFFIXES = (".py", ".yaml", ".yml", *c_arrays.SUFFIXES)


def _library_version(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:  # it is installed under another name, as onnxruntime-gpu is
        return "unknown"


def libraries() -> dict[str, str]:
    return {name: _library_version(name) for name in _LIBRARIES}


def options_of(model: Model) -> dict[str, Any]:
    return {"device": model.target.name, "avg_pool_rounding": model.round_avg}


def _as_literal(name: str, value: Any) -> str:
    """A factory's argument as Python text. JSON would turn a tuple into a list."""
    try:
        with parsing.undisturbed():
            ast.literal_eval(repr(value))
    except (ValueError, SyntaxError) as error:
        raise InputError(f"args: {name}={value!r} is no Python literal, so a golden set cannot store it.") from error
    return repr(value)


def files_of(source: Source) -> dict[str, Path]:
    """The model file and any checkpoint, by their keys in the manifest."""
    model_file, _ = split_source(source.model)
    if source.checkpoint is None:
        return {"model": model_file}
    return {"model": model_file, "checkpoint": Path(source.checkpoint)}


def _checksum(file: Path) -> str:
    """The same on every system, whichever line endings a text file was checked out with."""
    content = file.read_bytes()
    return sha256(with_unix_line_endings(content) if file.suffix.lower() in _TEXT_SUFFIXES else content)


def _has_checksum(file: Path, recorded: str | None) -> bool:
    """Earlier releases summed a text file as it was, and so with CRLF on Windows."""
    content = file.read_bytes()
    forms = [content]
    if file.suffix.lower() in _TEXT_SUFFIXES:
        with_lf = with_unix_line_endings(content)
        forms += [with_lf, with_lf.replace(b"\n", b"\r\n")]
    return any(sha256(form) == recorded for form in forms)


def describe_source(source: Source, folder: Path) -> dict[str, Any]:
    """The entry `sources` of the manifest of a set in `folder`."""
    _, factory = split_source(source.model)
    entry: dict[str, Any] = {"checkpoint": None}
    for key, file in files_of(source).items():
        entry[key] = to_stored_path(folder, file)
    if source.no_bias:
        entry["no_bias"] = list(source.no_bias)
    entry["factory"] = factory
    entry["args"] = {name: _as_literal(name, value) for name, value in sorted(source.args.items())}
    entry["checksums"] = {key: _checksum(file) for key, file in files_of(source).items()}
    return entry


def source_of(golden: GoldenSet) -> Source | None:
    """What to load the set's model from. None if it was recorded from a module."""
    sources = golden.manifest["sources"]
    if sources is None:
        return None
    options = golden.manifest["options"]
    model_file, *checkpoints = source_files(golden.folder, sources)
    model = f"{model_file}:{sources['factory']}" if sources["factory"] else str(model_file)
    if not checkpoints:
        # An export names its own device. A standard int8 file is computed for the device that the set names.
        is_standard_int8_file = not golden.has_simulate_mode and names_tflite(model_file)
        return Source(model, checkpoint=None, device=options["device"] if is_standard_int8_file else None)
    with parsing.undisturbed():
        arguments = {name: ast.literal_eval(text) for name, text in sources["args"].items()}
    return Source(
        model,
        checkpoint=str(checkpoints[0]),
        device=options["device"],
        args=arguments,
        round_avg=options["avg_pool_rounding"],
        no_bias=tuple(sources.get("no_bias", ())),
    )


def is_unchanged(golden: GoldenSet, key: str) -> bool:
    """Whether the set's `model` or `checkpoint` file has the recorded bytes. Line endings do not count in text."""
    sources = golden.manifest["sources"]
    path = from_stored_path(golden.folder, sources[key])
    return path.is_file() and _has_checksum(path, sources["checksums"][key])


def stored_standard_model(golden: GoldenSet) -> Model:
    """For a set of a standard int8 model, whose stored model holds the graph in every format."""
    graph, _ = in_onnx.extract(golden.model)
    return Model.of(graph, find_target(golden.manifest["options"]["device"]), sequence=golden.is_sequence)


def recorded_port_quantization(golden: GoldenSet) -> PortQuantization:
    return PortQuantization.of_graph(stored_standard_model(golden).graph)


def as_format_2_meant_it(golden: GoldenSet, model: Model) -> Model:
    """A set of format 2 meant another arithmetic by the default device of a TFLite file. Read the file with that."""
    if golden.version >= 3 or not isinstance(model.file, StandardFile):
        return model
    if renamed_since_d5b9320(model.target.name) == model.target.name:
        return model
    return standard_model(model.file.content, golden.folder, golden.manifest["options"]["device"]) or model


def changed_circumstances(golden: GoldenSet, source: Source | None) -> Iterator[Change]:
    """The libraries and source files that have changed. They may explain a difference, but do not fail a check."""
    for name, version in libraries().items():
        recorded_version = golden.manifest["libraries"].get(name)
        if recorded_version != version:
            yield Change("library", name, f"{name} changed from {recorded_version} to {version}")
    if source is None:
        return
    sources = golden.manifest["sources"]
    for key, file in files_of(source).items():
        if not _has_checksum(file, sources["checksums"].get(key)):
            yield Change("file", key, f"the {key} file, {sources[key]}, has other bytes")
