"""ONNX files as float models: each exporter's against the torch model, and single nodes against ONNX Runtime."""

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper

import bittrue
from bittrue.conversion.converter import family_of
from bittrue.conversion.from_onnx import operators
from bittrue.conversion.from_onnx.module import OnnxModel
from bittrue.conversion.from_onnx.opening import open_onnx
from bittrue.files.tflite.reader import read_network
from bittrue.targets.tflite_micro.target import TFLITE_MICRO

from helpers.common import DATA, assert_same, needs_dynamo, noise, run_onnx, small_net
from helpers.conversion import CASES, decibels, lively, net, onnx_file
from helpers.int8_files import on_micro

ADVICE = family_of(TFLITE_MICRO).reading_rules.advice
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
WAYS = {"opset 11": {"opset": 11}, "free batch": {"free_batch": True}, "dynamo": {"dynamo": True}}
# Every construct in one of the first two ways, and a fifth of them by the slow exporter.
EXPORTS = [
    *((name, ("opset 11", "free batch")[index % 2]) for index, name in enumerate(CASES) if name != "channel shuffle"),
    *(pytest.param(name, "dynamo", marks=needs_dynamo) for name in list(CASES)[::5]),
]


@pytest.mark.parametrize(("name", "way"), EXPORTS)
@pytest.mark.slow
def test_a_file_converts_as_its_model_does(name, way, tmp_path):
    make, shape, layers = CASES[name]
    model, x = lively(make()), torch.randn(64, *shape)
    result = bittrue.convert(onnx_file(model, x, tmp_path / "net.onnx", **WAYS[way]), [x])
    with torch.no_grad():
        expected, found = model(x), result.predict(x)
    expected = expected if isinstance(expected, tuple) else (expected,)
    assert min(decibels(a.numpy(), b.numpy()) for a, b in zip(expected, found, strict=True)) > 27
    assert len(result.noise) == layers


@pytest.mark.parametrize("opset", [11, 12, 13, 17])
def test_a_shape_that_is_computed(opset, tmp_path):
    model, x = net(lambda m, x: m.a(x.view(x.size(0), -1)), torch.nn.Linear(12, 3)), torch.randn(32, 3, 4)
    result = bittrue.convert(onnx_file(model, x, tmp_path / "net.onnx", opset=opset, free_batch=True), [x])
    assert decibels(model(x).detach().numpy(), result.predict(x)[0].detach().numpy()) > 30


def test_a_file_for_one_input_may_squeeze_the_batch_axis_away(tmp_path):
    model, x = net(lambda m, x: m.a(x).squeeze(), torch.nn.Conv2d(4, 3, 2)), torch.randn(32, 4, 2, 2)
    result = bittrue.convert(path := onnx_file(model, x, tmp_path / "net.onnx"), [x])
    scores = bittrue.evaluate(result, None, [(x, model(x).argmax(1))], float_model=path)
    assert scores.float_metrics["top1"] == 1 and scores.top1 > 0.9


@pytest.mark.parametrize("logit", [-14, -16, -20])
def test_a_sigmoid_near_zero_is_no_misreading(logit, tmp_path):
    model, x = torch.nn.Sequential(torch.nn.Linear(4, 1), torch.nn.Sigmoid()), torch.randn(16, 4)
    model[0].bias.data.fill_(logit)
    assert bittrue.convert(onnx_file(model, x, tmp_path / "net.onnx"), [x]).snr[0] > 30


def test_nodes_that_are_out_of_order(tmp_path):
    model, x = lively(CASES["residual"][0]()), torch.randn(16, *CASES["residual"][1])
    file, expected = onnx.load(path := onnx_file(model, x, tmp_path / "net.onnx")), bittrue.convert(path, [x])
    file.graph.node.reverse()
    onnx.save(file, path)
    assert torch.equal(bittrue.convert(path, [x]).predict(x)[0], expected.predict(x)[0])


def test_a_file_that_takes_bytes_is_scored_beside_its_conversion(tmp_path):
    model, x = net(lambda m, x: m.a(x.float() / 99), torch.nn.Linear(4, 3)), torch.randint(0, 256, (32, 4)).byte()
    result, labels = bittrue.convert(path := onnx_file(model, x, tmp_path / "net.onnx"), [x]), model(x).argmax(1)
    assert bittrue.evaluate(result, None, [(x, labels)], float_model=path).float_metrics["top1"] == 1
    with pytest.raises(bittrue.BittrueError, match="takes uint8, which does not hold"):
        bittrue.evaluate(result, None, [(x / 255, labels)], float_model=path)


def test_pooling_on_one_column_between_layers_with_their_channels_last(tmp_path):
    def keras(m, x):
        y = m.a(x[:, None].permute(0, 3, 1, 2)).permute(0, 2, 3, 1).squeeze(1).relu()
        y = torch.nn.functional.max_pool2d(y[:, :, None].permute(0, 3, 1, 2), (2, 1)).permute(0, 2, 3, 1).squeeze(2)
        return m.b(y[:, None].permute(0, 3, 1, 2))

    model, x = net(keras, torch.nn.Conv2d(3, 8, (1, 5)), torch.nn.Conv2d(8, 4, (1, 3))), torch.randn(32, 24, 3)
    result = bittrue.convert(onnx_file(model, x, tmp_path / "net.onnx"), [x])
    assert decibels(model(x).detach().numpy(), result.predict(x)[0].detach().numpy()) > 30
    assert result.write(tmp_path, x).description


@pytest.mark.parametrize("name", ["kws", "resnet", "mobile", "unet", "signal"])
def test_keras_files_reach_both_targets(name, tmp_path):
    path = DATA / "onnx" / f"keras_{name}.onnx"
    shape = tuple(size.dim_value for size in onnx.load(path).graph.input[0].type.tensor_type.shape.dim[1:])
    x = torch.randn(64, *shape)
    (expected,) = run_onnx(path, x.numpy())
    chip, standard = (bittrue.convert(path, [x], device) for device in ("MAX78000", "tflite-micro"))
    assert min(decibels(expected, result.predict(x)[0].detach().numpy()) for result in (chip, standard)) > 27
    chip.save(tmp_path, x)
    assert (tmp_path / "network.yaml").exists()
    content, encoded = standard.save(tmp_path)[0].read_bytes(), standard.encode(x[:4]).numpy()
    assert encoded.shape[1:] == shape
    assert_same(bittrue.Simulator(standard.model).run(encoded), on_micro(content, [encoded]))
    assert "TRANSPOSE" not in [op.kind for op in read_network(content).operators]


def one_node(path, kind, *constants, opset=18, shape=(1, 4, 6, 7), outputs=1, **attributes):
    names = ["" if x is None else f"c{index}" for index, x in enumerate(constants)]
    results = [f"y{index}" for index in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(kind, ["x", *names], results, "node", **attributes)],
        "one",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape)],
        [helper.make_empty_tensor_value_info(name) for name in results],
        [numpy_helper.from_array(np.asarray(x), name) for name, x in zip(names, constants) if name],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8), path)
    return path


def floats(*shape):
    return noise(*shape).astype(np.float32) / 100


WINDOW, TWICE = {"kernel_shape": [3, 2], "strides": [2, 1]}, np.float32([1, 1, 2, 1.5])
NODES = [
    *(
        ("Conv", [floats(2, 4, 4, 2)], {"auto_pad": mode, "strides": [1, 2]})
        for mode in ("SAME_UPPER", "SAME_LOWER", "VALID")
    ),
    ("Conv", [floats(4, 2, 3, 3), floats(4)], {"pads": [0, 1, 2, 3], "group": 2, "dilations": [2, 1]}),
    ("Conv", [floats(2, 4, 1, 3)], {"pads": [0, 2, 0, 1], "strides": [1, 2], "shape": (1, 4, 1, 9)}),
    *(
        ("ConvTranspose", [floats(4, 2, 3, 3)], {"auto_pad": mode, "strides": [2, 2]})
        for mode in ("SAME_UPPER", "SAME_LOWER")
    ),
    ("ConvTranspose", [floats(4, 2, 3, 3)], {"pads": [1, 0, 0, 2], "strides": [2, 3], "output_padding": [0, 1]}),
    ("ConvTranspose", [floats(4, 2, 3, 3)], {"output_shape": [12, 14], "strides": [2, 2]}),
    *(("MaxPool", [], {**WINDOW, "pads": pads}) for pads in ([0, 0, 1, 0], [0, 0, 1, 1], [1, 1, 1, 1], [2, 0, 0, 1])),
    ("AveragePool", [], {**WINDOW, "pads": [0, 0, 1, 0]}),
    ("AveragePool", [], {**WINDOW, "pads": [0, 1, 1, 0], "count_include_pad": 1}),
    ("Gemm", [floats(6, 3), floats(1, 3)], {"alpha": 0.5, "beta": 2.0, "shape": (1, 6)}),
    ("Softmax", [], {"opset": 11, "axis": 2}),
    ("ConvTranspose", [np.arange(96, dtype=np.float32).reshape(4, 4, 3, 2) / 128], {"pads": [2, 1, 0, 0]}),
    ("AveragePool", [], {"kernel_shape": [2, 4], "auto_pad": "SAME_UPPER"}),
    ("LogSoftmax", [], {"axis": 1}),
    ("Clip", [None, np.float32(0.5)], {}),
    ("Min", [np.float32(0.5)], {}),
    ("PRelu", [floats(7)], {}),
    ("HardSigmoid", [], {}),
    ("ReduceMean", [], {"opset": 13, "axes": [-1], "keepdims": 0}),
    ("ReduceSum", [[1, 2]], {}),
    ("Reshape", [[0, -1, 7]], {}),
    ("Reshape", [[1, -1]], {}),
    ("Slice", [[-1, 0, 1], [-(2**62), 1, 2**62], [2, 0, 3], [-2, 1, 3]], {}),
    ("Gather", [[[0, -1], [2, 2]]], {"axis": 2}),
    ("Split", [], {"axis": 3, "num_outputs": 2, "outputs": 2}),
    ("Squeeze", [[1]], {"shape": (1, 1, 5)}),
    ("Unsqueeze", [[-1, 1]], {}),
    ("Expand", [[1, 4, 3, 5]], {"shape": (1, 4, 1, 1)}),
    *(("Pad", [[0, 0, 1, 2, 0, 0, 2, 0]], {"mode": mode}) for mode in ("constant", "reflect", "edge")),
    ("Pad", [[1, -1], None, [-2]], {}),
    *(("DepthToSpace", [], {"blocksize": 2, "mode": mode, "shape": (1, 8, 2, 3)}) for mode in ("DCR", "CRD")),
    ("SpaceToDepth", [], {"blocksize": 2, "shape": (1, 3, 4, 6)}),
    *(
        ("Resize", [None, TWICE], {"coordinate_transformation_mode": mode, "nearest_mode": rounding})
        for mode in ("half_pixel", "asymmetric", "align_corners")
        for rounding in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
    ),
    ("Resize", [None, None, [1, 4, 9, 14]], {"mode": "linear"}),
    *(
        ("Resize", [None, None, [5, 12]], {"axes": [2, 3], "keep_aspect_ratio_policy": policy})
        for policy in ("not_larger", "not_smaller")
    ),
    (
        "Resize",
        [None, np.float32([1, 1, 1 / 3, 0.6])],
        {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"},
    ),
    ("Resize", [None, np.float32([1, 1, 0.7, 0.7])], {"shape": (1, 2, 10, 20)}),
    ("Selu", [], {}),
    ("Selu", [], {"gamma": 3.0}),
    ("Resize", [None, np.float32([1, 2, 1.5, 1])], {"mode": "linear"}),
    ("Resize", [None, None, [1, 4, 9, 14]], {"mode": "linear", "coordinate_transformation_mode": "align_corners"}),
    ("Conv", [floats(2, 4, 3, 1)], {"pads": [2, 0, 1, 0], "strides": [2, 1], "shape": (1, 4, 9, 1)}),
    ("MaxPool", [], {**WINDOW, "kernel_shape": [3, 1], "shape": (1, 4, 9, 1)}),
]


@pytest.mark.parametrize(("kind", "constants", "attributes"), NODES, ids=[node[0] for node in NODES])
def test_a_node_is_read_as_onnx_runtime_runs_it_at_any_batch_size(kind, constants, attributes, tmp_path):
    path = one_node(tmp_path / "node.onnx", kind, *constants, **attributes)
    x = torch.randn(3, *attributes.get("shape", (1, 4, 6, 7))[1:])
    expected = [np.concatenate(parts) for parts in zip(*(run_onnx(path, row[None].numpy()) for row in x))]
    for found, wanted in zip(OnnxModel(open_onnx(path), ADVICE)(x), expected, strict=True):
        assert found.shape == wanted.shape
        np.testing.assert_allclose(found.numpy(), wanted, 1e-5, 1e-5)  # float32, in another order


def test_space_to_depth_in_torchs_own_order(tmp_path):
    path = one_node(tmp_path / "node.onnx", "SpaceToDepth", opset=28, shape=(1, 3, 4, 6), blocksize=2, mode="CRD")
    x = torch.randn(1, 3, 4, 6)
    expected = x.reshape(1, 3, 2, 2, 3, 2).permute(0, 1, 3, 5, 2, 4).reshape(1, 12, 2, 3)  # as ONNX defines it
    assert torch.equal(OnnxModel(open_onnx(path), ADVICE)(x)[0], expected)


def test_a_misreading_is_refused(monkeypatch, tmp_path):
    path = one_node(tmp_path / "node.onnx", "Conv", floats(2, 4, 3, 3))
    monkeypatch.setitem(operators.OPERATORS, "Conv", lambda call, conv=operators.OPERATORS["Conv"]: conv(call) * 1.01)
    with pytest.raises(bittrue.BittrueError, match="differently from ONNX Runtime"):
        bittrue.convert(path, [torch.randn(4, 4, 6, 7)])


BAD = {
    "opset 6, which ONNX Runtime does not run": lambda path: one_node(path, "Relu", opset=6),
    r"node \(LSTM\): is recurrent": lambda path: one_node(path, "LSTM", floats(1, 4, 7), floats(1, 4, 1)),
    "model statically": lambda path: one_node(path, "DynamicQuantizeLinear", outputs=3),
    r"node \(Resize\): it resizes in mode 'cubic'": lambda path: one_node(path, "Resize", None, TWICE, mode="cubic"),
    "Resize.: interpolates": lambda path: one_node(
        path, "Resize", None, np.float32([1, 1, 2, 2]), mode="linear", coordinate_transformation_mode="asymmetric"
    ),
    "a scale of 1.5": lambda path: one_node(path, "Resize", None, TWICE, mode="linear"),
    "vector_norm.*on the host": lambda path: one_node(path, "ReduceL2", [1]),
    r"takes \(6, 7, 4\)": lambda path: one_node(path, "Relu", shape=(1, 6, 7, 4)),
    "cannot be read as an ONNX model": lambda path: path.write_bytes(one_node(path, "Relu").read_bytes()[:-9]),
    "bittrue's export": lambda path: bittrue.export(small_net(), noise(1, 3, 8, 8), path),
    "does not exist": lambda path: None,
}


@pytest.mark.parametrize("words", BAD)
def test_bad_files_are_explained(words, tmp_path):
    BAD[words](tmp_path / "net.onnx")
    with pytest.raises(bittrue.BittrueError, match=words):
        bittrue.convert(tmp_path / "net.onnx", [torch.randn(4, 4, 6, 7)])
