from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bittrue.cli import output as out
from bittrue.cli.options import Inputs, Json, ModelOptions, takes_model
from bittrue.files import InputError

if TYPE_CHECKING:
    from bittrue.simulator.diff.report import Diff


def show(result: "Diff") -> None:
    for found in result.differences:
        theirs = f" ({found.model_layer} in the model)" if found.model_layer else ""
        out.say(f"{result.path}:{found.line}: layer {found.layer}{theirs}: {found.kind}: {found.message}")
        out.say(f"  fix: {found.fix}")
    if result.first:
        out.say(result.first)
    elif not result.builds:
        out.say("The description cannot be built as it is, so no values were compared.")
    elif result.inputs and any(found.kind != "placement" for found in result.differences):
        out.say(f"None of the {result.inputs:,} inputs that were tried shows it in the values of a matched layer.")
    for note in result.notes:
        out.say(f"note: {note}")
    if result:
        equal = f", and are equal on {result.inputs:,} inputs" if result.inputs else " in structure"
        out.verdict(f"The same: {len(result.matched)} layers match{equal}.", True)
    else:
        out.verdict(f"{result.path} differs from the model in {len(result.differences) or 1} way(s).", False)


@takes_model
def diff(
    model: ModelOptions,
    description: Annotated[Path, typer.Option("--description", metavar="network.yaml", help="The generator's input.")],
    description_checkpoint: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The description's weights, if they are not the model's file.")
    ] = None,
    inputs: Inputs = None,
    json: Json = None,
) -> None:
    """Tell where a network description and its model disagree, with the line and the fix."""
    from bittrue.importer.checkpoint.reader import as_checkpoint, read_checkpoint
    from bittrue.importer.source import kind_of
    from bittrue.layers.capture.captured import with_module
    from bittrue.simulator.diff.report import diff as diff_graph
    from bittrue.simulator.loading.sources import open_source
    from bittrue.targets.max7800x.description_file import read_description

    described, no_bias = read_description(description), model.source().no_bias
    if (weights := description_checkpoint or model.checkpoint) is not None:
        subject = model.open(inputs, no_bias=())
        result = diff_graph(subject.model, described, read_checkpoint(weights), subject.batches(), no_bias)
    elif kind_of(model.model) == "code":
        untrained = with_module(open_source(model.source(no_bias=()), *model.shapes(model.files(inputs))))
        checkpoint = as_checkpoint(untrained.module.state_dict(), Path(model.model))
        result = diff_graph(untrained, described, checkpoint, None, no_bias)
    else:
        raise InputError(f"{description}: needs its weights. Give -c CHECKPOINT or --description-checkpoint.")
    show(result)
    out.write_json(json, result.to_json())
    if not result:
        raise typer.Exit(1)
