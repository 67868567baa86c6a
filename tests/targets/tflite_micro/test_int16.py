"""Files with int16 activations or 4-bit weights, against tflite-micro and against its stored answers."""

import random

import numpy as np
import onnxruntime
import pytest

import bittrue
from bittrue.files import InputError
from bittrue.files.tflite.reader import read_network
from bittrue.simulator.probes import default_inputs

from helpers.common import DATA, SHARED, needs_shared
from helpers.int8_files import on_micro
from helpers.int16_files import CASES, WITH_INT4, Int16Maker, inputs_for, single_operator, small_network
from helpers.litert import schema

ANSWERS = np.load(DATA / "int16-operators.npz")
ENGINES = ("numpy", "native", "onnxruntime", "torch")
EVERY_INT16 = np.arange(-(2**15), 2**15).astype(np.int16)


def load(content, folder):
    (folder / "net.tflite").write_bytes(content)
    return bittrue.load(folder / "net.tflite")


def assert_identical(found, expected):
    assert [(y.dtype, y.shape) for y in found] == [(y.dtype, y.shape) for y in expected]
    assert [int((a != b).sum()) for a, b in zip(found, expected)] == [0] * len(expected)


def assert_engines_give(expected, model, inputs, engines=ENGINES):
    for engine in engines:
        assert_identical(bittrue.Simulator(model, engine=engine).run(inputs), expected)


def assert_exact(content, folder, inputs=None, engines=ENGINES):
    inputs = inputs or inputs_for(content, 6)
    model, expected = load(content, folder), on_micro(content, inputs)
    assert_engines_give(expected, model, inputs, engines)
    return model, inputs, expected


@pytest.mark.parametrize("case", CASES)
def test_engines_give_the_stored_answers(case, tmp_path):
    model = load(ANSWERS[f"{case}/model"].tobytes(), tmp_path)
    inputs = tuple(ANSWERS[f"{case}/input{index}"] for index in range(len(model.input_shapes)))
    assert_engines_give([ANSWERS[f"{case}/expected"]], model, inputs)


@pytest.mark.parametrize("case", CASES)
def test_single_operators(case, tmp_path):
    for seed in range(6):
        assert_exact(single_operator(case, seed), tmp_path, engines=("numpy", "native"))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_more_single_operators_in_every_engine(case, tmp_path):
    for seed in range(6, 12):
        assert_exact(single_operator(case, seed), tmp_path)


@pytest.mark.parametrize("seed", range(6))
def test_small_networks_and_their_exports(seed, tmp_path):
    model, inputs, expected = assert_exact(small_network(seed), tmp_path)
    for mode in ("full", "integer"):
        session = onnxruntime.InferenceSession(bittrue.export(model, None, tmp_path / "net.onnx", mode).path)
        assert_identical(session.run(None, {f"input{index}": x for index, x in enumerate(inputs)}), expected)
    assert_engines_give(expected, bittrue.load(tmp_path / "net.onnx"), inputs, ["numpy"])
    exported = bittrue.export(model, None, tmp_path / "again.tflite").path
    assert_identical(on_micro(exported.read_bytes(), inputs), expected)


@pytest.mark.parametrize("kind", ["LOGISTIC", "TANH"])
@pytest.mark.parametrize("scale", [2**-12, 2**-12 * 1.0005, 2**-11, 2**-15, 3.3e-4, 1e-7, 0.01, 2.0])
def test_sigmoids_of_every_input(kind, scale, tmp_path):
    maker = Int16Maker(0)
    content = maker.content(maker.function(maker.input([1, 2**16], scale=scale), kind))
    assert_exact(content, tmp_path, (EVERY_INT16[None],), ["native"])


def test_softmax_of_every_difference(tmp_path):
    maker = Int16Maker(0)
    x = maker.input([1, 2**16, 2], scale=10 / 65535)
    content = maker.content(maker.add("SOFTMAX", [x], maker.tensor(x.shape, scale=2**-15), beta=1.0))
    rows = np.stack([EVERY_INT16, np.full_like(EVERY_INT16, 2**15 - 1)], axis=-1)
    assert_exact(content, tmp_path, (rows[None],), ["numpy"])


def long_sum(bias_type, output_scale):
    """Its sums pass 32 bits at the limits of its input."""
    maker = Int16Maker(0)
    x = maker.input([1, 3001], scale=1.0)
    rows = [np.full(3001, -128), np.full(3001, 127), maker.numbers.randint(-128, 128, 3001)]
    weights = maker.tensor([3, 3001], "int8", 0.7, 0, rows)
    bias = maker.tensor([3], bias_type, 0.7, 0, [5, -(2**30), 77])
    return maker.content(maker.add("FULLY_CONNECTED", [x, weights, bias], maker.tensor([1, 3], scale=output_scale)))


@pytest.mark.parametrize("bias_type", ["int32", "int64"])
@pytest.mark.parametrize("output_scale", [1.0, 300.0, 5e5])
def test_sums_past_32_bits(bias_type, output_scale, tmp_path):
    levels = np.array([-32768, 32767, 20000, -9000, 1], np.int16)
    assert_exact(long_sum(bias_type, output_scale), tmp_path, (np.repeat(levels[:, None], 3001, axis=1),))


def test_an_average_whose_sums_pass_float32(tmp_path):
    maker = Int16Maker(0)
    x = maker.input([1, 40, 40, 2])
    window = {"filterHeight": 39, "filterWidth": 33, "strideH": 20, "strideW": 20}
    content = maker.content(maker.add("AVERAGE_POOL_2D", [x], maker.like(x, [1, 2, 2, 2]), **window))
    assert_exact(content, tmp_path, (inputs_for(content, 4)[0] | 0x7000,))


@pytest.mark.parametrize("case", WITH_INT4)
def test_4_bit_weights_stay_4_bits_through_exports(case, tmp_path):
    model, inputs, expected = assert_exact(single_operator(case, 1), tmp_path, engines=())
    through_onnx = bittrue.load(bittrue.export(model, None, tmp_path / "net.onnx").path)
    content = bittrue.export(through_onnx, None, tmp_path / "again.tflite").path.read_bytes()
    assert read_network(content).operators[0].inputs[1].dtype == "int4"
    assert_identical(on_micro(content, inputs), expected)


@pytest.mark.parametrize("kind", ["MUL", "RELU", "LOGISTIC", "TANH", "SOFTMAX"])
def test_a_zero_point_that_tflite_micro_refuses_is_refused(kind, tmp_path):
    maker = Int16Maker(0)
    x = maker.input([1, 4], zero=3)
    content = maker.content(
        maker.add(kind, [x, x] if kind == "MUL" else [x], maker.tensor([1, 4], scale=2**-15), beta=1.0)
    )
    with pytest.raises(InputError, match="zero point 3"):
        load(content, tmp_path)
    with pytest.raises(RuntimeError):
        on_micro(content, inputs_for(content, 1))


@pytest.mark.parametrize("kind", ["DEPTHWISE_CONV_2D", "TRANSPOSE_CONV"])
def test_a_bias_that_the_kernel_would_read_past_is_refused(kind, tmp_path):
    maker = Int16Maker(0, kind)
    y = getattr(maker, kind.lower())(maker.input([1, 5, 5, 2]), kind)
    maker.graph.tensors[maker.graph.operators[0].inputs[-1]].type = schema.TensorType.INT32
    with pytest.raises(InputError, match="values of int64"):
        load(maker.content(y), tmp_path)


@needs_shared
def test_the_shared_case():
    folder = SHARED / "cases" / "int16-activations"
    model = bittrue.load(folder / "net.tflite")
    assert_engines_give([np.load(folder / "expected.npy")], model, np.load(folder / "x.npy"))


def test_the_commands_take_int16(cli, tmp_path):
    content = small_network(1, "int16", ["LEAKY_RELU", "FULLY_CONNECTED", "TANH"])
    model = load(content, tmp_path)
    path, (x,) = tmp_path / "net.tflite", inputs_for(content, 3)
    np.save(tmp_path / "real.npy", x * np.float32(model.graph.values["/input0"].scale))
    cli("run", path, "--inputs", tmp_path / "real.npy", "--input-range", "real", "-o", tmp_path / "y.npz")
    assert np.array_equal(np.load(tmp_path / "y.npz")["output0"], on_micro(content, (x,))[0])
    cli("golden", "record", path, "-o", tmp_path / "golden", "--c-header", tmp_path / "vectors.h")
    header = (tmp_path / "vectors.h").read_text()
    assert all(text in header for text in ("int16_t golden_input0", "int16_t golden_output0", "-32768", "32767"))
    cli("golden", "check", tmp_path / "golden")
    assert "arena bytes" not in cli("inspect", path).out
    assert "8-bit" in cli("export", path, "-o", tmp_path / "qdq.onnx", "--mode", "simplified", status=2).err


@pytest.mark.parametrize(
    ("seed", "count"), [(0, 60), *(pytest.param(n, 150, marks=pytest.mark.slow) for n in (1, 2, 3))]
)
def test_a_damaged_file_is_refused_or_runs_alike_in_two_engines(seed, count, tmp_path):
    choices, refused = random.Random(seed), 0
    for case in choices.choices(CASES, k=count):
        damaged = bytearray(single_operator(case, seed))
        for _ in range(choices.choice([1, 1, 4])):
            damaged[choices.randrange(len(damaged))] = choices.choice([0, 1, 2, 7, 127, 255, choices.randrange(256)])
        try:
            model = load(damaged, tmp_path)
        except bittrue.BittrueError:
            refused += 1
            continue
        inputs = default_inputs(model)
        assert_engines_give(bittrue.Simulator(model, engine="numpy").run(inputs), model, inputs, ["native"])
    assert 0 < refused < count
