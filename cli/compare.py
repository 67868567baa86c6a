from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bittrue.cli import output as out
from bittrue.cli.options import Inputs, Json, ModelOptions, takes_model
from bittrue.graph.errors import InputError

if TYPE_CHECKING:
    from bittrue.importer.values import Batch
    from bittrue.simulator.results import Comparison


def show(result: "Comparison") -> None:
    for check in result.checks:
        if check.first is not None:
            rows = [(x.name, x.kind, x.compared, x.differing, f"{x.largest:.10g}") for x in check.tensors]
            out.table(["tensor", "kind", ">compared", ">differing", ">largest difference"], rows)
        out.verdict(check, bool(check))
        for note in check.notes:
            out.say(note)
    for note in result.notes:
        out.say(note)


def conclude(result: "Comparison") -> None:
    if result.first is not None:
        raise typer.Exit(1)
    if not result:
        raise InputError("nothing could be compared exactly: the file shows only the host's float results.")


@takes_model
def compare(
    model: ModelOptions,
    against: Annotated[
        Path | None, typer.Option(metavar="FILE", help="An ONNX file. Default: every exact mode and engine.")
    ] = None,
    inputs: Inputs = None,
    json: Json = None,
) -> None:
    """Compare simulate mode with a file, or with every exact mode and engine, bit for bit."""
    from bittrue._compare import compare_captured
    from bittrue.simulator import probes

    subject = model.open(inputs)
    files, shapes = subject.files, subject.loaded.shapes

    def batches() -> "Iterable[Batch]":
        if files is not None:
            yield from out.with_progress(files.batches(shapes), files.count(shapes), "Comparing")
        if not inputs:
            yield probes.standard(shapes)

    result = compare_captured(subject.captured, batches(), against)
    show(result)
    out.write_json(json, result.to_json())
    conclude(result)
