"""A Python function as text, with all that it uses from its own file. The file is parsed, and never run.

Comments, docstrings and formatting leave no mark in the text.
"""

import ast

from bittrue.files import parsing

_DEFINITIONS = (ast.FunctionDef, ast.ClassDef)


def parse_without_docstrings(code: str | bytes) -> ast.Module:
    with parsing.undisturbed():
        module = ast.parse(code)
    for node in ast.walk(module):
        if isinstance(node, _DEFINITIONS) and ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]
    return module


def _root_name(node: ast.AST) -> str | None:
    """`a` for `a.b[0].c()`."""
    while isinstance(node, ast.Expr | ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else None


def _binds(node: ast.AST, names: set[str]) -> bool:
    """Whether this one node imports, defines or assigns to one of the names."""
    if isinstance(node, ast.alias):
        return node.name == "*" or (node.asname or node.name) in names
    if isinstance(node, _DEFINITIONS):
        return node.name in names
    if isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
        return isinstance(node.ctx, ast.Store) and _root_name(node) in names
    return False


def _may_set(statement: ast.stmt, names: set[str]) -> bool:
    """Whether a top-level statement may give one of the names its value, or change that value."""
    if isinstance(statement, _DEFINITIONS):
        return statement.name in names
    is_call = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call)
    if is_call and _root_name(statement) in names:  # such as SCALES.append(2)
        return True
    return any(_binds(node, names) for node in ast.walk(statement))


def _names_in(statement: ast.stmt) -> set[str]:
    return {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}


def code_of(function: str, module: ast.Module) -> str:
    """Gathers the statements that set the function's name, then those that set any name in them, and so on."""
    names = {function}
    while True:
        statements = [statement for statement in module.body if _may_set(statement, names)]
        used = names.union(*map(_names_in, statements))
        if used == names:
            return "\n".join(map(ast.unparse, statements))
        names = used
