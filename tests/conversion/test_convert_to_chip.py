"""A converted folder as the vendor's generator gets it."""

import numpy as np
import pytest
import torch
from torch import nn

import bittrue

from helpers.common import assert_same
from helpers.conversion import CASES, MLPERF, conv, lively, onnx_file, relu, seq, worst_decibels
from helpers.generator import assert_generated, needs_generator

DEVICES = {"DS-CNN": "MAX78000", "ResNet-8": "MAX78000", "MobileNetV1": "MAX78002"}


def written(model, shape, device, folder, source=None):
    """The description, with the folder's one checkpoint, must compute what the model file does."""
    x = torch.randn(16, *shape)
    result = bittrue.convert(source or model, [x], device)
    found, encoded = result.write(folder, x), result.encode(x[:2])
    outputs = bittrue.Simulator(result.model, encoded).run(encoded)
    assert worst_decibels(model, result, x[:2], outputs) > 25
    code = bittrue.load(folder / "model.py", folder / "quantized.pth.tar", encoded)
    assert_same(bittrue.Simulator(code, encoded).run(encoded), outputs)
    assert found.description, found.obstacle
    return found, outputs


@pytest.mark.parametrize("name", DEVICES)
@pytest.mark.slow
def test_mlperf_tiny_ends_in_a_description(name, cli, tmp_path):
    make, shape = MLPERF[name]
    written(lively(make()), shape, DEVICES[name], tmp_path)
    weights = ["-c", tmp_path / "quantized.pth.tar", "--sample", tmp_path / "sample.npy"]
    cli("diff", tmp_path / "model.py", "--description", tmp_path / "network.yaml", *weights)
    cli("inspect", tmp_path / "network.yaml", *weights)


def with_an_added_identity():
    """On the MAX78000, a passthrough layer cannot pool more than 64 channels."""
    return seq(conv(4, 68, 1), relu(), nn.MaxPool2d(2), nn.MaxPool2d(2), conv(68, 4, 1))


def test_a_layer_that_only_the_description_needs_is_in_the_one_checkpoint(tmp_path):
    written(with_an_added_identity(), (4, 8, 8), "MAX78000", tmp_path)
    assert "an identity that network.yaml needs" in (tmp_path / "model.py").read_text()


def test_a_vector_gets_a_sample_in_the_generators_shape(tmp_path):
    found, _ = written(nn.Linear(12, 4), (12,), "MAX78000", tmp_path)
    assert "generator_sample.npy" in found.command
    assert [np.load(tmp_path / name).shape for name in ("sample.npy", "generator_sample.npy")] == [(12,), (12, 1, 1)]


def test_the_cost_of_a_laid_out_input_is_stated():
    result = bittrue.convert(conv(1, 8, (10, 4), 2, (5, 1)), [torch.randn(8, 1, 49, 10)])
    assert result.encode(torch.zeros(1, 1, 49, 10)).shape == (1, 8, 27, 7)
    cost = "loads 3.1 times as many values, and the layer has 1.8 times as many weights"
    assert cost in " ".join(result.rewrites)


@needs_generator
@pytest.mark.parametrize("is_file", [False, True], ids=["module", "onnx"])
@pytest.mark.parametrize("name", DEVICES)
def test_the_generator_builds_mlperf_tiny(name, is_file, cli, tmp_path):
    make, shape = MLPERF[name]
    model = lively(make())
    source = onnx_file(model, torch.zeros(1, *shape), tmp_path / "net.onnx") if is_file else None
    found, _ = written(model, shape, DEVICES[name], tmp_path, source)
    assert_generated([(tmp_path, ["--device", DEVICES[name], *found.options])], cli)


@needs_generator
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("device", ["MAX78000", "MAX78002"])
def test_the_generator_builds_each_construct(device, cli, tmp_path):
    folders = []
    for name, (make, shape, *_) in {**CASES, "identity": (with_an_added_identity, (4, 8, 8))}.items():
        x = torch.randn(16, *shape)
        if (found := bittrue.convert(lively(make()), [x], device).write(tmp_path / name, x)).description:
            folders.append((tmp_path / name, ["--device", device, *found.options]))
    assert len(folders) > len(CASES) - 8
    assert_generated(folders, cli)
