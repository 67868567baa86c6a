"""A converted model's data is read by what its conversion recorded, and its score is that of the whole model."""

import dataclasses
import json
import pickle
import runpy
import shutil
from pathlib import Path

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


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class WithTail(nn.Module):
    def __init__(self, layer, tail):
        super().__init__()
        self.layer = layer
        self.tail = tail

    def forward(self, x):
        return self.tail(self.layer(x))


def convert(calibration, tail=lambda y: y, device="MAX78000"):
    real = calibration.astype(np.float32)
    result = bittrue.convert(WithTail(nn.Linear(16, 5), tail), [real], device)
    result.save("out", real)
    return result


def derived_models(cli, result):
    """The command's words for each thing that can be made of a chip conversion. The last one lacks its encoding."""
    sample = ["--sample", "out/sample.npy"]
    cli("export", *CHIP, *sample, "-o", "full.onnx")
    cli("export", *DESCRIPTION, *sample, "-o", "net.tflite")
    cli("export", "full.onnx", "--mode", "integer", "-o", "again.onnx")
    cli("describe", *CHIP, *sample, "-o", "described")
    example = noise(1, 16)
    bittrue.export(bittrue.load("out/model.py", "out/quantized.pth.tar", example), example, "loaded.onnx")
    bittrue.export(bittrue.load("out/network.yaml", "out/quantized.pth.tar", example), example, "described.onnx")
    bittrue.export(result.model, example, "result.onnx")
    shutil.copy("out/network.yaml", "moved.yaml")
    descriptions = [["described/network.yaml", "-c", "described/quantized.pth.tar"], ["moved.yaml", *CHIP[1:]]]
    exports = ["full.onnx", "net.tflite", "again.onnx", "loaded.onnx", "described.onnx", "result.onnx"]
    return [*([name] for name in exports), *descriptions]


def score(cli, *words):
    cli("evaluate", *words, "--labels", "y.npy", "--json", "score.json")
    return json.loads(Path("score.json").read_text())["metrics"]


def is_refused_as_ambiguous(cli, *words):
    said = cli("run", *words, "-o", "y.npz", status=2).err
    return "--input-range chip" in said and "--input-range real" in said


@pytest.mark.parametrize("device", ["MAX78000", "tflite-micro"])
def test_int8_is_refused_whatever_its_values_if_the_calibration_was_int8(device, cli):
    result = convert(RNG(0).integers(-3, 4, (100, 16)), device=device)
    loud = RNG(1).integers(-100, 101, (40, 16)).astype(np.int8)
    np.save("loud.npy", loud)
    np.save("encoded.npy", result.encode(loud).numpy())
    np.save("y.npy", bittrue.Simulator(result.model, noise(1, 16)).run(np.load("encoded.npy"))[0].argmax(1))
    if device == "MAX78000":
        own = [CHIP, DESCRIPTION]
        derived = derived_models(cli, result)
    else:
        own = [["out/model.tflite"]]
        cli("export", "out/model.tflite", "-o", "net.onnx")
        cli("export", "out/model.tflite", "-o", "net.tflite")
        derived = [["net.onnx"], ["net.tflite"]]
    for words in own + derived:
        assert is_refused_as_ambiguous(cli, *words, "--inputs", "loud.npy"), words
        assert score(cli, *words, "--inputs", "encoded.npy", "--input-range", "chip")["top1"] == 1
    for words in own:
        assert score(cli, *words, "--inputs", "loud.npy", "--input-range", "real")["top1"] == 1


@pytest.mark.parametrize("calibration", [RNG(0).normal(0, 30, (100, 16)), RNG(0).integers(0, 256, (100, 16))])
def test_int8_is_encoded_whatever_its_values_if_the_calibration_was_not_int8(calibration, cli):
    result = convert(calibration)
    quiet = RNG(1).integers(0, 2, (40, 16)).astype(np.int8)
    np.save("quiet.npy", quiet)
    np.save("y.npy", bittrue.Simulator(result.model, quiet).run(quiet)[0].argmax(1))
    for words in [CHIP, DESCRIPTION, *derived_models(cli, result)]:
        assert score(cli, *words, "--inputs", "quiet.npy")["top1"] == 1


def load_converted(device, example):
    if device == "tflite-micro":
        return bittrue.load("out/model.tflite")
    return bittrue.load("out/model.py", "out/quantized.pth.tar", example)


@pytest.mark.parametrize("device", ["MAX78000", "tflite-micro"])
@pytest.mark.parametrize(("highest", "dtype"), [(20, np.int8), (20, np.float32), (300, np.int16)])
def test_python_refuses_counts_that_may_be_real_and_takes_either_reading(device, highest, dtype):
    result = convert(RNG(0).integers(0, highest, (100, 16)), device=device)
    counts = RNG(1).integers(0, 20, (60, 16)).astype(dtype)
    encoded = result.encode(counts)
    labels = result.predict(counts)[0].argmax(1)
    loaded = load_converted(device, counts)
    for model in (loaded, result.model):
        with pytest.raises(bittrue.BittrueError, match=r"input_range='chip'.*input_range='real'"):
            bittrue.evaluate(model, counts, [(counts, labels)])
    assert bittrue.evaluate(loaded, counts, [(counts, labels)], input_range="real").top1 == 1
    for model in (loaded, result.model, result):
        assert bittrue.evaluate(model, encoded, [(encoded, labels)], input_range="chip").top1 == 1


@pytest.mark.parametrize("device", ["MAX78000", "tflite-micro"])
def test_python_takes_encoded_data_of_any_type_if_the_calibration_had_fractions(device):
    x = RNG(0).normal(size=(100, 16)).astype(np.float32)
    result = convert(x, device=device)
    encoded = result.encode(x)
    labels = result.predict(x)[0].argmax(1)
    loaded = load_converted(device, encoded)
    for inputs in (encoded, encoded.float()):
        assert bittrue.evaluate(loaded, inputs, [(inputs, labels)]).top1 == 1
    for example in (x, encoded):
        if device == "tflite-micro":
            assert bittrue.evaluate(loaded, example, [(x, labels)]).top1 == 1
            continue
        with pytest.raises(bittrue.BittrueError, match="input_range='real'"):  # a module is also trained on fractions
            bittrue.evaluate(loaded, example, [(x, labels)])
    assert bittrue.evaluate(loaded, x, [(x, labels)], input_range="real").top1 == 1
    bittrue.export(loaded, encoded, "net.onnx")
    assert bittrue.evaluate(bittrue.load("net.onnx"), None, [(x, labels)], input_range="real").top1 == 1


def test_python_refuses_binary_images_where_the_calibration_does_not_tell():
    result = convert(RNG(0).uniform(size=(100, 16)), device="tflite-micro")
    binary = RNG(1).integers(0, 2, (60, 16)).astype(np.float32)
    labels = result.predict(binary)[0].argmax(1)
    encoded = result.encode(binary).float()
    converted = load_converted("tflite-micro", None)
    bittrue.export(dataclasses.replace(converted, conversion=None), None, "plain.tflite")
    for model in (converted, bittrue.load("plain.tflite")):
        with pytest.raises(bittrue.BittrueError, match=r"input_range='chip'.*input_range='real'"):
            bittrue.evaluate(model, None, [(binary, labels)])
        assert bittrue.evaluate(model, None, [(binary, labels)], input_range="real").top1 == 1
        assert bittrue.evaluate(model, None, [(encoded, labels)]).top1 == 1


def test_a_pickled_conversion_still_knows_its_data():
    counts = RNG(0).integers(0, 20, (60, 16))
    labels = convert(counts).predict(counts)[0].argmax(1)
    loaded = load_converted("MAX78000", counts)
    for model in (pickle.loads(pickle.dumps(loaded)), loaded):
        with pytest.raises(bittrue.BittrueError, match="input_range='chip'"):
            bittrue.evaluate(model, counts, [(counts, labels)])
        assert bittrue.evaluate(model, counts, [(counts, labels)], input_range="real").top1 == 1


def test_only_the_sample_as_it_was_written_is_known_to_be_encoded(cli):
    counts = RNG(0).integers(0, 300, (100, 16))
    convert(counts)
    cli("run", *CHIP, "--sample", "out/sample.npy", "-o", "y.npz")
    for name in ("out/sample_mine.npy", "out/sample.npy"):
        np.save(name, counts[0] // 3)
        assert is_refused_as_ambiguous(cli, *CHIP, "--sample", name)


def test_a_conversion_without_a_record_refuses_int8_if_its_range_suits_counts(cli):
    convert(RNG(0).integers(-10, 11, (100, 16)))
    text = Path("out/model.py").read_text()
    assert "It was calibrated on" in text
    Path("out/model.py").write_text(text.replace("It was calibrated on", ""))
    np.save("loud.npy", RNG(1).integers(-100, 101, (40, 16)).astype(np.int8))
    assert is_refused_as_ambiguous(cli, *CHIP, "--inputs", "loud.npy")


@pytest.mark.parametrize("tail", [lambda y: 1 - y.sigmoid(), lambda y: (-y.tanh()).argmax(1)])
def test_encoded_data_is_decoded_where_that_changes_the_winner(tail, cli):
    x = RNG(0).normal(size=(100, 16)).astype(np.float32)
    result = convert(x, tail)
    np.save("x.npy", x)
    np.save("encoded.npy", result.encode(x).numpy())
    (decoded,) = result.decode(bittrue.Simulator(result.model, noise(1, 16)).run(np.load("encoded.npy")))
    np.save("y.npy", decoded if decoded.ndim == 1 else decoded.argmax(1))
    *derived, moved = derived_models(cli, result)
    for words in (CHIP, DESCRIPTION, *derived):
        assert score(cli, *words, "--inputs", "x.npy")["top1"] == 1
        assert score(cli, *words, "--inputs", "encoded.npy")["top1"] == 1
    assert "without its decode" in cli("evaluate", *moved, "--inputs", "encoded.npy", "--labels", "y.npy", status=2).err


@pytest.mark.parametrize("device", ["MAX78000", "tflite-micro"])
def test_a_converted_model_that_ends_in_argmax_is_scored(device, cli):
    x = RNG(0).normal(size=(100, 16)).astype(np.float32)
    model = WithTail(nn.Linear(16, 5), lambda y: y.argmax(1))
    result = bittrue.convert(model, [x], device)
    result.save("out", x)
    predicted = bittrue.Simulator(result.model, noise(1, 16)).run(result.encode(x).numpy())[0].argmax(1)
    labels = np.where(np.arange(100) < 30, (predicted + 1) % 5, predicted)
    np.save("x.npy", x)
    np.save("y.npy", labels)
    assert score(cli, *(CHIP if device == "MAX78000" else ["out/model.tflite"]), "--inputs", "x.npy")["top1"] == 0.7
    found = bittrue.evaluate(result, None, [(x, labels)], float_model=model)
    assert (found.top1, found.top5) == (0.7, None)
    assert found.float_metrics == {"top1": (model(torch.tensor(x)).numpy() == labels).mean()}


def chip_model(tail):
    use()
    return randomize(WithTail(ai8x.Linear(16, 5, wide=True, **bits()), tail))


def test_a_chip_model_that_ends_in_argmin_is_scored():
    model = chip_model(lambda y: y.argmin(1))
    x = noise(50, 16)
    labels = model.layer(torch.tensor(x).float()).argmin(1).numpy()
    assert bittrue.evaluate(model, x, [(x, labels)]).metrics == {"top1": 1}


@pytest.mark.parametrize("name", ["net.onnx", "net.tflite"])
@pytest.mark.parametrize(
    ("tail", "keeps_winner"), [(lambda y: y.softmax(1), True), (lambda y: (y * -0.001).softmax(1), False)]
)
def test_an_export_that_stops_before_its_tail_is_scored_only_if_that_keeps_the_winner(tail, keeps_winner, name, cli):
    model = chip_model(tail)
    x = noise(50, 16)
    np.save("x.npy", x)
    np.save("y.npy", model(torch.tensor(x).float()).argmax(1).numpy())
    with pytest.warns(bittrue.BittrueWarning, match="left to the host"):
        bittrue.export(model, x, name, "integer" if name == "net.onnx" else "tflite")
    command = ["evaluate", name, "--inputs", "x.npy", "--labels", "y.npy"]
    assert "to the host, and the score" in cli(*command, "--metric", "mse", status=2).err
    if keeps_winner:
        assert score(cli, name, "--inputs", "x.npy")["top1"] == 1
        return
    assert "mode 'full'" in cli(*command, status=2).err
    bittrue.export(model, x, "full.onnx")
    assert score(cli, "full.onnx", "--inputs", "x.npy")["top1"] == 1


@pytest.mark.parametrize("options", [["--sample"], ["--inputs"], ["--sample", "image.npy", "--inputs"]])
def test_an_image_that_does_not_fit_is_not_run_as_its_rows(options, cli):
    case = DATA / "cases" / "firmware-files"  # it takes (3, 4, 4), which has as many values as (3, 16)
    np.save("image.npy", noise(16, 16, 3))
    given = [case / "net.yaml", "-c", case / "q.pth.tar", *options, "image.npy", "--layout", "hwc"]
    assert "1024" in cli("run", *given, "-o", "y.npz", status=2).err.replace(",", "")
    cli("golden", "record", *given, "-o", "set", status=2)
    cli("run", *given, "--input-shape", "3,16", "-o", "y.npz")


def test_an_image_that_is_its_own_sample_is_not_run_as_grey_images(cli):
    use()
    bittrue.describe(randomize(nn.Sequential(ai8x.Conv2d(1, 2, 1, **bits()))), noise(1, 1, 16, 16), ".")
    np.save("image.npy", noise(16, 16, 3))
    given = ["network.yaml", "-c", "quantized.pth.tar", "--sample", "image.npy", "--inputs", "image.npy"]
    assert "--input-shape 1,16,3" in cli("run", *given, "--layout", "hwc", "-o", "y.npz", status=2).err


def test_run_does_not_replace_a_boards_outputs(cli, demo):
    cli("run", *demo, "-o", "mine.npz")
    first = Path("mine.npz").read_bytes()
    cli("run", *demo, "-o", "mine.npz")
    assert Path("mine.npz").read_bytes() == first
    np.savez("board.npz", **np.load("mine.npz"))
    dump = Path("board.npz").read_bytes()
    assert "--force" in cli("run", *demo, "-o", "board.npz", status=2).err
    assert Path("board.npz").read_bytes() == dump


def test_quantize_does_not_replace_a_conversions_checkpoint(cli):
    shutil.copytree(DATA / "release-d5b9320" / "converted" / "max78000", "released")
    convert(RNG(0).normal(size=(100, 16)))
    for folder in ("released", "out"):
        assert "--force" in cli("quantize", "out/qat.pth.tar", "-o", f"{folder}/quantized.pth.tar", status=2).err
    for _ in range(2):
        cli("quantize", "out/qat.pth.tar", "-o", "own.pth.tar")


def test_describe_does_not_replace_the_weights_of_a_resumed_conversion(cli):
    convert(RNG(0).normal(size=(100, 16)))
    use(simulate=False)
    resumed = runpy.run_path("out/model.py")["converted"]()
    resumed.load_state_dict(torch.load("out/qat.pth.tar")["state_dict"])
    resumed.layer.op.weight.data.neg_()
    for _ in range(2):
        bittrue.describe(resumed, noise(1, 16), "further")
    assert "fine-tuned" in cli("describe", *CHIP, "--sample", "out/sample.npy", "-o", "further", status=2).err
    resumed.layer.op.weight.data.neg_()
    with pytest.raises(bittrue.BittrueError, match="fine-tuned"):
        bittrue.describe(resumed, noise(1, 16), "further")


def test_quantize_calibrates_a_conversion_on_its_real_data(cli):
    counts = RNG(0).integers(0, 20, (100, 16)).astype(np.int8)
    result = convert(counts)
    np.save("counts.npy", counts)
    np.save("encoded.npy", result.encode(counts).numpy())
    command = ["quantize", "out/qat.pth.tar", "--model", "out/model.py", "--max-weight-bytes", 50, "--calibration"]
    assert "--input-range real" in cli(*command, "counts.npy", "-o", "real.pt", status=2).err
    cli(*command, "counts.npy", "--input-range", "real", "-o", "real.pt")
    cli(*command, "encoded.npy", "--input-range", "chip", "--check", "real.pt")


@pytest.mark.parametrize(
    ("tail", "options"),
    [
        (lambda y: 1 - y.sigmoid(), []),
        (lambda y: y.argmax(1), []),
        (lambda y: y.sigmoid(), ["--threshold", 0.6]),
        (lambda y: y, ["--metric", "mse"]),
    ],
)
def test_the_score_by_layer_is_taken_after_decode(tail, options, cli):
    x = RNG(0).normal(size=(100, 16)).astype(np.float32)
    model = WithTail(nn.Linear(16, 5), tail)
    bittrue.convert(model, [x]).save("out", x)
    y = model(torch.tensor(x)).detach().numpy()
    if "--threshold" in options:
        y = y > 0.6
    elif not options and y.ndim == 2:
        y = y.argmax(1)
    np.save("x.npy", x)
    np.save("y.npy", y)
    data = ["--inputs", "x.npy", "--labels", "y.npy"]
    cli("compare", *CHIP, *data, "--float", "out/qat.pth.tar", *options, "--json", "report.json")
    metrics = json.loads(Path("report.json").read_text())["sensitivity"]["float_metrics"]
    assert metrics["mse"] < 1e-3 if "mse" in options else metrics["top1"] > 0.9


def test_without_decode_only_the_sign_of_a_single_score_is_scored(cli):
    x = RNG(0).normal(size=(100, 16)).astype(np.float32)
    result = bittrue.convert(WithTail(nn.Linear(16, 1), torch.sigmoid), [x])
    result.save("out", x)
    shutil.copy("out/network.yaml", "moved.yaml")
    np.save("encoded.npy", result.encode(x).numpy())
    np.save("y.npy", result.predict(x)[0].detach().numpy() > 0.5)
    command = ["moved.yaml", *CHIP[1:], "--inputs", "encoded.npy"]
    for options in ([], ["--threshold", 0.8]):
        assert "--threshold 0 " in cli("evaluate", *command, "--labels", "y.npy", *options, status=2).err
    assert score(cli, *command, "--threshold", 0)["top1"] == 1


def test_a_threshold_is_applied_behind_the_hosts_calls(cli):
    x = RNG(0).normal(size=(100, 16)).astype(np.float32)
    result = bittrue.convert(WithTail(nn.Linear(16, 1), torch.exp), [x], "tflite-micro")
    result.save("out")
    encoded = result.encode(x).numpy()
    labels = result.predict(x)[0].detach().numpy() > 1
    assert bittrue.evaluate(result, None, [(x, labels)], threshold=1).top1 == 1
    np.save("encoded.npy", encoded)
    np.save("y.npy", labels)
    cli("export", "out/model.tflite", "-o", "net.onnx")
    cli("export", "net.onnx", "-o", "net.tflite")
    bittrue.export(result.model, None, "result.onnx")
    for name in ("out/model.tflite", "net.onnx", "net.tflite", "result.onnx"):
        assert score(cli, name, "--inputs", "encoded.npy", "--threshold", 1)["top1"] == 1
        assert bittrue.evaluate(bittrue.load(name), None, [(encoded, labels)], threshold=1).top1 == 1


def test_a_description_is_not_run_with_a_guessed_eps(cli):
    use(simulate=False)
    model = nn.Sequential(ai8x.FusedConv2dBNReLU(3, 4, 3, padding=1, bias=True, eps=0.1))
    torch.save({"state_dict": model.state_dict()}, "trained.pt")
    Path("net.yaml").write_text("layers:\n- {operation: conv2d, kernel_size: 3x3, pad: 1, activate: ReLU}\n")
    np.save("x.npy", noise(3, 8, 8))
    given = ["net.yaml", "--sample", "x.npy", "-c"]
    assert "--bn-eps" in cli("run", *given, "trained.pt", "-o", "y.npz", status=2).err
    cli("inspect", *given, "trained.pt")
    cli("quantize", "trained.pt", "--bn-eps", 0.1, "-o", "quantized.pt")
    cli("run", *given, "quantized.pt", "-o", "y.npz")
