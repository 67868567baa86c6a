import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper

import bittrue
from bittrue import ai8x

from helpers.common import assert_same, forward, noise, random_network, small_net

X = noise(3, 3, 8, 8)


@pytest.mark.parametrize("mode", ["full", "integer"])
def test_a_changed_layer_is_named_with_its_values(mode, tmp_path):
    model = small_net()
    path = bittrue.export(model, X, tmp_path / "net.onnx", mode).path
    assert bittrue.compare(model, X, path)
    before = bittrue.Simulator(model, X, "numpy").layers(X)["conv2"].astype(int)
    model.conv2.op.weight.data[1].neg_().clamp_(max=7)
    after = bittrue.Simulator(model, X, "numpy").layers(X)["conv2"].astype(int)
    result = bittrue.compare(model, X, path, inputs=iter([X[:1], X[1:]]))
    first = result.first
    assert not result
    assert (first.name, first.differing, first.largest) == (
        "conv2",
        (before != after).sum(),
        np.abs(before - after).max(),
    )
    assert (first.element.expected, first.element.actual) == (after[first.element.index], before[first.element.index])
    assert "conv2" in repr(result)


def test_nothing_compared_is_not_equal():
    assert not bittrue.compare(small_net(), X, inputs=X[:0])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_anyones_file_with_a_fixed_batch_and_external_data(tmp_path):
    model, path = small_net(), tmp_path / "own.onnx"
    ai8x.onnx_export_prep(model)
    torch.onnx.export(model, (torch.zeros(2, 3, 8, 8),), path, input_names=["image"], verbose=False)
    file = onnx.load(path)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    assert bittrue.compare(model, X, path)
    constants = [node.attribute[0].t for node in file.graph.node if node.op_type == "Constant"]
    weight = next(x for x in (*file.graph.initializer, *constants) if x.dims == [5])
    weight.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weight) * np.float32("nan"), weight.name))
    onnx.save(file, path)
    result = bittrue.compare(model, X, path)
    assert result.first.name == "output0"
    assert result.to_json()["first"]["element"]["actual"] == "nan"


def test_external_data_outside_the_folder_is_refused(tmp_path):
    path = bittrue.export(small_net(), X, tmp_path / "inner" / "net.onnx").path
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    (path.parent / "weights.bin").rename(tmp_path / "ights.bi")
    path.write_bytes(path.read_bytes().replace(b"weights.bin", b"../ights.bi"))
    with pytest.raises(bittrue.BittrueError, match="outside"):
        bittrue.compare(small_net(), X, path)


def test_a_file_of_another_model_cannot_be_compared(tmp_path):
    other, x = random_network(1)
    with pytest.raises(bittrue.BittrueError, match="of this model"):
        bittrue.compare(small_net(), X, bittrue.export(other, x, tmp_path / "other.onnx").path)


@pytest.mark.parametrize("engine", ["native", "onnxruntime", "numpy", "torch"])
def test_results_depend_on_neither_batch_size_threads_nor_type(engine):
    model, x = small_net(), noise(5000, 3, 8, 8)
    (expected,) = forward(model, x)
    for threads in (1, 3):
        simulator = bittrue.Simulator(model, x[:2], engine, threads=threads)
        for rows in (0, 1, 2, 67, 5000):
            assert_same(simulator.run(x[:rows]), [expected[:rows]])
    for inputs in (torch.tensor(x[:9]).bfloat16(), x[:9].astype(">i4"), np.asfortranarray(x[:9]), x[:9].tolist()):
        assert_same(simulator.run(inputs), [expected[:9]])
    assert simulator.run(x[:1])[0].dtype == np.float32


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        (X / 128, "training range"),
        (X.astype(int) + 128, "0..255"),
        (X * np.nan, "NaN"),
        (X + 0.5, "fractions"),
        (X.astype(int) * 1000, "-128..127"),
        (X.transpose(0, 2, 3, 1), "channels-last"),
        (X[0], "batch axis"),
        ((X, X), "1 input"),
        ("x.npy", "real numbers"),
    ],
)
def test_wrong_inputs_are_diagnosed(inputs, words):
    with pytest.raises(bittrue.BittrueError, match=words):
        bittrue.Simulator(small_net(), X).run(inputs)
