import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from helpers.common import NETWORKS, SHARED, assert_same, needs_shared, network_arguments, outputs_of, run_onnx


@needs_shared
@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.slow
def test_real_networks(name, cli, tmp_path):
    model, answers = network_arguments(name), SHARED / "networks" / name / "expected.npz"
    expected = dict(np.load(answers))
    for mode, status in (("full", 0), ("integer", 0), ("simplified", 1)):
        cli("export", *model, "--mode", mode, "-o", tmp_path / "net.onnx")
        cli("compare", *model, "--against", tmp_path / "net.onnx", status=status)
        if not status:
            assert_same(run_onnx(tmp_path / "net.onnx", expected["input"]), outputs_of(expected))
    cli("run", *model, "--inputs", answers, "--layers", "-o", tmp_path / "out.npz")
    found = np.load(tmp_path / "out.npz")
    assert {*found, "input"} == {*expected}
    assert_same(list(found.values()), [expected[key] for key in found])


def test_demo(cli, tmp_path):
    printed = cli("demo", "-o", tmp_path / "demo", "--json", tmp_path / "demo.json")
    result = json.loads((tmp_path / "demo.json").read_text())
    assert result["equal"]
    assert result["top1"] > 0.95
    assert f"{result['top1']:.2%}" in printed.out
    assert (tmp_path / "demo" / "integer.onnx").is_file()


def test_compare_statuses(cli, demo):
    cli("compare", *demo)
    assert "inexact" in cli("export", *demo, "--mode", "simplified", "-o", "rough.onnx").out
    assert "inexact" in cli("compare", *demo, "--against", "rough.onnx", status=1).out
    cli("export", *demo, "-o", "net.onnx")
    cli("compare", *demo, "--against", "net.onnx", "--inputs", "inputs.npy")
    checkpoint = torch.load("quantized.pth.tar")
    checkpoint["state_dict"]["conv2.op.weight"][0] = 0
    torch.save(checkpoint, "quantized.pth.tar")
    printed = cli("compare", *demo, "--against", "net.onnx", "--json", "r.json", status=1).out
    assert "first at conv2" in printed
    assert "largest difference" in printed
    assert json.loads(Path("r.json").read_text())["first"]["name"] == "conv2"
    assert "sample.npy" in cli("compare", *demo, "--against", "sample.npy", status=2).err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("export model.py --sample sample.npy -o x.onnx", "-c FILE"),
        ("export model.py -c quantized.pth.tar -o x.onnx", "--sample"),
        ("export nothing.py -c quantized.pth.tar --sample sample.npy -o x.onnx", "nothing.py.*does not exist"),
        ("export model.py:digit -c quantized.pth.tar --sample sample.npy -o x.onnx", "Did you mean 'digits'"),
        ("export DEMO -o x.onnx --mode interger", "Did you mean 'integer'"),
        ("export DEMO -o x.onnx --device MAX7800", "MAX7800[02]'"),
        ("export DEMO -o x.onnx --arg num_class=3", "num_classes"),
        ("export DEMO -o x.onnx --arg num_classes", "NAME=VALUE"),
        ("export DEMO -o x.onnx --arg num_classes=3", "fc.op.weight"),
        ("export DEMO -o quantized.pth.tar", "overwritten"),
        ("export DEMO -o .", "folder"),
        ("export DEMO -o sample.npy/x.onnx", "cannot be written"),
        ("run DEMO -o x.npz --engine nmpy", "Did you mean 'numpy'"),
        ("run model.py -c quantized.pth.tar --input-shape 1,8,8 -o x.npz", "no input"),
        ("run model.py -c quantized.pth.tar --input-shape 1,a -o x.npz", "3,32,32"),
        ("export model.py -c quantized.pth.tar --input-shape 1,16,16 -o x.onnx", "fc.*128 features"),
        ("export model.py -c quantized.pth.tar --input-shape 1,99999,99999 -o x.onnx", "limit"),
    ],
)
def test_mistakes_get_a_message_and_change_nothing(arguments, words, cli, demo):
    before = {file: file.read_bytes() for file in Path().iterdir()}
    assert re.search(words, cli(*arguments.replace("DEMO", " ".join(demo)).split(), status=2).err)
    assert {file: file.read_bytes() for file in Path().iterdir()} == before
