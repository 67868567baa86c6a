"""Exports of quantized ONNX files: exact in plain ONNX Runtime, small, and models again."""

import pickle
import platform
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper, version_converter

import bittrue
from bittrue.files import BittrueWarning, UnsupportedError, onnx_metadata

from helpers import quantized_exports
from helpers.quantized_exports import FOLDER, LEVELS, NAMES, answers, jobs_and_answers, run_plainly, wrong_ones

SMALL = "conv1d.qdq_s8s8"


def exported(source, target, mode):
    return bittrue.export(bittrue.load(source), None, target, mode).path


@pytest.mark.parametrize("mode", ["integer", "full"])
@pytest.mark.parametrize("name", NAMES)
def test_an_export_gives_the_answers_at_every_level_and_as_a_model(name, mode, tmp_path):
    path = exported(FOLDER / f"{name}.onnx", tmp_path / "net.onnx", mode)
    batch, (expected,) = answers(name)
    for level in LEVELS:
        assert np.array_equal(run_plainly(path, batch, level)[0], expected), level
    assert np.array_equal(bittrue.Simulator(bittrue.load(path), None, "numpy").run(*batch)[0], expected)
    assert not any(node.domain for node in onnx.load(path).graph.node)
    if mode == "integer":
        assert path.stat().st_size <= 1.2 * (FOLDER / f"{name}.onnx").stat().st_size
        assert exported(path, tmp_path / "again.onnx", mode).read_bytes() == path.read_bytes()


@pytest.mark.skipif(not shutil.which("valgrind") or platform.machine() != "x86_64", reason="needs valgrind on x86-64")
@pytest.mark.slow
def test_exact_without_vnni(tmp_path):
    """valgrind offers AVX2 without VNNI, whatever the CPU has. The originals with int8 weights must fail there."""
    jobs, expected = jobs_and_answers(tmp_path, seeds=range(0, 15, 2))
    (tmp_path / "jobs").write_bytes(pickle.dumps(jobs))
    script = [sys.executable, "-P", quantized_exports.__file__, tmp_path / "jobs", tmp_path / "results"]
    subprocess.run(["valgrind", "-q", "--tool=none", *script], check=True)
    wrong_exports, wrong_originals = wrong_ones(pickle.loads((tmp_path / "results").read_bytes()), expected)
    assert not wrong_exports
    assert {name for name in NAMES if "s8" in name} <= set(wrong_originals)


@pytest.mark.parametrize(("mode", "words"), [("simplified", "mode 'integer'"), ("tflite", "bittrue convert")])
def test_the_other_modes_are_refused(mode, words, tmp_path):
    with pytest.raises(UnsupportedError, match=words):
        exported(FOLDER / f"{SMALL}.onnx", tmp_path / ("net.tflite" if mode == "tflite" else "net.onnx"), mode)
    assert not list(tmp_path.iterdir())


def with_tail(folder, steps, opset=17, dtype=onnx.TensorProto.FLOAT):
    """The small file, followed by these steps. Each is an operator, its constant operands, and its attributes."""
    file = version_converter.convert_version(onnx.load(FOLDER / f"{SMALL}.onnx"), opset)
    tensor = file.graph.output.pop().name
    for index, (kind, constants, attributes) in enumerate(steps):
        names = [f"tail{index}.{position}" for position in range(len(constants))]
        file.graph.initializer.extend(map(numpy_helper.from_array, constants, names))
        file.graph.node.append(helper.make_node(kind, [tensor, *names], [f"tail{index}"], **attributes))
        tensor = f"tail{index}"
    file.graph.output.append(helper.make_tensor_value_info(tensor, dtype, None))
    onnx.save(file, folder / "source.onnx")
    return folder / "source.onnx"


SOFTMAX = ("Softmax", [], {"axis": 1})
ARGMAX = ("ArgMax", [], {"axis": 1})


@pytest.mark.parametrize("opset", [13, 17, 19])
def test_mode_full_keeps_the_tail(opset, tmp_path):
    source = with_tail(tmp_path, [("Mul", [np.float32([0.1])], {}), SOFTMAX], opset)
    path = exported(source, tmp_path / "net.onnx", "full")
    batch, (logits,) = answers(SMALL)
    exponentials = np.exp(logits * 0.1)
    np.testing.assert_allclose(run_plainly(path, batch)[0], exponentials / exponentials.sum(1, keepdims=True), 1e-5)
    labels = onnx_metadata.properties(onnx.load(path))
    assert labels["exactness"] == "exact" and "left_out" not in labels
    assert bittrue.compare(bittrue.load(source), None, path)
    again = bittrue.load(path)
    assert np.array_equal(bittrue.Simulator(again, None).run(*batch)[0], run_plainly(path, batch)[0])
    assert exported(path, tmp_path / "again.onnx", "full").read_bytes() == path.read_bytes()


def test_mode_integer_stops_before_the_tail(tmp_path):
    with pytest.warns(BittrueWarning, match="stops before Softmax, which is left to the host. Mode 'full' keeps it"):
        path = exported(with_tail(tmp_path, [SOFTMAX]), tmp_path / "net.onnx", "integer")
    batch, (logits,) = answers(SMALL)
    assert np.array_equal(run_plainly(path, batch)[0], logits)
    assert onnx_metadata.properties(onnx.load(path))["left_out"] == "Softmax"


def test_a_tail_that_decides_by_approximate_floats_is_unproven(tmp_path):
    batch, (logits,) = answers(SMALL)
    path = exported(with_tail(tmp_path, [ARGMAX], dtype=onnx.TensorProto.INT64), tmp_path / "net.onnx", "full")
    assert onnx_metadata.properties(onnx.load(path))["exactness"] == "exact"
    assert np.array_equal(run_plainly(path, batch)[0][:, 0], logits.argmax(1))
    source = with_tail(tmp_path, [("Sigmoid", [], {}), ARGMAX], dtype=onnx.TensorProto.INT64)
    with pytest.warns(BittrueWarning, match="unproven"):
        path = exported(source, tmp_path / "other.onnx", "full")
    assert onnx_metadata.properties(onnx.load(path))["exactness"] == "unproven"


@pytest.mark.parametrize("step", [("Softmax", [], {"axis": 0}), ("Reshape", [np.int64([1, 2, 5])], {})], ids=str)
def test_a_tail_that_takes_no_batch_is_run_for_each_input(step, tmp_path):
    source = with_tail(tmp_path, [("Tanh", [], {}), step])
    if step[0] == "Softmax":  # along a free batch, it is refused
        file = onnx.load(source)
        file.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
        onnx.save(file, source)
    path = exported(source, tmp_path / "net.onnx", "full")
    batch, (logits,) = answers(SMALL)
    expected = np.ones_like(logits) if step[0] == "Softmax" else np.tanh(logits).reshape(-1, 2, 5)
    np.testing.assert_allclose(run_plainly(path, batch)[0], expected, 1e-5)
    np.testing.assert_allclose(bittrue.Simulator(bittrue.load(path), None).run(*batch)[0], expected, 1e-5)
    assert bittrue.compare(bittrue.load(source), None, path)


def test_a_tail_that_needs_a_larger_batch_is_refused(tmp_path):
    file = onnx.load(with_tail(tmp_path, [SOFTMAX, ("Reshape", [np.int64([4, 2, 5])], {})]))
    file.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 4
    onnx.save(file, tmp_path / "source.onnx")
    with pytest.raises(UnsupportedError, match="one size of batch. Use mode 'integer'"):
        exported(tmp_path / "source.onnx", tmp_path / "net.onnx", "full")
