import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import bittrue
from bittrue.testing import assert_bit_exact, assert_nodes

from support import edit_checkpoint, noise, small_net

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


def test_each_parameter_gets_a_set_of_its_own(demo):
    texts = '@pytest.mark.parametrize("text", ["a/b", "a b", "é" * 200 + "1", "é" * 200 + "2"])'
    test = USERS_TEST.replace("def test_digits(golden)", f"import pytest\n{texts}\ndef test_digits(golden, text)")
    Path("test_user.py").write_text(test.replace("vectors=2", "vectors=1"), encoding="utf-8")
    assert "4 passed" in run_pytest("--golden-update")
    assert len(list(Path("golden/test_user").glob("*/golden.json"))) == 4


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
