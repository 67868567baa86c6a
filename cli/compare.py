from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bittrue.cli import output as out
from bittrue.cli import reports
from bittrue.cli.options import Inputs, Json, ModelOptions, Subject, takes_model
from bittrue.files.errors import warn

if TYPE_CHECKING:
    from bittrue.files.values import Batch
    from bittrue.simulator.compare.results import Comparison


def _save_reduced(
    folder: Path, subject: Subject, result: "Comparison", batches: Callable[[], Iterator["Batch"]], against: Path | None
) -> None:
    from bittrue.exporter.onnx import traced
    from bittrue.files import onnx_cases
    from bittrue.files.paths import write_folder
    from bittrue.layers.capture.running import split
    from bittrue.simulator.compare.reduce import reduce
    from bittrue.simulator.engines.litert.tflite_file import is_tflite
    from bittrue.simulator.engines.onnxruntime.onnx_file import read_onnx

    first, failed = result.first, next((check.name for check in result.checks if check.first), None)
    if first is None or first.kind != "layer" or first.element is None:
        cause = "no layer that can be seen differs in its values" if first else "nothing differs"
        warn(f"--reduce: {cause}, so nothing is saved.")
        return
    file = read_onnx(against) if against and not is_tflite(against) else None
    file = traced.build(subject.captured, rounds=True) if failed == "mode full" else file
    rows = (row for batch in batches() for row in split(batch, 1))
    culprit = next(row for index, row in enumerate(rows) if index == first.element.index[0])
    write_folder(folder, reduce(subject.captured, first.name, culprit, file), drop=(onnx_cases.VECTOR_FOLDERS,))
    out.say(f"Saved {first.name} alone in {folder}, with its input and the output that is expected.")


@takes_model
def compare(
    model: ModelOptions,
    against: Annotated[
        Path | None, typer.Option(metavar="FILE", help="An ONNX or TFLite file. Default: every exact mode and engine.")
    ] = None,
    inputs: Inputs = None,
    reduce: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Save the first layer that differs, alone.")
    ] = None,
    float_checkpoint: Annotated[
        Path | None, typer.Option("--float", metavar="FILE", help="A trained checkpoint: show where accuracy is lost.")
    ] = None,
    json: Json = None,
    junit: reports.Junit = None,
    html: reports.Html = None,
) -> None:
    """Compare simulate mode with a file, or with every exact mode and engine, bit for bit."""
    from bittrue._compare import compare_captured
    from bittrue.cli import sensitivity
    from bittrue.simulator import probes
    from bittrue.simulator.compare.reduce import require_harmless

    if reduce is not None:
        require_harmless(reduce, against)
    subject = model.open(inputs)
    files, shapes = subject.files, subject.loaded.shapes
    noise = sensitivity.measure(model, subject, float_checkpoint) if float_checkpoint else None

    def batches() -> Iterator["Batch"]:
        if files is not None:
            yield from out.with_progress(files.batches(shapes), files.count(shapes), "Comparing")
        if not inputs:
            yield probes.standard(shapes)

    result = compare_captured(subject.captured, batches(), against)
    reports.show(result)
    if noise is not None:
        sensitivity.show(noise)
    if reduce is not None:
        _save_reduced(reduce, subject, result, batches, against)
    out.write_json(json, result.to_json() | ({"sensitivity": noise.to_json()} if noise else {}))
    reports.write("bittrue compare", {model.model: result}, junit, html, sensitivity.figures(noise) if noise else ())
    reports.conclude(result)
