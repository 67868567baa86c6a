"""Recognize a model that comes from `bittrue convert`, and find the `encode` and `decode` that were stored with it.

A model file or a description says so in its opening comment, and an ONNX or TFLite file in its metadata.
"""

from pathlib import Path

from bittrue.exporter.modes import ENCODED_INPUTS
from bittrue.files import MAX_TEXT_BYTES, PathLike, existing
from bittrue.files.tflite.metadata import CONVERSION_ENTRY
from bittrue.graph.coding import Coding
from bittrue.importer.source import kind_of, split_source
from bittrue.importer.tflite.coding import of_tflite
from bittrue.simulator.analysis.model_inputs import Origin
from bittrue.simulator.loading.provided_modules import provided

_WRITTEN_BY_CONVERT = b"Written by bittrue convert"
_DESCRIBED_FROM_CONVERSION = b"Its input is encoded as bittrue convert chose."
_HEADER_BYTES = 500


def _header(path: Path) -> bytes:
    """The start of a model file or a description, where it says what wrote it."""
    return existing(path, "model", MAX_TEXT_BYTES).read_bytes()[:_HEADER_BYTES]


def _was_written_by_convert(path: Path) -> bool:
    return path.is_file() and _WRITTEN_BY_CONVERT in _header(path)


def is_converted(model: PathLike) -> bool:
    """Whether `convert` wrote the file, or the model that it was exported or described from."""
    path, _ = split_source(model)
    if kind_of(model) == "export":
        content = existing(path, "model").read_bytes()
        return CONVERSION_ENTRY.encode() in content or ENCODED_INPUTS.encode() in content
    header = _header(path)
    return _WRITTEN_BY_CONVERT in header or _DESCRIBED_FROM_CONVERSION in header


def stored_coding(model: PathLike) -> Coding | None:
    """The `encode` and `decode` in a model file or a TFLite file that `convert` wrote. Any other file has none."""
    if kind_of(model) == "code":
        from bittrue.importer.model_file import functions

        path, _ = split_source(model)
        encode_and_decode = functions.of_conversion(path, provided())
        return Coding(*encode_and_decode) if encode_and_decode else None
    if Path(model).suffix.lower() == ".tflite":
        return of_tflite(model)
    return None


def _coding_beside(description: Path) -> Coding | None:
    """A description has no functions. One that `convert` wrote shares those of the model file in its folder."""
    model_file = description.parent / "model.py"
    if not (_was_written_by_convert(description) and _was_written_by_convert(model_file)):
        return None
    from bittrue.importer.model_file.stored_functions import StoredFunctions

    functions = StoredFunctions(model_file)
    return Coding(functions.encode, functions.decode)


def origin_of(model: PathLike) -> Origin | None:
    """What there is for reading the float model's data. None for a model that does not come from a conversion."""
    path, _ = split_source(model)
    if not path.is_file():  # it is reported when it is opened
        return None
    if not is_converted(model):
        return None
    kind = kind_of(model)
    if kind == "export":
        return Origin(stored_coding(model))
    written_samples = [*path.parent.glob("sample*.npy"), path.parent / "generator_sample.npy"]
    coding = stored_coding(model) if kind == "code" else _coding_beside(path)
    return Origin(coding, written_samples)
