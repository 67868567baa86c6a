"""`bittrue export`."""

from pathlib import Path
from typing import Annotated

import typer

from bittrue.cli import output as out
from bittrue.cli.options import AsSequence, Json, ModelOptions, Reset, sequence_choice, takes_model
from bittrue.cli.writing import Force

_MODES = (
    "full (exact ONNX), integer (exact ONNX with 8-bit kernels, the smallest and fastest), simplified (ONNX without "
    "the rounding, so not exact) or tflite. Default: tflite for a .tflite file, else full."
)


@takes_model
def export(
    model: ModelOptions,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The file to write.")],
    mode: Annotated[str | None, typer.Option(metavar="NAME", help=_MODES)] = None,
    simplify: Annotated[bool, typer.Option(help="Simplify the graph with onnxsim, if the file stays exact.")] = True,
    remove_clamp: Annotated[
        bool, typer.Option("--remove-clamp", help="In mode simplified, leave out the saturation too.")
    ] = False,
    channels_last: Annotated[
        bool, typer.Option("--channels-last", help="Make a TFLite file's inputs and outputs channels-last.")
    ] = False,
    sequence: AsSequence = False,
    reset: Reset = False,
    json: Json = None,
    force: Force = False,
) -> None:
    """Export the model as ONNX or TFLite, after checking that the file computes the same."""
    import bittrue

    subject = model.open(sequence=sequence_choice(sequence, reset))
    result = bittrue.export(
        subject.model,
        subject.example(),
        output,
        mode,
        simplify=simplify,
        remove_clamp=remove_clamp,
        channels_last=channels_last,
        force=force,
    )
    out.say(f"Wrote {output}, {result.summary(subject.model.reference_name)}.")
    if subject.model.has_state and not subject.model.is_sequence:
        out.say("Only the initial state was checked. With --sequence, the state is carried along.")
    elif subject.model.is_sequence and result.mode != "tflite":
        out.say(f"Its last {len(subject.model.graph.states)} input(s) and output(s) are the state.")
    out.write_json(json, result.to_json())
