"""`sensitivity` and `compare --float` for TFLite and quantized ONNX models."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import bittrue

from helpers.common import DATA
from helpers.conversion import decibels, onnx_file
from helpers.litert import packed, unpacked

SOURCE = """
from torch import nn

def net(width=8):
    return nn.Sequential(
        nn.Conv2d(3, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU(inplace=True),
        nn.Conv2d(width, width, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(9 * width, 4),
    )
"""
WEIGHTED = ["0_conv_2d", "1_conv_2d", "4_conv_2d"]


@pytest.fixture(scope="module")
def converted():
    torch.manual_seed(0)
    namespace = {}
    exec(SOURCE, namespace)
    model = namespace["net"](6).eval()
    nn.init.uniform_(model[1].weight, -2, 2)
    x = torch.randn(48, 3, 6, 6)
    model[-1].bias.data -= model(x).mean(0).detach()
    return model, x, bittrue.convert(model, [x], "tflite-micro")


def by_name(report):
    return {layer.name: layer for layer in report.layers}


def test_the_figures_are_those_of_the_conversion(converted):
    model, x, result = converted
    report = bittrue.sensitivity(model, result, x.split(20))
    layers = by_name(report)
    assert (report.count, sorted(layers)) == (48, sorted([*WEIGHTED, "2_max_pool_2d"]))
    measured = decibels(model(x).detach().numpy(), result.predict(x)[0].detach().numpy())
    assert layers["4_conv_2d"].output_sqnr == pytest.approx(measured, abs=0.01)
    assert layers["4_conv_2d"].isolated_sqnr > measured
    for name in WEIGHTED:
        assert 40 < layers[name].weight_sqnr < 52
        assert layers[name].saturated < 0.02
    assert layers["2_max_pool_2d"].weight_sqnr is None


def test_a_damaged_layer_comes_first_and_those_after_it_are_not_blamed(converted):
    model, x, result = converted
    module = bittrue.trainable(result)
    weight = module.layers["1_conv_2d"].weight
    weight.data += 0.6 * weight.std().detach() * torch.randn_like(weight)
    labels = model(x).argmax(1)
    report = bittrue.sensitivity(model, module, [(x, labels)])
    worst, *others = report.layers
    assert (worst.name, report.float_metrics["top1"]) == ("1_conv_2d", 1)
    assert worst.weight_sqnr == pytest.approx(4.4, abs=1)
    assert worst.lost["top1"] == pytest.approx(
        1 - bittrue.evaluate(module, None, [(x, labels)], input_range="real").top1, abs=0.05
    )
    assert worst.lost["top1"] > 0.1
    assert len(others) == 3
    assert all(layer.isolated_sqnr > 25 and layer.lost["top1"] < 0.05 for layer in others)


def test_a_file_from_another_tool_takes_real_or_encoded_data(converted, tmp_path):
    model, x, result = converted
    file = unpacked(result.save(tmp_path)[0].read_bytes())
    file.metadata = None
    (tmp_path / "other.tflite").write_bytes(packed(file))
    expected = by_name(bittrue.sensitivity(model, result, [x]))["4_conv_2d"].output_sqnr
    for source in (tmp_path / "other.tflite", result.model):
        for batch, tolerance in ((x, 0.01), (result.encode(x), 3)):
            found = by_name(bittrue.sensitivity(model, source, [batch]))["4_conv_2d"].output_sqnr
            assert found == pytest.approx(expected, abs=tolerance)


def test_another_model_is_refused(converted):
    _, x, result = converted
    with pytest.raises(bittrue.BittrueError, match="no layer's result resembles"):
        bittrue.sensitivity(nn.Conv2d(3, 6, 3, padding=1), result, [x])
    with pytest.raises(bittrue.BittrueError, match="the float model raised RuntimeError"):
        bittrue.sensitivity(nn.Conv2d(5, 6, 3), result, [x])
    with pytest.raises(bittrue.BittrueError, match="quantized already"):
        bittrue.sensitivity(result.model, result, [x])


def test_compare_takes_a_model_file_or_an_onnx_file(converted, cli, tmp_path, monkeypatch):
    model, x, result = converted
    monkeypatch.chdir(tmp_path)
    result.save("out")
    Path("plain.py").write_text(SOURCE)
    torch.save(model.state_dict(), "plain.pth")
    onnx_file(model, x[:1], tmp_path / "float.onnx")
    np.save("x.npy", x.numpy())
    np.save("y.npy", model(x).argmax(1).numpy())
    expected = {name: layer.isolated_sqnr for name, layer in by_name(bittrue.sensitivity(model, result, [x])).items()}
    exported = bittrue.export(result.model, None, "export.onnx").path
    command = ["compare", "out/model.tflite", "--against", exported, "--inputs", "x.npy"]
    for options in (
        ["--float", "float.onnx"],
        ["--float", "plain.pth", "--float-model", "plain.py:net", "--arg", "width=6"],
    ):
        printed = cli(*command, *options, "--labels", "y.npy", "--json", "report.json", "--html", "report.html")
        assert "The float model has top1 100.00%" in printed.out
        layers = json.loads(Path("report.json").read_text())["sensitivity"]["layers"]
        assert {layer["name"]: layer["isolated_sqnr"] for layer in layers} == pytest.approx(expected, abs=0.01)
    assert "Add --float-model" in cli(*command, "--float", "plain.pth", status=2).err


def test_a_quantized_onnx_file_against_its_float_file():
    """Its layers' saturation stands in for ReLUs."""
    case = DATA / "cases" / "qdq-layer-noise"
    report = bittrue.sensitivity(case / "float.onnx", bittrue.load(case / "qdq.onnx"), [np.load(case / "x.npy")])
    assert all(layer.isolated_sqnr > 30 for layer in report.layers)
    assert sum(layer.weight_sqnr is not None and layer.weight_sqnr > 35 for layer in report.layers) == 3
