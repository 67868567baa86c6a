from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from bittrue.cli import output as out
from bittrue.cli import reports
from bittrue.cli.options import Inputs, Json, ModelOptions, takes_model
from bittrue.cli.writing import Force
from bittrue.files import BittrueError, InputError
from bittrue.files.outputs import Overwrite
from bittrue.simulator.golden.finding import MOST_VECTORS, require_count

if TYPE_CHECKING:
    from bittrue.simulator.compare.results import Comparison
    from bittrue.simulator.golden.checking import GoldenReport

app = typer.Typer(help="Record what a network computes, and fail when that changes.", no_args_is_help=True)
Folders = Annotated[list[Path], typer.Argument(metavar="DIR...", help="Golden sets, or folders to search for them.")]


def _show_coverage(coverage: dict[str, Any]) -> None:
    columns = ("possible", "chosen", "random")
    total = {key: sum(row[key] for row in coverage["faults"].values()) for key in columns}
    faults = {**coverage["faults"], "all faults": total}
    for title, rows in (("reached", coverage["corners"]), ("planted fault", faults)):
        headings = [title, ">possible", ">by these vectors", ">by as many random ones"]
        out.table(headings, [[name, *(row[key] for key in columns)] for name, row in rows.items()])
        out.say("")
    for missed in coverage["missed"]:
        out.say(f"No vector exposes '{missed['fault']}' in {missed['layer']}.")


@app.command()
@takes_model
def record(
    model: ModelOptions,
    overwrite: Overwrite,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The folder of the set.")],
    inputs: Inputs = None,
    vectors: Annotated[int, typer.Option(metavar="N", help=f"How many inputs to keep, at most {MOST_VECTORS:,}.")] = 16,
    force: Annotated[bool, typer.Option("--force", help="Replace a set, or a file that is in the way.")] = False,
    c_header: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the vectors as C arrays.")] = None,
    json: Json = None,
) -> None:
    """Record a model's results, layer by layer, on inputs that are chosen to find faults."""
    require_count(vectors)

    from bittrue import golden
    from bittrue.simulator.golden import store

    store.require_apart(output, json)
    header = golden._require_free(output, model.source(), c_header, overwrite)
    subject = model.open(inputs)
    given = golden._given(subject.model, subject.example(max(vectors + 1, 64)))
    result = golden._record(subject.model, given, model.source(), output, vectors, header)
    if result.coverage:
        _show_coverage(result.coverage)
    else:
        out.say(
            "The model has glue that is no integer operation, so its vectors are neither searched for nor measured."
        )
    origins = ", ".join(f"{count} {origin}" for origin, count in Counter(result.vectors).items())
    out.say(f"Recorded {len(result.vectors)} vectors ({origins}) in {output}, with a model of mode {result.mode}.")
    out.write_json(json, result.to_json())


def _each_set(folders: list[Path], action: Callable[[Path], "Comparison"], *written: Path | None) -> "GoldenReport":
    """One damaged set does not keep the others from their turn."""
    from bittrue.simulator.compare.results import Comparison
    from bittrue.simulator.golden import finding, store
    from bittrue.simulator.golden.checking import GoldenReport

    found, results = finding.find(folders), {}
    for folder in found:
        store.require_apart(folder, *written, sources=store.named_sources(folder))
    for folder in found:
        out.say(folder, "bold")
        try:
            results[folder] = action(folder)
        except BittrueError as error:
            results[folder] = Comparison([], 0, error=str(error))
            out.complain("error", error)
        reports.show(results[folder])
    return GoldenReport(results)


@app.command()
def check(
    folders: Folders,
    against: Annotated[Path | None, typer.Option(metavar="FILE", help="Check this ONNX or TFLite file.")] = None,
    outputs: Annotated[Path | None, typer.Option(metavar="FILE", help="Check a board's dump instead.")] = None,
    partial: Annotated[bool, typer.Option("--partial", help="Accept a board's results for only some values.")] = False,
    json: Json = None,
    junit: reports.Junit = None,
    html: reports.Html = None,
) -> None:
    """Load the sources again, simulate, export afresh, and compare all that with the recording."""
    from bittrue import golden

    golden._require_outputs_if_partial(outputs, partial)
    report = _each_set(
        folders, lambda folder: golden._check(folder, None, against, outputs, partial), json, junit, html
    )
    out.verdict(f"\n{report.summary}", bool(report))
    out.write_json(json, report.to_json())
    reports.write("bittrue golden check", {str(folder): result for folder, result in report.sets.items()}, junit, html)
    if not report.checked:
        raise InputError("no set was checked against a model, as none names its sources. Run the tests that made them.")
    reports.conclude(*report.checked)


@app.command()
def update(folders: Folders, force: Force = False, json: Json = None) -> None:
    """Record the same inputs again, write their C header again, and say what changed."""
    from bittrue import golden

    report = _each_set(folders, lambda folder: golden._update(folder, None, force), json)
    done = [result for result in report.sets.values() if not result.error]
    out.say(f"\nUpdated {len(done)} of {len(report.sets)} golden set(s); {sum(x.differs for x in done)} changed.")
    out.write_json(json, report.to_json())
    if len(done) < len(report.sets):
        raise typer.Exit(2)
