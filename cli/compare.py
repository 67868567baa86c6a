"""`bittrue compare`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bittrue.cli import output as out
from bittrue.cli import reports
from bittrue.cli.options import (
    AsSequence,
    ClassNames,
    IgnoreLabel,
    Inputs,
    Json,
    Metric,
    ModelOptions,
    Reset,
    Threshold,
    Unfold,
    sequence_choice,
    takes_model,
)
from bittrue.files import InputError
from bittrue.files.outputs import Overwrite

if TYPE_CHECKING:
    from bittrue.targets.max7800x.firmware.folder import Folder


_FLOAT = (
    "Show where accuracy is lost against the float model: a trained checkpoint. For a TFLite or quantized ONNX model, "
    "the float ONNX or TFLite file, or the weights for --float-model."
)
_AGAINST = (
    "What to compare with: an ONNX or TFLite file, a generated folder, or a board's serial log or dump for --inputs. "
    "If a board differs, say which other device gives its results. For a converted TFLite file, also its quantized "
    "ONNX source. Default: every exact mode and engine, and a quantized file itself on its runtime."
)


def _as_generated(stated: ModelOptions, folder: "Folder") -> ModelOptions:
    """The command line with the folder's own sample, and with the options that the folder notes."""
    from bittrue.simulator.compare.against import require_as_generated

    generated = replace(stated, device=folder.device, sample=[folder.sample])
    if folder.round_avg is not None:
        generated = replace(generated, no_bias=folder.no_bias, avg_pool_rounding=folder.round_avg)
    require_as_generated(stated.source(), generated.source(), folder)
    stated_shapes, _ = stated.shapes()
    shape = stated_shapes[0][0] if stated_shapes else folder.input_shape
    return replace(generated, input_shape=[",".join(map(str, shape))] if shape else None)


@takes_model
def compare(
    model: ModelOptions,
    overwrite: Overwrite,
    against: Annotated[Path | None, typer.Option(metavar="FILE", help=_AGAINST)] = None,
    inputs: Inputs = None,
    partial: Annotated[
        bool, typer.Option("--partial", help="Accept a board's results even if some values are missing.")
    ] = False,
    scaled: reports.Scaled = None,
    reduce: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Save the first layer that differs as a small test case in DIR.")
    ] = None,
    float_checkpoint: Annotated[Path | None, typer.Option("--float", metavar="FILE", help=_FLOAT)] = None,
    float_model: Annotated[
        str | None, typer.Option(metavar="PLAIN.py", help="The float torch model. --arg is passed to its factory.")
    ] = None,
    labels: Annotated[
        Path | None, typer.Option(metavar="DATA", help="With --float: labels, to show the score that each layer loses.")
    ] = None,
    classes: ClassNames = None,
    metric: Metric = None,
    ignore_label: IgnoreLabel = None,
    unfold: Unfold = 1,
    threshold: Threshold = None,
    sequence: AsSequence = False,
    reset: Reset = False,
    json: Json = None,
    junit: reports.Junit = None,
    html: reports.Html = None,
) -> None:
    """Compare a model with a file, with a board's results, or with every exact mode and engine, bit for bit."""
    from bittrue.cli import sensitivity
    from bittrue.simulator.compare import against as counterparts
    from bittrue.simulator.compare import reduce as reduction
    from bittrue.simulator.loading.scoring import open_scoring

    scores_layers = labels or classes or metric or ignore_label is not None or unfold != 1 or threshold is not None
    if scores_layers and not (labels and float_checkpoint):
        raise InputError("each layer's score needs both --float and --labels. For the model's, use bittrue evaluate.")
    if float_model and not float_checkpoint:
        raise InputError(f"--float-model {float_model}: needs its weights as --float FILE.")
    if reduce is not None:
        reduction.require_free(reduce, overwrite)
    counterpart = counterparts.identify(against, has_inputs=bool(inputs))
    options = _as_generated(model, counterpart.folder) if counterpart.folder else model
    if float_model:  # --arg is then for its factory alone
        options = replace(options, arg=None)
    subject = options.open(inputs, sequence=sequence_choice(sequence, reset))
    with open_scoring(metric or "top1", ignore_label, unfold, threshold) as scoring:
        answers = subject.labels(labels, classes) if labels else None
        noise = None
        if float_checkpoint:
            noise = sensitivity.measure(model, subject, float_checkpoint, float_model, answers, scoring)
    result = counterparts.compare(
        subject.model, counterpart, subject.given, subject.batches, partial, scaled, needs_layers=reduce is not None
    )

    reports.show(result)
    report = result.to_json()
    if noise is not None:
        sensitivity.show(noise)
        report["sensitivity"] = noise.to_json()
    if reduce is not None:
        layer = reduction.save(subject.model, result, subject.batches(), counterpart.path, reduce, overwrite)
        if layer is not None:
            out.say(f"Saved {layer} alone in {reduce}, with its input and the output that is expected.")
    out.write_json(json, report)
    figures = sensitivity.figures(noise) if noise else ()
    reports.write("bittrue compare", {model.model: result}, junit, html, figures)
    reports.conclude(result)
