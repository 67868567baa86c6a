"""Models with state in each command and function. The expected values are worked out here, in NumPy."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

import bittrue
from bittrue.graph.passes import states
from bittrue.simulator.engines import graph_engine
from bittrue.simulator.golden import store

from helpers.stateful_files import MAKERS, StateMaker

PAST = 20
INITIAL = np.arange(-2 * PAST, 0, dtype=np.int8).reshape(PAST, 2)
X = np.random.default_rng(0).integers(-128, 128, (50, 1, 2), np.int8)
INITIAL_ONLY = "Only the initial state"


def delay_line(initial=INITIAL, with_tail=False):
    """It returns the input of `PAST` steps ago."""
    maker = StateMaker(0)
    x = maker.input([1, 1, 2], scale=0.5, zero=0)
    maker.initialize({"past": initial[None]})
    handle = maker.handle("past")
    past = maker.add("READ_VARIABLE", [handle], maker.like(x, [1, PAST, 2]))
    window = maker.add("CONCATENATION", [past, x], maker.like(x, [1, PAST + 1, 2]), axis=1)
    kept = maker.add("SLICE", [window, maker.integers([0, 1, 0]), maker.integers(past.shape)], maker.like(past))
    maker.statement("ASSIGN_VARIABLE", [handle, kept])
    oldest = maker.add("SLICE", [window, maker.integers([0, 0, 0]), maker.integers(x.shape)], maker.like(x))
    if not with_tail:
        return maker.content(oldest)
    real = maker.add("DEQUANTIZE", [oldest], maker.tensor(x.shape, "float32"))
    return maker.content(*(maker.add(kind, [real], maker.tensor(x.shape, "float32")) for kind in ("NEG", "SQUARE")))


def delayed(x):
    return np.concatenate([INITIAL[:, None], x])[: len(x)]


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("net.tflite").write_bytes(delay_line())
    np.save("x.npy", X)


@pytest.mark.parametrize("engine", ["native", "numpy", "onnxruntime"])
def test_the_state_is_carried_from_call_to_call_until_a_reset(engine, monkeypatch):
    monkeypatch.setattr(graph_engine, "_CACHED_VALUES", 7 * INITIAL.size)  # so that a call has several pieces
    simulator = bittrue.Simulator(bittrue.load("net.tflite", sequence=True), engine=engine)
    parts = [simulator.run(part)[0] for part in (X[:1], X[:0], X[1:30])]
    *_, last_layer = simulator.layers(X[30:]).values()
    assert np.array_equal(np.concatenate([*parts, last_layer]), delayed(X))
    simulator.reset()
    assert np.array_equal(simulator.run(X[::-1])[0], delayed(X[::-1]))
    afresh = bittrue.Simulator(bittrue.load("net.tflite", sequence=False), engine=engine)
    assert (afresh.run(X)[0] == INITIAL[0]).all()


def test_several_inputs_need_one_of_the_two_options(cli):
    np.save("y.npy", np.zeros(len(X), int))
    for command in (
        ["run", "-o", "y.npz"],
        ["compare"],
        ["evaluate", "--labels", "y.npy"],
        ["golden", "record", "-o", "g"],
    ):
        assert "--reset" in cli(*command, "net.tflite", "--inputs", "x.npy", status=2).err
        assert "one of them" in cli(*command, "net.tflite", "--inputs", "x.npy", "--reset", "--sequence", status=2).err
    model = bittrue.load("net.tflite")
    simulator = bittrue.Simulator(model)
    assert (simulator.run(X[:1])[0] == INITIAL[0]).all()
    for call in (
        lambda: simulator.run(X[1:2]),
        lambda: bittrue.evaluate(model, None, [(X[:1], [0]), (X[1:2], [0])]),
        lambda: bittrue.compare(model, None, inputs=iter([X[:1], X[1:2]])),
        lambda: bittrue.golden.record("net.tflite", X, "g"),
    ):
        with pytest.raises(bittrue.BittrueError, match="sequence=True"):
            call()


def test_evaluate_streams_in_constant_memory():
    model = bittrue.load("net.tflite", sequence=True)
    x = np.tile(X[:PAST], (100, 1, 1))  # it repeats with the delay, so all but the first outputs equal the inputs
    labels = x[:, 0].argmax(-1)

    def peak_bytes(batches):
        tracemalloc.start()
        result = bittrue.evaluate(model, None, ((x, labels) for _ in range(batches)))
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert round((1 - result.top1) * result.count) == (labels[:PAST] == 0).sum()
        return peak

    peak_bytes(1)
    assert peak_bytes(200) < peak_bytes(2) + 25 * x.nbytes


@pytest.mark.parametrize("mode", ["full", "integer"])
def test_an_export_takes_and_returns_the_state(mode, cli):
    cli("export", "net.tflite", "-o", "net.onnx", "--mode", mode)
    labels = {entry.key: entry.value for entry in onnx.load("net.onnx").metadata_props}
    (entry,) = json.loads(labels["bittrue.states"])
    assert entry == {"input": "input1", "output": "output1", "initial": INITIAL.ravel().tolist()}
    past = X[: 2 * PAST].reshape(2, PAST, 2)
    y, left = onnxruntime.InferenceSession("net.onnx").run(None, {"input0": X[-2:], "input1": past})
    assert np.array_equal(y, past[:, :1])
    assert np.array_equal(left, np.concatenate([past[:, 1:], X[-2:]], axis=1))
    cli("run", "net.onnx", "--inputs", "x.npy", "-o", "y.npz", status=2)
    cli("run", "net.onnx", "--inputs", "x.npy", "-o", "y.npz", "--sequence")
    assert np.array_equal(np.load("y.npz")["output0"], delayed(X))


def test_the_hosts_tail_follows_each_step(cli):
    Path("net.tflite").write_bytes(delay_line(with_tail=True))
    cli("export", "net.tflite", "-o", "net.onnx")
    assert [port.name for port in onnx.load("net.onnx").graph.output] == ["output0", "output1", "output2"]
    for file in ("net.tflite", "net.onnx"):
        negated, squared = bittrue.Simulator(bittrue.load(file, sequence=True)).run(X)
        assert np.array_equal(negated, delayed(X) * -0.5)
        assert np.array_equal(squared, negated**2)
    cli("compare", "net.tflite", "--against", "net.onnx")
    cli("golden", "record", "net.tflite", "-o", "set")
    cli("golden", "check", "set")
    cli("golden", "check", "set", "--against", "net.onnx")


def test_a_file_that_loses_its_state_fails_unless_each_input_starts_afresh(cli):
    cli("export", "net.tflite", "-o", "net.onnx")
    assert INITIAL_ONLY not in cli("compare", "net.tflite", "--against", "net.onnx").out
    file = onnx.load("net.onnx")
    (last,) = (node for node in file.graph.node if node.output == ["output1"])
    last.CopyFrom(onnx.helper.make_node("Identity", ["input1"], ["output1"]))
    onnx.save(file, "stuck.onnx")
    cli("compare", "net.tflite", "--against", "stuck.onnx", status=1)
    assert INITIAL_ONLY in cli("compare", "net.tflite", "--against", "stuck.onnx", "--reset").out
    cli("export", "net.tflite", "-o", "afresh.onnx", "--reset")
    assert "carries no state" in cli("compare", "net.tflite", "--against", "afresh.onnx", status=1).out
    assert "may not have filled" in str(
        bittrue.compare(bittrue.load("net.tflite", sequence=True), None, "net.onnx", inputs=X[:5])
    )


def test_a_golden_set_is_a_sequence_that_fills_the_state(cli):
    assert states.steps_to_fill(bittrue.load("net.tflite").graph) == PAST
    np.save("few.npy", X[:5])
    cli("golden", "record", "net.tflite", "--inputs", "few.npy", "--sequence", "-o", "set", "--c-header", "net.h")
    golden = store.read(Path("set"))
    (x,) = golden.inputs
    assert (golden.version, len(x)) == (4, PAST + 16)
    assert np.array_equal(x[:5], X[:5])
    assert np.array_equal(golden.expected.outputs[0], delayed(x))
    found = numpy_helper.to_array(onnx.load_tensor(f"set/test_data_set_{PAST}/input_1.pb"))
    assert np.array_equal(found[0], x[:PAST, 0])
    assert "#define GOLDEN_SEQUENCE 1" in Path("net.h").read_text()
    assert INITIAL_ONLY not in cli("golden", "check", "set").out
    cli("golden", "check", "set", "--against", "set/model.onnx")
    np.save("board.npy", delayed(x))
    cli("golden", "check", "set", "--outputs", "board.npy")
    np.save("board.npy", np.broadcast_to(INITIAL[0], x.shape))
    cli("golden", "check", "set", "--outputs", "board.npy", status=1)

    Path("net.tflite").write_bytes(delay_line(INITIAL + 1))
    assert "state 0 changed" in cli("golden", "check", "set", status=1).out
    cli("golden", "update", "set")
    assert bittrue.golden.check("set", model=bittrue.load("net.tflite", sequence=False))


@pytest.mark.slow
@pytest.mark.parametrize("kind", MAKERS)
def test_each_kind_of_state_is_compared_and_recorded(kind, cli):
    Path("net.tflite").write_bytes(MAKERS[kind](3))
    said = cli("compare", "net.tflite").out
    assert "Not compared: mode" not in said
    assert "Not compared: engine" not in said
    assert INITIAL_ONLY in cli("compare", "net.tflite", "--reset").out
    cli("golden", "record", "net.tflite", "-o", "set")
    cli("golden", "check", "set")
