"""Resource variables, the LSTM and SVDF over several steps, against tflite-micro and its stored answers."""

import random
from pathlib import Path

import numpy as np
import pytest

import bittrue
from bittrue import golden
from bittrue.graph import stream
from bittrue.simulator.engines.native.backend import NativeBackend

from helpers.common import DATA
from helpers.int8_files import on_micro
from helpers.litert import packed, schema, unpacked
from helpers.stateful_files import MAKERS, StateMaker, lstm, stream_for, streaming, svdf

ANSWERS = np.load(DATA / "stateful-operators.npz")
CASES = [key.removesuffix("/model") for key in ANSWERS if key.endswith("/model")]


@pytest.fixture
def load(tmp_path):
    def from_bytes(content, sequence=True):
        (tmp_path / "net.tflite").write_bytes(content)
        return bittrue.load(tmp_path / "net.tflite", sequence=sequence)

    return from_bytes


@pytest.fixture
def refusal(load):
    def of(content):
        with pytest.raises(bittrue.BittrueError) as caught:
            load(content)
        return str(caught.value)

    return of


def streamed(model, x, engine="numpy"):
    return bittrue.Simulator(model, engine=engine).run(x)[0]


@pytest.mark.parametrize("case", CASES)
def test_engines_and_exports_give_the_stored_answers(case, load, tmp_path):
    model, x, expected = (
        load(ANSWERS[f"{case}/model"].tobytes()),
        ANSWERS[f"{case}/input0"],
        ANSWERS[f"{case}/expected"],
    )
    for engine in ("numpy", "native", "onnxruntime", "torch"):
        assert np.array_equal(streamed(model, x, engine), expected), engine
    exported = bittrue.load(bittrue.export(model, None, tmp_path / "out.onnx", "integer").path, sequence=True)
    assert np.array_equal(streamed(exported, x), expected)
    again = bittrue.load(bittrue.export(exported, None, tmp_path / "out.tflite", "tflite").path, sequence=True)
    assert np.array_equal(streamed(again, x), expected)
    assert [layer.name for layer in again.graph.layers] == [layer.name for layer in model.graph.layers]


@pytest.mark.parametrize("seeds", [range(4), pytest.param(range(4, 16), marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", MAKERS)
def test_seeded_files_equal_tflite_micro(kind, seeds, load):
    for seed in seeds:
        content = MAKERS[kind](seed)
        x, model = stream_for(content, 8, seed), load(content)
        (expected,) = on_micro(content, [x])
        for engine in ("numpy", "native"):
            assert np.array_equal(streamed(model, x, engine), expected), (seed, engine)


@pytest.mark.parametrize("kind", MAKERS)
def test_a_tflite_export_equals_its_source_on_tflite_micro(kind, load, tmp_path):
    content = MAKERS[kind](1)
    x = stream_for(content, 8)
    exported = Path(bittrue.export(load(content), None, tmp_path / "out.tflite", "tflite").path).read_bytes()
    assert np.array_equal(on_micro(exported, [x])[0], on_micro(content, [x])[0])


@pytest.mark.parametrize("kind", ["variables", "lstm-int8", "svdf-int16"])
def test_inspect_says_that_the_arena_is_not_estimated(kind, load):
    inspection = bittrue.inspect(load(MAKERS[kind](1)))
    assert inspection.arena is None
    assert any("not estimated" in note for note in inspection.notes)


@pytest.mark.parametrize("kind", ["lstm-int8", "lstm-int16", "svdf-int8", "svdf-int16"])
def test_inspect_counts_each_weight_once(kind, load):
    content = MAKERS[kind](1)
    stored = sum(len(buffer.data) for buffer in unpacked(content).buffers if buffer.data is not None)
    assert bittrue.inspect(load(content)).totals["weight_bytes"] == stored


@pytest.mark.parametrize("kind", ["lstm-int8", "lstm-int16", "svdf-int8", "svdf-int16"])
def test_the_native_engine_leaves_nothing_to_the_interpreter(kind, load):
    for seed in range(3):
        assert not NativeBackend(stream.single_step(load(MAKERS[kind](seed))).graph, threads=1).parts


def test_a_golden_set_notices_another_initial_value(load, tmp_path):
    content = streaming(1)
    golden.record(load(content), None, tmp_path / "set", vectors=4)
    assert golden.check(tmp_path / "set", model=load(content))
    model = unpacked(content)
    initial = model.buffers[model.subgraphs[1].tensors[0].buffer]
    initial.data = initial.data ^ 1
    changed = golden.check(tmp_path / "set", model=load(packed(model)))
    assert not changed
    assert "read_variable" in str(changed)


def edited(content, edit):
    """`edit` gets the first operator, and its operands as tensors."""
    model = unpacked(content)
    operator = model.subgraphs[0].operators[0]
    operator.inputs = list(operator.inputs)
    edit(operator, [model.subgraphs[0].tensors[number] for number in operator.inputs])
    return packed(model)


def with_operand(position, number):
    return lambda operator, _: operator.inputs.__setitem__(position, number)


def with_field(position, **fields):
    def edit(_, operands):
        owner = operands[position].quantization if "scale" in fields else operands[position]
        vars(owner).update(fields)

    return edit


@pytest.mark.parametrize(
    ("make", "edit", "cause"),
    [
        (lstm, with_operand(9, 3), "peepholes"),
        (lstm, with_operand(16, 3), "a projection"),
        (lstm, with_operand(20, 3), "layer normalization"),
        (lstm, with_operand(1, -1), "needs 9"),
        (lstm, with_field(18, isVariable=False), "not marked as a variable"),
        (lstm, with_field(1, isVariable=True), "not the state"),
        (lstm, with_field(1, scale=[0.1, 0.2], zeroPoint=[0, 0]), "one scale"),
        (lstm, with_field(19, scale=[64.0]), "power of two"),
        (lstm, with_field(12, type=schema.TensorType.INT64), "must be int32"),
        (lstm, lambda operator, _: setattr(operator.builtinOptions, "fusedActivationFunction", 1), "not tanh"),
        (svdf, with_operand(3, -1), "needs 5"),
        (svdf, with_field(3, scale=[0.5]), "its bias has the scale"),
        (svdf, with_field(4, type=schema.TensorType.INT16), "must be int8"),
        (svdf, lambda operator, _: setattr(operator.builtinOptions, "rank", 0), "rank of 0"),
    ],
)
def test_what_tflite_micro_refuses_or_misreads_is_refused(make, edit, cause, refusal):
    assert cause in refusal(edited(make(0), edit))


def test_a_float_variable_beside_a_float_tail(load):
    maker = StateMaker(0)
    x, handle = maker.input([1, 1], scale=0.5, zero=0), maker.handle("past")
    old = maker.add("QUANTIZE", [maker.add("READ_VARIABLE", [handle], maker.tensor([1, 1], "float32"))], maker.like(x))
    maker.statement("ASSIGN_VARIABLE", [handle, maker.add("DEQUANTIZE", [x], maker.tensor([1, 1], "float32"))])
    y = maker.add(
        "NEG", [maker.add("DEQUANTIZE", [old], maker.tensor([1, 1], "float32"))], maker.tensor([1, 1], "float32")
    )
    assert streamed(load(maker.content(y)), np.array([[3], [8], [1]], np.int8)).tolist() == [[0], [-1.5], [-4]]


def test_a_variable_that_nothing_assigns_is_refused(refusal):
    maker = StateMaker(0)
    y = maker.add("READ_VARIABLE", [maker.handle("past")], maker.like(maker.input([1, 4])))
    assert "nothing is ever assigned" in refusal(maker.content(y))


def test_a_variable_of_two_shapes_is_refused(refusal):
    maker = StateMaker(0)
    x, handle = maker.input([1, 4]), maker.handle("past")
    y = maker.add("READ_VARIABLE", [handle], maker.like(x, [1, 5]))
    maker.statement("ASSIGN_VARIABLE", [handle, x])
    assert "and also int8 of shape (1, 4)" in refusal(maker.content(y))


def test_a_late_call_once_is_refused(refusal):
    maker = StateMaker(0)
    y = maker.add("READ_VARIABLE", [maker.handle("past")], maker.like(maker.input([1, 4])))
    maker.initialize({"past": np.ones((1, 4), np.int8)})
    assert "after a variable was used" in refusal(maker.content(y))


def test_names_that_differ_only_in_unprintable_bytes_are_two_variables(load):
    maker = StateMaker(0)
    x = maker.input([1, 1])
    maker.initialize({"\x01": np.array([[1]], np.int8), "\x02": np.array([[2]], np.int8)})
    parts = [maker.add("READ_VARIABLE", [maker.handle(name)], maker.like(x)) for name in "\x01\x02"]
    model = load(maker.content(maker.add("CONCATENATION", [*parts, x], maker.like(x, [1, 3]), axis=1)))
    assert streamed(model, np.array([[7], [8]], np.int8)).tolist() == [[1, 2, 7], [1, 2, 8]]


@pytest.mark.parametrize("count", [25, pytest.param(100, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", MAKERS)
def test_a_damaged_file_is_refused_or_runs_alike_in_both_engines(kind, count, load):
    choices, content, refused = random.Random(count), MAKERS[kind](2), 0
    for _ in range(count):
        damaged = bytearray(content)
        for _ in range(choices.choice([1, 2, 6])):
            damaged[choices.randrange(len(damaged))] = choices.choice([0, 1, 2, 127, 255, choices.randrange(256)])
        try:
            model = load(bytes(damaged))
            inputs = tuple(np.ones((3, *shape), np.int8) for shape in model.input_shapes)
            first, second = (streamed(model, inputs, engine) for engine in ("numpy", "native"))
        except bittrue.BittrueError:
            refused += 1
            continue
        assert np.array_equal(first, second, equal_nan=True)
    assert 0 < refused < count
