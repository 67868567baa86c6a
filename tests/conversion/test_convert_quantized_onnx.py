"""Quantized ONNX files in every spelling, against ONNX Runtime and the answers that it recorded."""

from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

import bittrue
from bittrue.files.tflite.reader import read_network

from helpers.common import DATA, run_onnx
from helpers.conversion import decibels
from helpers.onnx_nodes import node, saved

FOLDER = DATA / "onnx-quantized"
SHAPE = (4, 6, 6)
RANDOM = np.random.RandomState(0)
X = RANDOM.randn(64, *SHAPE).astype(np.float32)
# Weights of 7 bits, so that ONNX Runtime does not saturate on a CPU without VNNI
CONSTANTS = {
    "s": np.float32(0.03),
    "z": np.uint8(120),
    "t": np.float32(0.05),
    "u": np.uint8(100),
    "fine": np.float32(0.008),
    "w": RANDOM.randint(-63, 64, (4, 4, 3, 3)).astype(np.int8),
    "ws": np.float32([0.004, 0.002, 0.003, 0.005]),
    "wz": np.zeros(4, np.int8),
    "b": np.int32([3000, -5000, 0, 900]),
    "m": RANDOM.randint(-63, 64, (144, 4)).astype(np.int8),
    "ms": np.float32([0.002, 0.001, 0.003, 0.002]),
}
QUANTIZE = node("QuantizeLinear", "x s z", "q")
CONV = node("QLinearConv", "q s z w ws wz t u b", "c", pads=[1, 1, 1, 1])
FLATTEN = node("Flatten", "q", "f")


def recorded(name):
    answers = np.load(FOLDER / "answers.npz")
    return answers["flat/input" if name.startswith("conv1d") else "image/input"], answers[f"{name}/expected"]


def predicted(result, x):
    return result.predict(x)[0].detach().numpy()


@pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.glob("*.onnx")))
def test_each_quantizers_file_needs_no_calibration(name):
    x, expected = recorded(name)
    result = bittrue.convert(FOLDER / f"{name}.onnx", device="tflite-micro")
    assert decibels(expected, predicted(result, x)) > 32


def test_weights_and_zero_points_may_be_listed_as_inputs(tmp_path):
    name = "conv1d.qdq_s8s8"
    file = onnx.load(FOLDER / f"{name}.onnx")
    for tensor in file.graph.initializer:
        file.graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    onnx.save(file, tmp_path / "net.onnx")
    x, expected = recorded(name)
    assert decibels(expected, predicted(bittrue.convert(tmp_path / "net.onnx", device="tflite-micro"), x)) > 32


def test_a_qoperator_file_gives_the_numbers_of_its_qdq_twin(tmp_path):
    def numbers(name):
        (path,) = bittrue.convert(FOLDER / f"{name}.onnx", device="tflite-micro").save(tmp_path / name)
        operators = read_network(path.read_bytes()).operators
        tensors = [tensor for operator in operators for tensor in (*operator.inputs, *operator.outputs)]
        return sorted((x.scales.tolist(), [] if x.data is None else x.data.ravel().tolist()) for x in tensors)

    assert numbers("resnet.qop_u8s8_pc") == numbers("resnet.qdq_u8s8_pc")


def test_a_qoperator_file_is_as_many_chip_layers_as_its_qdq_twin():
    x, expected = recorded("resnet.qop_u8s8_pc")
    result, twin = (bittrue.convert(FOLDER / f"resnet.{form}_u8s8_pc.onnx", [x]) for form in ("qop", "qdq"))
    assert sorted(result.types.values()) == sorted(twin.types.values())
    assert decibels(expected, predicted(result, x)) > 25


def test_the_qlinear_case_keeps_its_scales(cli, case):
    case("qlinear-operators")
    cli("convert", "int8.onnx", "--device", "tflite-micro", "--no-portable", "-o", "out")
    stored = [onnx.numpy_helper.to_array(x) for x in onnx.load("int8.onnx").graph.initializer if "scale" in x.name]
    operators = read_network(Path("out/model.tflite").read_bytes()).operators
    scales = {
        x for operator in operators for tensor in (*operator.inputs[:2], *operator.outputs) for x in tensor.scales
    }
    assert scales == {x for values in stored for x in values.ravel()}


def then(*nodes, parameters="t u"):
    """After the convolution `c`, the nodes lead to the bytes `r`."""
    return [QUANTIZE, CONV, *nodes, node("DequantizeLinear", f"r {parameters}", "y")]


FILES = {
    "add": then(node("QLinearAdd", "c t u q s z t u", "r")),
    "add of a constant": then(node("QLinearAdd", "c t u by_channel s z t u", "r")),
    "concat": then(node("QLinearConcat", "t u c t u q s z", "r", axis=1)),
    "concat of bytes": then(node("Concat", "c c", "r", axis=1)),
    "average": then(node("QLinearAveragePool", "c t u t u", "r", kernel_shape=[2, 2], strides=[2, 2])),
    "pad": then(node("Pad", "c pads u", "r")),
    "clip": then(node("Clip", "c u high", "r")),
    "clip beside another reader": then(node("Clip", "c u high", "k"), node("QLinearAdd", "k t u c t u t u", "r")),
    "cast and pool": then(node("Cast", "c", "k", to=2), node("MaxPool", "k", "r", kernel_shape=[2, 2])),
    "matmul": [QUANTIZE, FLATTEN, node("QLinearMatMul", "f s z m ms wz t u", "r"), then()[-1]],
    "gemm with an alpha": [QUANTIZE, FLATTEN, node("QGemm", "f s z m ms wz b t u", "r", alpha=0.5), then()[-1]],
    "gemm with a float result": [QUANTIZE, FLATTEN, node("QGemm", "f s z m ms wz b", "y")],
    "channels last": [
        QUANTIZE,
        node("Transpose", "q", "last", perm=[0, 2, 3, 1]),
        node("QLinearConv", "last s z w ws wz t u b", "c", channels_last=1),
        node("QLinearGlobalAveragePool", "c t u fine z", "r", channels_last=1),
        node("DequantizeLinear", "r fine z", "y"),
    ],
    "weights of 4 bits": [
        QUANTIZE,
        node("DequantizeLinear", "q s z", "d"),
        node("DequantizeLinear", "nibbles t", "real"),
        node("Conv", "d real", "c"),
        node("QuantizeLinear", "c t u", "r"),
        then()[-1],
    ],
}
MORE = {
    "by_channel": np.uint8([90, 120, 140, 200]).reshape(4, 1, 1),
    "pads": np.int64([0, 0, 1, 1, 0, 0, 1, 1]),
    "high": np.uint8(130),
    "nibbles": RANDOM.randint(-8, 8, (4, 4, 1, 1)).astype(ml_dtypes.int4),
}


@pytest.mark.parametrize("device", ["tflite-micro", "MAX78000"])
@pytest.mark.parametrize("name", FILES)
def test_each_operator_on_bytes(name, device, tmp_path):
    constants = CONSTANTS | {key: values for key, values in MORE.items() if key != "nibbles" or "4 bits" in name}
    path = saved(tmp_path / "net.onnx", FILES[name], constants, SHAPE, opset=21 if "4 bits" in name else 17)
    needs_calibration = device == "MAX78000" or "float" in name
    result = bittrue.convert(path, [X] if needs_calibration else None, device)
    assert decibels(run_onnx(path, X, optimize=False)[0], predicted(result, X)) > 24
    assert device == "MAX78000" or not any("rounded again" in line for line in result.rewrites)


def test_scales_for_each_channel_ahead_of_opset_13(tmp_path):
    path = saved(tmp_path / "net.onnx", then(node("Identity", "c", "r")), CONSTANTS, SHAPE, opset=11)
    assert decibels(run_onnx(path, X)[0], predicted(bittrue.convert(path, device="tflite-micro"), X)) > 40


def test_a_sigmoid_saturates_where_the_file_does(tmp_path):
    nodes = then(node("QLinearSigmoid", "c t u finest u", "r"), parameters="finest u")
    path = saved(tmp_path / "net.onnx", nodes, CONSTANTS | {"finest": np.float32(0.004)}, SHAPE)
    assert decibels(run_onnx(path, X)[0], predicted(bittrue.convert(path, device="tflite-micro"), X)) > 40


def test_a_file_in_float16(tmp_path):
    nodes = [
        QUANTIZE,
        node("DequantizeLinear", "q s z", "d"),
        node("DequantizeLinear", "w ws wz", "real", axis=0),
        node("Conv", "d real", "c"),
        node("QuantizeLinear", "c t u", "r"),
        then()[-1],
    ]
    halves = {name: x.astype(np.float16) for name, x in CONSTANTS.items() if x.dtype == np.float32}
    half = saved(tmp_path / "half.onnx", nodes, CONSTANTS | halves, SHAPE, np.float16, opset=19)
    full = saved(tmp_path / "full.onnx", nodes, CONSTANTS, SHAPE)
    result = bittrue.convert(half, device="tflite-micro")
    assert decibels(run_onnx(full, X, optimize=False)[0], predicted(result, X)) > 35


def test_an_argmax_of_bytes_is_left_to_the_host(tmp_path):
    path = saved(tmp_path / "net.onnx", [QUANTIZE, CONV, node("ArgMax", "c", "y", axis=1)], CONSTANTS, SHAPE)
    result = bittrue.convert(path, device="tflite-micro")
    assert np.mean(run_onnx(path, X)[0] == predicted(result, X)) > 0.99


@pytest.mark.parametrize("device", ["tflite-micro", "MAX78000"])
def test_ports_of_bytes_stand_for_their_real_values(device, tmp_path):
    nodes = [node("Transpose", "x", "q", perm=[0, 3, 1, 2]), CONV, node("Flatten", "c", "y")]
    path = saved(tmp_path / "net.onnx", nodes, CONSTANTS, (6, 6, 4), np.uint8)
    integers = RANDOM.randint(60, 180, (64, 6, 6, 4)).astype(np.uint8)
    real = (integers - np.float32(120)) * CONSTANTS["s"]
    with pytest.raises(bittrue.BittrueError, match=r"Give the real values, \(q - 120\) \* 0.03\."):
        bittrue.convert(path, [integers], device)
    result = bittrue.convert(path, [real], device)
    expected = (run_onnx(path, integers)[0] - np.float32(100)) * CONSTANTS["t"]
    assert decibels(expected, predicted(result, real)) > 30
    assert "y: the file has it as uint8. For encode and decode it is real: (q - 100) * 0.05" in result.rewrites
    if device == "tflite-micro":
        assert np.array_equal(result.encode(real).numpy(), integers.astype(int) - 128)


BAD = {
    "it computes on integers": then(node("Add", "c c", "r")),
    "not that of its QuantizeLinear": then(node("Identity", "c", "r"), parameters="s u"),
    "a scale for each channel.*convert the float model": [
        node("QuantizeLinear", "x ws wz", "q"),
        node("DequantizeLinear", "q ws wz", "y"),
    ],
    "operand 1 is computed": [
        node("ReduceMax", "x", "peak", keepdims=0),
        node("QuantizeLinear", "x peak z", "q"),
        node("DequantizeLinear", "q peak z", "y"),
    ],
}


@pytest.mark.parametrize("words", BAD)
def test_quantization_that_cannot_be_read_is_refused(words, tmp_path):
    with pytest.raises(bittrue.BittrueError, match=words):
        bittrue.convert(saved(tmp_path / "net.onnx", BAD[words], CONSTANTS, SHAPE), [X], "tflite-micro")
