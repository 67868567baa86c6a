"""Find the `encode` and `decode` that were stored with a model that comes from `bittrue convert`."""

from pathlib import Path
from typing import Any

from bittrue.files import PathLike
from bittrue.graph.coding import Coding
from bittrue.graph.model import Model
from bittrue.importer.conversion_record import read_record, was_written_by_convert
from bittrue.importer.source import kind_of, names_tflite, split_source
from bittrue.importer.tflite.coding import of_content, of_tflite
from bittrue.simulator.engines.litert.standard_file import StandardFile
from bittrue.simulator.loading.provided_modules import provided


def stored_coding(model: PathLike) -> Coding | None:
    """The `encode` and `decode` in a model file or a TFLite file that `convert` wrote. Any other file has none."""
    if kind_of(model) == "code":
        from bittrue.importer.model_file import functions

        path, _ = split_source(model)
        encode_and_decode = functions.of_conversion(path, provided())
        return Coding(*encode_and_decode) if encode_and_decode else None
    if names_tflite(model):
        return of_tflite(model)
    return None


def _coding_beside(description: Path) -> Coding | None:
    """A description has no functions. One that `convert` wrote shares those of the model file in its folder."""
    model_file = description.parent / "model.py"
    if not (was_written_by_convert(description) and was_written_by_convert(model_file)):
        return None
    from bittrue.importer.model_file.stored_functions import StoredFunctions

    functions = StoredFunctions(model_file)
    return Coding(functions.encode, functions.decode)


def find_coding(model: PathLike) -> Coding | None:
    """None for a model that does not come from a conversion, or that was separated from its `encode`."""
    path, _ = split_source(model)
    if not path.is_file():  # it is reported when it is opened
        return None
    if read_record(model) is None:
        return None
    return _coding_beside(path) if kind_of(model) == "description" else stored_coding(model)


def coding_of_loaded(model: Any) -> Coding | None:
    """For what `bittrue.load` returns. Only a converted model file or TFLite file brings `encode` and `decode`."""
    if isinstance(model, Model):
        return of_content(model.file.content, model.file.name) if isinstance(model.file, StandardFile) else None
    if not hasattr(type(model), "forward"):  # it is no module, which is reported when it is captured
        return None
    from bittrue.importer.model_file import functions

    encode_and_decode = functions.of_loaded_conversion(model)
    return Coding(*encode_and_decode) if encode_and_decode else None
