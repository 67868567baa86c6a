import json
import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import bittrue

from helpers.common import DATA
from helpers.conversion import conv, onnx_file, seq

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
    return nn.Sequential(nn.Conv2d(1, 4, 1), nn.Tanh(), nn.Conv2d(4, 4, 5))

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
    return shlex.split(printed.out.rpartition("take it as: ")[2].splitlines()[0])


@pytest.mark.parametrize("device", ["MAX78000", "MAX78002"])
def test_other_commands_take_the_folder_as_it_is(cli, prepare, device):
    model, command = prepare("plain", 3)
    printed = cli(*command, "--arg", "classes=3", "--device", device, "--json", "result.json")
    assert not printed.err
    assert sorted(path.name for path in Path("out").iterdir()) == [
        ".bittrue-convert.json",
        "model.py",
        "network.yaml",
        "qat.pth.tar",
        "quantized.pth.tar",
        "sample.npy",
    ]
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


def test_the_printed_formula_holds_for_the_chips_words(cli, prepare):
    model, command = prepare()
    model.head["linear"].weight.data *= 40  # which takes a final scale
    torch.save(model.state_dict(), "float.pt")
    printed = cli(*command, "--json", "result.json")
    factor = float(re.search(r"y = output0 \* ([^,;]+)", printed.out)[1])
    described = ["out/network.yaml", "-c", "out/quantized.pth.tar", "--sample", "out/sample.npy"]
    cli("run", *described, "--layers", "-o", "out.npz")
    words = np.load("out.npz")[[key for key in np.load("out.npz") if key.startswith("layer/")][-1]].reshape(1, -1)
    expected = model(torch.tensor(np.load("floats.npy")[:1]).float())
    assert torch.allclose(torch.tensor(words * factor).float().log_softmax(1), expected, atol=0.5)
    (output,) = json.loads(Path("result.json").read_text())["outputs"]
    assert [*output["raw_scales"].values()] == [pytest.approx(factor, 1e-5)] != [pytest.approx(output["scale"], 0.1)]
    cli("diff", *named_in(printed), "--description", "out/network.yaml")


def test_a_description_goes_only_with_its_own_conversion(cli, prepare):
    cli(*prepare()[1])
    for path in (Path("out/network.yaml"), Path("out/model.py")):
        path.write_bytes((content := path.read_bytes()) + b"# mine\n")
        assert f"{path.name} (changed" in cli(*prepare()[1], status=2).err
        path.write_bytes(content)
        assert "would be overwritten" in cli(*prepare()[1], "--json", path, status=2).err
    assert "no network.yaml is written" in cli(*prepare("huge")[1], status=1).err
    assert not Path("out/network.yaml").exists()


def test_a_budget_writes_a_policy_that_gives_the_same_again(cli, prepare):
    command = prepare()[1]
    printed = cli(*command, "--max-weight-bytes", 500, "--json", "result.json")
    cli("inspect", *named_in(printed), "--json", "totals.json")
    assert 400 < json.loads(Path("totals.json").read_text())["totals"]["weight_bytes"] <= 500
    policy = json.loads(Path("result.json").read_text())["policy"]
    assert len({x["weight_bits"] for x in policy["overrides"].values()}) > 1
    cli(*command[:-1], "again", "--policy", "out/policy.yaml")
    assert all(Path("again", x).read_bytes() == Path("out", x).read_bytes() for x in ("model.py", "quantized.pth.tar"))
    assert "take 103 bytes" in cli(*command, "--max-weight-bytes", 50, status=2).err
    Path("wrong.yaml").write_text("overrides:\n  head_liner: {weight_bits: 4}\n")
    assert "Did you mean 'head_linear'" in cli(*command, "--policy", "wrong.yaml", status=2).err


@pytest.mark.parametrize("device", ["MAX78000", "tflite-micro"])
def test_an_onnx_file_is_converted_and_evaluated_on_its_float_data(cli, demo, device):
    model, x = seq(conv(1, 4, 5), nn.ReLU(), conv(4, 3, 1)).eval(), torch.randn(32, 1, 8, 10)
    np.save("x.npy", x.numpy())
    np.save("y.npy", model(x).detach().numpy())
    printed = cli(
        "convert", onnx_file(model, x, "float.onnx"), "--calibration", "x.npy", "--device", device, "-o", "out"
    )
    scored = ["--inputs", "x.npy", "--labels", "y.npy", "--metric", "mse", "--float", "float.onnx"]
    cli("evaluate", *named_in(printed), *scored, "--json", "scores.json")
    scores = json.loads(Path("scores.json").read_text())
    result = bittrue.convert("float.onnx", [x], device)
    assert scores["metrics"] == bittrue.evaluate(result, None, [(x, np.load("y.npy"))], metric="mse").metrics
    assert scores["float_metrics"]["mse"] < 1e-12 < scores["metrics"]["mse"] < np.load("y.npy").var() / 1000
    cli("compare", *named_in(printed))
    np.save("x.npy", torch.randn(32, 1, 9, 12).numpy())
    assert "(1, 8, 10)" in cli("evaluate", *named_in(printed), *scored[:6], status=2).err


def test_only_a_qdq_file_needs_no_calibration(cli, demo):
    file = DATA / "onnx" / "torch_ptq.onnx"
    assert not cli("convert", file, "--device", "tflite-micro", "-o", "out").err
    assert "--calibration" in cli("convert", file, "-o", "chip", status=2).err
    assert "without -c" in cli("convert", file, "-c", "trained.pth.tar", "-o", "chip", status=2).err
    assert (
        "4 or 8 bits" in cli("convert", file, "--device", "tflite-micro", "--weight-bits", 2, "-o", "out", status=2).err
    )
    Path("out/model.tflite").write_bytes(b"mine")
    assert "would be overwritten" in cli("convert", file, "--device", "tflite-micro", "-o", "out", status=2).err


def test_several_inputs_and_fewer_bits(cli, prepare):
    _, command = prepare("Pair")
    np.save("floats.npy", torch.randn(32, 4).numpy())
    assert "--calibration once for each" in cli(*command, status=2).err
    printed = cli(*command, "--calibration", "floats.npy", "--weight-bits", 4)
    assert "**bits(4)" in Path("out/model.py").read_text()
    cli("compare", *named_in(printed))


def test_a_model_that_is_too_large_is_written_for_inspect(cli, prepare):
    printed = cli(*prepare("huge")[1], status=1)
    assert "bittrue inspect" in printed.err
    assert "1,100" in cli("inspect", *named_in(printed), status=1).out
    assert "out_features=1100" in cli("run", *named_in(printed), "-o", "out.npz", status=2).err


def test_a_refusal_writes_nothing(cli, prepare):
    error = cli(*prepare("refused")[1], status=2).err
    assert "2 (nn.Conv2d): has a 5x5" in error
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


def test_float_data_for_another_command_goes_through_encode(cli, prepare):
    model = named_in(cli(*prepare()[1]))
    np.save("encoded.npy", runpy.run_path("out/model.py")["encode"](torch.tensor(np.load("floats.npy")).float()))
    cli("run", *model, "--inputs", "encoded.npy", "-o", "expected.npz")
    for options in ([], ["--input-range", "real"]):
        cli("run", *model, "--inputs", "floats.npy", *options, "-o", "y.npz")
        assert np.array_equal(np.load("y.npz")["output0"], np.load("expected.npz")["output0"])


def test_a_budget_that_silences_a_layer_is_named(cli, prepare):
    assert "Weights of 1 bit are -1 or 0" in cli(*prepare()[1], "--max-weight-bytes", 103).err
