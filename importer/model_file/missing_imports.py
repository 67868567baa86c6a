"""Model files import packages that only their training needs. Such an import may fail, and its names stay unbound."""

import ast
import builtins
from collections.abc import Sequence
from contextvars import ContextVar
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any

from bittrue.files import parsing

# While a model file runs: for each name that an import left unbound, where that was and why
MISSING: ContextVar[dict[str, str]] = ContextVar("missing imports")
_GUARD = """
try:
    pass
except ImportError as _bittrue_error:
    __import__("{module}", fromlist=["note"]).note(globals(), _bittrue_error, {name!r}, {replaces}, {line})
"""


def note(namespace: dict[str, Any], error: ImportError, name: str, replaces: bool, line: int) -> None:
    if replaces:  # or what had the name before would be used in its place
        namespace.pop(name, None)
    MISSING.get({})[name] = f"{Path(namespace['__file__']).name}:{line}: {str(error).partition(' (')[0]}"


def _guarded(statement: ast.stmt) -> list[ast.stmt]:
    if isinstance(statement, ast.If):
        statement.body, statement.orelse = (
            [x for inner in branch for x in _guarded(inner)] for branch in (statement.body, statement.orelse)
        )
    if not isinstance(statement, ast.Import | ast.ImportFrom) or getattr(statement, "module", None) == "__future__":
        return [statement]
    parts: list[ast.stmt] = []
    for alias in statement.names:
        name = alias.asname or alias.name.partition(".")[0]
        is_from = isinstance(statement, ast.ImportFrom)
        single = type(statement)(**{**vars(statement), "names": [alias]})
        text = _GUARD.format(module=__name__, name=name, replaces=bool(is_from or alias.asname), line=statement.lineno)
        with parsing.undisturbed():
            guard: Any = ast.parse(text).body[0]
        for node in ast.walk(guard):
            ast.copy_location(node, statement)
        guard.body = [single]
        parts.append(single if hasattr(builtins, name) else guard)
    return parts


def compiled(tree: ast.Module, path: str) -> CodeType:
    """An import inside a function is a use, and one inside `try` is seen to by the file itself."""
    tree.body = [part for statement in tree.body for part in _guarded(statement)]
    return compile(tree, path, "exec", dont_inherit=True)


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        with parsing.undisturbed():
            return compiled(ast.parse(self.get_data(self.path), self.path), self.path)


class Neighbours(MetaPathFinder):
    """Gives the modules that are found through these folders the same leniency."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self._folders = folders

    def find_spec(self, fullname: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(fullname, path)
        top = fullname.partition(".")[0]
        if spec is None or not isinstance(spec.loader, SourceFileLoader) or MISSING.get(None) is None:
            return None
        file = Path(spec.loader.path)
        if not any(file.is_relative_to(folder / name) for folder in self._folders for name in (top, f"{top}.py")):
            return None
        spec.loader = _Loader(fullname, spec.loader.path)
        return spec
