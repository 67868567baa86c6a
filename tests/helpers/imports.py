"""Which of bittrue's modules import which, read from the source without running it."""

import ast
import functools
from collections import defaultdict
from pathlib import Path

from helpers.common import ROOT

# The source folders, from the lowest to the highest. The modules of api/ are those of the package `bittrue` itself.
FOLDERS = [
    "files",
    "graph",
    "targets",
    "precision",
    "layers",
    "importer",
    "exporter",
    "simulator",
    "conversion",
    "api",
    "cli",
]


def module_name(path: Path) -> str:
    """A package's own file is called PACKAGE.__init__, so that it counts as one of the package's children."""
    folder, *rest = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(["bittrue", *rest] if folder == "api" else ["bittrue", folder, *rest])


def imported_names(source: str) -> set[str]:
    """All that the source imports: at the top, in functions, under TYPE_CHECKING, and by `import_module("name")`."""
    names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"line {node.lineno} has a relative import"
            names.update(f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            names.update(name.value for name in node.args[:1] if isinstance(name, ast.Constant))
    return names


def _defining_module(name: str, modules: set[str]) -> str:
    """The module that a dotted name is, or that it is an attribute of."""
    while True:
        for candidate in (name, f"{name}.__init__"):
            if candidate in modules:
                return candidate
        name = name.rpartition(".")[0]


def import_graph(sources: dict[str, str]) -> dict[str, set[str]]:
    """For each module, those of bittrue's modules that it imports."""
    modules = set(sources)
    graph = {}
    for module, source in sources.items():
        own_names = [name for name in imported_names(source) if name.split(".")[0] == "bittrue"]
        graph[module] = {_defining_module(name, modules) for name in own_names}
    return graph


@functools.cache
def project_imports() -> dict[str, set[str]]:
    paths = [path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")]
    return import_graph({module_name(path): path.read_text() for path in paths})


def reachable(graph: dict[str, set[str]], start: str) -> set[str]:
    """What `start` imports, directly or through others. That includes itself only if it is on a cycle."""
    found = set()
    pending = [start]
    while pending:
        new = graph.get(pending.pop(), set()) - found
        found |= new
        pending += new
    return found


def _siblings(importer: str, imported: str) -> tuple[str, str]:
    """The two children of the innermost package that holds both modules."""
    first = importer.split(".")
    second = imported.split(".")
    depth = next(index for index, (one, other) in enumerate(zip(first, second)) if one != other)
    return ".".join(first[: depth + 1]), ".".join(second[: depth + 1])


def imports_on_cycles(graph: dict[str, set[str]]) -> list[str]:
    """Each import that is part of a cycle among the direct children, modules and subpackages, of some package."""
    imports = [(importer, imported) for importer in graph for imported in graph[importer] if imported != importer]
    between_siblings = defaultdict(set)
    for importer, imported in imports:
        start, end = _siblings(importer, imported)
        between_siblings[start].add(end)
    on_cycles = []
    for importer, imported in imports:
        start, end = _siblings(importer, imported)
        if start in reachable(between_siblings, end):
            on_cycles.append(f"{importer} imports {imported}")
    return sorted(on_cycles)
