"""What `convert` says about its result: the layers' noise, the rewrites, and the warning of poor outputs."""

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from torch import nn

import bittrue

from helpers.common import DATA, run_onnx
from helpers.conversion import decibels, net

both_targets = pytest.mark.parametrize("device", ["MAX78000", "tflite-micro"])


def poor_result_warning(*args, **kwargs):
    with pytest.warns(bittrue.BittrueWarning) as caught:
        bittrue.convert(*args, **kwargs)
    (warning,) = (str(x.message) for x in caught if x.category is bittrue.BittrueWarning)
    assert "output 0 is only within" in warning
    return warning


def test_few_weight_bits_are_named_as_the_cause():
    model = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4))
    x = torch.randn(64, 16)
    assert "1-bit weights are too coarse" in poor_result_warning(model, [x], weight_bits=1)
    assert bittrue.convert(model, [x]).snr[0] > 30


def differences(inputs):
    """A layer that takes away what its inputs have in common."""
    layer = nn.Linear(inputs, inputs // 2, bias=False)
    layer.weight.data = torch.eye(inputs)[::2] - torch.eye(inputs)[1::2]
    return layer


@both_targets
def test_an_input_with_a_large_offset_is_named_as_the_cause(device):
    x = torch.randn(64, 8) + 500
    assert "the first layer" in poor_result_warning(differences(8), [x], device)
    assert bittrue.convert(differences(8), [x - 500], device).snr[0] > 30


@both_targets
def test_several_poor_outputs_get_one_warning_that_names_the_layer(device):
    first = nn.Linear(8, 8)
    first.bias.data.fill_(300)
    model = net(lambda m, x: (m.b(y := m.a(x)), m.c(y)), first, differences(8), differences(8))
    warning = poor_result_warning(model, [torch.randn(64, 8)], device)
    assert "output 1 is only within" in warning
    assert "dB at b," in warning


def test_saturation_that_stands_in_for_a_relu_is_no_noise():
    folder = DATA / "cases" / "qdq-layer-noise"
    x = np.load(folder / "x.npy")
    from_float = bittrue.convert(folder / "float.onnx", [x], "tflite-micro")
    from_qdq = bittrue.convert(folder / "qdq.onnx", [x], "tflite-micro")
    assert list(from_qdq.noise.values()) == pytest.approx(list(from_float.noise.values()), abs=5)
    assert min(from_qdq.noise.values()) > 33
    assert not any("rounded again" in line or "in float" in line for line in from_qdq.rewrites)
    assert min(bittrue.convert(folder / "qdq.onnx", [x]).noise.values()) > 28


def qdq_file(path, weights, output_step=0.1, output_zero=0):
    """One MatMul named 'dense', whose input is quantized. Its weights are stored in the way that `weights` names."""
    integers = np.random.default_rng(0).integers(-100, 100, (6, 6))
    stored = {
        "int8": (integers.astype(np.int8), np.float32(0.01), np.int8(0)),
        "past int8": ((integers + 140).astype(np.uint8), np.float32(0.004), np.uint8(40)),
        "by input": (integers.astype(np.int8), np.linspace(0.005, 0.01, 6, dtype=np.float32), np.zeros(6, np.int8)),
    }
    constants = {"step": np.float32(0.03), "zero": np.int8(0)}
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "step", "zero"], ["xq"]),
        helper.make_node("DequantizeLinear", ["xq", "step", "zero"], ["xd"]),
    ]
    if weights == "float":
        constants["w"] = (integers / 100).astype(np.float32)
    else:
        constants |= dict(zip(("wq", "w_step", "w_zero"), stored[weights]))
        nodes.append(helper.make_node("DequantizeLinear", ["wq", "w_step", "w_zero"], ["w"], axis=0))
    nodes.append(helper.make_node("MatMul", ["xd", "w"], ["sums"], "dense"))
    if output_step:
        constants |= {"y_step": np.float32(output_step), "y_zero": np.int8(output_zero)}
        nodes.append(helper.make_node("QuantizeLinear", ["sums", "y_step", "y_zero"], ["yq"]))
        nodes.append(helper.make_node("DequantizeLinear", ["yq", "y_step", "y_zero"], ["y"]))
    graph = helper.make_graph(
        nodes,
        "net",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["batch", 6])],
        [helper.make_empty_tensor_value_info(nodes[-1].output[0])],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    return path


@pytest.mark.parametrize(
    ("weights", "device", "words"),
    [
        ("past int8", "tflite-micro", "its weights are rounded again"),
        ("by input", "tflite-micro", "its weights are rounded again"),
        ("float", "tflite-micro", "the file leaves its weights in float"),
        ("int8", "MAX78000", "its weights are rounded again"),
        ("float", "MAX78000", "the file leaves its weights in float"),
    ],
)
def test_weights_that_are_not_the_files_are_named(weights, device, words, tmp_path):
    result = bittrue.convert(qdq_file(tmp_path / "net.onnx", weights), [torch.randn(64, 6)], device)
    (line,) = (line for line in result.rewrites if "its weights" in line)
    assert line.startswith(f"dense (MatMul): {words}")


def test_a_file_whose_numbers_are_all_kept_has_no_rewrites(tmp_path):
    assert bittrue.convert(qdq_file(tmp_path / "net.onnx", "int8"), device="tflite-micro").rewrites == []


def test_a_result_that_the_file_leaves_in_float_needs_a_calibration_and_is_named(tmp_path):
    path = qdq_file(tmp_path / "net.onnx", "int8", output_step=None)
    with pytest.raises(bittrue.BittrueError, match="dense.*no scale. Add --calibration"):
        bittrue.convert(path, device="tflite-micro")
    (line,) = bittrue.convert(path, [torch.randn(64, 6)], "tflite-micro").rewrites
    assert line.startswith("dense (MatMul): the file leaves it in float")


def test_rounding_that_decides_the_outputs_is_kept_or_refused(tmp_path):
    path = qdq_file(tmp_path / "net.onnx", "int8", output_step=3)
    file = onnx.load(path)
    file.graph.node.append(helper.make_node("Add", ["y", "xd"], ["z"]))
    file.graph.output[0].name = "z"
    onnx.save(file, path)
    x = torch.randn(64, 6)
    with pytest.raises(bittrue.BittrueError, match="depends on how the file rounds its activations"):
        bittrue.convert(path, [x])
    with pytest.warns(bittrue.BittrueWarning, match="output 0 is only within"):  # of the file without its rounding
        (found,) = bittrue.convert(path, [x], "tflite-micro").predict(x)
    assert decibels(run_onnx(path, x.numpy(), optimize=False)[0], found.detach().numpy()) > 20


@both_targets
def test_one_constant_input_among_several_is_refused(device):
    model = net(lambda m, x, y: m.a(x) + m.b(y), nn.Linear(4, 4), nn.Linear(4, 4))
    with pytest.raises(bittrue.BittrueError, match="input 1: every value of the calibration is 0"):
        bittrue.convert(model, [(torch.randn(8, 4), torch.zeros(8, 4))], device)


@pytest.mark.parametrize("device", ["tflite-micro", "tflite-micro-2026-10"])
def test_a_converted_file_keeps_its_device(device, tmp_path):
    result = bittrue.convert(nn.Linear(4, 4), [torch.randn(8, 4)], device)
    (path,) = result.save(tmp_path)
    assert result.model.target.name == bittrue.load(path).target.name == device
