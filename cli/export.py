from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bittrue.cli import output as out
from bittrue.cli.options import Json, ModelOptions, takes_model
from bittrue.cli.writing import Force

if TYPE_CHECKING:
    from bittrue._export import Export


_MODES = "full, simplified, integer or tflite. Default: tflite for .tflite, else full."


def describe(result: "Export", reference: str = "simulate mode") -> str:
    status = {
        "exact": f"exact, and equal to {reference} on {result.compared:,} values",
        "unproven": f"equal to simulate mode on {result.compared:,} values, but unproven for other inputs",
        "inexact": "inexact, as it leaves out the chip's rounding",
    }[result.exactness]
    return f"mode {result.mode}, {result.size:,} bytes: {status}"


@takes_model
def export(
    model: ModelOptions,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The file to write.")],
    mode: Annotated[str | None, typer.Option(metavar="NAME", help=_MODES)] = None,
    simplify: Annotated[bool, typer.Option(help="Let onnxsim tidy the file, where that keeps it exact.")] = True,
    remove_clamp: Annotated[bool, typer.Option("--remove-clamp", help="Drop saturation from mode simplified.")] = False,
    channels_last: Annotated[
        bool, typer.Option("--channels-last", help="Make a TFLite file's inputs and outputs channels-last.")
    ] = False,
    json: Json = None,
    force: Force = False,
) -> None:
    """Write the model as a file, having checked it against simulate mode."""
    import bittrue

    subject = model.open()
    options = {"simplify": simplify, "remove_clamp": remove_clamp, "channels_last": channels_last}
    result = bittrue.export(subject.model, subject.example(), output, mode, force=force, **options)
    reference = subject.model.reference_name
    out.say(f"Wrote {output}, {describe(result, reference)}.")
    out.write_json(json, result.to_json())
