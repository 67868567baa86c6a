import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import bittrue
from bittrue.testing import assert_bit_exact, assert_nodes

from helpers.common import DATA, edit_checkpoint, noise, small_net

USERS_TEST = """
import numpy, bittrue

def test_digits(golden):
    x = numpy.load("sample.npy")[None]
    golden(bittrue.load("model.py", "quantized.pth.tar", x), x, vectors=2)
"""


def run_pytest(*options):
    # No short summary: where CI is set, it repeats each failure's whole message.
    command = [sys.executable, "-m", "pytest", "-q", "-rN", "--color=no", *options]
    return subprocess.run(command, capture_output=True, text=True).stdout


def test_sets_and_the_fixture_are_tests(cli, demo):
    Path("test_user.py").write_text(USERS_TEST)
    cli("golden", "record", *demo, "--vectors", "2", "-o", "sets/digits")
    Path("sets/golden.json").write_text('{"of": "another tool"}')
    printed = run_pytest()
    assert "1 failed, 1 passed" in printed
    assert "--golden-update" in printed
    assert "2 passed" in run_pytest("--golden-update")
    edit_checkpoint("quantized.pth.tar", lambda state: state["conv2.output_shift"].sub_(1))
    for damaged in ("cut", "lost", "edited"):
        shutil.copytree("sets/digits", f"sets/{damaged}")
    Path("sets/cut/golden.json").write_text('{"for')
    Path("sets/lost/golden.json").unlink()
    manifest = json.loads(Path("sets/edited/golden.json").read_text())
    Path("sets/edited/golden.json").write_text(json.dumps({**manifest, "sources": None}))
    printed = run_pytest()
    assert "5 failed" in printed
    assert printed.count("\nSince the recording, conv2: shift changed") == 2


@pytest.mark.slow
def test_each_parameter_gets_a_set_of_its_own(demo):
    texts = '@pytest.mark.parametrize("text", ["a/b", "a b", "é" * 200 + "1", "é" * 200 + "2"])'
    test = USERS_TEST.replace("def test_digits(golden)", f"import pytest\n{texts}\ndef test_digits(golden, text)")
    Path("test_user.py").write_text(test.replace("vectors=2", "vectors=1"), encoding="utf-8")
    assert "4 passed" in run_pytest("--golden-update")
    assert len(list(Path("golden/test_user").glob("*/golden.json"))) == 4


@pytest.mark.slow
def test_a_set_is_not_replaced_by_a_test_whose_name_differs_only_in_case(demo):
    stored = Path("golden/test_user/test_DIGITS")
    stored.parent.mkdir(parents=True)
    bittrue.golden.record(small_net(), noise(1, 3, 8, 8), stored, vectors=1)
    manifest = (stored / "golden.json").read_bytes()
    if not stored.with_name("test_digits").exists():  # a link stands in for a file system that ignores case
        stored.with_name("test_digits").symlink_to(stored.name)
    Path("test_user.py").write_text(USERS_TEST)
    assert "that is the folder test_DIGITS" in run_pytest("--golden-update")
    assert (stored / "golden.json").read_bytes() == manifest


def test_it_costs_nothing_when_unused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    check = "assert 'bittrue.pytest_plugin' in sys.modules and not {'torch', 'numpy', 'onnx'} & sys.modules.keys()"
    Path("test_other.py").write_text(f"import sys\ndef test_light():\n    {check}\n")
    assert "1 passed" in run_pytest("-p", "no:hypothesispytest")


def test_assertions(tmp_path):
    model, x = small_net(), noise(2, 3, 8, 8)
    path = bittrue.export(model, x, tmp_path / "net.onnx").path
    assert_bit_exact(model, x, path)
    with pytest.raises(AssertionError, match="conv1"):
        assert_bit_exact(small_net(seed=1), x, path)
    assert_nodes(
        path, present=["Floor"], absent="Round", counts={"Conv": 2}, order=["Conv", "AveragePool", "Conv", "Gemm"]
    )
    for wrong in ({"present": ["Round"]}, {"absent": ["Floor"]}, {"counts": {"Conv": 3}}, {"order": ["Gemm", "Conv"]}):
        with pytest.raises(AssertionError, match="the graph has"):
            assert_nodes(path, **wrong)
    for meaningless in ({}, {"absent": ["Rond"]}):
        with pytest.raises(bittrue.BittrueError):
            assert_nodes(path, **meaningless)


@pytest.mark.slow
def test_the_advice_mends_a_changed_or_damaged_set_of_a_test(demo):
    Path("test_user.py").write_text(USERS_TEST.replace("golden", "bittrue_golden"))
    assert "1 passed" in run_pytest("--golden-update")
    Path("golden/test_user/test_digits/data.json").unlink()
    assert "Record it with pytest --golden-update" in run_pytest()
    assert "1 passed" in run_pytest("--golden-update")
    assert "1 passed" in run_pytest()


def test_sets_behind_links_and_what_is_left_of_sets_are_collected(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    shutil.copytree(DATA / "format-1" / "set", tmp_path / "elsewhere")
    for name, lost in (("bare", ["golden.json", "layers.npz"]), ("vectors", ["*.json", "*.npz", "*.onnx"])):
        shutil.copytree(tmp_path / "elsewhere", name, ignore=shutil.ignore_patterns(*lost))
    for name, target in (("linked", "../elsewhere"), ("loop", "."), ("gone", "nowhere")):
        Path(name).symlink_to(target)
    collected = [line for line in run_pytest("--collect-only").splitlines() if "::" in line]
    assert [line.rpartition("::")[2] for line in collected] == ["bare", "linked", "vectors"]
    assert not any("loop" in line for line in collected)


THEIR_PLUGIN = """
import pytest

def pytest_addoption(parser):
    parser.addoption("--golden-update", choices=["all"])

@pytest.fixture(name="golden")
def theirs():
    return "theirs"
"""
BOTH_FIXTURES = """
def test_both(golden, bittrue_golden, pytestconfig):
    assert golden is not bittrue_golden and bittrue_golden.__module__ == "bittrue.pytest_plugin"
    assert pytestconfig.getoption("--bittrue-golden-update")
"""


@pytest.mark.parametrize("theirs", ["their_plugin", "pytest_golden.plugin"])
@pytest.mark.parametrize("order", [1, -1])
def test_another_plugin_keeps_its_fixture_and_its_option(theirs, order, tmp_path, monkeypatch):
    if theirs != "their_plugin":
        pytest.importorskip(theirs)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    Path("their_plugin.py").write_text(THEIR_PLUGIN)
    Path("test_both.py").write_text(BOTH_FIXTURES)
    plugins = [x for name in ["bittrue.pytest_plugin", theirs][::order] for x in ("-p", name)]
    assert "1 passed" in run_pytest(*plugins, "--bittrue-golden-update")


@pytest.mark.slow
def test_the_advice_names_the_option_that_is_bittrues(demo):
    Path("conftest.py").write_text(THEIR_PLUGIN)
    Path("test_user.py").write_text(USERS_TEST.replace("golden", "bittrue_golden"))
    assert "Record it with pytest --bittrue-golden-update" in run_pytest("--golden-update=all")
    assert "1 passed" in run_pytest("--bittrue-golden-update")


def test_a_conftest_can_load_the_plugin(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    Path("conftest.py").write_text("pytest_plugins = ['bittrue.pytest_plugin']")
    Path("test_user.py").write_text("def test_same(golden, bittrue_golden):\n    assert golden is bittrue_golden")
    assert "1 passed" in run_pytest("--golden-update")
