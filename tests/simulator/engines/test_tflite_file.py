"""The engine `litert`, and comparing with TFLite files: ours, anyone's, and damaged ones."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import bittrue
from bittrue import ai8x

from helpers.common import assert_same, bits, forward, noise, random_network, randomize, small_net, use
from helpers.litert import operators, packed, unpacked

X = noise(3, 3, 8, 8)


def test_results_depend_on_neither_batch_size_nor_threads():
    model, x = small_net(), noise(5000, 3, 8, 8)
    (expected,) = forward(model, x)
    sizes = [0, 1, 2, 67, 5000, 2, 1, 67]
    for threads in (1, 2):
        simulator = bittrue.Simulator(model, x[:2], "litert", threads=threads)
        with ThreadPoolExecutor(3) as pool:
            for rows, found in zip(sizes, pool.map(simulator.run, (x[:rows] for rows in sizes))):
                assert_same(found, [expected[:rows]])
    assert_same(simulator.run(np.asfortranarray(x[:9])), [expected[:9]])


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_changed_layer_is_named_with_its_values(channels_last, tmp_path):
    model = small_net()
    path = bittrue.export(model, X, tmp_path / "net.bin", "tflite", channels_last=channels_last).path
    before = bittrue.Simulator(model, X, "numpy").layers(X)["conv2"]
    model.conv2.op.weight.data[1].neg_().clamp_(max=7)
    after = bittrue.Simulator(model, X, "numpy").layers(X)["conv2"]
    first = bittrue.compare(model, X, path, inputs=X).first
    assert (first.name, first.differing) == ("conv2", (before != after).sum())
    assert (first.element.expected, first.element.actual) == (after[first.element.index], before[first.element.index])


def test_a_channels_last_file_whose_shapes_do_not_show_it(tmp_path):
    use()
    model, x = randomize(ai8x.Conv2d(4, 4, 1, **bits())), noise(2, 4, 4, 4)
    assert bittrue.compare(model, x, bittrue.export(model, x, tmp_path / "net.tflite", channels_last=True).path)


@pytest.mark.parametrize("channels_last", [False, True])
def test_anyones_file_with_a_fixed_batch(channels_last, tmp_path):
    use()
    model = randomize(ai8x.Conv2d(3, 8, 1, **bits()))
    path = bittrue.export(model, X, tmp_path / "net.tflite", channels_last=channels_last).path
    file = unpacked(path.read_bytes())
    file.metadata = file.signatureDefs = None
    for tensor in file.subgraphs[0].tensors:
        if tensor.shapeSignature is not None:
            tensor.shape, tensor.shapeSignature = [2, *tensor.shape[1:]], None
    path.write_bytes(packed(file))
    assert bittrue.compare(model, X, path)
    model.op.bias.data += 1280
    assert bittrue.compare(model, X, path).first.name == "output0"


def test_a_file_of_another_model_cannot_be_compared(tmp_path):
    other, x = random_network(1)
    with pytest.raises(bittrue.BittrueError, match="of this model"):
        bittrue.compare(small_net(), X, bittrue.export(other, x, tmp_path / "other.tflite").path)


def test_a_file_that_crashes_litert_is_an_error(tmp_path):
    path = bittrue.export(small_net(), X, tmp_path / "net.tflite").path
    file = unpacked(path.read_bytes())
    file.subgraphs[0].operators[operators(path.read_bytes()).index(("TRANSPOSE", "int8"))].inputs = [-1, -1]
    path.write_bytes(packed(file))
    with pytest.raises(bittrue.BittrueError, match="net.tflite.*damaged"):
        bittrue.compare(small_net(), X, path)


def test_every_exact_form_includes_tflite():
    result = bittrue.compare(small_net(), X)
    assert result
    assert {"engine litert", "mode tflite"} <= {check.name for check in result.checks}


def test_without_the_extra_the_error_says_how_to_get_it(tmp_path, monkeypatch):
    path = bittrue.export(small_net(), X, tmp_path / "net.tflite").path
    for name in [name for name in sys.modules if name.startswith("ai_edge_litert")]:
        monkeypatch.setitem(sys.modules, name, None)
    remedy = r"pip install ai-edge-litert"
    with pytest.raises(bittrue.BittrueError, match=remedy):
        bittrue.export(small_net(), X, path)
    with pytest.raises(bittrue.BittrueError, match=remedy):
        bittrue.Simulator(small_net(), X, "litert")
    with pytest.raises(bittrue.BittrueError, match=remedy):
        bittrue.compare(small_net(), X, path)
    result = bittrue.compare(small_net(), X)
    assert result
    assert "Not compared: mode tflite" in str(result)
