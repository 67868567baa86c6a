"""The vectors of a model with state: one sequence that is long enough to fill the state.

The user's inputs come first, in their order. The rest is noise, which a search changes until the outputs vary: a board
shows nothing else, and a detector answers plain noise with the same value at every step.
"""

from dataclasses import replace

import numpy as np

from bittrue.files import warn
from bittrue.files.values import Array, Batch
from bittrue.graph.graph import Output
from bittrue.graph.model import Model
from bittrue.graph.passes.states import steps_to_fill
from bittrue.simulator import probes
from bittrue.simulator.engines.registry import open_engine
from bittrue.simulator.golden.vectors.choosing import Vectors, measure
from bittrue.simulator.golden.vectors.count import MOST_VECTORS

_STEPS_WHEN_FULL = 16  # at least so many vectors find the state full
_MOST_TRIALS = 1500
_SEARCH_VALUES = 10**9  # computed in all trials together
_VALUES_PER_NODE = 500  # that take as long as starting a node does
_GUIDING_LAYERS = 3  # the last ones. They still vary where a softmax or a logistic function is saturated
_SPARE_INPUTS = 64


class _Variety:
    """Scores a sequence by how many values each output takes over its steps, and then by the last layers' spread."""

    def __init__(self, model: Model, given: Batch) -> None:
        graph = model.graph
        self._model = model
        self._given = given
        self._output_count = len(graph.outputs)
        layers = [node.name for node in graph.needed_for(y.tensor for y in graph.outputs) if node.ends_layer]
        guiding = [Output(name) for name in layers[-_GUIDING_LAYERS:]]
        watched = Model.of(replace(graph, outputs=(*graph.outputs, *guiding)), model.target, sequence=True)
        self._engine = open_engine(watched, threads=1)

    def sequence(self, noise: Batch) -> Batch:
        return probes.join(self._given, probes.as_model_inputs(self._model, noise))

    def __call__(self, noise: Batch) -> tuple[int, float]:
        results = self._engine.restarted(sequence=True).run(self.sequence(noise)).outputs
        distinct = sum(np.count_nonzero(np.diff(np.sort(y, axis=0), axis=0)) for y in results[: self._output_count])
        spread = sum(float(np.ptp(y.astype(np.float64), axis=0).mean()) for y in results)
        return int(distinct), spread


def _changed(x: Array, spare: Array, steps: slice, generator: np.random.Generator) -> Array:
    """Either these steps are replaced, or one band of their values gets louder or fainter."""
    changed = x.copy()
    if generator.random() < 0.2:
        changed[steps] = spare[generator.integers(len(spare))]
        return changed
    flat = changed.reshape(len(x), -1, x.shape[-1] if x.ndim > 1 else 1)
    start = int(generator.integers(flat.shape[2]))
    band = flat[steps, :, start : start + int(generator.integers(1, flat.shape[2] // 4 + 2))]
    band[...] = (band.astype(np.int16) + generator.integers(-96, 97)).clip(-128, 127)
    return changed


def _searched(model: Model, given: Batch, count: int) -> Batch:
    """The given inputs, and `count` more."""
    variety = _Variety(model, given)
    graph = model.graph
    length = len(given[0]) + count
    cost = length * (graph.multiplications // 16 + _VALUES_PER_NODE * len(graph.nodes))
    all_distinct = (length - 1) * sum(int(np.prod(graph.values[y.tensor].shape)) for y in graph.outputs)
    generator = np.random.default_rng(0)
    spare = probes.join(probes.default_batch(model.input_shapes), probes.varied(model.input_shapes, _SPARE_INPUTS, 3))
    best = probes.varied(model.input_shapes, count)
    best_score = variety(best)
    for _ in range(min(_MOST_TRIALS, _SEARCH_VALUES // cost)):
        if 2 * best_score[0] >= all_distinct:
            break
        start = int(generator.integers(count))
        steps = slice(start, start + int(generator.integers(1, 9)))
        trial = tuple(_changed(x, others, steps, generator) for x, others in zip(best, spare))
        score = variety(trial)
        if score >= best_score:
            best, best_score = trial, score
    return variety.sequence(best)


def choose(model: Model, given: Batch, count: int) -> Vectors:
    """There are `count` vectors, or as many more as it takes to fill the state."""
    needed = steps_to_fill(model.graph) + _STEPS_WHEN_FULL
    if needed > MOST_VECTORS:
        warn(f"filling the state and testing it takes up to {needed:,} inputs, and a set holds {MOST_VECTORS:,}.")
    count = min(max(count, needed), MOST_VECTORS)
    if len(given[0]) > count:
        remedy = f" --vectors keeps more, up to {MOST_VECTORS:,}." if count < MOST_VECTORS else ""
        warn(f"more inputs are given than the {count} vectors to keep, so the first {count} are kept.{remedy}")
    kept = tuple(x[:count] for x in given)
    missing = count - len(kept[0])
    inputs = _searched(model, kept, missing) if missing else kept
    return Vectors(inputs, ["user"] * len(kept[0]) + ["search"] * missing, measure(model, inputs))
