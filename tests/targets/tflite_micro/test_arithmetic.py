"""Standard int8 files against tflite-micro itself: in each engine, and as ONNX in plain ONNX Runtime."""

import dataclasses

import numpy as np
import onnxruntime
import pytest

import bittrue
from bittrue.importer.tflite.operators import READERS
from bittrue.targets.tflite_micro.target import BUILDS, TFLITE_MICRO

from helpers.common import SHARED, needs_shared
from helpers.int8_files import OPERATORS, inputs_for, near_ties, on_micro, single_operator, small_network


def assert_identical(found, expected):
    assert [(y.dtype, y.shape) for y in found] == [(y.dtype, y.shape) for y in expected]
    assert [int((a != b).sum()) for a, b in zip(found, expected)] == [0] * len(expected)


def assert_exact(content, count, folder):
    (folder / "net.tflite").write_bytes(content)
    model, inputs = bittrue.load(folder / "net.tflite"), inputs_for(content, count)
    expected = on_micro(content, inputs)
    for engine in ("numpy", "native", "onnxruntime", "torch"):
        assert_identical(bittrue.Simulator(model, engine=engine).run(inputs), expected)
    for mode in ("full", "integer"):
        session = onnxruntime.InferenceSession(bittrue.export(model, None, folder / "net.onnx", mode).path)
        assert_identical(session.run(None, {f"input{index}": x for index, x in enumerate(inputs)}), expected)
    exported = bittrue.export(model, None, folder / "again.tflite").path
    assert_identical(on_micro(exported.read_bytes(), inputs), expected)
    return model, inputs, expected


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("kind", OPERATORS)
def test_single_operators(kind, tmp_path):
    for seed in range(12):
        assert_exact(single_operator(kind, seed), 8, tmp_path)


SCALING = ["CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "ADD", "SUB", "MUL", "PRELU", "MEAN"]


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("kind", [*SCALING, "QUANTIZE", "RELU", "LEAKY_RELU", "HARD_SWISH", "RELU6", "MAX_POOL_2D"])
def test_multipliers_are_formed_in_the_oracles_precision(kind, tmp_path):
    for seed in range(40):
        (tmp_path / "net.tflite").write_bytes(content := near_ties(kind, seed))
        simulator, inputs = bittrue.Simulator(bittrue.load(tmp_path / "net.tflite")), inputs_for(content, 1)
        assert_identical(simulator.run(inputs), on_micro(content, inputs))


@pytest.mark.sampled(every=5)
@pytest.mark.parametrize("seed", range(30))
def test_small_networks_and_their_exports_as_models(seed, tmp_path):
    model, inputs, expected = assert_exact(small_network(seed), 12, tmp_path)
    assert_identical(bittrue.Simulator(bittrue.load(tmp_path / "net.onnx"), engine="numpy").run(inputs), expected)
    assert bittrue.export(model, None, tmp_path / "qdq.onnx", "simplified").exactness == "inexact"


@needs_shared
@pytest.mark.parametrize("name", ["ad01", "kws", "micro_speech", "mobilenet_v2", "person_detect", "resnet8", "vww"])
@pytest.mark.slow
def test_published_networks(name, tmp_path):
    assert_exact((SHARED / "int8" / f"{name}.tflite").read_bytes(), 10 if "mobilenet" in name else 100, tmp_path)


@pytest.mark.parametrize("kind", ["CONV_2D", "ADD", "AVERAGE_POOL_2D", "SOFTMAX", "LOGISTIC", "RESIZE_BILINEAR"])
def test_the_conventional_form_is_the_same_function(kind, tmp_path):
    """It is inexact, but by rounding alone."""
    for seed in range(4):
        (tmp_path / "net.tflite").write_bytes(content := single_operator(kind, seed))
        inputs, path = inputs_for(content, 4), tmp_path / "qdq.onnx"
        bittrue.export(bittrue.load(tmp_path / "net.tflite"), None, path, "simplified")
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        (found,) = onnxruntime.InferenceSession(path, options).run(None, {f"input{i}": x for i, x in enumerate(inputs)})
        assert np.abs(found.astype(int) - on_micro(content, inputs)[0]).max() <= 1


def test_rounding_once_would_be_noticed(monkeypatch, tmp_path):
    """The seeded convolutions tell the two roundings apart, so their equality with tflite-micro means something."""
    rounding_once = dataclasses.replace(TFLITE_MICRO, name="once", single_rounding=frozenset(READERS))
    monkeypatch.setitem(BUILDS, rounding_once.name, rounding_once)
    differences = []
    for seed in range(12):
        content = single_operator("CONV_2D", seed)
        (tmp_path / "net.tflite").write_bytes(content)
        inputs = inputs_for(content, 8)
        (found,) = bittrue.Simulator(bittrue.load(tmp_path / "net.tflite", device="once")).run(inputs)
        differences.append(np.abs(found.astype(int) - on_micro(content, inputs)[0]).max())
    assert max(differences) == 1


def test_a_tflite_export_keeps_its_layers_and_replaces_only_an_export(cli, tmp_path, monkeypatch):
    """The flatten's SHAPE chain is left out, which would otherwise renumber the layers after it."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.tflite").write_bytes(small_network(0, "int8", ["CONV_2D", "RESHAPE", "CONV_2D"]))
    cli("golden", "record", "net.tflite", "--device", "tflite-micro-2026-10", "--vectors", 2, "-o", "set")
    cli("export", "net.tflite", "--device", "tflite-micro-2026-10", "-o", "net.onnx")
    for source in ("net.onnx", "net.onnx"):
        cli("export", source, "-o", "again.tflite")
    again = bittrue.load("again.tflite")
    assert again.target.name == "tflite-micro-2026-10"
    assert again.layer_shapes == bittrue.load("net.tflite").layer_shapes
    assert bittrue.golden.check("set", model=again)
    cli("export", "net.onnx", "-o", "net.tflite", status=2)
