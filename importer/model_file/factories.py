"""Running a model file, and calling its factory as the vendor's trainer would."""

import ast
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from bittrue.files import MAX_TEXT_BYTES, BittrueError, InputError, brief, existing, listing, parsing, suggest, warn
from bittrue.importer.model_file import imports, missing_imports
from bittrue.importer.modules import FACTORY_NAME

Factory = Callable[..., Any]
_INSTALL = "Install it, or run from the folder that holds it."
_REJECTED = re.compile(r"(?:unexpected keyword|multiple values for(?: keyword)?) argument '(\w+)'")


@contextmanager
def blamed(path: Path, doing: str) -> Iterator[None]:
    """Report an error in users' code with its line, and without a traceback."""
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path.resolve())]
        line = frames[-1].lineno if frames else getattr(error, "lineno", None)
        where = f"{path}:{line}" if line else path
        if isinstance(error, BittrueError):
            raise type(error)(f"{where}: {error}") from error
        hint = f" {_INSTALL}" if isinstance(error, ModuleNotFoundError) else ""
        raise InputError(f"{where}: {doing} raised {type(error).__name__}: {brief(error)}.{hint}") from error


@contextmanager
def _lenient(folders: list[Path]) -> Iterator[None]:
    """An import that fails is a warning, unless what it was to give is used."""
    missing: dict[str, str] = {}
    token = missing_imports.MISSING.set(missing)
    finder = missing_imports.Neighbours(folders)
    sys.meta_path.insert(sys.meta_path.index(PathFinder), finder)
    try:
        yield
    except BittrueError as error:
        cause: BaseException | None = error
        while isinstance(cause, BittrueError):
            cause = cause.__cause__
        own = missing.get(str(getattr(cause, "name", None))) if isinstance(cause, NameError) else None
        if not (own or (missing and (cause is not None or "*" in missing))):
            raise
        failed = own or "; ".join(dict.fromkeys(missing.values()))
        raise InputError(f"{error}\nAn import failed before that: {failed}. {_INSTALL}") from error
    finally:
        sys.meta_path.remove(finder)
        missing_imports.MISSING.reset(token)
    if missing:
        warn(f"{'; '.join(dict.fromkeys(missing.values()))}. The model does not use that, so it is loaded without.")


@contextmanager
def imported(path: Path, provided: Mapping[str, ModuleType]) -> Iterator[ModuleType]:
    """Run a model file, with `provided` importable and its neighbours too, and leave no trace in the process."""
    source = existing(path, "model file", MAX_TEXT_BYTES).resolve()
    module = ModuleType("bittrue_model_" + re.sub(r"\W", "_", source.stem))
    with blamed(path, "running it"), parsing.undisturbed():
        tree = ast.parse(source.read_bytes(), str(source))
    packages = imports.packages_around(source, tree)
    module.__file__ = str(source)
    module.__package__ = ".".join(folder.name for folder in packages)
    folders = [source.parent, Path.cwd(), *(folder.parent for folder in packages[:1])]
    added = {**provided, module.__name__: module}
    with imports.apart(folders, added), torch.random.fork_rng(devices=[]), _lenient(folders):
        with blamed(path, "running it"):
            exec(missing_imports.compiled(tree, module.__file__), vars(module))
        yield module


def _listed(module: ModuleType) -> list[str]:
    """The names in the file's `models` list, which may be out of date."""
    listed = vars(module).get("models")
    entries = listed if isinstance(listed, list | tuple) else ()
    return [str(entry["name"]) for entry in entries if isinstance(entry, dict) and "name" in entry]


def _offered(module: ModuleType) -> list[str]:
    """The factories that the file lists and still has, or else its own functions, or else its own modules."""
    present = [name for name in _listed(module) if callable(vars(module).get(name))]
    if present:
        return present
    own = {k: v for k, v in vars(module).items() if getattr(v, "__module__", None) == module.__name__ and k[0] != "_"}
    functions = [name for name, value in own.items() if inspect.isfunction(value)]
    trainers = [name for name in functions if "pretrained" in inspect.signature(own[name]).parameters]
    return trainers or functions or [k for k, v in own.items() if isinstance(v, type) and issubclass(v, nn.Module)]


def find_factory(module: ModuleType, path: Path, name: str | None, arch: str | None) -> Factory:
    offered = _offered(module)
    wanted = name or arch
    if wanted and callable(factory := getattr(module, wanted, None)):
        return factory
    if offered and wanted in _listed(module):
        raise InputError(
            f"{path}: its models list names '{wanted}', which the file does not define. "
            f"Name one of {listing(offered)}, as in {path}:{offered[0]}."
        )
    if name is None and len(offered) == 1 and callable(factory := getattr(module, offered[0], None)):
        if arch:
            warn(
                f"{path}: the checkpoint is of '{arch}', which the file lacks. Its only factory, {offered[0]}, is used."
            )
        return factory
    if not offered:
        raise InputError(f"{path}: defines no model. It needs a function or a class that makes a torch module.")
    if name:
        raise InputError(f"{path}: has no factory '{name}'. {suggest(name, offered)}")
    several = "has several factories, and no checkpoint's arch names one"
    cause = f"has no factory '{arch}', the checkpoint's arch" if arch else several
    raise InputError(f"{path}: {cause}. Name one of {listing(offered)}, as in {path}:{offered[0]}.")


def build(factory: Factory, path: Path, inferred: Mapping[str, Any], given: Mapping[str, Any]) -> nn.Module:
    """Call the factory with all that the user gave, and with as much of the inferred as it takes."""
    name = getattr(factory, "__name__", "the factory")
    parameters = inspect.signature(factory).parameters.values()
    named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    for key in given:
        if key not in named and not takes_any:
            raise InputError(f"{path}: {name} has no argument '{key}'. {suggest(key, named)}")
    arguments = {k: v for k, v in inferred.items() if k in named or (takes_any and k != "pretrained")} | dict(given)
    if missing := [key for key, p in named.items() if p.default is p.empty and key not in arguments]:
        raise InputError(
            f"{path}: {name} needs {listing(missing)}. Give it as --arg {missing[0]}=VALUE (args= in Python)."
        )
    with blamed(path, f"calling {name}"):
        while True:
            try:
                torch.default_generator.manual_seed(0)  # what the checkpoint does not replace is the same each time
                model = factory(**arguments)
                break
            except TypeError as error:
                rejected = _REJECTED.search(str(error))
                if not rejected or rejected[1] in given or rejected[1] not in arguments:
                    raise
                del arguments[rejected[1]]  # it was passed down to something that does not take it
    if not isinstance(model, nn.Module):
        raise InputError(f"{path}: {name} returns a {type(model).__name__}, not a torch module. Name another factory.")
    vars(model)[FACTORY_NAME] = getattr(factory, "__name__", None)
    return model
