"""`bittrue.diff`."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from bittrue.files import InputError, PathLike
from bittrue.importer.model_folder import own_description
from bittrue.importer.source import folder_named_by
from bittrue.simulator.diff.from_files import batches_to_compare, diff_with_file
from bittrue.simulator.diff.result import Diff
from bittrue.simulator.loading.file_or_object import LoadArguments, has_weights, open_file_or_object
from bittrue.simulator.loading.objects import AnyModel


def diff(
    model: "AnyModel | PathLike",
    example: Any = None,
    description: PathLike | None = None,
    *,
    checkpoint: PathLike | None = None,
    description_checkpoint: PathLike | None = None,
    inputs: Any = None,
    device: str | int | None = None,
    args: Mapping[str, Any] | None = None,
    avg_pool_rounding: bool = False,
    no_bias: Sequence[int] = (),
    trained: bool = True,
) -> Diff:
    """Where a MAX7800x description and its model disagree, with the line and the fix. It is true if they are the same.

    `model` is a module, a loaded model, or a file with the arguments of `bittrue.load`. The description takes its
    weights from `description_checkpoint`, or else from `checkpoint`, or else from the module. `no_bias` lists the
    description's layers that the generator's `--no-bias` does. A folder that `convert` wrote needs no other argument.

    `inputs` is a batch or an iterator of batches. The default is the example, with extreme and seeded random inputs.
    For a model file without a checkpoint, or with `trained=False`, only the structure and the placement are checked.
    """
    folder = folder_named_by(model) if isinstance(model, str | os.PathLike) else None
    if description is None:
        description = own_description(folder)
    if checkpoint is None and folder is not None:
        checkpoint = folder.checkpoint
    arguments = LoadArguments(checkpoint, device, args, avg_pool_rounding)
    trained = trained and has_weights(model, arguments)
    if not trained and description_checkpoint is not None:
        raise InputError(
            "description_checkpoint is given, and the model has no trained weights to compare it with. Give the "
            "model's as checkpoint=, or leave description_checkpoint out."
        )
    opened = open_file_or_object(model, example, arguments, trained=trained, to_run=True)
    batches = batches_to_compare(opened, example, inputs) if trained else None
    return diff_with_file(opened, description, description_checkpoint or checkpoint, batches, no_bias)
