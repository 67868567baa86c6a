"""What the help, the errors and `convert` tell the user."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import bittrue

from helpers.common import DATA
from helpers.conversion import conv, onnx_file, seq

COMMANDS = ["export", "run", "compare", "evaluate", "inspect", "diff", "describe", "quantize", "convert", "demo"]
COMMANDS += ["golden record", "golden check", "golden update"]


@pytest.mark.parametrize("command", ["", "golden", *COMMANDS])
def test_the_help_shows_flags_without_a_value(cli, command):
    text = re.sub(r"\x1b\[[0-9;]*m", "", cli(*command.split(), "--help").out)
    assert "--help" in text
    assert "<bool>" not in text
    assert ("--force" in text) == (command in COMMANDS)


@pytest.mark.parametrize("named", ["model.py", "model.py:digits"])
@pytest.mark.parametrize("listed", [["digits"], ["digits", "renamed"]])
def test_a_stale_models_list_is_named_with_a_factory_that_exists(cli, demo, named, listed):
    source = Path("model.py").read_text().replace("def digits(", "def renamed(")
    Path("model.py").write_text(f"{source}\nmodels = {[{'name': name} for name in listed]}\n")
    message = cli("inspect", named, *demo[1:], status=2).err
    assert "models list names 'digits'" in message
    cli("inspect", re.search(r"as in (\S+)\.$", message.strip())[1], *demo[1:])


@pytest.mark.parametrize(
    "call",
    [
        lambda model, x: bittrue.prepare_qat(model, [x], {}),
        lambda model, x: bittrue.quantize(model),
        lambda model, x: bittrue.quantize("trained.pth.tar", model=model),
        lambda model, x: bittrue.sensitivity(model, model, [x]),
        lambda model, x: bittrue.convert(model, [x]),
    ],
    ids=["prepare_qat", "quantize", "quantize's model", "sensitivity", "convert"],
)
def test_an_int8_model_is_no_module(demo, call):
    model = bittrue.load(DATA / "release-d5b9320/converted/tflite-micro/model.tflite")
    with pytest.raises(bittrue.BittrueError, match="torch module"):
        call(model, np.zeros((1, *model.input_shapes[0]), np.float32))


def test_an_int8_model_has_no_description(demo):
    model = bittrue.load(DATA / "release-d5b9320/converted/tflite-micro/model.tflite")
    with pytest.raises(bittrue.BittrueError, match="tflite-micro"):
        bittrue.describe(model, None, "out")


def convert(cli, model, shape, status=0):
    x = torch.randn(8, *shape)
    np.save("x.npy", x.numpy())
    file = onnx_file(model.eval(), x, "float.onnx")
    return cli("convert", file, "--calibration", "x.npy", "-o", "out", "--json", "report.json", status=status)


class TwoHeads(nn.Module):
    """The generated `ml_data` has room for the second head alone, and `cnn_unload` writes both."""

    def __init__(self):
        super().__init__()
        self.trunk = conv(1, 4, 3)
        self.heads = nn.ModuleList([conv(4, 8, 1), conv(4, 4, 1)])

    def forward(self, x):
        x = self.trunk(x).relu()
        return self.heads[0](x), self.heads[1](x)


def test_convert_gives_the_cautions_that_describe_does(cli, demo):
    printed = convert(cli, TwoHeads(), (1, 5, 5))
    model = ["out/model.py", "-c", "out/quantized.pth.tar", "--sample", "out/sample.npy"]
    cli("describe", *model, "-o", "described", "--json", "described.json")
    notes = json.loads(Path("described.json").read_text())["notes"]
    assert any("cnn_unload needs room" in note for note in notes)
    assert all(note in printed.out for note in notes)
    assert json.loads(Path("report.json").read_text())["notes"] == notes


@pytest.mark.parametrize(
    ("model", "shape"),
    [(lambda: seq(nn.Linear(8, 1100)), (8,)), (lambda: seq(conv(1, 64, 1), nn.ReLU(), conv(64, 1, 1)), (1, 100, 100))],
    ids=["too many outputs", "too much data"],
)
def test_a_conversion_that_does_not_fit_is_written_and_exits_1(cli, demo, model, shape):
    assert "Does not fit the MAX78000" in convert(cli, model(), shape, status=1).out
    assert json.loads(Path("report.json").read_text())["fits"] is False
    assert Path("out/quantized.pth.tar").exists()
    assert not Path("out/network.yaml").exists()
