"""Check the `network.yaml` of a converted folder, although the set was recorded from the `model.py` beside it.

The vendor's generator builds the firmware from that description. So an edit to it changes what the chip computes, while
the model still gives the recorded values.
"""

from pathlib import Path

from bittrue.files import BittrueError, shell
from bittrue.graph.model import Model
from bittrue.importer import conversion_record, model_folder
from bittrue.importer.source import Source, split_source
from bittrue.simulator.compare.results import Check
from bittrue.simulator.golden.store import GoldenSet


def _description_beside(source: Source) -> Path | None:
    """None unless the source is a converted `model.py` with its folder's own checkpoint, which the generator takes."""
    model_file, _ = split_source(source.model)
    if model_file.name != model_folder.MODEL or not conversion_record.was_written_by_convert(model_file):
        return None
    if source.checkpoint is None or Path(source.checkpoint) != model_file.with_name(model_folder.CHECKPOINT):
        return None
    description = model_file.with_name(model_folder.DESCRIPTION)
    return description if description.is_file() else None


def _has_converted_size(model: Model) -> bool:
    """A model may also run on inputs of another size, for which its description was not placed."""
    return model.encoding is None or model.encoding.encoded_shapes == model.input_shapes


def check_description(golden: GoldenSet, model: Model, source: Source) -> list[Check]:
    """A failed check if the folder's description is not the model or cannot be read, and otherwise none."""
    description = _description_beside(source)
    if description is None or not _has_converted_size(model):
        return []

    from bittrue.simulator.diff.from_files import diff_with_file  # which imports torch

    name = str(description)
    try:
        result = diff_with_file(model, description, source.checkpoint, [golden.inputs], no_bias=())
    except BittrueError as error:
        return [Check(name, unchecked=[f"cannot be compared with {model_folder.MODEL}: {error}"])]
    if result:
        return []
    causes = [f"Layer {difference.layer}: {difference.message}" for difference in result.differences]
    cause = causes[0] if causes else result.first
    remedy = f"`bittrue diff {shell.quoted(description.parent)}` lists each difference with its fix."
    fault = f"differs from {model_folder.MODEL}, and the firmware is generated from it. {cause} {remedy}"
    return [Check(name, faults=[fault])]
