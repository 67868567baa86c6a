"""Every engine and exact mode against answers that bittrue had no part in, and against each other."""

import numpy as np
import onnx
import onnxsim
import pytest

import bittrue

from helpers.common import (
    KNOWN,
    NETWORKS,
    assert_same,
    forward,
    known_layer,
    needs_shared,
    network,
    outputs_of,
    random_network,
    run_onnx,
)

ENGINES = ["torch", "numpy", "native", "onnxruntime"]


def assert_exact_everywhere(model, x, expected, folder):
    assert_same(forward(model, x), expected)
    for engine in ENGINES:
        assert_same(bittrue.Simulator(model, x, engine=engine).run(x), expected)
    example = tuple(part[:1] for part in x) if isinstance(x, tuple) else x[:1]
    for mode in ("full", "integer"):
        path = bittrue.export(model, example, folder / f"{mode}.onnx", mode).path
        assert_same(run_onnx(path, x), expected)
        assert_same(run_onnx(path, x, optimize=False), expected)
        assert_same(run_onnx(onnxsim.simplify(onnx.load(path))[0], x), expected)


@pytest.mark.sampled(every=5)
@pytest.mark.parametrize("name", KNOWN)
def test_known_answer(name, tmp_path):
    layer, inputs, expected = known_layer(name)
    assert_exact_everywhere(layer, inputs, [expected], tmp_path)


@pytest.mark.sampled(every=7)
@pytest.mark.parametrize("seed", range(60))
def test_random_network(seed, tmp_path):
    model, x = random_network(seed)
    assert_exact_everywhere(model, x, bittrue.Simulator(model, x, engine="numpy").run(x), tmp_path)


@pytest.mark.sampled(every=5)
@needs_shared
@pytest.mark.parametrize("name", NETWORKS)
def test_real_network(name, tmp_path):
    model, expected = network(name)
    x = expected["input"]
    assert_exact_everywhere(model, x, outputs_of(expected), tmp_path)
    wanted = {key.removeprefix("layer/"): value for key, value in expected.items() if key.startswith("layer/")}
    for engine in ENGINES:
        layers = bittrue.Simulator(model, x, engine=engine).layers(x)
        assert layers.keys() == wanted.keys()
        assert_same([layers[key] for key in wanted], list(wanted.values()))


@needs_shared
@pytest.mark.parametrize("name", NETWORKS)
def test_simplified_is_close_and_says_it_is_inexact(name, tmp_path):
    model, expected = network(name)
    file = onnx.load(bittrue.export(model, expected["input"], tmp_path / "net.onnx", "simplified").path)
    assert not {node.op_type for node in file.graph.node} & {"Floor", "Ceil", "Round", "Sign", "Cast"}
    assert {entry.key: entry.value for entry in file.metadata_props}["bittrue.exactness"] == "inexact"
    for found, wanted in zip(run_onnx(file, expected["input"]), outputs_of(expected), strict=True):
        assert np.corrcoef(found.ravel(), wanted.ravel())[0, 1] >= 0.99
