"""Open the metric that a user names, which may be a function in a Python file."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from bittrue.importer.source import split_source
from bittrue.simulator.analysis.metrics import Scoring
from bittrue.simulator.loading.provided_modules import provided


def _names_a_file(metric: Any) -> bool:
    if not isinstance(metric, str):
        return False
    path, _ = split_source(metric)
    return path.suffix.lower() == ".py"


@contextmanager
def open_scoring(
    metric: Any, ignore_label: int | None, unfold: int, threshold: float | None = None
) -> Iterator[Scoring]:
    """For `FILE.py:NAME`, the files beside that one can be imported for as long as the context lasts."""
    if not _names_a_file(metric):
        yield Scoring(metric, ignore_label, unfold, threshold)
        return
    from bittrue.importer.model_file import functions

    with functions.metric(metric, provided()) as own_metric:
        yield Scoring(own_metric, ignore_label, unfold, threshold)
