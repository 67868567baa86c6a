"""Each fast form at the edge of the bound that chooses it, and on a CPU without VNNI."""

import itertools
import platform
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

import bittrue
from bittrue import ai8x
from bittrue.exporter.onnx.integer import writer
from bittrue.layers.capture.captured import capture
from bittrue.simulator.engines.onnxruntime import cpu

from helpers.common import (
    NETWORKS,
    SHARED,
    Net,
    assert_same,
    bits,
    network,
    noise,
    outputs_of,
    random_network,
    run_onnx,
    use,
)
from helpers.export_cases import (
    ACTIVATIONS,
    DROPPED_BITS,
    PAIR_LAYERS,
    PAIR_WEIGHTS,
    WINDOWS,
    averages,
    heavy_pairs,
    ties,
)


def built(model, x):
    return writer.build(capture(model, [x.shape[1:]]).graph)


def operators(file):
    return [node.op_type for node in file.graph.node]


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dropped", DROPPED_BITS)
def test_every_tie_and_its_neighbours_round_as_the_chip_does(dropped, activation):
    layer, (x,), expected = ties(dropped, activation)
    file = built(layer, x)
    assert ("QLinearConv" in operators(file)) == (dropped <= 14)
    assert_same(run_onnx(file, x), expected)


@pytest.mark.parametrize("rounding", [False, True])
@pytest.mark.parametrize("window", WINDOWS)
def test_every_sum_of_an_average(window, rounding):
    layer, (x,), expected = averages(window, rounding)
    assert_same(run_onnx(built(layer, x), x), expected)
    assert_same(bittrue.Simulator(layer, x, "torch").run(x), expected)


def saturating_cases():
    """Weights on both sides of the 16-bit pair bound, under the inputs that load a pair most."""
    for weight in PAIR_WEIGHTS:
        for wide, relu, kind in itertools.product((False, True), (False, True), PAIR_LAYERS):
            model, (x,), _ = heavy_pairs(kind, weight, wide, relu)
            yield model, x


@pytest.mark.parametrize(
    ("relu", "weight", "signed"), [(True, -128, True), (True, 127, True), (False, -64, True), (False, -65, False)]
)
def test_weights_stay_int8_where_the_bound_allows(relu, weight, signed):
    for kind in PAIR_LAYERS:
        model, (x,), _ = heavy_pairs(kind, weight, False, relu)
        (stored,) = (tensor for tensor in built(model, x).graph.initializer if tensor.name == "layer.weight")
        assert (stored.data_type == onnx.TensorProto.INT8) == signed


@pytest.mark.parametrize("count", [1, 2])
def test_two_lowest_weights_need_uint8_even_where_x86_is_safe(count):
    use()
    model = Net(lambda self, x: self.layer(x.clamp(max=0)), layer=ai8x.Linear(16, 2, **bits()))
    model.layer.op.weight.data.zero_()[:, :count] = -128
    (stored,) = (tensor for tensor in built(model, noise(1, 16)).graph.initializer if tensor.name == "layer.weight")
    assert (stored.data_type == onnx.TensorProto.INT8) == (count == 1)


def test_an_unknown_cpu_gets_the_form_of_a_file(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "riscv64")
    assert cpu.saturating_here.__wrapped__() == "any"


def test_pairs_of_products_do_not_saturate():
    for layer, x in saturating_cases():
        assert_same(run_onnx(built(layer, x), x), bittrue.Simulator(layer, x, "numpy").run(x))


RUN_FILES = """
import pathlib, sys, numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
for file in pathlib.Path(sys.argv[1]).glob("*.onnx"):
    session = onnxruntime.InferenceSession(file, options)
    numpy.savez(file.with_suffix(".npz"), *session.run(None, {"input0": numpy.load(file.with_suffix(".npy"))}))
"""


@pytest.mark.skipif(not shutil.which("valgrind") or platform.machine() != "x86_64", reason="needs valgrind on x86-64")
@pytest.mark.slow
def test_exact_without_vnni(tmp_path):
    """valgrind offers AVX2 without VNNI, whatever the CPU has."""
    cases = [*saturating_cases(), *map(random_network, range(8))]
    expected = [bittrue.Simulator(model, x, "numpy").run(x) for model, x in cases]
    for model, answers in map(network, NETWORKS if (SHARED / "networks").is_dir() else ()):
        cases.append((model, answers["input"][1:2]))
        expected.append([y[1:2] for y in outputs_of(answers)])
    files = [built(model, x) for model, x in cases]
    # A file that leans on VNNI must fail here, or this test shows nothing.
    layer, (x,), right = heavy_pairs("dense", 127, False, False)
    files.append(writer.build(capture(layer, [x.shape[1:]]).graph, saturating="none"))
    for index, (file, (_, inputs)) in enumerate(zip(files, [*cases, (layer, x)])):
        onnx.save(file, tmp_path / f"{index}.onnx")
        np.save(tmp_path / f"{index}.npy", inputs)
    subprocess.run(["valgrind", "-q", "--tool=none", sys.executable, "-c", RUN_FILES, tmp_path], check=True)
    results = [list(np.load(tmp_path / f"{index}.npz").values()) for index in range(len(files))]
    for found, wanted in zip(results, expected):
        assert_same(found, wanted)
    assert not np.array_equal(results[-1][0], right[0])


@pytest.mark.skipif(not shutil.which("valgrind") or platform.machine() != "x86_64", reason="needs valgrind on x86-64")
@pytest.mark.slow
def test_the_engine_notices_a_cpu_without_vnni():
    script = "from bittrue.simulator.engines.onnxruntime import cpu; print(cpu.saturating_here())"
    done = subprocess.run(["valgrind", "-q", "--tool=none", sys.executable, "-c", script], capture_output=True)
    assert done.stdout == b"adjacent channels\n", done.stderr
