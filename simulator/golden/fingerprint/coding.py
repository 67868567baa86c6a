"""A converted model's *coding*, its `encode` and `decode`, as text that a golden set stores.

A set's vectors are integers, so no value shows how real data becomes them, or what the outputs stand for. The text is
the stored form of the model's encoding, which is the same for its folder and all its exports. Where a function in a
`model.py` has none, it is that function's code, and for a TFLite file of an earlier release, that file's metadata.
"""

import inspect
import json
from dataclasses import dataclass, replace
from pathlib import Path

from bittrue.files import PathLike, reading
from bittrue.files.tflite.metadata import CONVERSION_ENTRY
from bittrue.files.tflite.reader import read_network
from bittrue.graph.conversion_record import ENCODING_ENTRY, ConversionRecord
from bittrue.graph.encoding import Encoding
from bittrue.graph.model import Model
from bittrue.importer.conversion_record import of_export, read_record, was_written_by_convert
from bittrue.importer.model_file.function_code import code_of, parse_without_docstrings
from bittrue.importer.source import Source, kind_of, split_source, tflite_content
from bittrue.importer.tflite.coding import read_encoding
from bittrue.simulator.engines.litert.standard_file import StandardFile
from bittrue.simulator.engines.opening_files import is_tflite_file

_FUNCTIONS = ("encode", "decode")
_ENCODING_START = '{"encoding": '  # how the text of a function starts that is an encoding's


@dataclass(frozen=True)
class FoundCoding:
    texts: dict[str, str]  # by function. Empty if the file is not a conversion's
    file_name: str
    is_in_source: bool  # whether that file is the one that the set names as its model
    is_copy: bool = False  # whether it is only the encoding that an export or a module has inherited

    def changed_since(self, recorded: dict[str, str]) -> list[str]:
        """Which of `encode` and `decode` are no longer as they were recorded."""
        comparable = [function for function in recorded if function not in self.unchecked(recorded)]
        return [name for name in comparable if not _is_same(name, recorded[name], self.texts.get(name))]

    def unchecked(self, recorded: dict[str, str]) -> list[str]:
        """The recorded functions that this cannot be compared with: a copy of an encoding tells nothing of code."""
        if not self.is_copy:
            return []
        return [
            name for name, text in recorded.items() if not (text.startswith(_ENCODING_START) and name in self.texts)
        ]


def _of_encoding(encoding: Encoding | None) -> dict[str, str]:
    """Without the raw scales, which follow from the final scales that the fingerprint has."""
    if encoding is None:
        return {}
    stored = encoding.to_json()
    for output in stored["outputs"]:
        output.pop("raw_scales", None)
    parts = {"encode": stored["inputs"], "decode": stored["outputs"]}
    return {function: json.dumps({"encoding": part}, sort_keys=True) for function, part in parts.items() if part}


def _of_tflite(content: bytes, name: PathLike, is_in_source: bool) -> FoundCoding:
    with reading(name, "a TFLite model"):
        metadata = read_network(content).metadata
        is_export = CONVERSION_ENTRY not in metadata
        if is_export or ENCODING_ENTRY in metadata:
            return FoundCoding(_of_encoding(read_encoding(content, name)), str(name), is_in_source, is_copy=is_export)
        entries = json.loads(metadata[CONVERSION_ENTRY].tobytes())
        input_entries = {"inputs": entries.pop("inputs")}
    texts = {"encode": json.dumps(input_entries, sort_keys=True), "decode": json.dumps(entries, sort_keys=True)}
    return FoundCoding(texts, str(name), is_in_source)


def _of_record(record: ConversionRecord | None) -> dict[str, str]:
    return {} if record is None else _of_encoding(record.encoding)


def of_file(model: PathLike, is_in_source: bool = False) -> FoundCoding:
    """For an ONNX or TFLite file."""
    path, _ = split_source(model)
    if is_tflite_file(model):
        return _of_tflite(tflite_content(model), path.name, is_in_source)
    return FoundCoding(_of_record(of_export(model)), path.name, is_in_source, is_copy=True)


def _of_model_file(path: Path) -> dict[str, str]:
    """Empty unless `convert` wrote the file. It may have been edited since."""
    if not was_written_by_convert(path):
        return {}
    with reading(path, "a model file"):
        module = parse_without_docstrings(path.read_bytes())
    return {function: code_of(function, module) for function in _FUNCTIONS} | _of_record(read_record(path))


def _of_source(source: Source) -> FoundCoding:
    path, _ = split_source(source.model)
    kind = kind_of(source.model)
    if kind == "description" and was_written_by_convert(path):
        return FoundCoding(_of_model_file(path.parent / "model.py"), f"the model.py beside {path.name}", False)
    if kind == "description":
        return FoundCoding(_of_record(read_record(path)), path.name, is_in_source=True)
    if kind == "code":
        return FoundCoding(_of_model_file(path), path.name, is_in_source=True)
    return replace(of_file(source.model, is_in_source=True), is_copy=False)  # the source must keep what it had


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
    found = None
    if isinstance(model.file, StandardFile):
        found = _of_tflite(model.file.content, "the TFLite file", is_in_source=False)
    elif model.file is None and model.target.has_simulate_mode:
        found = _of_module(model)
    if found is None and model.conversion is not None:
        found = FoundCoding(_of_record(model.conversion), "the model", is_in_source=False, is_copy=True)
    return found if found is not None and found.texts else None


def _is_same(function: str, recorded: str, current: str | None) -> bool:
    if recorded == current:
        return True
    # Another version of Python may have written the same code in another way.
    with reading("golden.json", f"the recorded code of `{function}`"):
        return code_of(function, parse_without_docstrings(recorded)) == current
