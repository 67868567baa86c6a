"""What a set was recorded from, and with."""

import ast
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

from bittrue.files import InputError, parsing
from bittrue.graph import in_onnx
from bittrue.graph.graph import Graph
from bittrue.graph.model import Model
from bittrue.importer.source import Source, split_source
from bittrue.simulator.compare.results import Change
from bittrue.simulator.engines.litert.standard_file import StandardFile
from bittrue.simulator.golden import store
from bittrue.simulator.golden.fingerprint import coding
from bittrue.simulator.loading.integer_files import standard_model
from bittrue.targets.tflite_micro.target import TFLITE_MICRO

_LIBRARIES = ("bittrue", "torch", "onnx", "onnxruntime", "onnxsim", "numpy")


def libraries() -> dict[str, str]:
    def version(name: str) -> str:
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:  # installed under another name, as onnxruntime-gpu is
            return "unknown"

    return {name: version(name) for name in _LIBRARIES}


def options_of(model: Model) -> dict[str, Any]:
    return {"device": model.target.name, "avg_pool_rounding": model.round_avg}


def _literal(name: str, value: Any) -> str:
    """JSON would turn a tuple into a list."""
    try:
        with parsing.undisturbed():
            ast.literal_eval(repr(value))
    except (ValueError, SyntaxError) as error:
        raise InputError(f"args: {name}={value!r} is no Python literal, so a golden set cannot store it.") from error
    return repr(value)


def describe_source(source: Source, folder: Path) -> dict[str, Any]:
    path, factory = split_source(source.model)
    files = {"model": path} | ({} if source.checkpoint is None else {"checkpoint": Path(source.checkpoint)})
    relative = {key: store.path_from(folder, file) for key, file in files.items()}
    arguments = {name: _literal(name, value) for name, value in sorted(source.args.items())}
    checksums = {key: store.sha256(file.read_bytes()) for key, file in files.items()}
    dropped = {"no_bias": list(source.no_bias)} if source.no_bias else {}
    sources = {"checkpoint": None, **relative, **dropped, "factory": factory, "args": arguments, "checksums": checksums}
    return {**sources, "coding": coding.coding_of(path) if coding.is_converted(path) else {}}


def is_unchanged(golden: store.GoldenSet, key: str) -> bool:
    """Whether the set's `model` or `checkpoint` file has the recorded bytes. Line ends do not count in a model file."""
    sources = golden.manifest["sources"]
    path = store.path_in(golden.folder, sources[key])
    if not path.is_file():
        return False
    versions = [path.read_bytes()]
    if path.suffix.lower() == ".py":
        versions.append(versions[0].replace(b"\r\n", b"\n"))
    return sources["checksums"][key] in map(store.sha256, versions)


def source_of(golden: store.GoldenSet) -> Source | None:
    sources, options = golden.manifest["sources"], golden.manifest["options"]
    if sources is None:
        return None
    model, checkpoint, *_ = (*map(str, store.source_files(golden.folder, sources)), None)
    with parsing.undisturbed():
        arguments = {name: ast.literal_eval(text) for name, text in sources["args"].items()}
    named = f"{model}:{sources['factory']}" if sources["factory"] else str(model)
    if checkpoint is None:  # An export has its own device, and a standard int8 file is computed as the set says.
        is_standard_file = golden.keeps_types and Path(named).suffix.lower() == ".tflite"
        return Source(named, None, options["device"] if is_standard_file else None)
    no_bias = tuple(sources.get("no_bias", ()))
    return Source(named, checkpoint, options["device"], arguments, options["avg_pool_rounding"], no_bias=no_bias)


def input_quantization(graph: Graph) -> list[dict[str, Any]]:
    """What each input's integers stand for. No layer shows that if the input is first reshaped."""
    return [{"scale": value.scale, "zero_point": value.zero_point} for value in graph.inputs.values()]


def recorded_input_quantization(golden: store.GoldenSet) -> list[dict[str, Any]] | None:
    """None for a model without a graph. Format 2 has it only in the graph of the stored model."""
    if golden.manifest["version"] >= 3 or not golden.keeps_types:
        return golden.manifest.get("input_quantization")
    graph, _ = in_onnx.extract(golden.model)
    return input_quantization(graph)


def as_format_2_meant_it(golden: store.GoldenSet, model: Model) -> Model:
    """A TFLite file that is loaded with the default device, read as it was when a set of format 2 was recorded."""
    if golden.manifest["version"] >= 3 or model.target != TFLITE_MICRO or not isinstance(model.file, StandardFile):
        return model
    return standard_model(model.file.content, golden.folder, golden.manifest["options"]["device"]) or model


def circumstances(golden: store.GoldenSet, source: Source | None) -> Iterator[Change]:
    for name, version in libraries().items():
        if (before := golden.manifest["libraries"].get(name)) != version:
            yield Change("library", name, f"{name} changed from {before} to {version}")
    if source is not None:
        sources = golden.manifest["sources"]
        for key, checksum in describe_source(source, golden.folder)["checksums"].items():
            if sources["checksums"].get(key) != checksum:
                yield Change("file", key, f"the {key} file, {sources[key]}, has other bytes")
