"""A converted TFLite file against the quantized ONNX file that it came from."""

import json

import numpy as np
import onnx
import pytest

import bittrue

from helpers.common import DATA
from helpers.onnx_nodes import node, saved

FOLDER = DATA / "onnx-quantized"
SHAPE = (4, 4, 4)  # no shape tells its axes apart
CONSTANTS = {
    "one": np.float32(1),
    "two": np.float32(2),
    "z": np.uint8(128),
    "zero": np.int8(0),
    "copy": np.eye(4, dtype=np.int8).reshape(4, 4, 1, 1),
    "nothing": np.zeros((4, 4, 1, 1), np.int8),
    "lowest": np.uint8(0),
    "step": np.float32(1 / 255),
}
QUANTIZE = node("QuantizeLinear", "x one z", "q")
COPY = node("QLinearConv", "q one z copy one zero one z", "c")
HALVE = node("QLinearConv", "q one z copy one zero two z", "c")
X = np.random.RandomState(0).randint(0, 100, (8, *SHAPE)).astype(np.float32)
# Halved, these lie on a tie. ONNX Runtime rounds it to even, which is down, and tflite-micro up.
ON_A_TIE = int((X % 4 == 1).sum())


@pytest.fixture
def compared(cli, tmp_path):
    """Converts a file of these nodes, and gives what the command prints and the check in its JSON."""

    def run(nodes, status, input_type=np.float32, calibration=None):
        path = saved(tmp_path / "net.onnx", nodes, CONSTANTS, SHAPE, input_type)
        (model,) = bittrue.convert(path, calibration, "tflite-micro").save(tmp_path / "out")
        np.save(tmp_path / "x.npy", X)
        inputs = ["--inputs", tmp_path / "x.npy", "--input-range", "real"]
        reports = ["--json", tmp_path / "r.json", "--html", tmp_path / "r.html", "--junit", tmp_path / "r.xml"]
        printed = cli("compare", model, "--against", path, *inputs, *reports, status=status)
        (check,) = json.loads((tmp_path / "r.json").read_text())["checks"]
        return " ".join(printed.out.split()), check

    return run


def test_ties_are_counted_in_each_layer(compared):
    text, check = compared([QUANTIZE, HALVE, node("DequantizeLinear", "c two z", "y")], status=1)
    rows = [(x["name"], x["source"], x["differing"], x["share"], x["largest"]) for x in check["tensors"]]
    figures = (ON_A_TIE, ON_A_TIE / X.size, 1)
    assert rows == [("0_conv_2d", "1_conv", *figures), ("output0", "y", *figures)]
    assert f"0_conv_2d 1_conv {ON_A_TIE} {ON_A_TIE / X.size:.2%} 1" in text
    assert check["first"]["name"] == "0_conv_2d"


def test_only_the_outputs_decide(compared):
    erase = node("QLinearConv", "c two z nothing one zero one z", "r")
    text, check = compared([QUANTIZE, HALVE, erase, node("DequantizeLinear", "r one z", "y")], status=0)
    assert [x["differing"] for x in check["tensors"]] == [ON_A_TIE, 0, 0]
    assert check["equal"]
    assert "all 512 output values are equal" in text


@pytest.mark.parametrize("order", [[0, 2, 3, 1], [0, 3, 1, 2], [0, 1, 3, 2]])
def test_a_tensor_that_is_quantized_behind_a_transposition(order, compared):
    nodes = [
        QUANTIZE,
        node("DequantizeLinear", "q one z", "d"),
        node("DequantizeLinear", "copy one", "w"),
        node("Conv", "d w", "c"),
        node("Transpose", "c", "t", perm=order),
        node("QuantizeLinear", "t one z", "r"),
        node("DequantizeLinear", "r one z", "y"),
    ]
    _, check = compared(nodes, status=0)
    assert [(x["kind"], x["differing"]) for x in check["tensors"]] == [("layer", 0), ("output", 0)]


@pytest.mark.parametrize(("dtype", "zero_point"), [(np.uint8, "z"), (np.int8, "zero")])
def test_ports_of_bytes(dtype, zero_point, compared):
    halve = node("QLinearConv", f"x one {zero_point} copy one zero two {zero_point}", "y")
    _, check = compared([halve], status=1, input_type=dtype)
    assert [x["differing"] for x in check["tensors"]] == [ON_A_TIE, ON_A_TIE]


def test_an_output_is_compared_ahead_of_the_hosts_calls(compared):
    nodes = [QUANTIZE, HALVE, node("DequantizeLinear", "c two z", "d"), node("ArgMax", "d", "y", axis=1)]
    text, check = compared(nodes, status=1)
    assert (check["differing"], check["compared"]) == (ON_A_TIE, X.size)
    assert "ahead of argmax" in text


def test_an_output_that_has_no_counterpart_does_not_pass(compared):
    tail = [node("Softmax", "d", "p", axis=1), node("ArgMax", "p", "y", axis=1)]
    _, check = compared([QUANTIZE, COPY, node("DequantizeLinear", "c one z", "d"), *tail], status=2)
    assert "stops before argmax" in check["unchecked"][0]


def test_an_output_of_other_steps_does_not_pass(compared):
    sigmoid = [node("QLinearSigmoid", "c one z step lowest", "r"), node("DequantizeLinear", "r step lowest", "y")]
    _, check = compared([QUANTIZE, COPY, *sigmoid], status=1)
    assert [x["requantized"] for x in check["tensors"]] == [False, True, True]
    assert "the scale 0.00390625" in check["faults"][0]


def test_a_float_tail_is_labelled_inexact(compared):
    nodes = [QUANTIZE, COPY, node("DequantizeLinear", "c one z", "d"), node("Softmax", "d", "y", axis=1)]
    text, check = compared(nodes, status=1)
    assert "inexact" in text
    assert "gives it in float" in check["faults"][0]


@pytest.mark.parametrize("name", ["resnet.qop_u8s8_pc", "mbv2.ao_qnnpack", "incep.qdq_u8s8_pc", "conv1d.qdq_s8s8"])
def test_the_layers_of_real_files_are_near_their_sources(name):
    answers = np.load(FOLDER / "answers.npz")
    x = answers["flat/input" if name.startswith("conv1d") else "image/input"]
    result = bittrue.convert(FOLDER / f"{name}.onnx", device="tflite-micro")
    comparison = bittrue.compare(result.model, None, against=FOLDER / f"{name}.onnx", inputs=result.encode(x).numpy())
    *layers, output = comparison.checks[0].tensors
    assert len(layers) >= len(result.noise)
    assert max(layer.largest for layer in layers) <= 8  # a wrong pair or order would be off by most of the range

    if not output.is_requantized:
        steps = np.rint((result.predict(x)[0].detach().numpy() - answers[f"{name}/expected"]) / result.outputs[0].scale)
        assert (output.differing, output.largest) == (np.count_nonzero(steps), np.abs(steps).max())


def test_layers_are_not_paired_with_another_file(tmp_path):
    """It has the same names, shapes and scales, so only the record tells."""
    nodes = [QUANTIZE, COPY, node("DequantizeLinear", "c one z", "y")]
    result = bittrue.convert(saved(tmp_path / "net.onnx", nodes, CONSTANTS, SHAPE), device="tflite-micro")
    other = saved(tmp_path / "other.onnx", nodes, CONSTANTS | {"copy": -CONSTANTS["copy"]}, SHAPE)
    comparison = bittrue.compare(result.model, None, against=other, inputs=result.encode(X).numpy())
    assert [(x.name, x.differing) for x in comparison.checks[0].tensors] == [("output0", np.count_nonzero(X))]
    assert "No layers are compared" in str(comparison)


def test_what_cannot_be_compared_is_explained(cli, tmp_path):
    case = DATA / "cases" / "qdq-layer-noise"
    (model,) = bittrue.convert(case / "qdq.onnx", device="tflite-micro").save(tmp_path / "out")
    refusals = {
        "no integers to compare": [case / "float.onnx"],
        "float layers in mid-network": [DATA / "onnx" / "brevitas8.onnx"],
        "Give the file that was converted": [FOLDER / "resnet.qdq_s8s8.onnx"],
        "Leave out --reduce": [case / "qdq.onnx", "--reduce", tmp_path / "case"],
    }
    for words, arguments in refusals.items():
        assert words in " ".join(cli("compare", model, "--against", *arguments, status=2).err.split())


def test_an_export_without_its_labels_is_no_source(cli, tmp_path):
    result = bittrue.convert(DATA / "cases" / "qdq-layer-noise" / "qdq.onnx", device="tflite-micro")
    (model,) = result.save(tmp_path / "out")
    cli("export", model, "-o", tmp_path / "export.onnx")
    file = onnx.load(tmp_path / "export.onnx")
    del file.metadata_props[:]
    onnx.save(file, tmp_path / "export.onnx")
    assert bittrue.compare(result.model, None, against=tmp_path / "export.onnx").checks[0].differing == 0
