from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bittrue.cli import output as out
from bittrue.cli.options import Inputs, Json, ModelOptions, takes_model

if TYPE_CHECKING:
    from bittrue.files.values import Batch
    from bittrue.simulator.diff.report import Diff


def show(result: "Diff") -> None:
    for found in result.differences:
        theirs = f" ({found.model_layer} in the model)" if found.model_layer else ""
        out.say(f"{result.path}:{found.line}: layer {found.layer}{theirs}: {found.kind}: {found.message}")
        out.say(f"  fix: {found.fix}")
    if result.parting:
        out.say(result.parting)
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
    description: Annotated[
        Path, typer.Option("--description", metavar="network.yaml", help="What the code generator reads.")
    ],
    inputs: Inputs = None,
    json: Json = None,
) -> None:
    """Tell where a network description and its model disagree, with the line and the fix."""
    from bittrue.importer.checkpoint.reader import read_checkpoint
    from bittrue.simulator import probes
    from bittrue.simulator.diff.report import diff as diff_graph
    from bittrue.targets.max7800x.description import read_description

    described, subject = read_description(description), model.open(inputs)
    files, shapes = subject.files, subject.loaded.shapes

    def batches() -> "Iterator[Batch]":
        if files is not None:
            yield from out.with_progress(files.batches(shapes), files.count(shapes), "Comparing")
        if not inputs:
            yield probes.standard(shapes)

    assert model.checkpoint is not None
    captured, checkpoint = subject.captured, read_checkpoint(model.checkpoint)
    tail = captured.tail_names if captured.has_tail else None
    result = diff_graph(captured.graph, described, checkpoint, model.avg_pool_rounding, batches(), tail)
    show(result)
    out.write_json(json, result.to_json())
    if not result:
        raise typer.Exit(1)
