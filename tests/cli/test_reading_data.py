"""Every command reads data in one way, and refuses what can be read in two."""

import json
import re
import runpy
import shutil
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import bittrue
from bittrue import ai8x

from helpers.common import DATA, bits, noise, randomize, use

RNG = np.random.default_rng
CHIP = ["out/model.py", "-c", "out/quantized.pth.tar"]
DESCRIPTION = ["out/network.yaml", "-c", "out/quantized.pth.tar"]
TFLITE = ["out/model.tflite"]
CONVERTED = {"model.py": CHIP, "network.yaml": DESCRIPTION, "model.tflite": TFLITE}


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def convert(model, x, name):
    """Writes out/, and gives the command's words for it, the encoded `x`, and its outputs before and after decode."""
    result = bittrue.convert(model, [x], "tflite-micro" if name == "model.tflite" else "MAX78000")
    result.save("out", x)
    encoded = result.encode(x).numpy()
    outputs = bittrue.Simulator(result.model, encoded).run(encoded)
    (decoded,) = result.decode(outputs)
    return SimpleNamespace(words=CONVERTED[name], encoded=encoded, raw=outputs[0], decoded=decoded, result=result)


def dense():
    return nn.Sequential(nn.Linear(12, 16), nn.ReLU(), nn.Linear(16, 4))


def run(cli, *words):
    cli("run", *words, "-o", "ran.npz")
    y = np.load("ran.npz")["output0"]
    Path("ran.npz").unlink()
    return y


def assert_equal(found, expected):
    assert np.array_equal(found.reshape(expected.shape), expected)


def metrics(cli, *words):
    cli("evaluate", *words, "--labels", "y.npy", "--json", "score.json")
    return json.loads(Path("score.json").read_text())["metrics"]


def names_both(message):
    return "--input-range chip" in message and "--input-range real" in message


@pytest.mark.sampled(every=5)
@pytest.mark.parametrize("name", CONVERTED)
@pytest.mark.parametrize("highest", [1, 20])
def test_whole_numbers_that_calibrated_the_model_are_not_taken_as_encoded(name, highest, cli):
    counts = RNG(0).integers(0, highest + 1, (80, 12))
    c = convert(dense(), counts.astype(np.float32), name)
    np.save("y.npy", c.decoded.argmax(1))
    for dtype in ("int8", "uint8", "int16", "int64", "float32"):
        np.save("x.npy", counts.astype(dtype))
        given = [*c.words, "--inputs", "x.npy"]
        if np.array_equal(c.encoded, counts):  # the two readings are one
            assert metrics(cli, *given)["top1"] == 1
            continue
        assert names_both(cli("evaluate", *given, "--labels", "y.npy", status=2).err)
        assert metrics(cli, *given, "--input-range", "real")["top1"] == 1
    np.save("x.npy", c.encoded.astype(np.float32))
    assert metrics(cli, *given, "--input-range", "chip")["top1"] == 1


@pytest.mark.parametrize("name", CONVERTED)
def test_every_command_refuses_data_with_two_readings(name, cli):
    images = RNG(0).integers(0, 2, (20, 12)).astype(np.float32)
    c = convert(dense(), images * 0.7, name)
    np.save("x.npy", images)
    commands = [
        ["run", *c.words, "--inputs", "x.npy", "-o", "y.npz"],
        ["compare", *c.words, "--inputs", "x.npy"],
        ["golden", "record", *c.words, "--inputs", "x.npy", "--vectors", "2", "-o", "set"],
        ["export", *c.words, "--sample", "x.npy", "--mode", "integer", "-o", "net.onnx"],
    ]
    if name == "model.py":
        commands.append(["describe", *CHIP, "--sample", "x.npy", "-o", "described"])
        commands.append(["diff", *CHIP, "--inputs", "x.npy", "--description", "out/network.yaml"])
    for command in commands:
        assert names_both(cli(*command, status=2).err)
        cli(*command, "--input-range", "real")
    if name == "model.py":
        assert_equal(np.load("described/sample.npy"), c.result.encode(images[:1]).numpy())


def test_readings_that_agree_need_no_option_unless_decode_changes_the_score(cli):
    x = noise(80, 12).astype(np.float32)
    c = convert(dense(), x, "model.py")
    assert np.array_equal(c.encoded, x)
    np.save("x.npy", x.astype(np.int16))
    assert_equal(run(cli, *CHIP, "--inputs", "x.npy"), c.raw)
    np.save("y.npy", c.decoded)
    given = [*CHIP, "--inputs", "x.npy", "--metric", "mse"]
    assert names_both(cli("evaluate", *given, "--labels", "y.npy", status=2).err)
    assert metrics(cli, *given, "--input-range", "real") == {"mse": 0}


MODELS = {
    "square": (lambda: nn.Sequential(nn.Conv1d(6, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32, 4)), (6, 6)),
    "laid out": (lambda: nn.Sequential(nn.Conv2d(3, 4, 5, 2), nn.ReLU(), nn.Flatten(), nn.Linear(36, 4)), (3, 9, 9)),
}


@pytest.mark.sampled(every=5)
@pytest.mark.parametrize("name", CONVERTED)
@pytest.mark.parametrize("model", MODELS)
def test_run_and_evaluate_read_real_data_as_encode_does(model, name, cli):
    make, shape = MODELS[model]
    x = (RNG(0).integers(0, 256, (70, *shape)) / 127.5 - 1).astype(np.float32)
    c = convert(nn.Sequential(make(), nn.Softmax(1)), x, name)
    np.save("x.npy", x)
    np.save("y.npy", c.decoded)
    for option in ([], ["--input-range", "real"], ["--input-shape", ",".join(map(str, c.encoded.shape[1:]))]):
        assert_equal(run(cli, *c.words, "--inputs", "x.npy", *option), c.raw)
        assert metrics(cli, *c.words, "--inputs", "x.npy", "--metric", "mse", *option) == {"mse": 0}
    np.save("one.npy", x[0])
    assert_equal(run(cli, *c.words, "--sample", "one.npy"), c.raw[:1])
    assert_equal(run(cli, *c.words, "--sample", "one.npy", "--inputs", "x.npy"), c.raw)
    cli("inspect", *c.words, "--sample", "one.npy")

    np.save("encoded.npy", c.encoded)
    assert_equal(run(cli, *c.words, "--inputs", "encoded.npy"), c.raw)
    if name != "model.tflite":
        assert np.array_equal(runpy.run_path("out/model.py")["encode"](x), c.encoded)
        assert_equal(run(cli, *c.words, "--sample", "out/sample.npy"), c.raw[:1])
        assert_equal(run(cli, *c.words, "--sample", shutil.copy("out/sample.npy", "copy.npy")), c.raw[:1])


def test_ties_round_as_in_the_quantize_operator(cli):
    c = convert(dense(), RNG(0).uniform(-1, 3, (64, 12)).astype(np.float32), "model.tflite")
    (port,) = c.result.model.graph.inputs.values()
    x = ((np.arange(-60, 180) + 0.5) * port.scale).astype(np.float32).reshape(20, 12)
    quotients = [Fraction(float(value / np.float32(port.scale))) for value in x.ravel()]
    assert sum(q.denominator == 2 for q in quotients) > 100
    rounded = [int(abs(q) + Fraction(1, 2)) * (1 if q > 0 else -1) for q in quotients]
    expected = (np.reshape(rounded, x.shape) + port.zero_point).clip(-128, 127)
    assert np.array_equal(c.result.encode(x), expected)
    np.save("x.npy", x)
    assert_equal(run(cli, *TFLITE, "--inputs", "x.npy"), bittrue.Simulator(c.result.model).run(expected)[0])


@pytest.mark.parametrize("name", CONVERTED)
def test_a_released_folder_takes_its_float_data(name, cli):
    stored = DATA / "release-d5b9320" / "converted"
    target = "tflite-micro" if name == "model.tflite" else "max78000"
    shutil.copytree(stored / target, "out")
    expected = run(cli, *CONVERTED[name], "--inputs", stored / f"{target}-encoded.npy")
    assert_equal(run(cli, *CONVERTED[name], "--inputs", stored / "x.npy"), expected)
    shutil.copy(stored / f"{target}-decoded.npy", "y.npy")
    assert metrics(cli, *CONVERTED[name], "--inputs", stored / "x.npy", "--metric", "mse") == {"mse": 0}


def test_a_description_does_not_run_the_model_file_beside_it(cli):
    x = RNG(0).normal(size=(20, 12)).astype(np.float32)
    c = convert(dense(), x, "network.yaml")
    np.save("x.npy", x)
    text = Path("out/model.py").read_text()
    Path("out/model.py").write_text(text + "\nopen('ran', 'w').close()\n")
    assert_equal(run(cli, *DESCRIPTION, "--inputs", "x.npy"), c.raw)
    Path("out/model.py").write_text(text.replace("    encoded = ", "    torch.save(inputs, 'ran')\n    encoded = "))
    assert "name it as the model" in cli("run", *DESCRIPTION, "--inputs", "x.npy", "-o", "y.npz", status=2).err
    assert not Path("ran").exists()

    Path("out/model.py").unlink()
    assert names_both(cli("run", *DESCRIPTION, "--inputs", "x.npy", "-o", "y.npz", status=2).err)
    assert_equal(run(cli, *DESCRIPTION, "--sample", "out/sample.npy"), c.raw[:1])


@pytest.mark.parametrize(
    ("name", "command", "derived"),
    [
        ("model.py", "export -o net.onnx", "net.onnx"),
        ("model.py", "export -o net.tflite", "net.tflite"),
        ("network.yaml", "export --mode integer -o net.onnx", "net.onnx"),
        ("model.py", "describe -o net", "net/network.yaml -c net/quantized.pth.tar"),
        ("model.tflite", "export -o net.onnx", "net.onnx"),
    ],
)
def test_what_is_made_of_a_converted_model_reads_data_as_that_does(name, command, derived, cli):
    counts = RNG(0).integers(0, 21, (20, 6, 6)).astype(np.float32)
    c = convert(MODELS["square"][0](), counts * 1.1, name)
    sample = [] if name == "model.tflite" else ["--sample", "out/sample.npy"]
    cli(*command.split(), *c.words, *sample)
    np.save("x.npy", counts)
    assert names_both(cli("run", *derived.split(), "--inputs", "x.npy", "-o", "y.npz", status=2).err)
    np.save("x.npy", counts * 1.1)
    assert_equal(run(cli, *derived.split(), "--inputs", "x.npy"), c.raw)
    np.save("x.npy", c.encoded)
    assert_equal(run(cli, *derived.split(), "--inputs", "x.npy"), c.raw)
    if sample:
        assert_equal(run(cli, *derived.split(), *sample), c.raw[:1])


def test_binary_images_for_any_tflite_file(cli):
    shutil.copy(DATA / "release-d5b9320" / "multipliers" / "net.tflite", "net.tflite")
    model = bittrue.load("net.tflite")
    images = RNG(0).integers(0, 2, (5, *model.input_shapes[0]))
    np.save("x.npy", images.astype(np.float32))
    assert names_both(cli("run", "net.tflite", "--inputs", "x.npy", "-o", "y.npz", status=2).err)
    expected = bittrue.Simulator(model).run(images)[0]
    assert_equal(run(cli, "net.tflite", "--inputs", "x.npy", "--input-range", "chip"), expected)


def test_a_dark_uint8_image_is_not_taken_for_the_chips_integers(cli, demo):
    dark = RNG(0).integers(0, 100, (3, 1, 8, 8))
    np.save("dark.npy", dark.astype(np.uint8))
    said = cli("run", *demo, "--inputs", "dark.npy", "-o", "y.npz", status=2).err
    for option, meant in (("uint8", dark - 128), ("chip", dark)):
        assert f"--input-range {option}" in said
        np.save("meant.npy", meant)
        expected = run(cli, *demo, "--inputs", "meant.npy")
        assert_equal(run(cli, *demo, "--inputs", "dark.npy", "--input-range", option), expected)


POOLING = """
arch: pooling
dataset: any
layers:
  - {processors: 0x7, operation: passthrough, max_pool: 2, pool_stride: 2, out_offset: 0x4000, data_format: HWC}
"""


@pytest.mark.parametrize("option", ["--inputs", "--sample"])
def test_one_image_is_not_run_as_its_rows(option, cli):
    Path("net.yaml").write_text(POOLING)
    torch.save({"arch": "pooling", "epoch": 0, "state_dict": {"none": torch.zeros(1)}}, "q.pth.tar")
    np.save("image.npy", image := noise(16, 16, 3))
    given = ["net.yaml", "-c", "q.pth.tar", option, "image.npy", "--layout", "hwc"]
    said = cli("run", *given, "-o", "y.npz", status=2).err
    one, rows = (found.split() for found in re.findall(r"--input-shape [\d,]+", said))
    pooled = image.reshape(8, 2, 8, 2, 3).max((1, 3)).transpose(2, 0, 1)
    assert np.array_equal(run(cli, *given, *one), pooled[None])
    assert run(cli, *given, *rows).shape == (16, 3, 8)


GREY_MODEL = """
import ai8x, torch
def net(**kwargs):
    return torch.nn.Sequential(ai8x.Conv2d(1, 2, 1, bias=True, **kwargs))
"""


@pytest.mark.parametrize("described", [False, True])
@pytest.mark.parametrize("channels", [1, 3])
def test_an_image_is_not_run_as_narrow_grey_images(channels, described, cli):
    use()
    model = randomize(nn.Sequential(ai8x.Conv2d(1, 2, 1, **bits())))
    bittrue.describe(model, noise(1, 1, 16, 16), ".", arch="net")
    Path("model.py").write_text(GREY_MODEL)
    torch.save({"arch": "net", "state_dict": model.state_dict()}, "own.pth.tar")
    words = ["network.yaml", "-c", "quantized.pth.tar"] if described else ["model.py", "-c", "own.pth.tar"]
    np.save("image.npy", noise(16, 16, channels))
    given = [*words, "--inputs", "image.npy", "--layout", "hwc"]
    assert f"--input-shape 1,16,{channels}" in cli("run", *given, "-o", "y.npz", status=2).err
    assert run(cli, *given, "--input-shape", f"1,16,{channels}").shape == (16, 2, 16, channels)


@pytest.mark.parametrize(("values", "option"), [((0, 0.5, 1), "normalize"), ((0, 1), "normalize"), ((-1, 1), "chip")])
def test_calibration_whose_range_cannot_be_told(values, option, cli, demo):
    np.save("x.npy", RNG(0).choice(np.float32(values), (8, 1, 8, 8)))
    command = ["quantize", "trained.pth.tar", "--model", "model.py", "--calibration", "x.npy", "-o", "q.pth.tar"]
    said = cli(*command, status=2).err
    assert "--input-range unit" in said and f"--input-range {option}" in said
