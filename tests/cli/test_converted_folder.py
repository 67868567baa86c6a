"""A folder that `convert` wrote is a model in every command and function, and takes the float model's data."""

import json
import re
import runpy
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import bittrue

from helpers.common import DATA

X = np.random.default_rng(0).normal(size=(24, 2, 9, 9)).astype(np.float32)


def float_model():
    """Its stride makes `encode` change the shape for a chip too."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(2, 4, 5, 2), nn.ReLU(), nn.Flatten(), nn.Linear(36, 3), nn.Softplus()).eval()


@pytest.fixture(scope="module")
def conversions():
    return {device: bittrue.convert(float_model(), [X], device) for device in ("MAX78002", "tflite-micro")}


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)


def saved(result):
    """Saves the folder `net`, under another name at first. Returns the simulator's and the decoded output for X."""
    result.save("first name", X)
    Path("first name").rename("net")
    (raw,) = bittrue.Simulator(result.model).run(result.encode(X))
    (decoded,) = result.decode([raw])
    np.save("y.npy", decoded)
    return raw, decoded


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


def output_of(cli, *words):
    cli("run", *words, "-o", "out.npz")
    return np.load("out.npz")["output0"]


def error_of(cli, model):
    cli("evaluate", model, "--inputs", "x.npy", "--labels", "y.npy", "--metric", "mse", "--json", "score.json")
    return json.loads(Path("score.json").read_text())["metrics"]["mse"]


@pytest.mark.parametrize("device", ["MAX78002", "tflite-micro"])
def test_every_command_takes_the_folder(device, conversions, cli):
    raw, _ = saved(conversions[device])
    assert np.array_equal(output_of(cli, "net", "--inputs", "x.npy"), raw)
    assert error_of(cli, "net") == 0
    assert device in cli("inspect", "net").out
    cli("export", "net", "--mode", "integer", "-o", "net.onnx")
    cli("compare", "net", "--against", "net.onnx", "--inputs", "x.npy")
    assert error_of(cli, "net.onnx") == 0
    cli("golden", "record", "net", "--inputs", "x.npy", "--vectors", 1, "-o", "set")
    cli("golden", "check", "set")
    cli("golden", "check", "set", "--against", "net.onnx")
    if device != "tflite-micro":
        cli("diff", "net")
        cli("describe", "net", "-o", "described")
        assert error_of(cli, "described") == 0
        assert np.array_equal(output_of(cli, "net"), raw[:1])  # the folder's own sample


@pytest.mark.parametrize("device", ["MAX78002", "tflite-micro"])
def test_every_function_takes_the_folder(device, conversions):
    raw, decoded = saved(conversions[device])
    loaded = bittrue.load("net")
    assert loaded.encoding == conversions[device].encoding
    for model in ("net", loaded):
        simulator = bittrue.Simulator(model)
        assert np.array_equal(simulator.run(simulator.encoding.encode(X))[0], raw)
        assert bittrue.evaluate(model, None, [(X, decoded)], metric="mse").metrics["mse"] == 0
    with pytest.raises(bittrue.BittrueError, match=r"encoding\.encode"):
        simulator.run(X)
    assert bittrue.inspect(Path("net"))
    bittrue.export("net", X, "net.onnx", "integer")
    assert bittrue.compare("net", against="net.onnx", inputs=X)
    bittrue.golden.record("net", X[:1], "set", vectors=1)
    assert bittrue.golden.check("set", model="net")
    if device != "tflite-micro":
        assert bittrue.diff("net")
        assert bittrue.sensitivity("net/qat.pth.tar", "net", [X]).layers[0].output_sqnr > 25
        bittrue.describe("net", X, "described")
        assert np.array_equal(np.load("described/sample.npy"), np.load("net/sample.npy"))


def test_the_model_file_gives_the_bits_of_the_result(conversions):
    result = conversions["MAX78002"]
    raw, decoded = saved(result)
    code = runpy.run_path("net/model.py")
    assert torch.equal(code["encode"](X), result.encode(X))
    assert np.array_equal(code["decode"]([raw])[0], decoded)
    assert np.array_equal(result.predict(X)[0].detach(), decoded)


def test_an_edited_encode_counts_and_the_stored_encoding_does_not(conversions, cli):
    result = conversions["MAX78002"]
    saved(result)
    bittrue.golden.record("net", None, "set", vectors=1)
    edit("net/model.py", "ENCODING.encode(*inputs)", "ENCODING.encode(-inputs[0])")
    (expected,) = bittrue.Simulator(result.model).run(result.encode(-X))
    assert np.array_equal(output_of(cli, "net", "--inputs", "x.npy"), expected)
    assert bittrue.load("net").encoding is None
    assert bittrue.evaluate("net", X, [(X, result.decode([expected])[0])], metric="mse").metrics["mse"] == 0
    assert "`encode` changed" in cli("golden", "check", "set", status=1).out
    cli("export", "net", "--mode", "integer", "-o", "net.onnx")
    for model in (["net.onnx"], ["net/network.yaml", "-c", "net/quantized.pth.tar"]):
        cli("run", *model, "--inputs", "x.npy", "-o", "out.npz", status=2)


def test_an_edited_decode_counts(conversions, cli):
    _, decoded = saved(conversions["MAX78002"])
    edit("net/model.py", "[torch.from_numpy(y) for", "[2 * torch.from_numpy(y) for")
    np.save("y.npy", 2 * decoded)
    assert error_of(cli, "net") == 0
    assert bittrue.evaluate(bittrue.load("net"), None, [(X, 2 * decoded)], metric="mse").metrics["mse"] == 0
    cli("export", "net", "--mode", "integer", "-o", "net.onnx")
    with pytest.raises(bittrue.BittrueError, match="decode was edited"):
        bittrue.evaluate("net.onnx", None, [(X, 2 * decoded)], metric="mse")


def test_an_edited_number_counts_for_the_code_and_the_data_alike(conversions, cli):
    result = conversions["MAX78002"]
    saved(result)
    bittrue.golden.record("net", None, "set", vectors=1)
    bittrue.export("net", None, "before.onnx", "integer")
    scale = result.inputs[0].scale
    edit("net/model.py", repr(scale), repr(2 * scale))
    expected = result.encode(X / 2)
    assert np.array_equal(bittrue.load("net").encoding.encode(X), expected)
    assert torch.equal(runpy.run_path("net/model.py")["encode"](X), expected)
    assert "`encode` changed" in cli("golden", "check", "set", status=1).out
    assert "`encode` or `decode` is not" in cli("compare", "net", "--against", "before.onnx", status=1).out
    edit("net/model.py", "'ties'", "'tie'")
    assert "no entry 'ties'" in cli("run", "net", "-o", "out.npz", status=2).err


def test_a_folder_needs_neither_description_nor_sample_and_takes_another_checkpoint(conversions, cli):
    raw, _ = saved(conversions["MAX78002"])
    for name in ("network.yaml", "sample.npy"):
        Path("net", name).unlink()
    checkpoint = torch.load("net/quantized.pth.tar")
    del checkpoint["extras"]["device"]
    torch.save(checkpoint, "net/quantized.pth.tar")
    assert "MAX78002" in cli("inspect", "net").out
    assert "has no network.yaml" in cli("diff", "net", status=2).err
    assert np.array_equal(output_of(cli, "net", "-c", "net/qat.pth.tar", "--inputs", "x.npy"), raw)


@pytest.mark.parametrize(
    ("old", "new", "status"),
    [("activate: ReLU", "activate: None", 1), ("out_offset: 0x0", "out_offset: 0x1", 1), ("layers:", "layer:", 2)],
)
@pytest.mark.parametrize("checkpoint", ["net/quantized.pth.tar", "net/qat.pth.tar", "fine tuned.pth.tar"])
def test_a_golden_set_fails_if_the_folders_description_is_edited(old, new, status, checkpoint, conversions, cli):
    saved(conversions["MAX78002"])
    if not Path(checkpoint).exists():
        Path("net/quantized.pth.tar").rename(checkpoint)
    cli("golden", "record", "net", "-c", checkpoint, "--vectors", 1, "-o", "golden/set")
    edit("net/network.yaml", "arch:", "# A comment changes nothing.\narch:")
    cli("golden", "check", "golden")
    edit("net/network.yaml", old, new)
    printed = cli("golden", "check", "golden", status=status).out
    assert "network.yaml" in printed
    assert "golden update" not in printed  # which would not help
    if status == 1:
        (command,) = re.findall(r"`bittrue (diff .*)`", printed)
        assert "fix:" in cli(*shlex.split(command), status=1).out


@pytest.mark.parametrize("has_encoding", [True, False])
def test_a_set_of_another_input_size_says_that_the_description_is_not_checked(has_encoding, cli):
    bittrue.convert(nn.Sequential(nn.Conv2d(2, 4, 3), nn.ReLU()).eval(), [X], "MAX78002").save("net", X)
    if not has_encoding:
        with Path("net/model.py").open("a") as file:
            file.write("\n\ndef encode(x):\n    return torch.as_tensor(x).round()\n")
    assert (bittrue.load("net").encoding is not None) == has_encoding
    cli("golden", "record", "net", "--vectors", 1, "-o", "converted-size")
    cli("golden", "record", "net", "--input-shape", "2,12,12", "--vectors", 1, "-o", "larger")
    assert "Not checked" not in cli("golden", "check", "converted-size").out
    assert "network.yaml, which is placed for inputs of another size" in cli("golden", "check", "larger").out
    edit("net/network.yaml", "activate: ReLU", "activate: None")
    cli("golden", "check", "converted-size", status=1)


def test_top_5_is_not_printed_for_three_classes(conversions, cli):
    _, decoded = saved(conversions["tflite-micro"])
    np.save("labels.npy", decoded.argmax(1))
    assert "top-1 100.00%, on 24 samples" in cli("evaluate", "net", "--inputs", "x.npy", "--labels", "labels.npy").out


def test_a_set_of_a_changed_folder_names_the_update_that_mends_it(conversions, cli):
    saved(conversions["MAX78002"])
    cli("golden", "record", "net", "--vectors", 1, "-o", "set")
    bittrue.convert(float_model(), [3 * X], "MAX78002").save("net", X)
    assert "`bittrue golden update set` if the change is intended" in cli("golden", "check", "set", status=1).out
    cli("golden", "update", "set")
    cli("golden", "check", "set")


def test_no_command_replaces_a_file_of_the_folder_that_it_reads(conversions, cli):
    saved(conversions["MAX78002"])
    before = {path: path.read_bytes() for path in Path("net").iterdir()}
    cli("describe", "net", "-o", "net", "--force", status=2)
    cli("run", "net", "-o", "net/sample.npy", "--force", status=2)
    assert {path: path.read_bytes() for path in Path("net").iterdir()} == before


def test_other_folders_are_refused_and_their_code_is_not_run(conversions, cli):
    Path("mine").mkdir()
    assert "not one that bittrue convert" in cli("inspect", "mine", status=2).err
    Path("mine/model.py").write_text("open('ran', 'w').close()\n")
    assert "Name that file" in cli("inspect", "mine", status=2).err
    assert not Path("ran").exists()
    saved(conversions["MAX78002"])
    shutil.copy(*conversions["tflite-micro"].save("other"), "net")
    assert "two models" in cli("inspect", "net", status=2).err


@pytest.mark.parametrize("target", ["max78000", "tflite-micro"])
def test_the_folders_of_an_earlier_release_are_models(target, cli):
    stored = DATA / "release-d5b9320" / "converted"
    shutil.copytree(stored / target, "net")
    x = np.load(stored / "x.npy")
    decoded = np.load(stored / f"{target}-decoded.npy")
    np.save("x.npy", x)
    np.save("y.npy", decoded)
    assert error_of(cli, "net") < 1e-12
    cli("inspect", "net")
    cli("export", "net", "--mode", "integer", "-o", "net.onnx")
    for model in ("net", bittrue.load("net")):
        assert bittrue.evaluate(model, None, [(x, decoded.argmax(1))]).top1 == 1
        assert bittrue.compare(model, x, "net.onnx")
    encoding = bittrue.load("net").encoding
    assert np.array_equal(encoding.encode(x), np.load(stored / f"{target}-encoded.npy"))
    assert np.allclose(encoding.decode(bittrue.Simulator("net").run(encoding.encode(x)))[0], decoded, 1e-6, 0)
    assert error_of(cli, "net.onnx") < 1e-12


WRITTEN_OUT = """
def encode(x):
    if tuple(torch.as_tensor(x).shape[1:]) != (5, 9, 3):
        raise ValueError("x is no batch of (5, 9, 3)")
    x = torch.round((torch.as_tensor(x).float() - torch.tensor([0.5, 0.0, -1.0]).reshape((-1,))) / torch.tensor(0.02)).clamp(-128, 127).to(torch.int8)
    x = torch.permute(x, (0, 3, 1, 2))
    x = F.pad(x, (0, 0, 1, 0))
    x = x[:, :, :, [0, 2, 4, 1, 3, 8]]
    return x
"""  # noqa: E501


def test_a_layout_that_an_earlier_release_wrote_out_is_read_as_data():
    shutil.copytree(DATA / "release-d5b9320" / "converted" / "max78000", "net")
    text = Path("net/model.py").read_text()
    Path("net/model.py").write_text(text.replace("def encode", "def unused") + WRITTEN_OUT)
    x = np.random.default_rng(0).normal(size=(4, 5, 9, 3))
    assert np.array_equal(bittrue.load("net").encoding.encode(x), runpy.run_path("net/model.py")["encode"](x))
    for edited in (WRITTEN_OUT.replace("round", "floor"), WRITTEN_OUT.replace("127", "100"), "encode = abs"):
        Path("net/model.py").write_text(text.replace("def encode", "def unused") + edited)
        assert bittrue.load("net").encoding is None


def test_the_pytest_fixture_takes_the_folder(conversions, request, monkeypatch):
    saved(conversions["tflite-micro"])
    check = request.getfixturevalue("bittrue_golden")
    with monkeypatch.context() as updating:
        updating.setattr(request.config.option, "bittrue_golden_update", True)
        check("net", X[:1], Path("set").resolve(), vectors=1)
    check("net", folder=Path("set").resolve())
