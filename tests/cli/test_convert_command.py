import json
import runpy
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch

PLAIN = """
import torch
from torch import nn

class Plain(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.parts = nn.ModuleDict({"1st\\n'; import os #": nn.Conv2d(1, 4, 3, 2, 1), "class": nn.BatchNorm2d(4)})
        self.head = nn.ModuleDict({"conv2d": nn.Conv2d(4, 4, 3, padding=1, groups=4), "linear": nn.Linear(64, classes)})

    def forward(self, x):
        for part in self.parts.values():
            x = part(x)
        return self.head["linear"](self.head["conv2d"](x.relu()).flatten(1)).log_softmax(1)

def plain(classes=10):
    return Plain(classes)

def huge():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 1100))

def refused():
    return nn.Sequential(nn.Conv2d(1, 4, 5), nn.Tanh(), nn.Conv2d(4, 4, 1))

class Pair(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)

    def forward(self, a, b):
        return super().forward(a - b)
"""


@pytest.fixture
def prepare(demo):
    """Saves a factory's weights, and gives the model with the command that converts it."""
    Path("plain.py").write_text(PLAIN)
    np.save("floats.npy", np.load("inputs.npy")[:64] / 100)

    def make(factory="plain", *args):
        model = runpy.run_path("plain.py")[factory](*args).eval()
        torch.save(model.state_dict(), "float.pt")
        return model, ["convert", f"plain.py:{factory}", "-c", "float.pt", "--calibration", "floats.npy", "-o", "out"]

    return make


def named_in(printed):
    return shlex.split(printed.out.rpartition("take it as: ")[2])


@pytest.mark.parametrize("device", ["MAX78000", "MAX78002"])
def test_other_commands_take_the_folder_as_it_is(cli, prepare, device):
    model, command = prepare("plain", 3)
    printed = cli(*command, "--arg", "classes=3", "--device", device, "--json", "result.json")
    assert not printed.err
    assert sorted(path.name for path in Path("out").iterdir()) == ["model.py", "quantized.pth.tar", "sample.npy"]
    assert "import os" not in Path("out/model.py").read_text()
    for words in (["compare"], ["export", "-o", "net.onnx"], ["inspect"], ["run", "-o", "out.npz"]):
        assert "warning" not in cli(*words, *named_in(printed)).err

    assert device in cli("inspect", "out/model.py", "-c", "out/quantized.pth.tar", "--sample", "out/sample.npy").out
    report, x = json.loads(Path("result.json").read_text()), np.load("floats.npy")[:1]
    (given,), (output,) = report["inputs"], report["outputs"]
    assert (report["device"], output["host"]) == (device, ["log_softmax"])
    assert np.abs(np.load("out/sample.npy") - x[0] / given["scale"]).max() <= 0.5001
    found = torch.tensor(np.load("out.npz")["output0"] * output["scale"]).log_softmax(1)
    assert torch.allclose(found, model(torch.tensor(x).float()), atol=0.02)


def test_several_inputs_and_fewer_bits(cli, prepare):
    _, command = prepare("Pair")
    np.save("floats.npy", torch.randn(32, 4).numpy())
    assert "--calibration once for each" in cli(*command, status=2).err
    printed = cli(*command, "--calibration", "floats.npy", "--weight-bits", 4)
    assert "**bits(4)" in Path("out/model.py").read_text()
    cli("compare", *named_in(printed))


def test_a_model_that_is_too_large_is_written_for_inspect(cli, prepare):
    printed = cli(*prepare("huge")[1])
    assert "bittrue inspect" in printed.err
    assert "1,100" in cli("inspect", *named_in(printed), status=1).out
    assert "out_features=1100" in cli("run", *named_in(printed), "-o", "out.npz", status=2).err


def test_a_refusal_writes_nothing(cli, prepare):
    error = cli(*prepare("refused")[1], status=2).err
    assert "0 (nn.Conv2d): has a 5x5" in error
    assert "1 (nn.Tanh)" in error
    assert not Path("out").exists()


def test_only_an_earlier_conversion_is_replaced(cli, prepare):
    command, mine = prepare()[1], Path("model.py").read_bytes()
    assert "would be overwritten" in cli(*command[:-1], ".", status=2).err
    assert "would be overwritten" in cli(*command, "--json", "out/model.py", status=2).err
    assert Path("model.py").read_bytes() == mine
    cli(*command)
    first = {path.name: path.read_bytes() for path in Path("out").iterdir()}
    cli(*command)
    assert first == {path.name: path.read_bytes() for path in Path("out").iterdir()}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (["--arg", "classes=3"], "size mismatch for head.linear.weight"),
        (["-c", "quantized.pth.tar"], "chip layers already"),
        (["-c", "absent.pt"], "does not exist"),
        (["--calibration", "labels.npy"], "Give a batch"),
        (["--weight-bits", "3"], "1, 2, 4 or 8"),
        (["--device", "AI84"], "Use the MAX78000"),
        (["-o", "sample.npy"], "is a file"),
    ],
)
def test_bad_input_is_explained(cli, prepare, change, words):
    assert words in cli(*prepare()[1], *change, status=2).err
    assert not Path("out").exists()
