"""Choosing the few inputs that expose the most.

The candidates are the user's inputs, extremes, seeded noise and the results of a search. Each is examined for the
faults that it exposes, and a greedy cover then keeps those that add most.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bittrue.files import warn
from bittrue.files.values import Batch
from bittrue.graph.model import Model
from bittrue.simulator import probes
from bittrue.simulator.golden.vectors.count import MOST_VECTORS
from bittrue.simulator.golden.vectors.findings import Examiner, Findings, join, summarize

_MOST_USER_CANDIDATES = 64  # where not all of the user's inputs can be kept
_BASELINE_SEED = 1
_NOISE_SEARCH_MACS = 10**9
# In the cover, one fault outweighs any number of corners, and one corner any number of channels.
_FAULT_WORTH, _CORNER_WORTH, _CHANNEL_WORTH = 1e9, 1e5, 1.0


@dataclass(frozen=True)
class Vectors:
    inputs: Batch
    origins: list[str]  # of each: "user", "extreme", "random" or "search"
    coverage: dict[str, Any] | None  # None for a model that has no graph


def _coverage(model: Model, examiner: Examiner, findings: Findings, count: int) -> dict[str, Any]:
    baseline = probes.as_model_inputs(model, probes.uniform(model.input_shapes, count, _BASELINE_SEED))
    return summarize(findings, examiner.examine(baseline))


def measure(model: Model, inputs: Batch) -> dict[str, Any]:
    """The coverage of these inputs, beside that of as many random ones."""
    examiner = Examiner(model)
    return _coverage(model, examiner, examiner.examine(inputs), len(inputs[0]))


def _cover(findings: Findings, chosen: list[int], candidates: range, count: int) -> list[int]:
    """Add the candidate that shows most that is new, until there are `count` rows or none shows anything new."""
    shows = np.column_stack([*findings.faults.values(), *findings.corners.values(), *findings.channels.values()])
    worth = np.full(shows.shape[1], _CHANNEL_WORTH)
    worth[: len(findings.faults) + len(findings.corners)] = _CORNER_WORTH
    worth[: len(findings.faults)] = _FAULT_WORTH
    chosen = list(chosen)
    while candidates and len(chosen) < count:
        is_new = ~shows[chosen].any(0)
        gains = shows[candidates] @ (worth * is_new)
        if not gains.any():
            break
        chosen.append(candidates[int(gains.argmax())])
    return chosen


def _filled_up(chosen: list[int], spare: range, count: int) -> list[int]:
    return list(dict.fromkeys([*chosen, *spare]))[:count]


def _search(model: Model, seeds: Batch, findings: Findings) -> Batch:
    """Further candidates. The gradient search runs on the layers of simulate mode, and needs torch."""
    if model.target.has_simulate_mode:
        from bittrue.simulator.golden.vectors.search import search

        return search(model.graph, seeds, findings)
    count = int(np.clip(_NOISE_SEARCH_MACS // (model.graph.multiplications + 1), 4, 256))
    return probes.as_model_inputs(model, probes.varied(model.input_shapes, count))


def _user_quota(given: int, count: int) -> int:
    """All of the user's inputs are kept if they fit. Otherwise half of the vectors are theirs."""
    if given <= count:
        return given
    quota = (count + 1) // 2
    remedy = f" --vectors keeps more, up to {MOST_VECTORS:,}." if count < MOST_VECTORS else ""
    warn(f"more inputs are given than the {count} vectors to keep, so {quota} of them are kept.{remedy}")
    return quota


def choose(model: Model, given: Batch, count: int) -> Vectors:
    quota = _user_quota(len(given[0]), count)
    shapes = model.input_shapes
    noise = probes.join(probes.noise(shapes), probes.uniform(shapes, count, _BASELINE_SEED))
    by_origin = {
        "user": tuple(x[: max(quota, _MOST_USER_CANDIDATES)] for x in given),
        "extreme": probes.as_model_inputs(model, probes.extremes(shapes)),
        "random": probes.as_model_inputs(model, noise),
    }
    pool = probes.join(*by_origin.values())
    user_rows = range(len(by_origin["user"][0]))
    spare_rows = range(len(user_rows), len(pool[0]))

    if not model.has_graph:
        rows = _filled_up(list(user_rows[:quota]), spare_rows, count)
        coverage = None
    else:
        examiner = Examiner(model)
        findings = examiner.examine(pool)
        found = _search(model, pool, findings) if quota < count else None
        if found is not None and len(found[0]):
            by_origin["search"] = found
            pool = probes.join(pool, found)
            findings = join([findings, examiner.examine(found)])
        rows = _filled_up(_cover(findings, [], user_rows, quota), user_rows, quota)
        # Where there is room, two places are left for the first spare rows: all lowest, and all highest.
        reserved = 2 if count >= quota + 8 else 0
        rows = _cover(findings, rows, range(len(user_rows), len(pool[0])), max(quota, count - reserved))
        rows = sorted(_filled_up(rows, spare_rows, count))
        coverage = _coverage(model, examiner, findings.select(rows), len(rows))

    origins = [origin for origin, batch in by_origin.items() for _ in batch[0]]
    return Vectors(tuple(x[rows] for x in pool), [origins[row] for row in rows], coverage)
