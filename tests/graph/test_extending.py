"""An engine, an operation or a target is added in the places that docs/architecture.md lists."""

import dataclasses
import functools

import pytest

import bittrue
from bittrue.graph import interpreter, ops
from bittrue.graph.builder import GraphBuilder
from bittrue.graph.graph import Output, Target, input_name
from bittrue.graph.model import Model
from bittrue.simulator.engines.graph_engine import GraphEngine
from bittrue.simulator.engines.registry import ENGINES
from bittrue.targets.max7800x.devices import MAX78000

from support import assert_same, forward, noise, small_net

X = noise(2, 3, 8, 8)


@pytest.mark.parametrize("error", [0, 1])
def test_a_new_engine_is_offered_and_compared(error, monkeypatch):
    def backend(graph, threads):
        return lambda batch: [y + error for y in interpreter.outputs(graph, interpreter.run(graph, batch))]

    monkeypatch.setitem(ENGINES, "new", functools.partial(GraphEngine, backend))
    assert_same(bittrue.Simulator(small_net(), X, "new").run(X), [forward(small_net(), X)[0] + error])
    assert [check.name for check in bittrue.compare(small_net(), X).checks if not check] == ["engine new"] * error


@dataclasses.dataclass(frozen=True)
class Negate(ops.Op):
    def infer(self, x):
        return x


def one_node(target, op):
    builder = GraphBuilder(target, [ops.Value((3, 8, 8))])
    return Model.of(builder.finish([Output(builder.add(op, [input_name(0)]))]))


@pytest.mark.parametrize("engine", ENGINES)
def test_each_back_end_refuses_by_name_what_it_lacks(engine):
    with pytest.raises(bittrue.BittrueError, match="MAX78000 lacks the operation Negate"):
        one_node(MAX78000, Negate())
    able = dataclasses.replace(MAX78000, operations=frozenset([Negate]))
    with pytest.raises(bittrue.BittrueError, match="lacks the operation Negate"):
        bittrue.Simulator(one_node(able, Negate()), engine=engine).run(X)
    other = Target(name="DSP", rounding="to even", operations=frozenset([ops.Clip]))
    with pytest.raises(bittrue.BittrueError, match="lacks the rounding of DSP: to even"):
        bittrue.Simulator(one_node(other, ops.Clip(0, 9)), engine=engine).run(X)
