"""The search for inputs whose outputs are responsive, that reach each clamp, and that tell the devices apart.

Most builds differ on nearly every input whose outputs are responsive. A multiplier in the other precision differs only
for a few values of an accumulator, its *witnesses*. The gradient brings an accumulator near one, and then many inputs
around that one are tried on the fastest engine, until some hit it and the difference gets through to the outputs.
"""

import math
from dataclasses import replace

import numpy as np

from bittrue.files.values import HIGHEST, LOWEST, Batch
from bittrue.graph import ops
from bittrue.graph.graph import Graph, Layer, Output
from bittrue.graph.model import Model
from bittrue.simulator import probes
from bittrue.simulator.builds.equivalence import steps_after_products
from bittrue.simulator.builds.other_devices import give_same_outputs, layers_computed_differently
from bittrue.simulator.engines.registry import open_engine
from bittrue.simulator.golden.vectors import float32_faults
from bittrue.simulator.golden.vectors.at_outputs import aims
from bittrue.simulator.golden.vectors.at_outputs.descent import descend
from bittrue.simulator.golden.vectors.at_outputs.findings import OutputExaminer, rows_that_differ
from bittrue.simulator.golden.vectors.faults import LOWER, SINGLE_ROUNDING, UPPER, operand_range
from bittrue.simulator.golden.vectors.findings import Findings

_VALUE_COST = 100  # of handling one activation, in multiply-accumulates, which the budgets count too
_DESCENT_BUDGET = 1e10  # of the interpreter, for each kind of aim
_TRIAL_BUDGET = 3e11  # of the fastest engine, for each device
_WITNESS_BUDGET = 1e10  # of the fastest engine, for each layer
_NOISE_BUDGET = 3e9
_MOST_NOISE = 256  # inputs
_STEPS = 24
_FEWEST_STEPS = 6
_MOST_ROWS = 16  # that descend
_MOST_TRIALS = 2**17
_VALUES_IN_TRIALS = 2**20  # of the inputs that are tried at once
_MOST_WITNESSES = 64  # in a layer
_MOST_STEERED_LAYERS = 4
_WANTED_HITS = 4  # inputs that expose a device


def _cost_of_one_input(graph: Graph) -> int:
    return graph.multiplications + _VALUE_COST * sum(math.prod(value.shape) for value in graph.values.values())


def varied_noise(model: Model) -> Batch:
    """As many candidates as can be examined in every layer, in the model's types."""
    count = int(np.clip(_NOISE_BUDGET // _cost_of_one_input(model.graph), 4, _MOST_NOISE))
    return probes.as_model_inputs(model, probes.varied(model.input_shapes, count))


def _rows_of(batch: Batch, rows: np.ndarray | slice) -> Batch:
    return tuple(values[rows] for values in batch)


def _witnesses(own: Layer, other: Layer) -> list[aims.AtAccumulator]:
    """An aim for any witness of the layer, and one for those of its highest result, which a softmax shows best.

    There are none unless the layer has weights, and the places where its result steps up are known for both builds.
    """
    nodes = [node for layer in (own, other) for node in layer.body if isinstance(node.op, ops.Weighted)]
    if len(nodes) != 2:
        return []
    own_steps, other_steps = (steps_after_products(node.op) for node in nodes if isinstance(node.op, ops.Weighted))
    if own_steps is None or other_steps is None or np.array_equal(own_steps, other_steps):
        return []
    levels, channels = np.nonzero(own_steps != other_steps)
    accumulators = np.minimum(own_steps, other_steps)[levels, channels]
    any_level = np.random.default_rng(0).permutation(len(levels))[:_MOST_WITNESSES]
    highest = np.flatnonzero(levels == levels.max())[:_MOST_WITNESSES]
    return [aims.AtAccumulator(nodes[0], channels[kept], accumulators[kept]) for kept in (any_level, highest)]


def _steering_aims(graph: Graph, other: Graph) -> list[aims.AtAccumulator]:
    """For the layers nearest to the outputs, from which a difference has the best chance of getting there."""
    differing = set(layers_computed_differently(graph, other))
    pairs = [(own, theirs) for own, theirs in zip(graph.layers, other.layers) if own.name in differing]
    return [aim for own, theirs in pairs[-_MOST_STEERED_LAYERS:] for aim in _witnesses(own, theirs)]


def _open_limits(graph: Graph, known: Findings) -> list[aims.AtAccumulator]:
    """For each clamp behind weights that no input has passed so far."""
    found = []
    for node in graph.nodes:
        if isinstance(node.op, ops.Weighted) and node.op.rescale and node.op.rescale.clamp and node.layer:
            for corner in (UPPER, LOWER):
                flags = known.corners.get((node.layer, corner))
                if flags is not None and not flags.any():
                    found.append(aims.past_limit(node, is_upper=corner == UPPER))
    return found


def _open_roundings(graph: Graph, known: Findings) -> list[aims.AtAccumulator]:
    """For each float32 multiplier behind weights that no input has told from an exact product so far."""
    found = []
    for node in graph.nodes:
        flags = known.faults.get((node.layer or "", SINGLE_ROUNDING))
        rescale = node.op.rescale if isinstance(node.op, ops.Weighted) else None
        if flags is None or flags.any() or rescale is None or rescale.multiplier.rounding != ops.Rounding.FLOAT32:
            continue
        channels, accumulators = float32_faults.witnesses(rescale, ops.Rounding.ONCE, operand_range(graph, node))
        if len(channels) and len(rescale.multiplier.fractions) == 1:  # which serves every channel
            every_channel = np.arange(node.value.shape[-1 if isinstance(node.op, ops.Linear) else 0])
            channels, accumulators = (grid.ravel() for grid in np.meshgrid(every_channel, accumulators))
        if len(channels):
            kept = np.random.default_rng(0).permutation(len(channels))[:_MOST_WITNESSES]
            found.append(aims.AtAccumulator(node, channels[kept], accumulators[kept]))
    return found


class _Search:
    """Its inputs are int8, whatever the model takes."""

    def __init__(self, model: Model, examiner: OutputExaminer) -> None:
        self._model = model
        self._examiner = examiner
        self._random = np.random.default_rng(0)
        self._responsive = aims.responsive_outputs(model.graph)
        self._cost = _cost_of_one_input(model.graph)
        affordable = int(_DESCENT_BUDGET // self._cost)
        self._rows = int(np.clip(affordable // _STEPS, 2, _MOST_ROWS))
        self._steps = int(np.clip(affordable // self._rows, _FEWEST_STEPS, _STEPS))

    def _around(self, centres: Batch, count: int) -> Batch:
        """Inputs near these, in turn. From one to the next, between one value and all of them move by a step."""
        nearby = _rows_of(centres, np.arange(count) % len(centres[0]))
        size = sum(values[0].size for values in nearby)
        shares = 2.0 ** -self._random.integers(0, size.bit_length(), count)
        moved = []
        for values in nearby:
            draws = self._random.random(values.shape, np.float32)
            share = shares.reshape(-1, *[1] * (values.ndim - 1))
            steps = (draws < share / 2).astype(np.int16) - (draws > 1 - share / 2)
            moved.append(np.clip(values + steps, LOWEST, HIGHEST).astype(np.int8))
        return tuple(moved)

    def responsive(self, count: int) -> Batch:
        """At least so many. Where descending to each would take too long, the rest lie around the first."""
        starts = probes.varied(self._model.input_shapes, self._rows, seed=3)
        found = descend(self._model, starts, self._responsive, self._steps)
        return found if count <= self._rows else probes.join(found, self._around(found, count - self._rows))

    def past_limits(self, known: Findings) -> list[Batch]:
        open_limits = _open_limits(self._model.graph, known)[-self._rows :]
        starts = probes.varied(self._model.input_shapes, self._rows, seed=4)
        return [
            descend(self._model, _rows_of(starts, slice(row, row + 1)), [aim], self._steps)
            for row, aim in enumerate(open_limits)
        ]

    def _at_witness(self, aim: aims.AtAccumulator, trial_count: int) -> Batch:
        """At most one input, for which the aim's node gives other values with an exact product."""
        graph = self._model.graph
        op = aim.node.op
        assert isinstance(op, ops.Weighted) and op.rescale is not None
        exact_op = replace(op, rescale=float32_faults.in_fixed_point(op.rescale, ops.Rounding.ONCE))
        exact = replace(aim.node, name=f"{aim.tensor}/exact", op=exact_op, layer=None)
        both = Graph(graph.inputs, (*graph.needed_for([aim.tensor]), exact), (Output(aim.tensor), Output(exact.name)))
        engine = open_engine(Model.of(both, self._model.target), threads=1)
        centres = descend(self._model, probes.varied(self._model.input_shapes, 2, seed=5), [aim], self._steps)
        trials = self._around(centres, trial_count)
        own, other = engine.run(probes.as_model_inputs(self._model, trials)).outputs
        return _rows_of(trials, np.flatnonzero(rows_that_differ([own], [other]))[:1])

    def at_witnesses(self, known: Findings) -> list[Batch]:
        open_roundings = _open_roundings(self._model.graph, known)[: self._rows]
        input_size = sum(map(math.prod, self._model.input_shapes))
        affordable = min(_WITNESS_BUDGET // self._cost, _VALUES_IN_TRIALS // input_size)
        return [self._at_witness(aim, int(np.clip(affordable, _MOST_ROWS, 2048))) for aim in open_roundings]

    def _hits(self, device: str, trials: Batch) -> Batch:
        typed = probes.as_model_inputs(self._model, trials)
        own = self._examiner.own_engine.run(typed).outputs
        return _rows_of(trials, rows_that_differ(own, self._examiner.engines[device].run(typed).outputs))

    def _steered(self, device: str, responsive: Batch) -> list[Batch]:
        """Inputs that are responsive, and have an accumulator near a witness."""
        steering = _steering_aims(self._model.graph, self._examiner.others.differing[device].graph)
        starts = _rows_of(responsive, slice(max(1, self._rows // max(len(steering), 4))))
        responsive_enough = aims.responsive_outputs(self._model.graph, rivals=2)
        return [descend(self._model, starts, [aim, *responsive_enough], 2 * self._steps) for aim in steering]

    def exposing(self, device: str, responsive: Batch) -> list[Batch]:
        """Inputs on which the device gives other outputs. Rounds of trials take turns with each kind of start."""
        centres = [*self._steered(device, responsive), responsive]
        shapes = self._model.input_shapes
        total = int(np.clip(_TRIAL_BUDGET // self._cost, _MOST_ROWS, _MOST_TRIALS))
        at_once = int(np.clip(_VALUES_IN_TRIALS // sum(map(math.prod, shapes)), 1, max(total // 16, 1)))
        found: list[Batch] = []
        for index in range(total // at_once):
            turn = index % (len(centres) + 1)
            trials = (
                self._around(centres[turn], at_once) if turn < len(centres) else probes.uniform(shapes, at_once, index)
            )
            found.append(_rows_of(self._hits(device, trials), slice(_WANTED_HITS)))
            if sum(len(hits[0]) for hits in found) >= _WANTED_HITS:
                break
        return found

    def count_exposing(self, device: str, candidates: Batch) -> int:
        return len(self._hits(device, candidates)[0])


def _distinct(batch: Batch) -> Batch:
    rows = np.hstack([values.reshape(len(values), -1) for values in batch])
    first_by_content = {row.tobytes(): index for index, row in reversed(list(enumerate(rows)))}
    return _rows_of(batch, np.array(sorted(first_by_content.values())))


def search(model: Model, examiner: OutputExaminer, known: Findings, count: int) -> Batch:
    """Candidates for a set of `count` vectors, in the model's types. `known` is what the other candidates show."""
    state = _Search(model, examiner)
    responsive = state.responsive(count)
    found = probes.join(responsive, *state.past_limits(known), *state.at_witnesses(known))
    searched: list[Graph] = []
    for device, other in examiner.others.differing.items():
        is_like_an_earlier = any(give_same_outputs(earlier, other.graph) for earlier in searched)
        if state.count_exposing(device, found) < _WANTED_HITS and not is_like_an_earlier:
            found = probes.join(found, *state.exposing(device, responsive))
            searched.append(other.graph)
    return probes.as_model_inputs(model, _distinct(found))
