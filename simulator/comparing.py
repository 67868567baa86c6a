"""Compare a model that is a Python object: choose the inputs, and the kind of comparison that `against` calls for."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bittrue.files import InputError, PathLike
from bittrue.files.values import Batch
from bittrue.graph.model import Model
from bittrue.graph.stream import require_one_input
from bittrue.simulator import probes
from bittrue.simulator.compare import comparison
from bittrue.simulator.compare.against import holds_results
from bittrue.simulator.compare.board import with_model
from bittrue.simulator.compare.results import Comparison
from bittrue.simulator.loading.objects import AnyModel, as_model, batches_for, example_for


def _counted(model: Model, inputs: Any) -> Iterator[Batch]:
    count = 0
    for batch in batches_for(model, inputs):
        count += len(batch[0])
        require_one_input(model, count)
        yield batch


def compare(model: AnyModel, example: Any, against: PathLike | None, inputs: Any, partial: bool) -> Comparison:
    """The steps of `bittrue.compare`, which documents the arguments."""
    batch = example_for(model, example)
    opened = as_model(model, batch)
    batches = [batch, probes.default_inputs(opened)] if inputs is None else _counted(opened, inputs)
    if inputs is None:
        require_one_input(opened, len(batch[0]))
    if against is not None and holds_results(Path(against)):
        if inputs is None and example is None:
            raise InputError(f"{against}: holds a board's results. Give the inputs that it ran, in `inputs`.")
        board_inputs = [batch] if inputs is None else list(batches)
        return with_model.compare(opened, lambda: iter(board_inputs), Path(against), partial, scaled=None)
    if partial:
        raise InputError("partial=True is for a board's results, in `against`. Leave it out.")
    return comparison.compare(opened, batches, against)
