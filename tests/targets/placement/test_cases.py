"""Small descriptions that went wrong for people, with the numbers that the vendor's generator gives for them."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import bittrue

from helpers.common import noise
from helpers.descriptions import describe

NET = ["net.yaml", "-c", "q.pth.tar", "--sample", "sample.npy"]
MODEL = ["model.py", *NET[1:]]


def run(cli, *arguments):
    said = cli("run", *arguments, "-o", "out.npz")
    return np.load("out.npz")["output0"].ravel().tolist(), said.err


def test_no_bias(cli, case):
    case("no-bias-flag")
    assert run(cli, *NET, "--no-bias", "0")[0] == [-11567, -13781, -9425] != run(cli, *NET)[0]
    assert "no bias" in cli("diff", *MODEL, "--description", "net.yaml", "--no-bias", "0", status=1).out
    assert "--no-bias 0" in cli("inspect", *NET, "--no-bias", "0").out
    assert "no layer 9" in cli("inspect", *NET, "--no-bias", "9", status=2).err
    assert "description" in cli("inspect", *MODEL, "--no-bias", "0", status=2).err
    cli("golden", "record", *NET, "--no-bias", "0", "--vectors", "2", "-o", "set")
    cli("golden", "check", "set")


def test_a_description_that_stops_early(cli, case):
    case("encoder-only")
    values, warnings = run(cli, *NET)
    assert values == [-8, 11] and "unused" in warnings
    assert "stops early" in cli("diff", *MODEL, "--description", "net.yaml", status=1).out


def test_plain_keys(cli, case):
    case("plain-keys")
    assert run(cli, *NET)[0] == [-28711, -20335, -21333]


@pytest.mark.parametrize("model", ["model.py", "model_module.py"])
def test_an_identity_layer_changes_nothing(model, cli, case):
    case("relu-after-add")
    described = ["--description", "net.yaml", "--description-checkpoint", "q-identity.pth.tar"]
    assert run(cli, model, *NET[1:])[0] == [-1488, 26474, -4538]
    assert "The same" in cli("diff", model, *NET[1:], *described).out
    content = yaml.safe_load(Path("net.yaml").read_text())
    content["layers"][-2]["activate"] = "None"
    Path("net.yaml").write_text(yaml.safe_dump(content))
    cli("diff", model, *NET[1:], *described, status=1)


def test_diff_before_training(cli, case):
    case("diff-before-training")
    arguments = ["diff", "model.py:net", "--input-shape", "3,4,4", "--description", "net.yaml"]
    assert "Set activate: ReLU" in cli(*arguments, status=1).out
    content = yaml.safe_load(Path("net.yaml").read_text())
    for layer in content["layers"][:-1]:
        layer["activate"] = "ReLU"
    Path("net.yaml").write_text(yaml.safe_dump(content))
    assert "match in structure" in cli(*arguments).out


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("processor-count", "are 16, and 4 channels take 4"),
        ("output-overwrites-input", "layer 0: it writes over its own"),
    ],
)
def test_a_wrong_placement_fails_and_warns(name, words, cli, case):
    case(name)
    assert words in " ".join(cli("inspect", *NET, "--html", "page.html", status=1).out.split())
    cli("diff", *MODEL, "--description", "net.yaml", "--json", "diff.json", status=1)
    assert {x["kind"] for x in json.loads(Path("diff.json").read_text())["differences"]} == {"placement"}
    assert "will not compute this" in " ".join(run(cli, *NET)[1].split())
    assert 'class="fault"' in Path("page.html").read_text()


def test_a_streaming_bias_is_a_caution(cli, case):
    case("streaming-bias")
    said = " ".join(cli("inspect", *NET).out.split())
    assert "bias in a streaming layer" in said and "Generator options: --fifo" in said


def checkpoint(path, *weights, shift=0.0):
    state = {}
    for index, weight in enumerate(weights):
        state[f"l{index}.op.weight"] = torch.tensor(weight).float()
        state[f"l{index}.output_shift"] = torch.tensor([shift])
    torch.save({"state_dict": state}, path)
    return path


def test_a_weight_source_brings_its_shift(tmp_path):
    layer = {"operation": "conv1d", "kernel_size": 1, "pad": 0}
    path = describe(tmp_path / "net.yaml", [layer, {**layer, "weight_source": 0, "output_shift": 3}])
    with pytest.warns(bittrue.BittrueWarning, match="ignores output_shift"):
        model = bittrue.load(path, checkpoint(tmp_path / "q", [[[64]]]), np.zeros((1, 1, 2)))
    assert model(torch.tensor([[[40.0, -8.0]]])).tolist() == [[[10, -2]]]


def test_length_is_concatenated_with_in_dim(cli, tmp_path):
    common = {"processors": 1, "operation": "conv1d", "pad": 0}
    layers = [
        {**common, "kernel_size": 1, "out_offset": 0x100},
        {**common, "kernel_size": 2, "out_offset": 0x10C},
        {
            "processors": 1,
            "operation": "none",
            "in_sequences": [0, 1],
            "in_dim": 5,
            "in_channels": 1,
            "in_offset": 0x100,
        },
    ]
    path = describe(tmp_path / "net.yaml", layers, arch="a", dataset="a")
    weights = checkpoint(tmp_path / "q", [[[64]]], [[[64, 64]]], shift=1.0)
    cli("inspect", path, "-c", weights, "--input-shape", "1,3")
    assert bittrue.load(path, weights, np.zeros((1, 1, 3)))(torch.tensor([[[1.0, 2, 4]]])).tolist() == [
        [[1, 2, 4, 3, 6]]
    ]


def rolling(folder):
    """Its output is the last three inputs' 64 : 32 : 16 mix, the oldest first."""
    buffer = {"name": "past", "processors": 1, "offset": 0x400, "channels": 1, "dim": 3}
    reading = {"processors": 1, "in_sequences": "past", "in_channels": 1}
    conv = {"operation": "conv1d", "pad": 0, "processors": 1}
    layers = [
        {"operation": "none", "processors": 1, "out_offset": 0x100},
        {**reading, "operation": "none", "buffer_shift": 1, "in_dim": 2, "in_offset": 0x404, "out_offset": 0x400},
        {**conv, "kernel_size": 1, "in_sequences": 0, "in_offset": 0x100, "buffer_insert": 1, "out_offset": 0x408},
        {**conv, **reading, "kernel_size": 3, "in_dim": 3, "in_offset": 0x400, "out_offset": 0x200},
        {"operation": "none", "processors": 1, "out_offset": 0},
    ]
    path = describe(folder / "net.yaml", layers, arch="a", dataset="a", data_buffer=[buffer])
    return path, checkpoint(folder / "q.pth.tar", [[[64]]], [[[64, 32, 16]]], shift=1.0)


def test_a_rolling_buffer(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path, weights = rolling(tmp_path)
    x = 4 * (noise(150, 1, 1) // 16)
    np.save("x.npy", x)
    arguments, flat = [path, "-c", weights, "--inputs", "x.npy", "--input-shape", "1,1"], np.asarray(x).ravel()
    carried = np.convolve(flat, [0.25, 0.5, 1])[:150].tolist()
    assert run(cli, *arguments) == ((flat / 4).tolist(), "")
    for engine in ("onnxruntime", "numpy", "torch"):
        assert run(cli, *arguments, "--sequence", "--engine", engine)[0] == carried
    cli("compare", *arguments)
    assert "--zero-sram" in cli("inspect", path, "-c", weights, "--input-shape", "1,1").out
    simulator = bittrue.Simulator(model := bittrue.load(path, weights, x, sequence=True))
    assert [y for part in (x[:2], x[:0], x[2:]) for y in simulator.run(part)[0].ravel()] == carried
    assert bittrue.export(model, None, "net.onnx").exactness == "exact"
    assert run(cli, "net.onnx", "--inputs", "x.npy", "--sequence")[0] == carried


def test_checks_of_a_rolling_buffer_carry_it_along_or_say_that_they_do_not(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path, weights = rolling(tmp_path)
    x = 4 * (noise(24, 1, 1) // 16)
    np.save("x.npy", x)
    net = [path, "-c", weights, "--input-shape", "1,1"]
    carried = np.convolve(np.asarray(x).ravel(), [0.25, 0.5, 1])[:24]
    np.save("board.npy", carried.astype(np.int8).reshape(24, 1, 1))
    initial_only = "Only the initial state"
    assert initial_only in cli("compare", *net).out
    assert initial_only in str(bittrue.compare(bittrue.load(path, weights, x), x))
    assert initial_only not in cli("compare", *net, "--sequence").out
    cli("compare", *net, "--sequence", "--inputs", "x.npy", "--against", "board.npy")

    assert initial_only in cli("export", *net, "-o", "afresh.onnx").out
    cli("golden", "record", *net, "--inputs", "x.npy", "--vectors", 24, "-o", "afresh")
    assert initial_only in cli("golden", "check", "afresh").out
    cli("golden", "record", *net, "--inputs", "x.npy", "--vectors", 24, "-o", "set", "--sequence", "--c-header", "a.h")
    assert "zeroed before the first vector" in Path("a.h").read_text()
    assert initial_only not in cli("golden", "check", "set").out
    cli("golden", "check", "set", "--outputs", "board.npy")
    assert "carries no state" in cli("golden", "check", "set", "--against", "afresh.onnx", status=1).out
