"""Check a board's results against a set, and name the build that they point to."""

from collections.abc import Callable

import numpy as np

from bittrue.files import PathLike
from bittrue.graph.model import Model
from bittrue.simulator.builds.rereading import network_of
from bittrue.simulator.compare.board import causes
from bittrue.simulator.compare.board.judging import Expected, judge
from bittrue.simulator.compare.board.reading import read_results
from bittrue.simulator.compare.board.results import Wanted
from bittrue.simulator.compare.results import Check
from bittrue.simulator.golden.header import chip_outputs
from bittrue.simulator.golden.sources import stored_standard_model
from bittrue.simulator.golden.store import GoldenSet


def _expected(golden: GoldenSet) -> Expected:
    recorded = golden.expected
    if not golden.has_simulate_mode:
        return Expected(recorded.outputs, layers=recorded.layers)
    float_tails = [index for index in golden.hosted_outputs if recorded.outputs[index].dtype.kind == "f"]
    unscaled = chip_outputs(golden)
    for index in float_tails:
        unscaled[index] = recorded.outputs[index]
    return Expected(unscaled, recorded.outputs, recorded.layers, float_tails)


def _model_with_operators(golden: GoldenSet, load_recorded_model: Callable[[], Model | None]) -> Model:
    """The set's stored model has its operators' definitions, unless it is of format 2. Then only its source has."""
    stored = stored_standard_model(golden)
    return stored if network_of(stored) is not None else load_recorded_model() or stored


def check_board(
    golden: GoldenSet,
    path: PathLike,
    partial: bool,
    scaled: bool | None,
    load_recorded_model: Callable[[], Model | None],
) -> tuple[Check, int]:
    """The check, and the number of results in it. `scaled` says whether a dump includes the final scale."""
    in_header = chip_outputs(golden)
    is_wide = golden.has_simulate_mode and in_header[0].dtype != np.int8
    results = read_results(path, Wanted.like(in_header, golden.count), partial, is_wide)
    check = judge(results, _expected(golden), partial, scaled)
    if not golden.has_simulate_mode:
        causes.name_builds(check, _model_with_operators(golden, load_recorded_model), golden.inputs, results, partial)
    return check, len(results.vectors)
