"""The layout, the wheel, and the promises that a release makes."""

import importlib.metadata
import inspect
import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest
import typer

import bittrue
from bittrue.cli.app import app

from helpers.common import DATA, ROOT
from helpers.imports import FOLDERS

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def test_every_package_is_listed():
    found = [path.parent.relative_to(ROOT).parts for folder in FOLDERS for path in (ROOT / folder).rglob("__init__.py")]
    names = [".".join(["bittrue", *(part for part in parts if part != "api")]) for parts in found]
    assert sorted(names) == PROJECT["tool"]["setuptools"]["packages"]
    assert bittrue.__version__ == PROJECT["project"]["version"] == importlib.metadata.version("bittrue")


@pytest.mark.parametrize("engine", ["native", "onnxruntime"])
@pytest.mark.slow
def test_a_wheel_holds_only_bittrue_and_runs_the_demo(engine, tmp_path):
    source, unpacked = tmp_path / "source", tmp_path / "unpacked"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__", "*.so"))
    build = [
        sys.executable,
        "-m",
        "pip",
        "wheel",
        "--quiet",
        "--no-deps",
        "--no-build-isolation",
        "-w",
        tmp_path,
        source,
    ]
    no_compiler = {"CC": str(tmp_path / "absent")} if engine == "onnxruntime" else {}
    subprocess.run(build, check=True, cwd=tmp_path, env=os.environ | no_compiler)
    with zipfile.ZipFile(next(tmp_path.glob("*-cp311-abi3-*.whl"))) as wheel:
        assert {name.partition("/")[0] for name in wheel.namelist()} == {
            "bittrue",
            f"bittrue-{bittrue.__version__}.dist-info",
        }
        assert "bittrue/py.typed" in wheel.namelist()
        wheel.extractall(unpacked)
    check = "import sys, bittrue.cli; status = bittrue.cli.main(['demo']); ours = [m for n, m in sys.modules.items()"
    check += " if n.startswith('bittrue.')]; sys.exit(status or not all('unpacked' in m.__file__ for m in ours))"
    subprocess.run([sys.executable, "-c", check], check=True, cwd=unpacked)
    version = subprocess.check_output([sys.executable, "-m", "bittrue", "--version"], cwd=unpacked, text=True)
    assert f"engine {engine}" in version


def public_surface():
    def signature(function):
        found = inspect.signature(function)
        parameters = [p.replace(annotation=p.empty) for p in found.parameters.values()]
        return str(found.replace(parameters=parameters, return_annotation=found.empty))

    def names(prefix, module):
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.ismodule(value):
                yield from names(f"{prefix}.{name}", value)
            elif isinstance(value, type) and (issubclass(value, Exception) or "Fused" in name or "Depthwise" in name):
                yield f"{prefix}.{name}: {value.__base__.__name__}"
            else:
                yield f"{prefix}.{name}{signature(value)}"

    def options(prefix, command):
        yield from (f"{prefix} {flag}" for x in command.params for flag in (*x.opts, *x.secondary_opts))
        for name, child in getattr(command, "commands", {}).items():
            yield from options(f"{prefix} {name}", child)

    yield from names("bittrue", bittrue)
    yield from (f"bittrue.Simulator.{name}{signature(getattr(bittrue.Simulator, name))}" for name in ("run", "layers"))
    yield from options("$ bittrue", typer.main.get_command(app))


def still_holds(pinned, now):
    """A signature may gain defaults, and keyword arguments that have one."""
    name, _, old = pinned.partition("(")
    if not old or now.partition("(")[0] != name:
        return pinned == now
    before, after = (re.split(r", (?![^(]*\))", x[:-1]) for x in (old, now.partition("(")[2]))
    added = all("=" in x or x == "*" for x in after[len(before) :])
    return len(after) >= len(before) and added and all(b in (a, a.partition("=")[0]) for b, a in zip(before, after))


def test_the_public_surface_is_as_pinned():
    surface, pinned = set(public_surface()), (ROOT / "tests" / "api" / "public.txt").read_text().splitlines()
    assert sorted(surface - {*pinned}) == []
    assert [line for line in pinned if line not in surface and not any(still_holds(line, x) for x in surface)] == []
    assert not any(still_holds("f(a, b=1)", x) for x in ("f(a)", "f(b=1, a=1)", "f(a, b=2)", "f(a, b)", "f(a, b=1, c)"))


def test_what_the_first_release_stored_still_opens():
    (result,) = bittrue.golden.check(DATA / "format-1").sets.values()
    assert result
    assert [check.name for check in result.checks] == [
        "simulate mode",
        "fresh export",
        "engine native",
        "stored model.onnx",
    ]
