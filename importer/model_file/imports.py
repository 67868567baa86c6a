"""Lending the process's import system to a model file, and giving it back as it was."""

import ast
import importlib
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

_ONE_AT_A_TIME = threading.RLock()
_NEVER_REPLACED = {*sys.stdlib_module_names, "__main__", "bittrue", "numpy", "torch"}


def packages_around(source: Path, tree: ast.AST) -> list[Path]:
    """The packages that a file lies in, outermost first: those that say so, and those that its imports reach."""
    depth = max((node.level for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)), default=0)
    packages: list[Path] = []
    for folder in source.parents:
        if not folder.name or (len(packages) >= depth and not (folder / "__init__.py").is_file()):
            break
        packages.insert(0, folder)
    return packages


def _places(module: Any) -> list[Path]:
    found = [vars(module).get("__file__"), *vars(module).get("__path__", ())] if isinstance(module, ModuleType) else []
    return [Path(place) for place in found if place]


def _lies_in(name: str, module: Any, folders: Sequence[Path]) -> bool:
    """Whether the module was found through one of these entries of the import path."""
    roots = [folder / (name.partition(".")[0] + suffix) for folder in folders for suffix in ("", ".py")]
    return any(place.is_relative_to(root) for place in _places(module) for root in roots)


def _namesakes(folders: Sequence[Path]) -> set[str]:
    """The imported modules that have the name of one in these folders, and are another."""
    found = set()
    for name in {name for name in list(sys.modules) if "." not in name} - _NEVER_REPLACED:
        if spec := PathFinder.find_spec(name, [str(folder) for folder in folders]):
            own = [place.resolve() for place in _places(sys.modules.get(name))]
            is_installed = any({"site-packages", "dist-packages"} & {*place.parts} for place in own)
            wanted = [spec.origin] if spec.origin else [*(spec.submodule_search_locations or ())]
            # A bare folder yields to an installed package, as it does in any import.
            if Path(wanted[0]).resolve() not in own and (spec.origin or not is_installed):
                found.add(name)
    return found


class _OwnPrintsToStderr:
    """Standard output is for results. What other threads print is none of the model file's business."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._stdout = sys.stdout

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr if threading.get_ident() == self._thread else self._stdout, name)


@contextmanager
def apart(folders: Sequence[Path], added: Mapping[str, ModuleType]) -> Iterator[None]:
    """Imports find `added`, and what lies in `folders` ahead of anything of the same name that is imported already.

    What is found there is forgotten afterwards, so that the next model's neighbours may have the same names.
    """
    with _ONE_AT_A_TIME, redirect_stdout(_OwnPrintsToStderr()):
        importlib.invalidate_caches()
        before = dict(sys.modules)
        saved = (sys.path[:], sys.dont_write_bytecode)
        replaced = {*_namesakes(folders), *added}
        hidden = {name: sys.modules.pop(name) for name in before if name.partition(".")[0] in replaced}
        sys.modules.update(added)
        sys.path[:0] = map(str, folders)
        sys.dont_write_bytecode = True
        try:
            yield
        finally:
            searched = [*folders, *(Path(entry) for entry in sys.path if entry not in saved[0])]
            new = {name: module for name, module in dict(sys.modules).items() if before.get(name) is not module}
            for name in [x for x in new if x.partition(".")[0] in replaced or _lies_in(x, new[x], searched)]:
                sys.modules.pop(name, None)
            sys.modules.update(hidden)
            sys.path[:], sys.dont_write_bytecode = saved
