"""Choosing the few inputs that expose the most."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bittrue.files import warn
from bittrue.files.values import Batch, shapes_of
from bittrue.graph.graph import Graph
from bittrue.graph.model import Model
from bittrue.simulator import probes
from bittrue.simulator.golden.finding import MOST_VECTORS
from bittrue.simulator.golden.vectors import faults
from bittrue.simulator.golden.vectors.faults import Findings

_MOST_CANDIDATES = 64  # of the user's, where not all can be kept
_BASELINE_SEED = 1
_SEARCHED_MACS = 10**9


@dataclass(frozen=True)
class Vectors:
    inputs: Batch
    origins: list[str]  # of each: "user", "extreme", "random" or "search"
    coverage: dict[str, Any] | None  # None for a model that has no graph


def measure(graph: Graph, inputs: Batch, findings: Findings | None = None) -> dict[str, Any]:
    baseline = probes.in_types(Model.of(graph), probes.uniform(shapes_of(inputs), len(inputs[0]), _BASELINE_SEED))
    return faults.summarize(findings or faults.examine(graph, inputs), faults.examine(graph, baseline))


def _cover(findings: Findings, chosen: list[int], candidates: range, count: int) -> list[int]:
    """Add candidates while any shows something new: faults before corners, and corners before channels."""
    columns = [*findings.faults.values(), *findings.corners.values(), *findings.channels.values()]
    shows = np.column_stack(columns)
    worth = np.ones(shows.shape[1])
    worth[: len(findings.faults) + len(findings.corners)] = 1e5
    worth[: len(findings.faults)] = 1e9
    chosen = list(chosen)
    while candidates and len(chosen) < count and (gains := shows[candidates] @ (worth * ~shows[chosen].any(0))).any():
        chosen.append(candidates[int(gains.argmax())])
    return chosen


def _filled(chosen: list[int], spare: list[int], count: int) -> list[int]:
    return list(dict.fromkeys([*chosen, *spare]))[:count]


def _search(model: Model, pool: Batch, findings: Findings) -> Batch:
    if model.target.is_standard:  # whose faults are matters of chance, so many kinds of input are tried
        count = int(np.clip(_SEARCHED_MACS // (model.graph.multiplications + 1), 4, 256))
        return probes.in_types(model, probes.varied(model.input_shapes, count))
    from bittrue.simulator.golden.vectors.search import search  # which needs torch

    return search(model.graph, pool, findings)


def choose(model: Model, given: Batch, count: int) -> Vectors:
    """All of `given` are kept if they fit in `count`; otherwise half of the vectors are theirs."""
    kept = len(given[0]) if len(given[0]) <= count else (count + 1) // 2
    if kept < len(given[0]):
        remedy = f" --vectors keeps more, up to {MOST_VECTORS:,}." if count < MOST_VECTORS else ""
        warn(f"more inputs are given than the {count} vectors to keep, so {kept} of them are kept.{remedy}")
    shapes = model.input_shapes
    parts = {
        "user": tuple(x[: max(kept, _MOST_CANDIDATES)] for x in given),
        "extreme": probes.in_types(model, probes.extremes(shapes)),
        "random": probes.in_types(
            model, probes.join(probes.noise(shapes), probes.uniform(shapes, count, _BASELINE_SEED))
        ),
    }
    pool, users = probes.join(*parts.values()), range(len(parts["user"][0]))
    spare = list(range(len(users), len(pool[0])))
    if not model.has_graph:
        rows, coverage = _filled(list(users[:kept]), spare, count), None
    else:
        graph = model.graph
        findings = faults.examine(graph, pool)
        if kept < count and len((found := _search(model, pool, findings))[0]):
            parts["search"], pool = found, probes.join(pool, found)
            findings = faults.join([findings, faults.examine(graph, found)])
        rows = _filled(_cover(findings, [], users, kept), list(users), kept)
        others = range(len(users), len(pool[0]))
        # Where there is room, the inputs that are all lowest and all highest are kept whatever they show.
        rows = _filled(_cover(findings, rows, others, max(kept, count - 2 * (count >= kept + 8))), spare, count)
        rows.sort()
        coverage = measure(graph, tuple(x[rows] for x in pool), findings.select(rows))
    origins = [origin for origin, batch in parts.items() for _ in batch[0]]
    return Vectors(tuple(x[rows] for x in pool), [origins[row] for row in rows], coverage)
