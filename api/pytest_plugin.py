"""Golden sets as tests. Nothing heavy is imported until one is run."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest

from bittrue.simulator.golden.seal import seal


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("bittrue").addoption("--golden-update", action="store_true", help="Record golden sets again.")


def _names_sources(path: Path) -> bool:
    """A damaged set counts too, so that it fails rather than vanishes. Another tool's golden.json does not."""
    beside = any((path.parent / name).exists() for name in ("layers.npz", "test_data_set_0"))
    try:
        manifest = json.loads(path.read_bytes())
        if manifest["format"] != "bittrue-golden":
            return beside
        return manifest["sources"] is not None or manifest["checksum"] != seal(manifest)
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return beside


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if file_path.name == "layers.npz" and (file_path.parent / "test_data_set_0").is_dir():
        wanted = not (file_path.parent / "golden.json").exists()  # the set has lost its manifest
    else:
        wanted = file_path.name == "golden.json" and _names_sources(file_path)
    return GoldenFile.from_parent(parent, path=file_path) if wanted else None


def _check_or_update(config: pytest.Config, folder: Path, model: Any = None) -> None:
    __tracebackhide__ = True
    from bittrue import BittrueError, golden

    try:
        if config.getoption("--golden-update"):
            print(golden._update(folder, model))
            return
        result = golden._check(folder, model, None, None)
        failure = None if result else f"{folder}:\n{result}\nIf the change is intended, run pytest --golden-update."
    except BittrueError as error:
        failure = str(error)
    if failure:
        pytest.fail(failure, pytrace=False)


class GoldenFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        yield GoldenItem.from_parent(self, name=self.path.parent.name)


class GoldenItem(pytest.Item):
    def runtest(self) -> None:
        _check_or_update(self.config, self.path.parent)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"golden set {self.name}"


def _folder_name(text: str) -> str:
    plain = text.replace("::", ".").replace("[", "-").removesuffix("]")
    name = re.sub(r"[^\w.-]", lambda found: f"%{ord(found[0]):02x}", plain).encode()
    if len(name) > 120:  # a test's parameters can outgrow a file system's names
        name = name[:100] + b"-" + hashlib.sha256(name).hexdigest()[:16].encode()
    return name.decode(errors="ignore")


@pytest.fixture
def golden(request: pytest.FixtureRequest) -> Callable[..., None]:
    """`golden(model, example)` checks a model against golden/<file>/<test> beside the test, or against `folder`."""
    calls = 0

    def check(model: Any, example: Any, folder: str | Path | None = None, *, vectors: int = 16) -> None:
        __tracebackhide__ = True
        nonlocal calls
        from bittrue import golden
        from bittrue.importer import values
        from bittrue.simulator.golden import store

        calls += 1
        name = _folder_name(request.node.nodeid.partition("::")[2]) + (f".{calls}" if calls > 1 else "")
        path = request.path.parent / (folder or Path("golden", request.path.stem, name))
        shapes = values.shapes_of(values.as_example(example))
        if store.holds_a_set(path) and store.read(path).input_shapes == shapes:
            _check_or_update(request.config, path, model)
        elif request.config.getoption("--golden-update"):
            golden.record(model, example, path, vectors=vectors, force=store.holds_a_set(path))
        else:
            pytest.fail(
                f"{path}: holds no golden set for inputs of {shapes}. Record it with pytest --golden-update.", False
            )

    return check
