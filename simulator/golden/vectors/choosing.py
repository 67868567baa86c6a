"""Choosing the few inputs that expose the most.

The candidates are the user's inputs, extremes, seeded noise and the results of a search. Each is examined for the
faults that it exposes, and a greedy cover then keeps those that add most. For a standard int8 network, what a
vector shows at the outputs counts too: `at_outputs/` has that search and that measure.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bittrue.files import warn
from bittrue.files.values import Batch, spread
from bittrue.graph.model import Model
from bittrue.simulator import probes
from bittrue.simulator.golden.vectors.at_outputs import search as output_search
from bittrue.simulator.golden.vectors.at_outputs.findings import OutputExaminer, OutputFindings
from bittrue.simulator.golden.vectors.count import MOST_VECTORS
from bittrue.simulator.golden.vectors.findings import Examiner, Findings, join, summarize

_MOST_USER_CANDIDATES = 64  # where not all of the user's inputs can be kept
_BASELINE_SEED = 1
# In the cover, each of these outweighs any number of the next: a pair of devices that is told apart, a fault, a corner,
# and a channel. A vector's merit at the outputs ranks first above the faults, and then below them.
_DEVICE_WORTH, _FAULT_WORTH, _CORNER_WORTH, _CHANNEL_WORTH = 1e15, 1e9, 1e5, 1.0
_LEADING_MERIT_WORTH, _TRAILING_MERIT_WORTH = 1e12, 1e7
_MERIT_GRADES = 10  # of the share of the outputs that is not saturated


@dataclass(frozen=True)
class Vectors:
    inputs: Batch
    origins: list[str]  # of each: "user", "extreme", "random" or "search"
    coverage: dict[str, Any] | None  # None for a model that has no graph


def _coverage(
    model: Model, examiner: Examiner, inputs: Batch, findings: Findings, at_outputs: OutputExaminer | None
) -> dict[str, Any]:
    baseline = probes.as_model_inputs(model, probes.uniform(model.input_shapes, len(inputs[0]), _BASELINE_SEED))
    coverage = summarize(findings, examiner.examine(baseline))
    if at_outputs is not None:
        coverage["outputs"] = at_outputs.summarize(inputs, baseline)
    return coverage


def _output_examiner(model: Model) -> OutputExaminer | None:
    return None if model.target.has_simulate_mode else OutputExaminer(model)


def measure(model: Model, inputs: Batch) -> dict[str, Any]:
    """The coverage of these inputs, beside that of as many random ones."""
    examiner = Examiner(model)
    return _coverage(model, examiner, inputs, examiner.examine(inputs), _output_examiner(model))


class _Cover:
    """Picks rows of the candidates greedily."""

    def __init__(self, findings: Findings, at_outputs: OutputFindings | None) -> None:
        devices = [*at_outputs.exposed.values(), *at_outputs.between_others] if at_outputs else []
        kinds = [
            (devices, _DEVICE_WORTH),
            (findings.faults.values(), _FAULT_WORTH),
            (findings.corners.values(), _CORNER_WORTH),
            (findings.channels.values(), _CHANNEL_WORTH),
        ]
        columns = [(flags.reshape(len(flags), -1), worth) for of_kind, worth in kinds for flags in of_kind]
        self._shows = np.hstack([flags for flags, _ in columns])
        self._worth = np.concatenate([np.full(flags.shape[1], worth) for flags, worth in columns])
        self._merit = np.zeros(len(self._shows))
        if at_outputs is not None:  # a vector has merit however many others show the same
            unsaturated = 1 - at_outputs.saturated / at_outputs.size
            self._merit = np.ceil(_MERIT_GRADES * unsaturated) + _MERIT_GRADES * sum(at_outputs.exposed.values())

    def extend(self, chosen: list[int], candidates: range, count: int, merit_worth: float) -> list[int]:
        """Add the candidate that gains most, until there are `count` rows or none gains anything."""
        chosen = list(chosen)
        while candidates and len(chosen) < count:
            is_new = ~self._shows[chosen].any(0)
            merit = self._merit.copy()
            merit[chosen] = 0
            gains = self._shows[candidates] @ (self._worth * is_new) + merit_worth * merit[candidates]
            if not gains.any():
                break
            chosen.append(candidates[int(gains.argmax())])
        return chosen


def _filled_up(chosen: list[int], spare: range, count: int) -> list[int]:
    return list(dict.fromkeys([*chosen, *spare]))[:count]


def _search_for_chip(model: Model, seeds: Batch, findings: Findings) -> Batch:
    from bittrue.simulator.golden.vectors.search import search  # this needs torch

    return search(model.graph, seeds, findings)


class _Pool:
    """The candidates, with the origin of each and, for a model that has a graph, what each shows in the layers."""

    def __init__(self, examiner: Examiner | None) -> None:
        self._examiner = examiner
        self._batches: list[Batch] = []
        self._findings: list[Findings] = []
        self.origins: list[str] = []

    def add(self, origin: str, batch: Batch) -> None:
        self._batches.append(batch)
        self.origins += [origin] * len(batch[0])
        if self._examiner is not None and len(batch[0]):
            self._findings.append(self._examiner.examine(batch))

    @property
    def inputs(self) -> Batch:
        return probes.join(*self._batches)

    @property
    def findings(self) -> Findings:
        return join(self._findings)


def _add_searched(pool: _Pool, model: Model, at_outputs: OutputExaminer | None, count: int) -> None:
    if at_outputs is None:
        pool.add("search", _search_for_chip(model, pool.inputs, pool.findings))
    else:
        pool.add("search", output_search.varied_noise(model))
        pool.add("search", output_search.search(model, at_outputs, pool.findings, count))


def _best_rows(pool: _Pool, at_outputs: OutputExaminer | None, quota: int, count: int) -> list[int]:
    """`quota` of them are the user's."""
    cover = _Cover(pool.findings, at_outputs.examine(pool.inputs) if at_outputs else None)
    user_rows = range(pool.origins.count("user"))
    other_rows = range(len(user_rows), len(pool.origins))
    rows = _filled_up(cover.extend([], user_rows, quota, _TRAILING_MERIT_WORTH), user_rows, quota)
    if at_outputs is None:
        # Where there is room, two places are left for the first of the other rows: all lowest, and all highest.
        reserved = 2 if count >= quota + 8 else 0
        rows = cover.extend(rows, other_rows, count - reserved, merit_worth=0)
    else:
        for_layers = (count - quota) // 4  # these places go to the faults that only the layers' values expose
        rows = cover.extend(rows, other_rows, count - for_layers, _LEADING_MERIT_WORTH)
        rows = cover.extend(rows, other_rows, count, _TRAILING_MERIT_WORTH)
    return _filled_up(rows, other_rows, count)


def _user_quota(given: int, count: int) -> int:
    """All of the user's inputs are kept if they fit. Otherwise half of the vectors are theirs."""
    if given <= count:
        return given
    quota = (count + 1) // 2
    remedy = f" --vectors keeps more, up to {MOST_VECTORS:,}." if count < MOST_VECTORS else ""
    warn(f"more inputs are given than the {count} vectors to keep, so {quota} of them are kept.{remedy}")
    return quota


def _user_candidates(given: Batch, quota: int) -> Batch:
    """The first candidates win ties and fill spare places. So, if not all are kept, they are shuffled."""
    total = len(given[0])
    if total == quota:
        return given
    candidates = spread([given], total, max(quota, _MOST_USER_CANDIDATES))
    order = np.random.default_rng(0).permutation(len(candidates[0]))
    return tuple(x[order] for x in candidates)


def choose(model: Model, given: Batch, count: int) -> Vectors:
    quota = _user_quota(len(given[0]), count)
    shapes = model.input_shapes
    noise = probes.join(probes.noise(shapes), probes.uniform(shapes, count, _BASELINE_SEED))
    examiner = Examiner(model) if model.has_graph else None
    pool = _Pool(examiner)
    pool.add("user", _user_candidates(given, quota))
    pool.add("extreme", probes.as_model_inputs(model, probes.extremes(shapes)))
    pool.add("random", probes.as_model_inputs(model, noise))
    pool.add("extreme", probes.near_ties(model))
    if examiner is None:
        spare_rows = range(pool.origins.count("user"), len(pool.origins))
        rows = _filled_up(list(range(quota)), spare_rows, count)
        return Vectors(tuple(x[rows] for x in pool.inputs), [pool.origins[row] for row in rows], coverage=None)

    at_outputs = _output_examiner(model)
    if quota < count:
        _add_searched(pool, model, at_outputs, count)
    rows = sorted(_best_rows(pool, at_outputs, quota, count))
    inputs = tuple(x[rows] for x in pool.inputs)
    coverage = _coverage(model, examiner, inputs, pool.findings.select(rows), at_outputs)
    return Vectors(inputs, [pool.origins[row] for row in rows], coverage)
