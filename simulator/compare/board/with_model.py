"""Compare a model with what a board gave for the same inputs."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from bittrue.files.values import Batch, split
from bittrue.graph import interpreter, ops
from bittrue.graph.graph import Graph
from bittrue.graph.model import Model, Run, join
from bittrue.graph.stream import require_one_input
from bittrue.simulator import probes
from bittrue.simulator.compare.board import causes
from bittrue.simulator.compare.board.judging import Expected, judge
from bittrue.simulator.compare.board.reading import read_results
from bittrue.simulator.compare.board.results import Wanted
from bittrue.simulator.compare.results import Comparison
from bittrue.simulator.engines.registry import open_engine
from bittrue.simulator.reference import notes_on_state

Batches = Callable[[], Iterator[Batch]]

_WORKING_VALUES = 2**23  # in all layers of one piece together


def _ends_in_wide_layer(graph: Graph) -> bool:
    nodes = graph.needed_for(output.tensor for output in graph.outputs)
    operations = [node.op for node in nodes if node.layer]
    return bool(operations) and isinstance(operations[-1], ops.Weighted) and operations[-1].rescale is None


def _expected_of_chip(model: Model, inputs: Batch, layers: bool) -> Expected:
    """The firmware stops before the host's tail. If one output is wide, it has all of them in int32."""
    graph = model.graph
    is_narrow = all(graph.values[output.tensor].is_byte for output in graph.outputs)
    if model.is_sequence:
        engine_run = open_engine(model).run(inputs, layers)
        unscaled = [values / 2.0**output.exponent for values, output in zip(engine_run.outputs, graph.outputs)]
        integers = [values.astype(np.int8 if is_narrow else np.int32) for values in unscaled]
        return Expected(integers, engine_run.outputs, engine_run.layers)
    runs = []
    for piece in split(inputs, model.rows_within(_WORKING_VALUES, every_layer=True)):
        tensors = interpreter.run(graph, piece)
        outputs = [tensors[output.tensor].astype(np.int8 if is_narrow else np.int32) for output in graph.outputs]
        runs.append(Run(outputs, {layer.name: tensors[layer.name] for layer in graph.layers if layers}))
    run = join(runs)
    scaled = [
        (values * 2.0**output.exponent).astype(dtype)
        for values, output, dtype in zip(run.outputs, graph.outputs, model.output_dtypes())
    ]
    return Expected(run.outputs, scaled, run.layers)


def _expected(model: Model, inputs: Batch, layers: bool) -> Expected:
    if model.target.has_simulate_mode:
        return _expected_of_chip(model, inputs, layers)
    run = open_engine(model).run(inputs, layers)
    return Expected(run.outputs, layers=run.layers)


def _first_inputs(batches: Iterator[Batch], count: int) -> Batch:
    pieces = []
    for batch in batches:
        pieces.append(tuple(values[:count] for values in batch))
        count -= len(batch[0])
        if count <= 0:
            break
    return probes.join(*pieces)


def compare(model: Model, given: Batches, path: Path, partial: bool, scaled: bool | None) -> Comparison:
    """`given` yields the inputs that the board was to run. Only as many are computed as it has results for."""
    input_count = sum(len(batch[0]) for batch in given())
    require_one_input(model, input_count)
    model = model.with_sequence(model.is_sequence)
    of_first_input = _expected(model, _first_inputs(given(), 1), layers=False)
    wanted = Wanted.like(of_first_input.outputs, input_count)
    is_wide = model.target.has_simulate_mode and _ends_in_wide_layer(model.graph)
    results = read_results(path, wanted, partial, is_wide)

    needed = input_count if results.layers else int(results.vectors.max(initial=0)) + 1
    inputs = _first_inputs(given(), needed)
    check = judge(results, _expected(model, inputs, layers=bool(results.layers)), partial, scaled)
    causes.name_builds(check, model, inputs, results, partial)
    return Comparison(
        [check], count=len(results.vectors), notes=notes_on_state(model, int(results.vectors.max(initial=0)) + 1)
    )
