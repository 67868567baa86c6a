from pathlib import Path
from typing import Annotated

import typer

from bittrue.cli import output as out
from bittrue.cli import reports
from bittrue.cli.options import Inputs, Json, ModelOptions, takes_model


@takes_model
def compare(
    model: ModelOptions,
    against: Annotated[
        Path | None, typer.Option(metavar="FILE", help="An ONNX or TFLite file. Default: every exact mode and engine.")
    ] = None,
    inputs: Inputs = None,
    reduce: Annotated[Path | None, typer.Option(metavar="DIR", help="Save the first layer that differs.")] = None,
    float_checkpoint: Annotated[
        Path | None, typer.Option("--float", metavar="FILE", help="A trained checkpoint: show where accuracy is lost.")
    ] = None,
    json: Json = None,
    junit: reports.Junit = None,
    html: reports.Html = None,
) -> None:
    """Compare simulate mode with a file, or with every exact mode and engine, bit for bit."""
    from bittrue.cli import sensitivity
    from bittrue.simulator.compare import comparison
    from bittrue.simulator.compare.reduce import require_harmless, save

    if reduce is not None:
        require_harmless(reduce, against)
    subject = model.open(inputs)
    noise = sensitivity.measure(model, subject, float_checkpoint) if float_checkpoint else None
    result = comparison.compare(subject.model, subject.batches(), against)
    reports.show(result)
    if noise is not None:
        sensitivity.show(noise)
    if reduce is not None and (layer := save(subject.model, result, subject.batches(), against, reduce)):
        out.say(f"Saved {layer} alone in {reduce}, with its input and the output that is expected.")
    out.write_json(json, result.to_json() | ({"sensitivity": noise.to_json()} if noise else {}))
    reports.write("bittrue compare", {model.model: result}, junit, html, sensitivity.figures(noise) if noise else ())
    reports.conclude(result)
