from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bittrue.cli import output as out
from bittrue.cli import reports
from bittrue.cli.options import IgnoreLabel, Inputs, Json, Metric, ModelOptions, Threshold, Unfold, takes_model
from bittrue.files import InputError
from bittrue.files.outputs import Overwrite

if TYPE_CHECKING:
    from bittrue.targets.max7800x.firmware.folder import Folder


_AGAINST = "An ONNX or TFLite file, a generated folder, or a board's print-out. Default: every exact mode and engine."


def _as_generated(model: ModelOptions, folder: "Folder") -> ModelOptions:
    """With the folder's own sample, and the options that it notes."""
    from bittrue.targets.max7800x.devices import find_device

    noted = replace(model, device=folder.device, sample=[folder.sample])
    if folder.round_avg is not None:
        noted = replace(noted, no_bias=folder.no_bias, avg_pool_rounding=folder.round_avg)
    given = {
        "--device": model.device and find_device(model.device).name != folder.device,
        "--no-bias": model.no_bias and {*model.source().no_bias} != {*noted.source().no_bias},
        "--avg-pool-rounding": model.avg_pool_rounding > noted.avg_pool_rounding,
    }
    for option, contradicts in given.items():
        if contradicts:
            raise InputError(f"{folder.answer.parent}: was generated with another {option}. Leave that option out.")
    shape = next((x[0] for x in model.shapes()[0]), folder.input_shape)
    return replace(noted, input_shape=(shape and [",".join(map(str, shape))]) or None)


@takes_model
def compare(
    model: ModelOptions,
    overwrite: Overwrite,
    against: Annotated[Path | None, typer.Option(metavar="FILE", help=_AGAINST)] = None,
    inputs: Inputs = None,
    partial: Annotated[bool, typer.Option("--partial", help="Accept a board's results for only some values.")] = False,
    reduce: Annotated[Path | None, typer.Option(metavar="DIR", help="Save the first layer that differs.")] = None,
    float_checkpoint: Annotated[
        Path | None, typer.Option("--float", metavar="FILE", help="A trained checkpoint: show where accuracy is lost.")
    ] = None,
    labels: Annotated[
        Path | None, typer.Option(metavar="Y.npy", help="With --float: also show the score that each layer loses.")
    ] = None,
    metric: Metric = None,
    ignore_label: IgnoreLabel = None,
    unfold: Unfold = 1,
    threshold: Threshold = None,
    json: Json = None,
    junit: reports.Junit = None,
    html: reports.Html = None,
) -> None:
    """Compare simulate mode with a file, or with every exact mode and engine, bit for bit."""
    from bittrue.cli import sensitivity
    from bittrue.simulator.compare import comparison, firmware
    from bittrue.simulator.compare.reduce import require_free, save
    from bittrue.simulator.loading.scoring import open_scoring
    from bittrue.targets.max7800x.firmware.folder import read_folder

    scores_layers = labels or metric or ignore_label is not None or unfold != 1 or threshold is not None
    if scores_layers and not (labels and float_checkpoint):
        raise InputError("each layer's score needs both --float and --labels. For the model's, use bittrue evaluate.")
    if reduce is not None:
        require_free(reduce, overwrite)
    against = against.parent if against and against.name == "sampleoutput.h" else against
    folder = read_folder(against) if against and against.is_dir() else None
    if folder and inputs:
        raise InputError(f"{against}: is checked on its own sample. Leave out --inputs.")
    subject = (_as_generated(model, folder) if folder else model).open(inputs)
    with open_scoring(metric or "top1", ignore_label, unfold, threshold) as scoring:
        noise = sensitivity.measure(model, subject, float_checkpoint, labels, scoring) if float_checkpoint else None
    result = None
    if folder:
        result = firmware.against_folder(subject.model, next(subject.given()), folder, partial)
    elif against:
        result = firmware.against_print_out(subject.model, subject.given(), against, partial)
    if result is None:
        if partial:
            raise InputError("--partial is for a generated folder or a board's print-out, in --against. Leave it out.")
        result = comparison.compare(subject.model, subject.batches(), against)
    elif reduce is not None:
        raise InputError(f"{against}: shows no layers, so there is none to save. Leave out --reduce.")
    reports.show(result)
    if noise is not None:
        sensitivity.show(noise)
    if reduce is not None and (layer := save(subject.model, result, subject.batches(), against, reduce, overwrite)):
        out.say(f"Saved {layer} alone in {reduce}, with its input and the output that is expected.")
    out.write_json(json, result.to_json() | ({"sensitivity": noise.to_json()} if noise else {}))
    reports.write("bittrue compare", {model.model: result}, junit, html, sensitivity.figures(noise) if noise else ())
    reports.conclude(result)
