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
    elif not result.inputs:
        out.say("The description cannot be built as it is, so no values were compared.")
    elif not result:
        out.say(f"None of the {result.inputs:,} inputs that were tried shows it in the values of a matched layer.")
    for note in result.notes:
        out.say(f"note: {note}")
    if result:
        out.verdict(f"The same: {len(result.matched)} layers match, and are equal on {result.inputs:,} inputs.", True)
    else:
        out.verdict(f"{result.path} differs from the model in {len(result.differences) or 1} way(s).", False)


@takes_model
def diff(
    model: ModelOptions,
    description: Annotated[Path, typer.Option("--description", metavar="network.yaml", help="The generator's input.")],
    inputs: Inputs = None,
    json: Json = None,
) -> None:
    """Tell where a network description and its model disagree, with the line and the fix."""
    from bittrue.importer.checkpoint.reader import read_checkpoint
    from bittrue.simulator.diff.report import diff as diff_graph
    from bittrue.targets.max7800x.description import read_description

    described, subject = read_description(description), model.open(inputs)
    if model.checkpoint is None:
        raise InputError(f"{description}: needs its weights. Name the model file, with -c CHECKPOINT.")
    result = diff_graph(subject.model, described, read_checkpoint(model.checkpoint), subject.batches())
    show(result)
    out.write_json(json, result.to_json())
    if not result:
        raise typer.Exit(1)
