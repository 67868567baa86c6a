"""`bittrue diff`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bittrue.cli import output as out
from bittrue.cli.options import Inputs, Json, ModelOptions, takes_chip_model

if TYPE_CHECKING:
    from bittrue.simulator.diff.result import Diff


def _show_differences(result: "Diff") -> None:
    for difference in result.differences:
        layer = f"layer {difference.layer}"
        if difference.model_layer:
            layer += f" ({difference.model_layer} in the model)"
        out.say(f"{result.path}:{difference.line}: {layer}: {difference.kind}: {difference.message}")
        out.say(f"  fix: {difference.fix}")


def _show_values(result: "Diff") -> None:
    if result.first:
        out.say(result.first)
    elif not result.builds:
        out.say("The description cannot be built as it is, so no values were compared.")
    elif result.inputs and any(difference.kind != "placement" for difference in result.differences):
        out.say(f"None of the {result.inputs:,} inputs that were tried shows it in the values of a matched layer.")


def _verdict(result: "Diff") -> str:
    if not result:
        return f"{result.path} differs from the model in {len(result.differences) or 1} way(s)."
    if result.inputs:
        return f"The same: {len(result.matched)} layers match, and are equal on {result.inputs:,} inputs."
    return f"The same: {len(result.matched)} layers match in structure."


def show(result: "Diff") -> None:
    _show_differences(result)
    _show_values(result)
    for note in result.notes:
        out.say(f"note: {note}")
    out.verdict(_verdict(result), good=bool(result))


@takes_chip_model
def diff(
    model: ModelOptions,
    description: Annotated[
        Path | None,
        typer.Option(
            "--description",
            metavar="network.yaml",
            help="The description to check. Default: the one in MODEL, if that is a folder.",
        ),
    ] = None,
    description_checkpoint: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The description's checkpoint, if it is not the model's.")
    ] = None,
    inputs: Inputs = None,
    json: Json = None,
) -> None:
    """Show where a MAX7800x network.yaml and its model disagree, with the line and the fix."""
    import bittrue
    from bittrue.importer.model_folder import own_description

    source = model.source()
    description = description or own_description(source.folder)
    no_bias = source.no_bias  # these are layers of the description, so the model is opened without them
    weights = description_checkpoint or source.checkpoint
    if weights is None:
        untrained = model.open_for_shape(inputs, no_bias=())
        result = bittrue.diff(untrained, None, description, no_bias=no_bias, trained=False)
    else:
        subject = model.open(inputs, no_bias=())
        result = bittrue.diff(
            subject.model, None, description, description_checkpoint=weights, inputs=subject.batches(), no_bias=no_bias
        )
    show(result)
    out.write_json(json, result.to_json())
    if not result:
        raise typer.Exit(1)
