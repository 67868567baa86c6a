"""Converting files as the ONNX Model Zoo has them, against ONNX Runtime on the file itself."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import bittrue
from bittrue.conversion.from_onnx import old_opsets

from helpers.common import DATA, run_onnx
from helpers.conversion import decibels

CASES = DATA / "cases"
SHAPE = (4, 6, 8)
RANDOM = np.random.default_rng(0)
CONSTANTS = {
    "w": RANDOM.normal(0, 0.3, (4, 4, 3, 3)).astype(np.float32),
    "dense": RANDOM.normal(0, 0.2, (5, 48)).astype(np.float32),
    "bias": np.ones(5, np.float32),
    "positive": np.float32([1, 2, 0.5, 1]),
    "one_row": np.int64([1, -1]),
    "twice": np.float32([1, 1, 2, 2]),
    "step": np.float32(0.04),
    "zero": np.array(128, np.uint8),
}


def node(kind, inputs, outputs="y", **attributes):
    return helper.make_node(kind, inputs.split(), outputs.split(), **attributes)


CLASSIFIER = [
    node("BatchNormalization", "c positive positive positive positive", "n"),
    node("Sum", "n c", "s"),
    node("Clip", "s", "r", min=0.0, max=6.0),
    node("MaxPool", "r", "p", kernel_shape=[2, 2], strides=[2, 2]),
    node("Reshape", "p one_row", "f"),
    node("Dropout", "f", "d mask", ratio=0.5),
    node("Gemm", "d dense bias", "g", transB=1),
    node("Softmax", "g"),
]
# The opset, and the nodes that follow a convolution
FILES = {
    **{f"classifier of opset {opset}": (opset, CLASSIFIER) for opset in (7, 8, 9, 10)},
    "softmax of all that follows": (
        7,
        [node("MaxPool", "c", "p", kernel_shape=[6, 4], strides=[1, 4]), node("Softmax", "p")],
    ),
    "local response": (8, [node("LRN", "c", size=3, alpha=0.5, beta=0.75, bias=2.0)]),
    "nearest, by an attribute": (7, [node("Upsample", "c", scales=[1.0, 1.0, 2.0, 3.0])]),
    "bilinear": (9, [node("Upsample", "c twice", mode="linear")]),
    "the first Resize": (10, [node("Resize", "c twice", mode="linear")]),
    "scaler": (
        8,
        [node("ImageScaler", "c", "s", scale=0.5, bias=[1.0, 0, -1, 2]), node("Affine", "s", alpha=2.0, beta=1.0)],
    ),
    "attributes that became operands": (
        9,
        [node("Pad", "c", "p", pads=[0, 0, 1, 0, 0, 0, 0, 2]), node("Slice", "p", starts=[1], ends=[-1], axes=[3])],
    ),
    "quantized": (10, [node("QuantizeLinear", "c step zero", "q"), node("DequantizeLinear", "q step zero")]),
}


def saved(path, opset, nodes, batch=1):
    """With IR version 3, in which the initializers are inputs too."""
    nodes = [node("Conv", "x w", "c", pads=[1] * 4), *nodes]
    used = {name for each in nodes for name in each.input}
    constants = [numpy_helper.from_array(values, name) for name, values in CONSTANTS.items() if name in used]
    inputs = [helper.make_tensor_value_info(x.name, x.data_type, x.dims) for x in constants]
    inputs.insert(1, helper.make_tensor_value_info("x", TensorProto.FLOAT, (batch, *SHAPE)))
    output = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
    graph = helper.make_graph(nodes, "old", inputs, [output], constants)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=3), path)
    return path


def assert_converts(path, device, x):
    result = bittrue.convert(path, [x], device)
    expected = np.concatenate([run_onnx(path, row[None], optimize=False)[0] for row in x[:8]])
    assert decibels(expected, result.predict(x[:8])[0].detach().numpy()) > 25


def inputs():
    return np.random.default_rng(1).normal(size=(64, *SHAPE)).astype(np.float32)


@pytest.mark.parametrize("name", FILES)
def test_an_old_file(name, tmp_path):
    assert_converts(saved(tmp_path / "old.onnx", *FILES[name]), "tflite-micro", inputs())


@pytest.mark.parametrize(("batch", "device"), [(1, "MAX78000"), ("N", "MAX78000"), ("N", "tflite-micro")])
def test_a_classifier_that_flattens_to_one_row(batch, device, tmp_path):
    assert_converts(saved(tmp_path / "old.onnx", 7, CLASSIFIER, batch), device, inputs())


def test_what_the_version_converter_gets_wrong_is_caught(monkeypatch, tmp_path):
    def with_pixel_centres(graph):
        del graph.node[-1].attribute[1:]

    monkeypatch.setattr(old_opsets, "_keep_old_coordinates", with_pixel_centres)
    with pytest.raises(bittrue.BittrueError, match="differently from ONNX Runtime"):
        bittrue.convert(saved(tmp_path / "old.onnx", *FILES["bilinear"]), [inputs()], "tflite-micro")


@pytest.mark.parametrize("device", ["tflite-micro", "MAX78000"])
@pytest.mark.parametrize("case", ["opset-9", "fixed-batch-shuffle"])
def test_the_cases(case, device):
    assert_converts(CASES / case / "float.onnx", device, np.load(CASES / case / "x.npy"))


def test_a_qonnx_file_is_to_be_exported_as_qcdq(cli, tmp_path):
    path, x = CASES / "qonnx-quant" / "qonnx.onnx", CASES / "qonnx-quant" / "x.npy"
    for command in (("convert", path, "--calibration", x), ("run", path, "--inputs", x)):
        assert "Export the model as QCDQ" in " ".join(cli(*command, "-o", tmp_path / "out.npz", status=2).err.split())
