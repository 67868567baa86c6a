"""The operators that rearrange, gather, add up and divide, against tflite-micro and its stored answers."""

import random

import numpy as np
import onnxruntime
import pytest

import bittrue
from bittrue.graph.graph import Node
from bittrue.simulator.engines.native.backend import NativeBackend

from helpers.common import DATA
from helpers.litert import packed, unpacked
from helpers.more_operators import CASES, MoreMaker, answers, seeded_file, seeded_inputs

pytestmark = pytest.mark.filterwarnings("ignore:.*_(div|space_to_batch_nd|elu) on tflite-micro")
STORED = np.load(DATA / "more-operators.npz")


def load(content, folder):
    (folder / "net.tflite").write_bytes(content)
    return bittrue.load(folder / "net.tflite")


def assert_equal(found, expected, where):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype in (theirs.dtype, np.int8 if theirs.dtype == bool else theirs.dtype), where
        assert np.array_equal(ours.reshape(theirs.shape), theirs), where


def assert_engines_give(expected, model, inputs, engines):
    for engine in engines:
        assert_equal(bittrue.Simulator(model, engine=engine).run(inputs), expected, engine)


@pytest.mark.parametrize(("kind", "dtype"), CASES)
def test_engines_and_exports_give_the_stored_answers(kind, dtype, tmp_path):
    def stored(name):
        return [STORED[key] for key in STORED if key.startswith(f"{kind}-{dtype}/{name}")]

    model, inputs, expected = load(stored("model")[0].tobytes(), tmp_path), tuple(stored("input")), stored("expected")
    assert_engines_give(expected, model, inputs, ("numpy", "native", "onnxruntime", "torch"))
    for mode in ("full", "integer"):
        session = onnxruntime.InferenceSession(bittrue.export(model, None, tmp_path / f"{mode}.onnx", mode).path)
        assert_equal(session.run(None, {f"input{index}": x for index, x in enumerate(inputs)}), expected, mode)
    again = bittrue.export(bittrue.load(tmp_path / "full.onnx"), None, tmp_path / "again.tflite").path
    assert_engines_give(expected, bittrue.load(again), inputs, ["numpy"])


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "dtype"), CASES)
def test_seeded_files_give_what_tflite_micro_does(kind, dtype, tmp_path):
    for seed in range(6):
        content = seeded_file(kind, dtype, seed)
        model, inputs = load(content, tmp_path), seeded_inputs(content, dtype, 4)
        expected = answers(content, inputs)
        assert_engines_give(expected, model, inputs, ("numpy", "native", "onnxruntime", "torch"))
    again = bittrue.export(model, None, tmp_path / "again.tflite").path
    assert_equal(answers(again.read_bytes(), inputs), expected, "the export on tflite-micro")


@pytest.mark.parametrize("size", [1, 255, 256, 257, 1001])
def test_the_first_of_equal_values_is_the_largest(size, tmp_path):
    maker = MoreMaker(0, "int8")
    operands = [maker.given([1, size]), maker.integers(1)]
    model = load(maker.content(maker.add("ARG_MAX", operands, maker.tensor([1], "int32"), outputType=2)), tmp_path)
    x = maker.noise([5, size]).astype(np.int8) >> 2
    x[:3] = -128
    x[1, -1], x[2, size // 2 :] = -127, 127
    assert_engines_give([x.argmax(1).astype(np.int32)], model, (x,), ("numpy", "native", "onnxruntime", "torch"))


def test_inspect_counts_the_products_that_the_device_takes(tmp_path):
    maker = MoreMaker(0, "int8")
    operands = [maker.given([1, 2, 3, 5]), maker.given([1, 2, 5, 7])]
    content = maker.content(maker.add("BATCH_MATMUL", operands, maker.new([1, 2, 3, 7])))
    assert bittrue.inspect(load(content, tmp_path)).totals["macs"] == 2 * 3 * 5 * 7

    maker = MoreMaker(0, "int8")
    x = maker.given([4, 6, 5, 2])
    weights, bias, y = maker.weighted(x, [8, 3, 3, 2], 0, [4, 6, 5, 8])
    content = maker.content(maker.add("CONV_2D", [x, weights, bias], y, strideH=1, strideW=1))
    assert bittrue.inspect(load(content, tmp_path)).totals["macs"] == 4 * 6 * 5 * 8 * 3 * 3 * 2


def test_floats_are_unpacked_ahead_of_quantizing(tmp_path):
    maker = MoreMaker(0, "int8")
    parts = [maker.tensor([1, 5], "float32") for _ in range(3)]
    maker.add("UNPACK", [maker.input([1, 3, 5], "float32")], *parts, num=3, axis=1)
    content = maker.content(maker.add("QUANTIZE", [parts[2]], maker.new([1, 5], zero=3)), parts[0])
    inputs = (np.random.RandomState(0).randn(4, 3, 5).astype(np.float32),)
    assert_engines_give(answers(content, inputs), load(content, tmp_path), inputs, ("numpy", "native", "onnxruntime"))


def test_embeddings_are_looked_up_by_an_input_of_indices(tmp_path):
    maker = MoreMaker(0, "int8")
    rows = maker.noise([300, 4]).astype(np.int8)
    table = maker.new(rows.shape, data=rows)
    content = maker.content(maker.add("GATHER", [table, maker.input([1, 5], "int32")], maker.same(table, [1, 5, 4])))
    indices = np.array([[0, 299, 7, 128, 7], [-1, 300, 2**31 - 1, 1, 2]], np.int32)
    expected = [rows[indices.clip(0, 299)]]
    assert_engines_give(expected, load(content, tmp_path), (indices,), ("numpy", "native", "onnxruntime", "torch"))
    assert bittrue.inspect(tmp_path / "net.tflite").totals["weight_bytes"] == rows.size
    pytest.importorskip("tflite_micro")
    assert bittrue.compare(load(content, tmp_path), None)  # whose inputs must be indices that tflite-micro takes


@pytest.mark.parametrize(
    "kind", ["ABS", "ELU", "RSQRT", "SQUARED_DIFFERENCE", "SUM", "REDUCE_MAX", "BATCH_MATMUL", "L2_NORMALIZATION"]
)
def test_the_conventional_export_is_within_a_step_or_two(kind, tmp_path):
    for seed in range(3):
        content = seeded_file(kind, "int8", seed)
        model, inputs = load(content, tmp_path), seeded_inputs(content, "int8", 2)
        path = bittrue.export(model, None, tmp_path / "qdq.onnx", "simplified").path
        (found,) = onnxruntime.InferenceSession(path).run(None, {f"input{i}": x for i, x in enumerate(inputs)})
        assert np.abs(found.astype(int) - bittrue.Simulator(model).run(inputs)[0]).max() <= 2  # it is labelled inexact


@pytest.mark.parametrize("kind", ["ARG_MAX", "CUMSUM", "REDUCE_MIN"])
def test_the_conventional_export_refuses_what_it_has_no_form_of(kind, tmp_path):
    with pytest.raises(bittrue.BittrueError, match=f"no float form of {kind}"):
        bittrue.export(load(seeded_file(kind, "int8", 0), tmp_path), None, tmp_path / "qdq.onnx", "simplified")


@pytest.mark.parametrize("kind", ["BATCH_MATMUL", "CONV_2D", "SQUARED_DIFFERENCE", "DIV", "SUM", "REDUCE_MAX"])
def test_the_native_engine_needs_no_interpreter(kind, tmp_path):
    for seed in range(6):
        backend = NativeBackend(load(seeded_file(kind, "int8", seed), tmp_path).graph, threads=1)
        assert [part.name for part in backend.parts if isinstance(part, Node)] == []


def damage(model, generator):
    """Changes one size, option, operand, scale or constant."""
    (graph,) = model.subgraphs
    tensor, operator = generator.choice(graph.tensors), generator.choice(graph.operators)
    number = generator.choice([-7, -1, 0, 1, 2, 3, 6, 127])
    match generator.randrange(6):
        case 0 if len(tensor.shape):
            tensor.shape = [number if generator.random() < 0.4 else size for size in tensor.shape]
        case 1:
            tensor.shape = generator.choice([[], list(tensor.shape)[1:], [1, *tensor.shape]])
        case 2 if operator.builtinOptions and vars(operator.builtinOptions):
            options = vars(operator.builtinOptions)
            name = generator.choice(list(options))
            options[name] = not options[name] if isinstance(options[name], bool) else number % 128
        case 3:
            inputs = list(operator.inputs)
            inputs[generator.randrange(len(inputs))] = generator.randrange(-1, len(graph.tensors))
            operator.inputs = generator.choice([inputs, inputs[1:], inputs * 2])
        case 4 if tensor.quantization:
            tensor.quantization.scale = [generator.choice([0, 1e-25, 1e-9, 1e9, 1e25, np.nan])]
        case _ if tensor.buffer:
            data = model.buffers[tensor.buffer].data = model.buffers[tensor.buffer].data.copy()
            data[generator.randrange(len(data))] = number % 256


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::bittrue.BittrueWarning")
@pytest.mark.parametrize(("kind", "dtype"), CASES)
def test_a_damaged_file_is_refused_or_runs_alike_in_two_engines(kind, dtype, tmp_path):
    generator, refusals = random.Random(kind), 0
    for seed in range(25):
        damaged = unpacked(seeded_file(kind, dtype, seed))
        damage(damaged, generator)
        content = packed(damaged)
        try:
            model = load(content, tmp_path)
        except bittrue.BittrueError:
            refusals += 1
            continue
        values = model.graph.inputs.values()
        inputs = tuple(np.random.RandomState(0).randint(-128, 128, (2, *x.shape)).astype(x.dtype) for x in values)
        assert_engines_give(bittrue.Simulator(model, engine="numpy").run(inputs), model, inputs, ["native"])
    assert 0 < refusals < 25
