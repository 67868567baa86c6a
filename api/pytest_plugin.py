"""The pytest plugin, which makes tests of golden sets.

A set that names its sources is collected as a test of its own. A test that builds a model checks it with the fixture
`bittrue_golden`. The fixture and the option also have short names, unless another plugin has taken those. Nothing
heavy is imported until a set is checked.
"""

import hashlib
import inspect
import json
import re
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pytest

from bittrue.files import BittrueError
from bittrue.files.paths import whole_copy
from bittrue.simulator.golden.finding import MANIFEST, OWN_FILES, holds_a_set, seal

_SHORT_FLAG = "--golden-update"
_LONG_FLAG = "--bittrue-golden-update"
_LONGEST_FOLDER_NAME = 120  # in bytes. A test's parameters can outgrow a file system's names
_OWNS_SHORT_FLAG = pytest.StashKey[bool]()


def _has_fixture(plugin: object, name: str) -> bool:
    for attribute, value in inspect.getmembers_static(plugin):
        for key in ("_fixture_function_marker", "_pytestfixturefunction"):  # the latter before pytest 8.4
            marker = inspect.getattr_static(value, key, None) if callable(value) else None
            if marker is not None and (marker.name or attribute) == name:
                return True
    return False


def _add_short_flag(parser: pytest.Parser, config: pytest.Config) -> None:
    """Add it unless a plugin or a conftest.py has it already, since pytest does not start if two do."""
    with suppress(pytest.UsageError):  # one has it, and wants a value after it
        _, unknown_arguments = parser.parse_known_and_unknown_args([_SHORT_FLAG])
        if _SHORT_FLAG in unknown_arguments:
            parser.getgroup("bittrue").addoption(_SHORT_FLAG, action="store_true", help=f"The same as {_LONG_FLAG}.")
            config.stash[_OWNS_SHORT_FLAG] = True


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    parser.getgroup("bittrue").addoption(_LONG_FLAG, action="store_true", help="Record golden sets again.")
    # A plugin that is loaded later overrides the fixture by itself.
    if not any(_has_fixture(plugin, "golden") for plugin in pluginmanager.get_plugins()):
        pluginmanager.register(_ShortName(), "bittrue-golden-fixture")
    if any(name.endswith("conftest.py") for name, _ in pluginmanager.list_name_plugin()):
        config: Any = pluginmanager.get_plugin("pytestconfig")
        _add_short_flag(parser, config)  # a conftest.py is loading this plugin, too late for the next hook


@pytest.hookimpl(hookwrapper=True)
def pytest_load_initial_conftests(early_config: pytest.Config, parser: pytest.Parser) -> Generator[None, Any, None]:
    yield
    _add_short_flag(parser, early_config)


def _flag(config: pytest.Config) -> str:
    return _SHORT_FLAG if _OWNS_SHORT_FLAG in config.stash else _LONG_FLAG


def _is_updating(config: pytest.Config) -> bool:
    return bool(config.getoption(_LONG_FLAG) or config.getoption(_flag(config)))


def _is_left_to_its_test(folder: Path) -> bool:
    """Whether the set names no sources. A damaged one is collected, so that it fails rather than vanishes."""
    try:
        manifest = json.loads((whole_copy(folder) / MANIFEST).read_bytes())
        return manifest["sources"] is None and manifest["checksum"] == seal(manifest)
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return False


def _set_folder(file: Path) -> Path:
    return file.parent.parent if file.suffix == ".pb" else file.parent


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    """A set is collected by its manifest, or if it has lost that, by the first file that it still has."""
    if not any(map(file_path.match, OWN_FILES)):
        return None
    folder = _set_folder(file_path)
    own_files = (path for pattern in OWN_FILES for path in sorted(folder.glob(pattern)) if path.is_file())
    if file_path != next(own_files, None) or not holds_a_set(folder) or _is_left_to_its_test(folder):
        return None
    return GoldenFile.from_parent(parent, path=file_path)


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Keep each set once, by its shortest path, however many links lead to it."""
    sets = [item for item in items if isinstance(item, GoldenItem)]
    longest_first = sorted(sets, key=lambda item: -len(item.path.parts))
    shortest_by_folder = {_set_folder(item.path).resolve(): item for item in longest_first}
    duplicates = set(sets) - set(shortest_by_folder.values())
    items[:] = [item for item in items if item not in duplicates]


def _check_or_update(config: pytest.Config, folder: Path, model: Any = None) -> None:
    __tracebackhide__ = True
    from bittrue.simulator.golden import operations

    try:
        if _is_updating(config):
            print(operations.update(folder, model))
            return
        result = operations.check(folder, model)
        if result:
            print(result)
            return
        failure = f"{folder}:\n{result}\nIf the change is intended, run pytest {_SHORT_FLAG}."
    except BittrueError as error:
        failure = str(error)
    pytest.fail(failure.replace(f"pytest {_SHORT_FLAG}", f"pytest {_flag(config)}"), pytrace=False)


class GoldenFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        yield GoldenItem.from_parent(self, name=_set_folder(self.path).name)


class GoldenItem(pytest.Item):
    def runtest(self) -> None:
        _check_or_update(self.config, _set_folder(self.path))

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"golden set {self.name}"


def _folder_name(text: str) -> str:
    """The name of a test, with its class and parameters, as a name that any file system takes."""
    plain = text.replace("::", ".").replace("[", "-").removesuffix("]")
    name = re.sub(r"[^\w.-]", lambda found: f"%{ord(found[0]):02x}", plain).encode()
    if len(name) > _LONGEST_FOLDER_NAME:
        name = name[:100] + b"-" + hashlib.sha256(name).hexdigest()[:16].encode()
    return name.decode(errors="ignore")


def _require_own_folder(path: Path) -> None:
    """On Windows and macOS, two tests whose names differ only in case would replace each other's sets."""
    __tracebackhide__ = True
    if not path.exists():
        return
    for other in path.parent.iterdir():
        differs_in_case = other.name != path.name and other.name.lower() == path.name.lower()
        if differs_in_case and other.samefile(path):
            pytest.fail(
                f"{path}: on this file system that is the folder {other.name}, which may hold another test's set. "
                "If it is this test's, rename the folder. Otherwise give this test another name, or a `folder`.",
                pytrace=False,
            )


@pytest.fixture
def bittrue_golden(request: pytest.FixtureRequest) -> Callable[..., None]:
    """Called with (model, example), checks the model against golden/<file>/<test> beside the test, or `folder`."""
    calls = 0

    def check(model: Any, example: Any = None, folder: str | Path | None = None, *, vectors: int = 16) -> None:
        __tracebackhide__ = True
        nonlocal calls
        from bittrue import golden
        from bittrue.files import values
        from bittrue.simulator.golden import store
        from bittrue.simulator.loading.file_or_object import loaded
        from bittrue.simulator.loading.objects import example_for

        calls += 1
        _, _, test_name = request.node.nodeid.partition("::")
        name = _folder_name(test_name)
        if calls > 1:
            name += f".{calls}"
        path = request.path.parent / (folder or Path("golden", request.path.stem, name))
        if folder is None:
            _require_own_folder(path)
        model = loaded(model, example)
        shapes = values.shapes_of(example_for(model, example))
        problem = None
        try:
            if not holds_a_set(path) or store.read(path).input_shapes != shapes:
                problem = f"{path}: holds no golden set for inputs of {shapes}."
        except BittrueError as error:
            problem = f"{error}\nThe set is this test's."
        if problem is None:
            _check_or_update(request.config, path, model)
        elif _is_updating(request.config):
            golden.record(model, example, path, vectors=vectors, force=holds_a_set(path))
        else:
            pytest.fail(f"{problem} Record it with pytest {_flag(request.config)}.", pytrace=False)

    return check


class _ShortName:
    @pytest.fixture
    def golden(self, bittrue_golden: Callable[..., None]) -> Callable[..., None]:
        """The same as `bittrue_golden`."""
        return bittrue_golden
