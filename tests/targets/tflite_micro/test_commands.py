"""Every command on a standard int8 file, and the reader on files that are not that."""

import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import bittrue

from helpers.common import SHARED, needs_shared
from helpers.int8_files import Maker, inputs_for, on_micro, small_network
from helpers.litert import packed, unpacked

KINDS = ["CONV_2D", "PAD", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "MEAN", "SOFTMAX"]


@pytest.fixture(params=["int8", "uint8", "float32"])
def net(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("net.tflite").write_bytes(content := small_network(3, request.param, KINDS))
    np.save("x.npy", (inputs := inputs_for(content, 9))[0])
    return content, on_micro(content, inputs)


def test_run_evaluate_and_compare(net, cli):
    _, expected = net
    cli("run", "net.tflite", "--inputs", "x.npy", "--layers", "-o", "y.npz")
    found = np.load("y.npz")
    assert found["output0"].dtype == expected[0].dtype and np.array_equal(found["output0"], expected[0])
    assert sum(name.startswith("layer/") for name in found) >= len(KINDS)
    np.save("labels.npy", expected[0])
    assert (
        "mse 0," in cli("evaluate", "net.tflite", "--inputs", "x.npy", "--labels", "labels.npy", "--metric", "mse").out
    )
    cli("compare", "net.tflite", "--json", "c.json")
    names = [check["name"] for check in json.loads(Path("c.json").read_text())["checks"]]
    assert names == [
        "engine native",
        "engine onnxruntime",
        "mode full",
        "mode integer",
        "mode tflite",
        "net.tflite, on tflite-micro",
    ]
    cli("export", "net.tflite", "-o", "net.onnx")
    cli("compare", "net.tflite", "--against", "net.onnx", "--inputs", "x.npy")
    cli("export", "net.tflite", "--mode", "simplified", "-o", "rough.onnx")
    assert "inexact" in cli("run", "rough.onnx", "--inputs", "x.npy", "-o", "y.npz").err


@pytest.mark.sampled(every=3)
def test_a_golden_set(net, cli):
    content, _ = net
    recorded = cli("golden", "record", "net.tflite", "--inputs", "x.npy", "--c-header", "set.h", "-o", "set").out
    assert all(fault in recorded for fault in ("single rounding", "padding with 0", "no upper clamp"))
    cli("golden", "check", "set")
    if compiler := shutil.which("cc"):
        subprocess.run([compiler, "-fsyntax-only", "-x", "c", "set.h"], check=True)
    from bittrue.simulator.golden import store

    outputs = on_micro(content, store.read(Path("set")).inputs)
    rows = np.concatenate([y.reshape(len(y), -1).astype(float) for y in outputs], 1)
    np.savetxt("board.txt", rows, "%.9g")
    cli("golden", "check", "set", "--outputs", "board.txt")
    model = unpacked(content)
    weights = next(x for x in model.subgraphs[0].tensors if x.buffer and len(x.shape) == 4)
    model.buffers[weights.buffer].data = model.buffers[weights.buffer].data ^ 1
    Path("net.tflite").write_bytes(packed(model))
    assert "conv_2d: parameters changed" in cli("golden", "check", "set", status=1).out
    cli("golden", "update", "set")
    cli("golden", "check", "set")


def dense(path):
    """y = x, in steps of a half from 3."""
    maker = Maker(0)
    x = maker.input([1, 4], scale=0.5, zero=3)
    weights = maker.tensor([4, 4], scale=1.0, zero=0, data=np.eye(4))
    Path(path).write_bytes(maker.content(maker.add("FULLY_CONNECTED", [x, weights, None], maker.like(x))))
    return path


def test_real_values_are_quantized_only_when_asked(cli, tmp_path):
    np.save(tmp_path / "x.npy", [0.25, -0.25, 1.1, 1000])
    arguments = ["run", dense(tmp_path / "net.tflite"), "--sample", tmp_path / "x.npy", "-o", tmp_path / "y.npz"]
    assert "--input-range real" in cli(*arguments, status=2).err
    cli(*arguments, "--input-range", "real")
    assert np.load(tmp_path / "y.npz")["output0"].tolist() == [[4, 2, 5, 127]]


def test_inspect(cli, tmp_path):
    cli("inspect", dense(tmp_path / "net.tflite"), "--json", tmp_path / "i.json")
    totals = json.loads((tmp_path / "i.json").read_text())["totals"]
    assert totals.pop("arena_bytes") > 8
    assert totals == {"layers": 1, "macs": 16, "weight_bytes": 16, "peak_activation_bytes": 8, "cycles": None}


def test_no_command_imports_torch(tmp_path):
    path = str(dense(tmp_path / "net.tflite"))
    commands = [["inspect", path], ["compare", path], ["export", path, "-o", "n.onnx"]]
    commands += [["golden", "record", path, "-o", "set"], ["golden", "check", "set"]]
    script = (
        f"import sys, bittrue.cli; assert not any(map(bittrue.cli.main, {commands})); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@needs_shared
def test_the_desktops_kernels_leave_the_microcontrollers_at_a_named_layer(cli):
    path = SHARED / "int8" / "resnet8.tflite"
    assert "differs first at 0_conv_2d" in cli("compare", path, "--against", path, status=1).out


def test_all_that_is_not_int8_is_listed_at_once(tmp_path):
    maker = Maker(0)
    x = maker.add("ADD", [maker.input([1, 4], "float32")] * 2, maker.tensor([1, 4], "float32"))
    y = maker.add("RNN", [maker.add("ethos-u", [x], maker.tensor([1, 4]))], maker.tensor([1, 4]))
    (tmp_path / "net.tflite").write_bytes(maker.content(y))
    with pytest.raises(bittrue.BittrueError, match=r"(?s)0 \(ADD.*float32.*1 \(CUSTOM ethos-u.*2 \(RNN"):
        bittrue.load(tmp_path / "net.tflite")


@pytest.mark.parametrize("seed", range(8))
def test_a_damaged_file_is_refused_or_runs_alike_in_both_engines(seed, tmp_path):
    choices, content, refused = random.Random(seed), small_network(seed), 0
    for _ in range(60):
        damaged = bytearray(content[: choices.choice([None] * 9 + [choices.randrange(len(content))])])
        for _ in range(choices.choice([1, 1, 4]) * bool(damaged)):
            damaged[choices.randrange(len(damaged))] = choices.choice([0, 1, 2, 127, 255, choices.randrange(256)])
        (tmp_path / "net.tflite").write_bytes(damaged)
        try:
            model = bittrue.load(tmp_path / "net.tflite")
            inputs = tuple(np.ones((2, *shape), np.int8) for shape in model.input_shapes)
            first, second = (bittrue.Simulator(model, engine=name).run(inputs) for name in ("numpy", "native"))
        except bittrue.BittrueError:
            refused += 1
            continue
        assert all(map(np.array_equal, first, second))
    assert 5 < refused < 58
