"""`bittrue firmware`."""

from pathlib import Path
from typing import Annotated

import typer

from bittrue.cli import output as out
from bittrue.cli.options import Json, ModelOptions, takes_model
from bittrue.exporter.firmware.names import DEFAULT_NAME
from bittrue.files.outputs import Overwrite

_NAME = "The prefix of every file, symbol and macro, so that two models can share a program."
_GOLDEN = "Also write a self-test from this golden set of the model."
_DESCRIPTION = "For a MAX7800x model file: the network.yaml that cnn.c is generated from."


@takes_model
def firmware(
    model: ModelOptions,
    overwrite: Overwrite,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to write.")],
    name: Annotated[str, typer.Option("--name", metavar="NAME", help=_NAME)] = DEFAULT_NAME,
    golden: Annotated[Path | None, typer.Option(metavar="SET", help=_GOLDEN)] = None,
    description: Annotated[Path | None, typer.Option(metavar="FILE", help=_DESCRIPTION)] = None,
    json: Json = None,
) -> None:
    """Write the C code around the network for a board: encoding, running, decoding and a self-test."""
    from bittrue.simulator.firmware import writing
    from bittrue.simulator.golden import locations

    if golden is not None:
        locations.require_apart(golden, json)
    request = writing.claim(output, name, golden, overwrite)
    source, description = writing.with_description(model.source(), description)
    subject = model.open(model=source.model, checks_placement=False)
    result = writing.write(subject.model, source, description, request)
    out.say(f"Wrote {', '.join(path.name for path in result.files)} in {result.folder}, for {result.device}.")
    for note in result.notes:
        out.say(note)
    out.write_json(json, result.to_json())
