"""Check the `network.yaml` of a converted folder, although the set was recorded from the `model.py` beside it.

The vendor's generator builds the firmware from that description. So an edit to it changes what the chip computes, while
the model still gives the recorded values.
"""

from pathlib import Path

from bittrue.files import BittrueError, samples, shell
from bittrue.files.arrays import stored_arrays
from bittrue.graph.model import Model
from bittrue.importer import conversion_record, model_folder
from bittrue.importer.source import Source, split_source
from bittrue.simulator.compare.results import Check, Comparison
from bittrue.simulator.golden.store import GoldenSet


def _description_beside(source: Source) -> Path | None:
    """None unless the source is a converted `model.py` whose folder has a description."""
    model_file, _ = split_source(source.model)
    if model_file.name != model_folder.MODEL or not conversion_record.was_written_by_convert(model_file):
        return None
    description = model_file.with_name(model_folder.DESCRIPTION)
    return description if description.is_file() else None


def _is_placed_for_another_size(description: Path, model: Model) -> bool:
    """A model may also run on inputs of another size than it was converted for.

    The stored encoding tells that size. A folder of an earlier release has none, and tells it by its samples.
    """
    record = conversion_record.read_record(description.with_name(model_folder.MODEL))
    if record is not None and record.encoding is not None:
        return record.encoding.fitted_to(model.input_shapes, output_shapes=()) is None
    sample_paths = [description.with_name(name) for name in model_folder.sample_names(len(model.input_shapes))]
    if not all(path.is_file() for path in sample_paths):
        return False
    sample_shapes = [array.shape for path in sample_paths for array in stored_arrays(path).values()]
    return model.input_shapes not in samples.shapes_for(sample_shapes)


def _diff_command(description: Path, source: Source) -> str:
    words = ["bittrue diff", shell.quoted(description.parent)]
    own_checkpoint = description.with_name(model_folder.CHECKPOINT)
    if source.checkpoint is not None and Path(source.checkpoint) != own_checkpoint:
        words += ["-c", shell.quoted(Path(source.checkpoint))]
    return " ".join(words)


def _failed_check(golden: GoldenSet, model: Model, source: Source, description: Path) -> Check | None:
    from bittrue.simulator.diff.from_files import diff_with_file  # which imports torch

    name = str(description)
    try:
        result = diff_with_file(model, description, source.checkpoint, [golden.inputs], no_bias=())
    except BittrueError as error:
        return Check(name, unchecked=[f"cannot be compared with {model_folder.MODEL}: {error}"])
    if result:
        return None
    causes = [f"Layer {difference.layer}: {difference.message}" for difference in result.differences]
    cause = causes[0] if causes else result.first
    remedy = f"`{_diff_command(description, source)}` lists each difference with its fix."
    fault = f"differs from {model_folder.MODEL}, and the firmware is generated from it. {cause} {remedy}"
    return Check(name, faults=[fault])


def add_description_check(result: Comparison, golden: GoldenSet, model: Model, source: Source) -> None:
    """Fail the result if the folder's description, with the set's checkpoint, is not the model or cannot be read."""
    description = _description_beside(source)
    if description is None:
        return
    if _is_placed_for_another_size(description, model):
        result.notes.append(
            f"Not checked: {description}, which is placed for inputs of another size than this set's. To cover it, "
            "also record a set of the size that the model was converted for."
        )
        return
    failed = _failed_check(golden, model, source, description)
    if failed is not None:
        result.checks.append(failed)
