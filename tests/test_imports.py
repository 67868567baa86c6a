"""The source's imports point one way. Those inside functions and under TYPE_CHECKING count too."""

import pytest

from helpers.common import ROOT
from helpers.imports import FOLDERS, import_graph, imported_names, imports_on_cycles, project_imports

# The two places at which a folder names a module of a later one.
UPWARD_IMPORTS = {
    ("bittrue.__main__", "bittrue.cli.__init__"),  # python -m bittrue
    ("bittrue.simulator.loading.provided_modules", "bittrue.ai8x"),  # handed on to a user's model file
    ("bittrue.simulator.loading.provided_modules", "bittrue.ai8x_blocks"),
}


def rank(module):
    folder = module.split(".")[1]
    return FOLDERS.index(folder if folder in FOLDERS else "api")


def test_folders_import_only_from_those_above():
    imports = {(module, imported) for module, names in project_imports().items() for imported in names}
    assert {(module, imported) for module, imported in imports if rank(imported) > rank(module)} == UPWARD_IMPORTS


@pytest.mark.parametrize("folder", ["files", "graph", "targets"])
def test_the_lowest_folders_import_no_torch(folder):
    for path in (ROOT / folder).rglob("*.py"):
        assert "torch" not in {name.partition(".")[0] for name in imported_names(path.read_text())}, path


def test_no_modules_or_subpackages_form_a_cycle():
    assert imports_on_cycles(project_imports()) == []


@pytest.mark.parametrize(
    "way_back",
    [
        "import bittrue.a.one",
        "def late():\n    from bittrue.a.one import name",
        "if TYPE_CHECKING:\n    from bittrue.a import one",
        "importlib.import_module('bittrue.a.one')",
        "from bittrue.a.two import name",  # no cycle of modules, but one of the packages a and b
    ],
)
def test_a_cycle_would_be_found(way_back):
    sources = {
        "bittrue.a.one": "from bittrue.b.inner.three import name",
        "bittrue.a.two": "",
        "bittrue.b.inner.three": "",
    }
    assert imports_on_cycles(import_graph(sources)) == []
    assert len(imports_on_cycles(import_graph({**sources, "bittrue.b.inner.three": way_back}))) == 2


def test_a_longer_cycle_within_a_subpackage_would_be_found():
    sources = {f"bittrue.a.b.m{index}": f"import bittrue.a.b.m{(index + 1) % 3}" for index in range(3)}
    assert len(imports_on_cycles(import_graph(sources))) == 3
