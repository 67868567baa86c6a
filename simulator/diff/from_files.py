"""Read a description and choose its weights and the inputs, for a comparison with a model that is open."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from bittrue.files import InputError, PathLike, values
from bittrue.graph.model import Model
from bittrue.importer.checkpoint.reader import as_checkpoint, read_checkpoint
from bittrue.layers.capture.captured import Captured
from bittrue.simulator import probes
from bittrue.simulator.diff.diffing import diff
from bittrue.simulator.diff.result import Diff
from bittrue.simulator.loading.objects import batches_for, example_for
from bittrue.targets.max7800x.description_file import read_description
from bittrue.targets.max7800x.devices import device_of

_OWN_WEIGHTS = (
    "The description took the module's own weights, in the order of its state_dict. To check the file that the "
    "generator will read, name that as description_checkpoint."
)


def batches_to_compare(model: Model, example: Any, inputs: Any) -> Iterator[values.Batch]:
    """`inputs` is a batch or an iterator of batches. Without it: any example, then extreme and seeded random inputs."""
    if inputs is None:
        if example is not None:
            yield example_for(model, example)
        yield probes.default_inputs(model)
        return
    is_empty = True
    for batch in batches_for(model, inputs):
        is_empty = is_empty and len(batch[0]) == 0
        yield batch
    if is_empty:
        raise InputError("inputs is empty, so no values were compared. Give at least one input, or leave inputs out.")


def diff_with_file(
    model: Model,
    path: PathLike,
    checkpoint: PathLike | None,
    batches: Iterable[values.Batch] | None,
    no_bias: Sequence[int],
) -> Diff:
    """Without a `checkpoint`, the description takes the model's own weights. Without `batches`, those are untrained."""
    device_of(model)  # only a chip has descriptions
    description = read_description(Path(path))
    if checkpoint is not None:
        return diff(model, description, read_checkpoint(checkpoint), batches, no_bias)
    if not isinstance(model, Captured):
        raise InputError(
            f"{path}: needs its weights. Give -c CHECKPOINT or --description-checkpoint (description_checkpoint= in "
            "Python)."
        )
    own_weights = as_checkpoint(model.module.state_dict(), Path("the model"))
    result = diff(model, description, own_weights, batches, no_bias)
    return result if batches is None else replace(result, notes=(*result.notes, _OWN_WEIGHTS))
