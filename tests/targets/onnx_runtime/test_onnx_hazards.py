"""The hazards of quantized ONNX files, against what ONNX Runtime does on this machine."""

import json

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest

import bittrue
from bittrue.simulator.compare.quantized_files import places_here

from helpers.common import DATA
from helpers.onnx_hazard_cases import EXHAUSTIVE, LAYERS, byte_input, case, judge
from helpers.quantized_onnx import Bytes, FileMaker

FILES = DATA / "onnx-quantized"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "net.onnx"


def hazards(file, path):
    onnx.save(file, path)
    return [(hazard.where, hazard.cause) for hazard in bittrue.inspect(path).hazards]


def places(file, path):
    return {where for (where,), _ in hazards(file, path)}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_that_differs_here_has_a_hazard(name, path):
    for seed in range(4):
        first, listed = judge(*case(name, seed), path)
        assert first is None or first in listed, seed


@pytest.mark.parametrize("name", EXHAUSTIVE)
def test_on_all_operands_a_layer_differs_here_exactly_if_it_has_a_hazard(name, path):
    for seed in range(8):
        first, listed = judge(*case(name, seed), path)
        assert first is None or first in listed, seed
        if "arm64" not in places_here():  # where a hazard for any CPU may be one of x86 alone
            assert listed <= {first}, seed


def with_weights(weights, unsigned=False, clip=None, signed=False, **attributes):
    """A convolution, or for a matrix a Gemm, with the input that has every value at its highest."""
    maker = FileMaker(0, signed=signed, qoperators=True)
    weights = np.asarray(weights)
    shape = (weights.shape[1] * attributes.get("group", 1), *weights.shape[2:])
    x = byte_input(maker, *shape, scale=1.0, zero_point=0)
    if clip is not None:
        x = x._replace(name=maker.node("Clip", x.name, maker.stored(0), maker.stored(clip)))
    dtype, zero_point = (np.uint8, 128) if unsigned else (np.int8, 0)
    w = Bytes(maker.constant(weights + zero_point, dtype), maker.constant(1.0), maker.constant(zero_point, dtype))
    result = maker.parameters(scale=1.0, zero_point=128)
    # The bias cancels the sum, so that an error of one shows.
    bias = maker.constant(-(clip or 255) * weights.reshape(len(weights), -1).sum(1), np.int32)
    if weights.ndim == 2:
        y = maker.node("QGemm", *x, *w, bias, *result, transB=1)
    else:
        y = maker.node("QLinearConv", *x, *w, *result, bias, **attributes)
    highest = np.full((2, *shape), 127, np.int8) if signed else np.full((2, *shape), 255, np.uint8)
    return maker.model(Bytes(y, *result)), (highest,)


def kernel_with(*positions, channels=3):
    """Weights of 100 at these (channel, row, column) of a 2x2 kernel."""
    weights = np.zeros((2, channels, 2, 2), int)
    for position in positions:
        weights[0][position] = 100
    return weights


SATURATION = {
    "the largest safe pair": (False, [[64, 64, -64, -64]], {}),
    "one more": (True, [[64, 65, 0, 0]], {}),
    "one less": (True, [[0, 0, -64, -65]], {}),
    "opposite signs": (False, [[127, -127, -127, 127]], {}),
    "neighbours of different pairs": (False, [[0, 127, 127, 0, 127]], {}),
    "uint8 weights": (False, [[127, 127]], {"unsigned": True}),
    "int8 activations": (False, [[127, 127]], {"signed": True}),
    "an operand up to 129": (False, [[127, 127]], {"clip": 129}),
    "an operand up to 130": (True, [[127, 127]], {"clip": 130}),
    "adjacent channels": (True, kernel_with((0, 0, 0), (1, 0, 0)), {}),
    "a pair across two taps": (True, kernel_with((2, 0, 0), (0, 0, 1)), {}),
    "adjacent taps of a channel": (False, kernel_with((0, 0, 0), (0, 0, 1)), {}),
    "four channels": (True, kernel_with((2, 1, 0), (3, 1, 0), channels=4), {}),
    "depthwise": (False, np.full((16, 1, 3, 3), 127), {"group": 16}),
    "two outputs for each channel": (True, np.full((4, 1, 3, 3), 127), {"group": 2}),
}


@pytest.mark.parametrize("name", SATURATION)
def test_the_saturation_rule_is_tight(name, path):
    saturates, weights, options = SATURATION[name]
    file, inputs = with_weights(weights, **options)
    assert places(file, path) == ({"x86-avx2"} if saturates else set())
    first, _ = judge(file, inputs, path)
    assert (first is not None) == (saturates and "x86-avx2" in places_here())


@pytest.mark.parametrize(("weights", "wraps"), [([[-128, 0, 0, -128]], True), ([[-128, 0], [0, -128]], False)])
def test_two_weights_of_minus_128_in_one_sum_are_a_hazard_on_arm(weights, wraps, path):
    assert places(with_weights(weights)[0], path) == ({"arm64"} if wraps else set())


def _kept_relu(maker):
    return maker.weighted(
        "Conv", maker.input(2, 4, 4), (3, 2, 1, 1), then=lambda y: maker.node("Relu", y), zero_point=9
    )


def _conv_of(maker, weights, bias_scale=1.0):
    x = maker.input(2, 4, 4)
    bias_step = maker.constant(maker.constants[x.scale] * np.float32(0.01) * bias_scale)
    bias = maker.node("DequantizeLinear", maker.constant([100, -50], np.int32), bias_step)
    weights = maker.node("DequantizeLinear", weights, maker.constant(0.01))
    return maker.quantize(maker.node("Conv", maker.real(x), weights, bias))


def _four_bits(maker):
    return _conv_of(maker, maker.constant(np.ones((2, 2, 1, 1)), ml_dtypes.int4))


FLOAT_SUMS = {
    "a ReLU that is kept": _kept_relu,
    "ConvTranspose": lambda m: m.weighted("ConvTranspose", m.input(2, 4, 4), (2, 3, 2, 2), axis=1),
    "ReduceMean": lambda m: m.group("ReduceMean", m.input(2, 4, 4), axes=[2, 3]),
    "4-bit weights": _four_bits,
    "a bias of another scale": lambda m: _conv_of(m, m.constant(np.ones((2, 2, 1, 1)), np.uint8), bias_scale=2.0),
}


@pytest.mark.parametrize("name", FLOAT_SUMS)
def test_sums_in_float_are_a_hazard_on_any_cpu(name, path):
    maker = FileMaker(1, opset=21 if name == "4-bit weights" else 17)
    ((where, cause),) = hazards(maker.model(FLOAT_SUMS[name](maker)), path)
    assert where == ("onnxruntime",)
    assert "in float" in cause


def test_a_bias_that_is_added_after_a_kernel_with_a_float_result_is_a_hazard(path):
    """The runtime makes a Gemm of a MatMul and an Add only where the operand is a matrix."""
    for shape, expected in (((3, 20), {"onnxruntime"}), ((20,), set())):
        maker = FileMaker(0)
        y = maker.node("MatMul", maker.real(maker.input(*shape)), maker.real(maker.weights((20, 6), 1), axis=1))
        y = maker.node("Add", y, maker.constant(np.arange(6) / 10))
        assert places(maker.model(maker.quantize(y)), path) == expected


def test_the_same_layer_with_a_fused_bias_has_none(path):
    maker = FileMaker(1)
    assert not hazards(maker.model(_conv_of(maker, maker.constant(np.ones((2, 2, 1, 1)), np.uint8))), path)


def test_the_default_resnet_has_three_float_convolutions_and_three_that_saturate(cli, tmp_path):
    printed = cli(
        "inspect", FILES / "resnet.qdq_s8s8.onnx", "--json", tmp_path / "r.json", "--html", tmp_path / "r.html"
    )
    found = json.loads((tmp_path / "r.json").read_text())["hazards"]
    convolutions = {entry["layer"]: entry["where"] for entry in found if entry["layer"].endswith("conv")}
    assert convolutions == {
        **{layer: ["x86-avx2"] for layer in ("16_conv", "25_conv", "37_conv")},
        **{layer: ["onnxruntime"] for layer in ("22_conv", "31_conv", "32_conv")},
    }
    assert "export --mode integer" in printed.out
    for text in (printed.out, (tmp_path / "r.html").read_text()):
        assert not any(word in text.lower() for word in ("chip", "tflite", "arena"))


def test_the_hazards_do_not_depend_on_the_runtimes_default_for_this_cpu(monkeypatch):
    """On Arm64 the runtime fuses int8 activations unless it is told otherwise."""
    expected = bittrue.inspect(FILES / "resnet.qdq_s8s8.onnx").hazards
    make_options = onnxruntime.SessionOptions

    def as_on_arm():
        options = make_options()
        options.add_session_config_entry("session.qdqisint8allowed", "1")
        return options

    monkeypatch.setattr(onnxruntime, "SessionOptions", as_on_arm)
    assert bittrue.inspect(FILES / "resnet.qdq_s8s8.onnx").hazards == expected


def test_a_doubt_of_the_importer_is_a_hazard(path):
    """tanh(1) is within a millionth of a tie."""
    maker = FileMaker(0)
    y = maker.node("Tanh", maker.real(byte_input(maker, 4, scale=1.0, zero_point=128)))
    file = maker.model(maker.quantize(y, scale=np.tanh(1) / 50.5, zero_point=128))
    ((where, cause),) = hazards(file, path)
    assert where == ("onnxruntime",)
    assert "approximates" in cause


def test_an_export_has_no_hazards(cli, tmp_path):
    cli("export", FILES / "conv1d.qdq_s8s8.onnx", "--mode", "integer", "-o", tmp_path / "exact.onnx")
    assert "No hazards" in cli("inspect", tmp_path / "exact.onnx").out
    assert bittrue.inspect(tmp_path / "exact.onnx").hazards == []


def _two_transpositions(maker, x):
    return maker.node("Transpose", maker.node("Transpose", x, perm=[0, 2, 1]), perm=[0, 2, 1])


BETWEEN_PAIRS = {
    "a product with 1": (lambda maker, x: maker.node("Mul", x, maker.constant(1)), True),
    "two transpositions": (_two_transpositions, True),
    "a product with 3": (lambda maker, x: maker.node("Mul", x, maker.constant(3)), False),
}


@pytest.mark.parametrize("name", BETWEEN_PAIRS)
def test_quantizations_that_only_meet_in_the_optimizer_have_a_hazard(name, path):
    between, is_removed = BETWEEN_PAIRS[name]
    maker = FileMaker(0)
    x = maker.real(maker.quantize(maker.float_input(8, 8), scale=0.03, zero_point=20))
    file = maker.model(maker.quantize(between(maker, x), scale=0.05, zero_point=128))
    assert any("merges" in cause for _, cause in hazards(file, path)) == is_removed
    unchanged = bittrue.compare(bittrue.load(path), None).checks[-1]
    assert unchanged.differs == is_removed
    assert not is_removed or "merges" in unchanged.notes[1]
