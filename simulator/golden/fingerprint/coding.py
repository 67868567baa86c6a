"""A converted model's *coding*, its `encode` and `decode`, as text that a golden set stores.

A set's vectors are integers, so no value shows how real data becomes them, or what the outputs stand for. A converted
model file has that as code, which a converted description shares, and a converted TFLite file has it in its metadata.
"""

import inspect
import json
from dataclasses import dataclass
from pathlib import Path

from bittrue.files import PathLike, reading
from bittrue.files.tflite.metadata import CONVERSION_ENTRY
from bittrue.files.tflite.reader import read_network
from bittrue.graph.model import Model
from bittrue.importer.conversion_record import was_written_by_convert
from bittrue.importer.source import Source, kind_of, names_tflite, split_source, tflite_content
from bittrue.simulator.engines.litert.standard_file import StandardFile
from bittrue.simulator.golden.fingerprint.function_code import code_of, parse_without_docstrings

_FUNCTIONS = ("encode", "decode")


@dataclass(frozen=True)
class FoundCoding:
    texts: dict[str, str]  # by function. Empty if the file is not a conversion's
    file_name: str
    is_in_source: bool  # whether that file is the one that the set names as its model


def of_tflite(content: bytes, name: PathLike) -> dict[str, str]:
    """Empty unless `convert` wrote the file."""
    with reading(name, "a TFLite model"):
        metadata = read_network(content).metadata
        if CONVERSION_ENTRY not in metadata:
            return {}
        entries = json.loads(metadata[CONVERSION_ENTRY].tobytes())
        input_entries = {"inputs": entries.pop("inputs")}
    return {"encode": json.dumps(input_entries, sort_keys=True), "decode": json.dumps(entries, sort_keys=True)}


def _of_model_file(path: Path) -> dict[str, str]:
    """Empty unless `convert` wrote the file. It may have been edited since."""
    if not was_written_by_convert(path):
        return {}
    with reading(path, "a model file"):
        module = parse_without_docstrings(path.read_bytes())
    return {function: code_of(function, module) for function in _FUNCTIONS}


def _of_source(source: Source) -> FoundCoding:
    path, _ = split_source(source.model)
    kind = kind_of(source.model)
    if kind == "description":
        model_file = path.parent / "model.py"
        texts = _of_model_file(model_file) if was_written_by_convert(path) else {}
        return FoundCoding(texts, f"the model.py beside {path.name}", is_in_source=False)
    if kind == "code":
        return FoundCoding(_of_model_file(path), path.name, is_in_source=True)
    texts = of_tflite(tflite_content(source.model), path) if names_tflite(source.model) else {}
    return FoundCoding(texts, path.name, is_in_source=True)


def _of_module(model: Model) -> FoundCoding | None:
    """A module tells its file through the code of its `forward`, or of a submodule's."""
    from bittrue.layers.capture.captured import Captured  # this needs torch

    if not isinstance(model, Captured):
        return None
    forwards = dict.fromkeys(inspect.unwrap(type(module).forward) for module in model.module.modules())
    for forward in filter(inspect.isfunction, forwards):
        path = Path(inspect.getfile(forward))
        texts = _of_model_file(path) if path.suffix == ".py" else {}
        if texts:
            return FoundCoding(texts, path.name, is_in_source=False)
    return None


def of_model(model: Model, source: Source | None) -> FoundCoding | None:
    """The coding that the model has now. None if it comes without a source, and tells no file that has one."""
    if source is not None:
        return _of_source(source)
    if isinstance(model.file, StandardFile):
        texts = of_tflite(model.file.content, model.file.name)
        return FoundCoding(texts, "the TFLite file", is_in_source=False) if texts else None
    return _of_module(model) if model.file is None and model.target.has_simulate_mode else None


def _is_same(function: str, recorded: str, current: str | None) -> bool:
    if recorded == current:
        return True
    # Another version of Python may have written the same code in another way.
    with reading("golden.json", f"the recorded code of `{function}`"):
        return code_of(function, parse_without_docstrings(recorded)) == current


def changed_functions(recorded: dict[str, str], current: dict[str, str]) -> list[str]:
    """Which of `encode` and `decode` are no longer as they were recorded."""
    return [function for function, text in recorded.items() if not _is_same(function, text, current.get(function))]
