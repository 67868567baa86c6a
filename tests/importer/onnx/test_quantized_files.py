"""Whole quantized ONNX files as models: their answers, their ports, the host's tail, and what is refused."""

import copy
import platform
import random

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import bittrue
from bittrue.simulator.engines.registry import ENGINES

from helpers.common import DATA, assert_same
from helpers.quantized_onnx import Bytes, FileMaker, inputs_for, on_runtime

FOLDER = DATA / "onnx-quantized"
ANSWERS = np.load(FOLDER / "answers.npz")
NAMES = sorted(path.stem for path in FOLDER.glob("*.onnx"))


def load(file, folder, **options):
    onnx.save(file, folder / "net.onnx")
    return bittrue.load(folder / "net.onnx", **options)


def assert_as_runtime(file, folder, count=6):
    inputs = inputs_for(file, count)
    model = load(file, folder)
    expected = on_runtime(file, inputs)
    for engine in ("numpy", None):
        found = bittrue.Simulator(model, engine=engine).run(inputs)
        assert [y.dtype for y in found] == [y.dtype for y in expected]
        assert_same(found, expected)
    return model


def conv(maker, x, **options):
    return maker.weighted("Conv", x, (4, 3, 3, 3), **options)


# LiteRT's kernels have a rounding of their own, so that engine refuses any multiplier.
@pytest.mark.parametrize("engine", [name for name in ENGINES if name != "litert"])
@pytest.mark.parametrize("name", NAMES)
def test_the_stored_answers(name, engine):
    model = bittrue.load(FOLDER / f"{name}.onnx")
    inputs = ANSWERS["flat/input" if name.startswith("conv1d") else "image/input"]
    assert model.target.name == "onnxruntime"
    assert_same(bittrue.Simulator(model, engine=engine).run(inputs), [ANSWERS[f"{name}/expected"]])


@pytest.mark.parametrize("qoperators", [False, True])
@pytest.mark.parametrize("signed", [False, True])
def test_integer_inputs_and_outputs_keep_their_types(signed, qoperators, tmp_path):
    maker = FileMaker(1, signed, qoperators)
    maker.inputs.append(
        helper.make_tensor_value_info("x", TensorProto.INT8 if signed else TensorProto.UINT8, ["n", 40])
    )
    x = Bytes("x", *maker.parameters(scale=0.25, zero_point=100))
    y = maker.group("LeakyRelu", x, parameters=maker.parameters(scale=0.125, zero_point=30), alpha=0.25)
    model = assert_as_runtime(maker.model(y.name, y, "x"), tmp_path)
    offset = -128 if signed else 0
    (taken,) = model.graph.inputs.values()
    given = model.graph.values[model.graph.outputs[0].tensor]
    assert (taken.scale, taken.zero_point, given.scale, given.zero_point) == (0.25, 100 + offset, 0.125, 30 + offset)


@pytest.mark.parametrize("batch", [1, 3])
def test_a_fixed_batch_takes_any_number_of_inputs(batch, tmp_path):
    maker = FileMaker(2)
    y = conv(maker, maker.input(3, 6, 6, batch=batch))
    y = maker.move("Transpose", maker.move("Reshape", y, maker.integers(batch, 2, 2, -1)), perm=[0, 2, 1, 3])
    y = maker.move("Slice", y, maker.integers(1), maker.integers(9), maker.integers(3))
    y = maker.weighted("Gemm", maker.move("Reshape", y, maker.integers(batch, -1)), (32, 5), axis=1)
    model = assert_as_runtime(maker.model(y), tmp_path)
    assert bittrue.Simulator(model).run(np.zeros((5, 3, 6, 6), np.float32))[0].shape == (5, 5)


def test_the_batch_may_leave_the_first_axis_in_between(tmp_path):
    maker = FileMaker(3)
    steps_first = maker.move("Transpose", maker.input(5, 8), perm=[1, 0, 2])
    y = maker.weighted("MatMul", steps_first, (8, 6), axis=1)
    assert_as_runtime(maker.model(maker.move("Transpose", y, perm=[1, 0, 2])), tmp_path)


def test_channels_last(tmp_path):
    maker = FileMaker(4, qoperators=True)
    y = conv(maker, maker.input(6, 7, 3), channels_last=1)
    maker.nodes[-1].domain = "com.microsoft"
    assert_as_runtime(maker.model(y, maker.group("GlobalAveragePool", y, channels_last=1)), tmp_path)


@pytest.mark.parametrize(("kind", "attributes"), [("Dropout", {}), ("MaxPool", {"kernel_shape": [2, 2]})])
def test_a_second_result_that_nothing_reads_is_ignored(kind, attributes, tmp_path):
    maker = FileMaker(4)
    x = maker.input(3, 6, 6)
    y, second = maker.node(kind, maker.real(x), results=2, **attributes)
    y = conv(maker, maker.quantize(y, x[1:]))
    assert_as_runtime(maker.model(y), tmp_path)
    with pytest.raises(bittrue.BittrueError, match=kind):
        load(maker.model(y, second), tmp_path)


def test_two_pairs_in_a_row_are_merged_on_weights_too(tmp_path):
    maker = FileMaker(4)
    weights = maker.constant(maker.random.randn(4, 3, 3, 3))
    for scale, zero_point in ((0.03, 128), (0.02, 100)):
        weights = maker.real(maker.quantize(weights, scale=scale, zero_point=zero_point))
    y = maker.node("Conv", maker.real(maker.input(3, 6, 6)), weights)
    assert_as_runtime(maker.model(maker.quantize(y, scale=0.3, zero_point=128)), tmp_path)


def test_the_nodes_may_be_in_any_order(tmp_path):
    maker = FileMaker(4)
    y = maker.real(conv(maker, maker.input(3, 6, 6)))
    maker.nodes.reverse()
    assert bittrue.compare(assert_as_runtime(maker.model(y), tmp_path), None)


def test_open_sizes_come_from_the_example(tmp_path):
    maker = FileMaker(5)
    file = maker.model(conv(maker, maker.input(3, "height", "width")))
    with pytest.raises(bittrue.BittrueError, match=r"open \(3x\?x\?\).*--sample"):
        load(file, tmp_path)
    x = np.random.RandomState(0).randn(2, 3, 5, 9).astype(np.float32)
    assert_same(bittrue.Simulator(load(file, tmp_path, example=x)).run(x), on_runtime(file, [x]))


@pytest.mark.parametrize("batch", ["n", 1, 2])
def test_float_operators_at_the_end_are_the_hosts_tail(batch, tmp_path):
    maker = FileMaker(6)
    y = maker.real(maker.weighted("Gemm", maker.input(12, batch=batch), (12, 5), axis=1))
    file = maker.model(maker.node("Softmax", y), y, maker.node("ArgMax", y, axis=1))
    model = assert_as_runtime(file, tmp_path)
    assert list(model.tail.calls) == ["Softmax", "ArgMax"]
    assert list(model.tail.inexact) == [True, False, True]
    assert copy.deepcopy(model).tail.checksum == model.tail.checksum


def test_a_last_convolution_without_quantize_is_not_called_exact(tmp_path):
    maker = FileMaker(7)
    conv(maker, maker.input(3, 5, 5))
    file = maker.model(maker.nodes.pop().input[0])
    model = load(file, tmp_path)
    assert (list(model.tail.calls), list(model.tail.inexact)) == (["Conv"], [True])


def test_a_float_gemm_in_the_tail_is_not_quantized_by_the_runtime(tmp_path):
    """With steps that are powers of two, its float sums are exact in any order."""
    maker = FileMaker(0)
    x = maker.real(maker.quantize(maker.float_input(64), scale=0.25))
    weights = Bytes(maker.stored(maker.random.randint(0, 256, (64, 5))), *maker.parameters(scale=0.5, zero_point=128))
    file = maker.model(maker.node("Gemm", x, maker.real(weights), maker.constant(np.arange(5))))
    model = assert_as_runtime(file, tmp_path)
    bittrue.export(model, None, tmp_path / "full.onnx", mode="full")
    inputs = inputs_for(file, 4)
    assert_same(on_runtime(onnx.load(tmp_path / "full.onnx"), inputs), on_runtime(file, inputs))


@pytest.mark.parametrize(("shape", "batch"), [((64,), "n"), ((3, 64), 1)])
def test_a_last_matmul_with_a_float_bias_is_in_the_tail_as_the_runtimes_float_gemm(shape, batch, tmp_path):
    maker = FileMaker(3)
    x = maker.real(maker.input(*shape, batch=batch))
    product = maker.node("MatMul", x, maker.real(maker.weights((64, 5), axis=1), axis=1))
    model = load(maker.model(maker.node("Add", product, maker.constant(np.arange(5) / 7))), tmp_path)
    assert list(model.tail.calls) == ["MatMul", "Add"]
    assert bittrue.compare(model, None)


def test_a_tail_that_the_runtime_quantizes_by_itself_is_no_pass(tmp_path):
    maker = FileMaker(3)
    x = maker.node("Tanh", maker.real(maker.input(64)))
    file = maker.model(maker.node("MatMul", x, maker.real(maker.weights((64, 5), axis=1), axis=1)))
    unchanged = bittrue.compare(load(file, tmp_path), None).checks[-1]
    is_near = all(tensor.largest < 1e-4 for tensor in unchanged.tensors)  # as on a runtime without that fusion
    assert bool(unchanged) == is_near
    assert is_near or "MatMulNBits" in unchanged.unchecked[0]


@pytest.mark.parametrize("position", [1, 2, 3])
def test_a_tensor_of_the_tail_may_have_a_layers_name(position, tmp_path):
    maker = FileMaker(0)
    maker.node("Abs", maker.node("Hardmax", maker.real(maker.input(6))))
    maker.nodes.append(helper.make_node("Identity", maker.nodes[-1].output, ["y"]))
    maker.nodes[position].output[0] = maker.nodes[position + 1].input[0] = "1_dequantizelinear"
    assert list(assert_as_runtime(maker.model("y"), tmp_path).tail.reads) == ["1_dequantizelinear"]


@pytest.mark.parametrize(("move", "is_exact"), [("Reshape", True), ("Flatten", False)])
def test_a_last_gemm_is_exact_only_if_the_runtime_sees_that_its_input_is_quantized(move, is_exact, tmp_path):
    maker = FileMaker(8)
    shape = [maker.integers(1, 60)] if move == "Reshape" else []
    features = maker.node(move, maker.real(maker.input(3, 20, batch=1)), *shape)
    file = maker.model(maker.node("Gemm", features, maker.real(maker.weights((9, 60)), axis=0), transB=1))
    model = assert_as_runtime(file, tmp_path) if is_exact else load(file, tmp_path)
    assert (model.tail is None) == is_exact


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="Arm64 rounds sums differently")
def test_an_export_of_torchs_eager_mode(tmp_path):
    """Its activations have 7 bits, but nothing clips them, so the weights are moved to uint8 for the oracle."""
    file = onnx.load(DATA / "onnx" / "torch_ptq.onnx")
    x = np.random.RandomState(0).randn(8, 3, 16, 16).astype(np.float32)
    found = bittrue.Simulator(load(file, tmp_path)).run(x)
    for tensor in (node.attribute[0].t for node in file.graph.node if node.op_type == "Constant"):
        if tensor.data_type == TensorProto.INT8:
            unsigned = onnx.numpy_helper.to_array(tensor).view(np.uint8) ^ 128
            tensor.CopyFrom(onnx.numpy_helper.from_array(np.asarray(unsigned)))
    assert_same(found, on_runtime(file, [x]))


def float_weights(maker):
    return maker.quantize(maker.node("Conv", maker.real(maker.input(3, 5, 5)), maker.constant(np.ones((2, 3, 3, 3)))))


def sixteen_bits(maker):
    maker.opset = 21
    x = maker.quantize(maker.float_input(4), (maker.constant(0.01), maker.constant(0, np.int16)))
    return maker.quantize(maker.node("Tanh", maker.real(x)))


def dynamic(maker):
    return maker.node("DequantizeLinear", *maker.node("DynamicQuantizeLinear", maker.float_input(4), results=3))


def two_float_layers(maker):
    x = maker.quantize(maker.node("LpNormalization", maker.real(maker.input(4))))
    return maker.quantize(maker.node("LogSoftmax", maker.real(x)))


def weights_only(maker):
    return maker.node("MatMul", maker.float_input(4), maker.real(maker.weights((4, 3)), axis=0))


REFUSED = {
    "float": (lambda m: m.node("Relu", m.float_input(4)), "float model.*bittrue convert"),
    "weights only": (weights_only, "float model.*bittrue convert"),
    "dynamic": (dynamic, "dynamic quantization.*no exact answer.*quantize_static"),
    "float weights": (float_weights, r"(?s)no exact answer.*\(Conv.*weights are not quantized.*bittrue convert"),
    "two float layers": (two_float_layers, "(?s)LpNormalization.*no integer kernel.*LogSoftmax"),
    "a function of a sum": (
        lambda m: conv(m, m.input(3, 5, 5), then=lambda y: m.node("Tanh", y)),
        "Tanh.*not quantized",
    ),
    "sixteen bits": (sixteen_bits, "activations are int16"),
    "linear resize": (
        lambda m: m.move("Resize", m.input(2, 4, 4), "", m.constant([1, 1, 2, 2]), mode="linear"),
        "interpolates",
    ),
    "softmax over the batch": (lambda m: m.group("Softmax", m.input(4), axis=0), "along the batch axis"),
    "slice of the batch": (
        lambda m: m.move("Slice", m.input(4, batch=3), m.integers(1), m.integers(3), m.integers(0)),
        "along the batch axis",
    ),
    "a tail over a free batch": (lambda m: m.node("Softmax", m.real(m.input(4)), axis=0), "along the batch axis"),
    "a tail over a fixed batch": (lambda m: m.node("ArgMax", m.real(m.input(4, batch=2))), "along the batch axis"),
    "a tail that moves the batch": (lambda m: m.node("Transpose", m.real(m.input(4, batch=4))), "along the batch axis"),
    "a scale of zero": (lambda m: m.quantize(m.float_input(4), (m.constant(0), m.stored(0))), "no positive number"),
    "a huge constant": (
        lambda m: m.quantize(m.node("Add", m.real(m.input(1)), m.node("ConstantOfShape", m.integers(2**20, 2**20)))),
        "past the limit",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_has_no_exact_answer_is_refused(name, tmp_path):
    make, message = REFUSED[name]
    maker = FileMaker(0)
    with pytest.raises(bittrue.BittrueError, match=message):
        load(maker.model(make(maker)), tmp_path)


def test_a_quantized_file_is_no_model_for_another_device():
    with pytest.raises(bittrue.BittrueError, match="onnxruntime.*Leave the device out"):
        bittrue.load(FOLDER / f"{NAMES[0]}.onnx", device="tflite-micro")


@pytest.mark.parametrize("name", ["incep.qdq_u8s8_pc", "resnet.qop_u8s8_pc"])
def test_a_damaged_file_loads_or_gets_a_message(name, tmp_path):
    content = (FOLDER / f"{name}.onnx").read_bytes()
    chance = random.Random(0)
    refused = 0
    for _ in range(60):
        damaged = bytearray(content)
        damaged[chance.randrange(len(content) // 3)] = chance.randrange(256)
        (tmp_path / "net.onnx").write_bytes(damaged)
        try:
            model = bittrue.load(tmp_path / "net.onnx")
            bittrue.Simulator(model).run(np.zeros((1, *model.input_shapes[0]), np.float32))
        except bittrue.BittrueError:
            refused += 1
    assert 0 < refused < 60
