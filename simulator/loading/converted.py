"""Find the `encode` and `decode` that were stored with a model that comes from `bittrue convert`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from bittrue.files import PathLike, reading
from bittrue.graph.coding import Coding
from bittrue.graph.encoding import Encoding
from bittrue.graph.model import Model
from bittrue.importer import conversion_record
from bittrue.importer.conversion_record import read_record, returns_its_last_layer, was_written_by_convert
from bittrue.importer.source import kind_of, split_source
from bittrue.simulator.loading.provided_modules import provided


def _functions_in(model_file: Path) -> Coding | None:
    from bittrue.importer.model_file import functions

    encode_and_decode = functions.of_conversion(model_file, provided())
    return Coding(*encode_and_decode) if encode_and_decode else None


def _functions_beside(description: Path) -> Coding | None:
    """A description has no functions. One that `convert` wrote shares those of the model file in its folder."""
    model_file = description.parent / "model.py"
    if not (was_written_by_convert(description) and was_written_by_convert(model_file)):
        return None
    from bittrue.importer.model_file.stored_functions import StoredFunctions

    with reading(model_file, "a model file"):
        suits_description = returns_its_last_layer(model_file.read_bytes())
    functions = StoredFunctions(model_file, suits_description)
    return Coding(functions.encode, functions.decode)


def find_coding(model: PathLike) -> Coding | None:
    """None for a model that does not come from a conversion, or that was separated from its `encode`."""
    path, _ = split_source(model)
    record = read_record(model) if path.is_file() else None  # a missing file is reported when it is opened
    if record is None:
        return None
    kind = kind_of(model)
    if record.encoding is not None and (record.encoding.outputs or kind != "code"):
        return Coding.of(record.encoding)
    if kind == "code":
        functions = _functions_in(path)
        return None if functions is None else replace(functions, encoding=record.encoding)
    return _functions_beside(path) if kind == "description" else None


def fitted_coding(coding: Coding | None, model: Model) -> Coding | None:
    """What `find_coding` found, for the shapes with which the model was then opened."""
    if coding is None or coding.encoding is None or model.encoding is None:
        return coding
    if coding.encoding.outputs:
        return Coding.of(model.encoding)
    return replace(Coding.of(model.encoding), decode=coding.decode)


def coding_of_loaded(model: Any) -> Coding | None:
    """For what `bittrue.load` returns. None if it does not come from a conversion, or lacks `encode` and `decode`."""
    if isinstance(model, Model):
        if model.conversion is None:
            return None
        has_module = model.file is None and model.target.has_simulate_mode
        return _with_functions_of(_module_of(model) if has_module else None, model.encoding)
    if not hasattr(type(model), "forward"):  # it is no module, which is reported when it is captured
        return None
    record = conversion_record.of_module(model)
    return _with_functions_of(model, None if record is None else record.encoding)


def _module_of(model: Model) -> Any:
    from bittrue.layers.capture.captured import Captured  # this needs torch

    return model.module if isinstance(model, Captured) else None


def _with_functions_of(module: Any, encoding: Encoding | None) -> Coding | None:
    """The functions in the module's own file stand in where the encoding is missing, or lacks the outputs."""
    if module is not None and (encoding is None or not encoding.outputs):
        from bittrue.importer.model_file import functions

        encode_and_decode = functions.of_loaded_conversion(module)
        if encode_and_decode is not None:
            return Coding(*encode_and_decode, encoding)
    return None if encoding is None else Coding.of(encoding)
