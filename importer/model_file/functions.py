"""What users' Python files hold beside models: a conversion's `encode` and `decode`, and metrics."""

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


def of_conversion(path: Path, provided: Mapping[str, ModuleType]) -> tuple[Function, Function] | None:
    """`encode` and `decode`, if `convert` wrote the file: an autoencoder's may have the same names."""
    if not existing(path, "model file", MAX_TEXT_BYTES).read_bytes().startswith(CONVERTED_HEADER.encode()):
        return None
    with factories.imported(path, provided) as module:

        def encode(x: Any) -> Any:
            try:
                with factories.blamed(path, "encode"):
                    return module.encode(*(x if isinstance(x, tuple) else (x,)))
            except InputError as error:
                raise InputError(f"{error} Give a batch for each of the float model's inputs.") from error

        def decode(outputs: Any) -> Any:
            with factories.blamed(path, "decode"):
                return module.decode(outputs)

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
