"""`bittrue describe`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bittrue.cli import output as out
from bittrue.cli.options import Json, ModelOptions, takes_chip_model
from bittrue.files.outputs import Overwrite

if TYPE_CHECKING:
    from bittrue.simulator.describe.describing import DescribeResult


def show(result: "DescribeResult") -> None:
    out.say(f"Wrote {result.folder}: {result.layers} layers for the {result.device}, checked and equal to the model.")
    for note in result.notes:
        out.say(note)
    out.say(f"\nIn the folder of ai8x-synthesis, run:\n{result.command}")


@takes_chip_model
def describe(
    model: ModelOptions,
    overwrite: Overwrite,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to write.")],
    json: Json = None,
) -> None:
    """Write and check a MAX7800x network.yaml, with the checkpoint and sample for the vendor's generator."""
    from bittrue.importer.source import split_source
    from bittrue.simulator.describe import describing

    path, factory = split_source(model.source().model)
    describing.FOLDER.require_free(output, describing.FILES, overwrite)
    subject = model.open(checks_placement=False)
    result = describing.write(subject.model, subject.example(1), output, factory or path.stem, overwrite)
    show(result)
    out.write_json(json, result.to_json())
