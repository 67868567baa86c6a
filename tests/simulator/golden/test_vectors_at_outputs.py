"""The vectors of a standard int8 network tell the builds apart at its outputs, and the report says so truly."""

from pathlib import Path

import numpy as np
import pytest

import bittrue
from bittrue.graph import interpreter
from bittrue.simulator.golden import store
from bittrue.simulator.golden.vectors.at_outputs.gradients import input_gradients
from bittrue.targets.tflite_micro.target import BUILDS

from helpers.common import DATA, SHARED, needs_shared
from helpers.int8_files import OPERATORS, Maker, single_operator, small_network

ANSWERS = np.load(DATA / "int8-runtimes.npz")


def record(path, folder, **options):
    coverage = bittrue.golden.record(path, None, folder, **options).coverage["outputs"]
    return coverage, store.read(folder)


def vectors_that_expose(device, path, golden):
    outputs = bittrue.Simulator(bittrue.load(path, device=device), engine="numpy").run(golden.inputs)
    differs = [(own != other).reshape(golden.count, -1) for own, other in zip(golden.expected.outputs, outputs)]
    return int(np.hstack(differs).any(1).sum())


@pytest.mark.parametrize("own", ["tflite-micro", "edge-impulse"])
@pytest.mark.parametrize("case", ["fc_tensor-2169", "fc_channel-2207", "mean-1333", "conv_2d-1888", "relu-1726"])
def test_every_build_that_answered_differently_is_told_apart(case, own, tmp_path):
    path = tmp_path / "net.tflite"
    path.write_bytes(ANSWERS[f"{case}/model"].tobytes())
    coverage, golden = record(path, tmp_path / "set", device=own, vectors=4)
    assert list(coverage["devices"]) == [device for device in BUILDS if device != own]
    for device, row in coverage["devices"].items():
        assert row["chosen"] == vectors_that_expose(device, path, golden)
        if not np.array_equal(ANSWERS[f"{case}/{device}"], ANSWERS[f"{case}/{own}"]):
            assert row["verdict"] == "told apart"


def test_devices_that_are_not_told_apart_are_named(tmp_path, cli):
    path = tmp_path / "net.tflite"
    path.write_bytes(ANSWERS["mean-1337/model"].tobytes())
    np.save(tmp_path / "x.npy", np.zeros((1, *bittrue.load(path).input_shapes[0]), np.int8))
    printed = cli("golden", "record", path, "--inputs", tmp_path / "x.npy", "--vectors", 1, "-o", tmp_path / "set").out
    assert "NOT told apart" in printed
    devices = store.read(tmp_path / "set").manifest["coverage"]["outputs"]["devices"]
    assert [row["verdict"] for row in devices.values()] == ["same", "not told apart", "same", "refuses", "refuses"]


def confident_classifier(last_scale=0.9):
    """Noise drives one class to 127, and all others to -128."""
    maker = Maker(0)
    x = maker.input([1, 64], scale=0.1, zero=0)
    for count, zero, activation in ((32, -128, 1), (6, 0, 0)):
        values = maker.numbers.randint(-127, 128, (count, x.shape[1]))
        weights = maker.tensor(values.shape, scale=0.011, zero=0, data=values)
        y = maker.tensor([1, count], scale=0.43 if activation else last_scale, zero=zero)
        x = maker.add("FULLY_CONNECTED", [x, weights, None], y, fusedActivationFunction=activation)
    return maker.content(maker.add("SOFTMAX", [x], maker.tensor([1, 6], scale=1 / 256, zero=-128), beta=1.0))


def test_a_softmax_is_brought_out_of_saturation_the_same_way_each_time(tmp_path):
    path = tmp_path / "net.tflite"
    path.write_bytes(confident_classifier())
    coverage, golden = record(path, tmp_path / "set")
    saturated = int(np.isin(golden.expected.outputs[0], (-128, 127)).sum())
    assert coverage["saturated"]["chosen"] == saturated < 0.35 * coverage["values"]
    assert coverage["saturated"]["random"] > 0.8 * coverage["values"]
    record(path, tmp_path / "again")
    assert (tmp_path / "set" / "golden.json").read_bytes() == (tmp_path / "again" / "golden.json").read_bytes()


def test_a_difference_that_noise_never_shows_is_found_behind_a_softmax(tmp_path):
    path = tmp_path / "net.tflite"
    path.write_bytes(confident_classifier(last_scale=0.916))
    noise = np.random.default_rng(0).integers(-128, 128, (20_000, 64), np.int8)
    devices = ("tflite-micro", "tflite-micro-2026-10")
    outputs = [bittrue.Simulator(bittrue.load(path, device=device)).run(noise) for device in devices]
    assert np.array_equal(*outputs)
    _, golden = record(path, tmp_path / "set")
    assert vectors_that_expose("tflite-micro-2026-10", path, golden) > 0


@pytest.mark.parametrize(("seed", "dtype"), [(0, "int8"), (1, "uint8"), (2, "float32")])
@pytest.mark.filterwarnings("ignore:.*constant over all")
def test_any_network_is_searched(seed, dtype, tmp_path):
    (tmp_path / "net.tflite").write_bytes(small_network(seed, dtype, ["CONV_2D", "ADD", "MAX_POOL_2D", "PAD"]))
    _, golden = record(tmp_path / "net.tflite", tmp_path / "set", vectors=20)
    assert golden.count == 20
    assert bittrue.golden.check(tmp_path / "set")


@pytest.mark.parametrize("kind", OPERATORS)
def test_the_gradient_leads_where_the_interpreter_goes(kind, tmp_path):
    """Wherever a step along it changes the weighted sum of the outputs, it mostly raises it."""
    generator = np.random.default_rng(0)
    changes = []
    for seed in range(6):
        (tmp_path / "net.tflite").write_bytes(single_operator(kind, seed))
        graph = bittrue.load(tmp_path / "net.tflite").graph
        inputs = [generator.integers(-40, 40, (8, *value.shape)) for value in graph.inputs.values()]
        tensors = interpreter.run(graph, inputs)
        output = graph.outputs[0].tensor
        weights = generator.standard_normal(tensors[output].shape)
        gradients = input_gradients(graph, tensors, {output: weights})
        moved = interpreter.run(graph, [x + 4 * np.sign(gradient) for x, gradient in zip(inputs, gradients)])
        changes += ((moved[output] - tensors[output]) * weights).reshape(8, -1).sum(1).tolist()
    assert sum(change > 0 for change in changes) > 4 * sum(change < 0 for change in changes)


@needs_shared
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "device", "fewest"), [("ad01", "tflite-micro-2026-10", 2), ("kws", "cmsis-nn-single-rounding", 12)]
)
def test_public_networks(name, device, fewest, tmp_path):
    path = Path(SHARED, "int8", f"{name}.tflite")
    _, golden = record(path, tmp_path / "set")
    assert vectors_that_expose(device, path, golden) >= fewest
    assert np.isin(golden.expected.outputs[0], (-128, 127)).mean() < 0.35
