"""Float operators at the end of a TFLite file, and what a refusal says of a file that is not fully quantized."""

import numpy as np
import pytest

import bittrue

from helpers.int8_files import Maker, inputs_for, on_micro

SHAPE = [1, 4, 6]


def floats(maker, shape=SHAPE, data=None):
    return maker.tensor(shape, "float32", data=data)


def dequantized(maker):
    x = maker.input(SHAPE, scale=0.02, zero=-3)
    return maker.add("DEQUANTIZE", [maker.add("RELU", [x], maker.like(x))], floats(maker))


def unary(kind, **options):
    return lambda maker, x: maker.add(kind, [x], floats(maker), **options)


def with_constant(kind, **options):
    return lambda maker, x: maker.add(kind, [x, floats(maker, [6], np.arange(6) / 4 - 0.6)], floats(maker), **options)


def moved(maker, x):
    swapped = maker.add("TRANSPOSE", [unary("TANH")(maker, x), maker.integers([0, 2, 1])], floats(maker, [1, 6, 4]))
    flat = maker.add("RESHAPE", [swapped, maker.integers(SHAPE)], floats(maker))
    return maker.add("CONCATENATION", [flat, x], floats(maker, [1, 4, 12]), axis=2)


def linear(maker, x):
    weights = floats(maker, [3, 6], maker.numbers.randn(3, 6))
    return maker.add("FULLY_CONNECTED", [x, weights, floats(maker, [3], [1, 2, 3])], floats(maker, [4, 3]))


TAILS = {
    **{kind: unary(kind) for kind in ("LOGISTIC", "EXP", "SQRT", "NEG", "SQUARE", "RELU6", "ELU", "HARD_SWISH")},
    **{kind: unary(kind) for kind in ("FLOOR", "ROUND", "COS", "LOG_SOFTMAX", "L2_NORMALIZATION")},
    **{kind: with_constant(kind) for kind in ("SUB", "MUL", "DIV", "MAXIMUM", "SQUARED_DIFFERENCE")},
    "ADD": with_constant("ADD", fusedActivationFunction=2),
    "SOFTMAX": unary("SOFTMAX", beta=0.5),
    "LEAKY_RELU": lambda maker, x: unary("LEAKY_RELU", alpha=0.3)(maker, unary("NEG")(maker, x)),
    "MEAN": lambda maker, x: maker.add("MEAN", [x, maker.integers([-2])], floats(maker, [1, 6])),
    "ARG_MAX": lambda maker, x: maker.add("ARG_MAX", [x, maker.integers([2])], maker.tensor([1, 4], "int32")),
    "FULLY_CONNECTED": linear,
    "moves": moved,
}


def file_with(tail, folder):
    maker = Maker(0)
    x = dequantized(maker)
    (folder / "net.tflite").write_bytes(maker.content(tail(maker, x), x))
    return folder / "net.tflite"


@pytest.mark.parametrize("name", TAILS)
def test_a_tail_is_labelled_inexact_and_means_what_it_does_on_tflite_micro(name, tmp_path):
    path = file_with(TAILS[name], tmp_path)
    model = bittrue.load(path)
    inputs = inputs_for(path.read_bytes(), 4)
    hosted, exact = bittrue.Simulator(model).run(inputs)
    expected_hosted, expected_exact = on_micro(path.read_bytes(), inputs)
    assert list(model.tail.inexact) == [True, False]
    assert np.array_equal(exact, expected_exact)
    assert (hosted.shape, hosted.dtype) == (expected_hosted.shape, expected_hosted.dtype)
    assert np.allclose(hosted, expected_hosted, rtol=1e-5, atol=1e-6)  # the host's floats are not claimed to be exact


def test_commands_take_a_file_with_a_tail(cli, tmp_path):
    path = file_with(unary("SOFTMAX", beta=1.0), tmp_path)
    assert "The host computes softmax" in cli("compare", path).out
    cli("inspect", path)
    cli("export", path, "-o", tmp_path / "full.onnx")
    cli("compare", path, "--against", tmp_path / "full.onnx")
    assert "cannot write the host's softmax" in cli("export", path, "-o", tmp_path / "again.tflite", status=2).err
    cli("golden", "record", path, "--vectors", 2, "-o", tmp_path / "set")
    cli("golden", "check", tmp_path / "set")
    file_with(unary("SOFTMAX", beta=1.0001), tmp_path)
    cli("golden", "check", tmp_path / "set", status=1)


def layer(activations, weights):
    def make(maker):
        operands = [maker.input([1, 4], activations), maker.tensor([3, 4], weights, data=np.ones((3, 4))), None]
        return maker.add("FULLY_CONNECTED", operands, maker.tensor([1, 3], activations))

    return make


def custom(name):
    return lambda maker: maker.add(name, [maker.input(SHAPE)], maker.tensor(SHAPE))


REFUSED = {
    "float": (layer("float32", "float32"), "(?s)is a float model.*bittrue convert"),
    "hybrid": (layer("float32", "int8"), "is hybrid"),
    "uint8": (layer("uint8", "uint8"), "uint8 quantization of TensorFlow 1"),
    "Ethos-U": (custom("ethos-u"), "(?s)compiled for an Ethos-U.*before that compiler"),
    "Edge TPU": (custom("edgetpu-custom-op"), "compiled for an Edge TPU"),
    "a missing operator": (custom("MyOwn"), "(?s)operators that bittrue lacks.*MyOwn.*Replace them"),
    "float in mid-network": (
        lambda maker: maker.add("QUANTIZE", [unary("EXP")(maker, dequantized(maker))], maker.tensor(SHAPE)),
        r"(?s)has float operators.*operator 2 \(EXP",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_says_what_is_true_of_the_file(name, tmp_path):
    make, message = REFUSED[name]
    maker = Maker(0)
    (tmp_path / "net.tflite").write_bytes(maker.content(make(maker)))
    with pytest.raises(bittrue.BittrueError, match=message):
        bittrue.load(tmp_path / "net.tflite")


def of_uint8(kind, *constants):
    return lambda m: m.add(kind, [x := m.input([1, 4], "uint8"), *map(m.integers, constants)], m.like(x, dtype="uint8"))


def of_axes(count, kind, *constants):
    return lambda m: m.add(kind, [x := m.input([1] * count), *map(m.integers, constants)], m.like(x))


def pooling_that_rescales(maker):
    window = dict.fromkeys(("strideH", "strideW", "filterHeight", "filterWidth"), 1)
    x = maker.input([1, 2, 2, 1], scale=0.1, zero=0)
    return maker.add("MAX_POOL_2D", [x], maker.tensor(x.shape, scale=0.2, zero=0), **window)


NOT_ON_MICRO = {
    "uint8 transpose": of_uint8("TRANSPOSE", [0, 1]),
    "uint8 slice": of_uint8("SLICE", [0, 0], [1, 4]),
    "uint8 to uint8": of_uint8("QUANTIZE"),
    "float to uint8": lambda m: m.add("QUANTIZE", [m.input([1, 4], "float32")], m.tensor([1, 4], "uint8")),
    "transpose of six axes": of_axes(6, "TRANSPOSE", range(6)),
    "pad of six axes": of_axes(6, "PAD", np.zeros((6, 2))),
    "strided slice of five axes": of_axes(5, "STRIDED_SLICE", [0] * 5, [1] * 5, [1] * 5),
    "pooling that rescales": pooling_that_rescales,
}


@pytest.mark.parametrize("name", NOT_ON_MICRO)
def test_what_tflite_micro_refuses_is_refused(name, tmp_path):
    maker = Maker(0)
    content = maker.content(NOT_ON_MICRO[name](maker))
    (tmp_path / "net.tflite").write_bytes(content)
    with pytest.raises(bittrue.BittrueError, match="tflite-micro does not take"):
        bittrue.load(tmp_path / "net.tflite")
    with pytest.raises(RuntimeError):
        on_micro(content, inputs_for(content, 1))
