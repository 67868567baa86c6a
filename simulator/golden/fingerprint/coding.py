"""A converted model's `encode` and `decode`, as text that a golden set stores.

A set's vectors are integers, so no value shows how real data becomes them, or what the outputs stand for. A model file
has that as code, which is read here and not run. A TFLite file has it in its metadata.
"""

import ast
import json
from pathlib import Path

from bittrue.files import parsing, reading
from bittrue.files.tflite.metadata import CONVERSION_ENTRY
from bittrue.files.tflite.reader import read_network

_CONVERTED = b"Written by bittrue convert"
_FUNCTIONS = ("encode", "decode")


def is_converted(path: Path) -> bool:
    """Whether `convert` wrote the file, even if it was edited since."""
    if path.suffix.lower() == ".py":
        return _CONVERTED in path.read_bytes()
    return path.suffix.lower() == ".tflite" and bool(_of_tflite(path))


def _names_in(statement: ast.stmt) -> set[str]:
    return {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}


def _defines(statement: ast.stmt, names: set[str]) -> bool:
    """Whether a top-level statement may give one of these names its value, or change that value."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return statement.name in names
    for node in ast.walk(statement):
        if isinstance(node, ast.alias) and (node.name == "*" or (node.asname or node.name) in names):
            return True
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name in names:
            return True
        is_stored = isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store)
        if is_stored and _root_name(node) in names:
            return True
    is_method_call = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call)
    return is_method_call and _root_name(statement) in names


def _root_name(node: ast.AST) -> str | None:
    """`a` for `a.b[0].c()`."""
    while isinstance(node, ast.Expr | ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else None


def _code_of(function: str, module: ast.Module) -> str:
    """The function with all that it uses from its file. Comments, docstrings and formatting do not count."""
    names = {function}
    while True:
        statements = [statement for statement in module.body if _defines(statement, names)]
        used = names.union(*map(_names_in, statements))
        if used == names:
            return "\n".join(map(ast.unparse, statements))
        names = used


def _parse(code: str | bytes) -> ast.Module:
    with parsing.undisturbed():
        module = ast.parse(code)
    for node in ast.walk(module):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]
    return module


def _of_tflite(path: Path) -> dict[str, str]:
    with reading(path, "a TFLite model"):
        metadata = read_network(path.read_bytes()).metadata
        if CONVERSION_ENTRY not in metadata:
            return {}
        stored = json.loads(metadata[CONVERSION_ENTRY].tobytes())
        encode = {"inputs": stored.pop("inputs")}
    return {"encode": json.dumps(encode, sort_keys=True), "decode": json.dumps(stored, sort_keys=True)}


def coding_of(path: Path) -> dict[str, str]:
    """The text of `encode` and of `decode`, for a model file or a TFLite file."""
    if path.suffix.lower() != ".py":
        return _of_tflite(path)
    with reading(path, "a model file"):
        module = _parse(path.read_bytes())
    return {function: _code_of(function, module) for function in _FUNCTIONS}


def changed_functions(recorded: dict[str, str], path: Path) -> list[str]:
    """Which of `encode` and `decode` the file no longer has as they were recorded."""
    if path.suffix.lower() == ".py":  # another version of Python may write the same code in another way
        with reading(path, "the code that a golden set recorded of it"):
            recorded = {function: _code_of(function, _parse(code)) for function, code in recorded.items()}
    current = coding_of(path)
    return [function for function in recorded if recorded[function] != current.get(function)]
