"""What users' Python files hold beside models: a conversion's `encode` and `decode`, and metrics."""

import codecs
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from bittrue.files import MAX_TEXT_BYTES, InputError, existing, suggest
from bittrue.importer.model_file import factories
from bittrue.importer.source import split_source

Function = Callable[[Any], Any]

CONVERTED_HEADER = '"""Written by bittrue convert'  # how a model file that `convert` wrote starts
_MODULE_ATTRIBUTE = "_conversion_functions"


def of_conversion(path: Path, provided: Mapping[str, ModuleType]) -> tuple[Function, Function] | None:
    """`encode` and `decode`, if `convert` wrote the file: an autoencoder's may have the same names."""
    content = existing(path, "model file", MAX_TEXT_BYTES).read_bytes()
    if not content.removeprefix(codecs.BOM_UTF8).startswith(CONVERTED_HEADER.encode()):  # some editors add that mark
        return None
    with factories.imported(path, provided) as module:
        return _with_clear_errors(vars(module), path)


def _beside_forward(model: Any) -> dict[str, Function] | None:
    """`encode` and `decode` among the globals of a torch module's `forward`, if `convert` wrote its file."""
    forward = type(model).forward
    if not inspect.isfunction(forward):
        return None
    names = forward.__globals__
    docstring = names.get("__doc__") or ""
    if not docstring.startswith(CONVERTED_HEADER.lstrip('"')):
        return None
    return {name: names[name] for name in ("encode", "decode") if name in names}


def keep_with(model: Any) -> None:
    """Store `encode` and `decode` on a converted module. A pickled class keeps only the globals that it uses."""
    vars(model)[_MODULE_ATTRIBUTE] = _beside_forward(model)


def of_loaded_conversion(model: Any) -> tuple[Function, Function] | None:
    """`encode` and `decode` of the file that defines this torch module, as it was when it was loaded."""
    found = vars(model).get(_MODULE_ATTRIBUTE) or _beside_forward(model)
    if found is None:
        return None
    return _with_clear_errors(found, Path(inspect.unwrap(type(model).forward).__code__.co_filename))


def _with_clear_errors(names: Mapping[str, Any], path: Path) -> tuple[Function, Function]:
    """`names` has the functions of the converted model file at `path`."""

    def call(name: str, *arguments: Any) -> Any:
        if name not in names:
            raise InputError(f"{path}: has lost its {name}. Restore it, or convert the model again.")
        with factories.blamed(path, name):
            return names[name](*arguments)

    def encode(x: Any) -> Any:
        try:
            return call("encode", *(x if isinstance(x, tuple) else (x,)))
        except InputError as error:
            raise InputError(f"{error} Give a batch for each of the float model's inputs.") from error

    def decode(outputs: Any) -> Any:
        return call("decode", outputs)

    return encode, decode


@contextmanager
def metric(named: str, provided: Mapping[str, ModuleType]) -> Iterator[Any]:
    """What `FILE.py:NAME` stands for."""
    path, name = split_source(named)
    existing(path, "metric file")
    if name is None:
        raise InputError(f"{path}: does not say which metric of the file is meant. Write it as {path}:NAME.")
    with factories.imported(path, provided) as module:
        if not hasattr(module, name):
            raise InputError(f"{path}: has no '{name}'. {suggest(name, (x for x in vars(module) if x[0] != '_'))}")
        yield getattr(module, name)
