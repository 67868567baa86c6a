"""An engine, a target or a TFLite operator is added as docs/architecture.md says, and then works everywhere."""

import dataclasses
import functools

import numpy as np
import pytest

import bittrue
from bittrue.graph import interpreter, ops
from bittrue.graph.builder import GraphBuilder
from bittrue.graph.graph import Node, Output, input_name
from bittrue.graph.model import Model
from bittrue.importer.tflite.layer_builder import value_of
from bittrue.importer.tflite.operators import READERS
from bittrue.simulator.engines.graph_engine import Backend, GraphEngine
from bittrue.simulator.engines.native.backend import NativeBackend
from bittrue.simulator.engines.registry import ENGINES
from bittrue.targets.max7800x.devices import MAX78000
from bittrue.targets.tflite_micro.target import (
    BROADCAST_ADD,
    BROADCAST_MUL,
    BUILDS,
    PER_CHANNEL_FULLY_CONNECTED,
    TFLITE_MICRO,
)

from helpers.common import DATA, assert_same, forward, noise, small_net
from helpers.everywhere import results_everywhere
from helpers.int8_files import Maker, inputs_for, on_micro

X = noise(2, 3, 8, 8)


@pytest.mark.parametrize("error", [0, 1])
def test_a_new_engine_is_offered_and_compared(error, monkeypatch):
    class NewBackend(Backend):
        def __init__(self, graph, threads):
            self.graph = graph

        def __call__(self, batch):
            return [y + error for y in interpreter.outputs(self.graph, interpreter.run(self.graph, batch))]

    monkeypatch.setitem(ENGINES, "new", functools.partial(GraphEngine, NewBackend))
    assert_same(bittrue.Simulator(small_net(), X, "new").run(X), [forward(small_net(), X)[0] + error])
    assert [check.name for check in bittrue.compare(small_net(), X).checks if not check] == ["engine new"] * error


# A new target, under a name of its own: tflite-micro as it computes when it is built with TFLITE_SINGLE_ROUNDING.
SINGLE_ROUNDING = dataclasses.replace(
    TFLITE_MICRO,
    name="rounding-once",
    single_rounding=frozenset(
        {"CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", PER_CHANNEL_FULLY_CONNECTED}
        | {"ADD", BROADCAST_ADD, "SUB", "MUL", BROADCAST_MUL, "PRELU"}
        | {"MEAN", "QUANTIZE", "RELU", "LEAKY_RELU", "RESIZE_BILINEAR"}
    ),
)
ANSWERS = np.load(DATA / "int8-runtimes.npz")
CASES = [key.removesuffix("/model") for key in ANSWERS if key.endswith("/model")]
ANSWERED = [case for case in CASES if f"{case}/tflite-micro-single-rounding" in ANSWERS]


def test_the_new_targets_answers_are_not_the_defaults():
    pairs = [(ANSWERS[f"{case}/tflite-micro-single-rounding"], ANSWERS[f"{case}/tflite-micro"]) for case in ANSWERED]
    assert sum(not np.array_equal(*pair) for pair in pairs) > len(ANSWERED) / 2


@pytest.mark.sampled(every=5)
@pytest.mark.parametrize("case", ANSWERED)
def test_a_target_with_another_rounding_is_one_row(case, monkeypatch, tmp_path):
    monkeypatch.setitem(BUILDS, SINGLE_ROUNDING.name, SINGLE_ROUNDING)
    (tmp_path / "net.tflite").write_bytes(ANSWERS[f"{case}/model"].tobytes())
    model = bittrue.load(tmp_path / "net.tflite", device=SINGLE_ROUNDING.name)
    inputs = tuple(ANSWERS[f"{case}/input{i}"].reshape(-1, *shape) for i, shape in enumerate(model.input_shapes))
    expected = ANSWERS[f"{case}/tflite-micro-single-rounding"]
    for name, found in results_everywhere(model, inputs, tmp_path).items():
        assert np.array_equal(found.reshape(expected.shape), expected), name
    if not case.startswith("resize_bilinear"):  # for which there is no kernel, in any rounding
        assert not any(isinstance(part, Node) for part in NativeBackend(model.graph, 1).parts)


def squared_difference(layer):
    """A new operator. Both operands go to a common scale with 7 bits of headroom, and their difference is squared."""
    tensors = layer.operands(2)
    values = [value_of(tensor) for tensor in tensors]
    common_scale = 2 * max(value.scale for value in values)
    terms = []
    for x, value in zip(layer.read_broadcast(tensors), values):
        multiplier = layer.arithmetic.multiplier(value.scale / common_scale)
        terms.append(layer.add(ops.Rescale(multiplier, input_zero=value.zero_point, left_shift=7), x))
    difference = layer.add(ops.Elementwise("sub", broadcasts=True), *terms)
    square = layer.add(ops.Elementwise("mul"), difference, difference)
    to_result = layer.arithmetic.multiplier(common_scale**2 / (2**14 * value_of(layer.result).scale))
    return layer.add(layer.to_result(to_result), square)


@pytest.mark.parametrize("seed", range(4))
def test_a_tflite_operator_is_one_function(seed, monkeypatch, cli, tmp_path):
    maker = Maker(seed)
    operands = [maker.input([1, 6, 5, 4]), maker.input(maker.pick([1, 6, 5, 4], [1, 1, 1, 4]))]
    content = maker.content(maker.add("SQUARED_DIFFERENCE", operands, maker.tensor([1, 6, 5, 4], scale=1.5, zero=-128)))
    (tmp_path / "net.tflite").write_bytes(content)
    monkeypatch.delitem(READERS, "SQUARED_DIFFERENCE")
    assert "no such operator" in cli("inspect", tmp_path / "net.tflite", status=2).err

    monkeypatch.setitem(READERS, "SQUARED_DIFFERENCE", {"int8": squared_difference})
    inputs = inputs_for(content, 8)
    (expected,) = on_micro(content, inputs)
    assert len(np.unique(expected)) > 1
    for name, found in results_everywhere(bittrue.load(tmp_path / "net.tflite"), inputs, tmp_path).items():
        assert np.array_equal(found, expected), name
    assert np.array_equal(on_micro((tmp_path / "again.tflite").read_bytes(), inputs)[0], expected)
    assert "0_squared_difference" in cli("inspect", tmp_path / "net.tflite").out
    cli("golden", "record", tmp_path / "net.tflite", "--vectors", 2, "-o", tmp_path / "set")
    cli("golden", "check", tmp_path / "set")


@dataclasses.dataclass(frozen=True)
class Negate(ops.Op):
    def infer(self, x):
        return x


@pytest.mark.parametrize("target", [MAX78000, TFLITE_MICRO], ids=lambda target: target.name)
@pytest.mark.parametrize("engine", ENGINES)
def test_each_back_end_refuses_by_name_an_operation_that_it_lacks(engine, target):
    builder = GraphBuilder([ops.Value((3, 8, 8))])
    model = Model.of(builder.finish([Output(builder.add(Negate(), [input_name(0)]))]), target)
    with pytest.raises(bittrue.BittrueError, match="lacks the operation Negate"):
        bittrue.Simulator(model, engine=engine).run(X)
