"""`bittrue golden record`, `check` and `update`."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from bittrue.cli import output as out
from bittrue.cli import reports
from bittrue.cli.options import AsSequence, Inputs, Json, ModelOptions, Reset, sequence_choice, takes_model
from bittrue.cli.writing import Force
from bittrue.files import BittrueError, InputError
from bittrue.files.outputs import Overwrite
from bittrue.simulator.golden.vectors.count import MOST_VECTORS, require_count

if TYPE_CHECKING:
    from bittrue.simulator.compare.results import Comparison
    from bittrue.simulator.golden.report import GoldenReport

app = typer.Typer(help="Record what a network computes, and fail when that changes.", no_args_is_help=True)
Folders = Annotated[list[Path], typer.Argument(metavar="DIR...", help="Golden sets, or folders to search for them.")]
Device = Annotated[
    str | None,
    typer.Option("--device", metavar="NAME", help="Load the model for this device. Default: each set's own device."),
]

_NAME = "A prefix for every symbol of the C header, so that two models can share a program."
_OUTPUTS = "Check a board's serial log or dump instead. If it differs, say which other device gives those results."

_COVERAGE_COLUMNS = ("possible", "chosen", "random")
_VERDICTS = {
    "told apart": "told apart",
    "not checked": "not checked against this file's operators",
    "not told apart": "NOT told apart, though it may differ",
    "same": "the same for every input",
    "refuses": "gets a layer wrong; see inspect",
}
_LEAST_INPUTS_READ = 64  # where not all of the user's inputs are kept, the best of so many are


def _show_counts(title: str, counts: dict[str, dict[str, int]]) -> None:
    headings = [title, ">possible", ">by these vectors", ">by as many random ones"]
    rows = [[name, *(row[column] for column in _COVERAGE_COLUMNS)] for name, row in counts.items()]
    out.table(headings, rows)
    out.say("")


def _show_outputs(coverage: dict[str, Any]) -> None:
    shares = {column: f"{count / coverage['values']:.0%}" for column, count in coverage["saturated"].items()}
    out.say(
        f"\nAt the outputs, {shares['chosen']} of the values are saturated ({shares['random']} for random vectors)."
    )
    rows = [
        [name, row["chosen"], row["random"], _VERDICTS[row["verdict"]]] for name, row in coverage["devices"].items()
    ]
    if rows:
        out.table(["other device", ">vectors that expose it", ">random ones", "verdict"], rows)


def _show_coverage(coverage: dict[str, Any]) -> None:
    faults = coverage["faults"]
    total = {column: sum(row[column] for row in faults.values()) for column in _COVERAGE_COLUMNS}
    out.say("How thorough the vectors are: the corner cases that they reach, and the trial faults that they expose.")
    _show_counts("case reached", coverage["corners"])
    _show_counts("planted fault", {**faults, "all faults": total})
    layers_by_fault: dict[str, list[str]] = {}
    for missed in coverage["missed"]:
        layers_by_fault.setdefault(missed["fault"], []).append(missed["layer"])
    for fault, layers in layers_by_fault.items():
        out.say(f"No vector exposes '{fault}' in {', '.join(layers)}.")
    if layers_by_fault:
        out.say("That is a limit of the vectors, and no fault of the model.")
    if "outputs" in coverage:
        _show_outputs(coverage["outputs"])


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
    name: Annotated[str | None, typer.Option("--name", metavar="NAME", help=_NAME)] = None,
    sequence: AsSequence = False,
    reset: Reset = False,
    json: Json = None,
) -> None:
    """Record a model's results, layer by layer, on inputs that are chosen to find faults."""
    require_count(vectors)

    from bittrue.simulator.golden import locations, operations

    locations.require_apart(output, json)
    destination = operations.claim_destination(output, model.source(), c_header, overwrite, name)
    subject = model.open(inputs, sequence=sequence_choice(sequence, reset))
    room = MOST_VECTORS if subject.model.is_sequence else vectors
    example = subject.selection(max(room + 1, _LEAST_INPUTS_READ))  # one more shows that not all of them fit
    result = operations.record(subject.model, example, model.source(), destination, vectors)
    if result.coverage:
        _show_coverage(result.coverage)
    else:
        out.say(
            "The model has glue that is no integer operation, so its vectors are neither searched for nor measured."
        )
    if subject.model.is_sequence:
        out.say("The vectors are one sequence: run them in order from the initial state, with no reset between them.")
    elif subject.model.has_state:
        out.say("Each vector starts from the initial state, so the set covers no other. --sequence carries it along.")
    origins = ", ".join(f"{count} {origin}" for origin, count in Counter(result.vectors).items())
    out.say(f"Recorded {len(result.vectors)} vectors ({origins}) in {output}, with an export in mode {result.mode}.")
    out.write_json(json, result.to_json())


def _for_each_set(sets: list[Path], action: Callable[[Path], "Comparison"]) -> "GoldenReport":
    """Show each set's result as it comes. A damaged set is reported, and the others still get their turn."""
    from bittrue.simulator.compare.results import Comparison
    from bittrue.simulator.golden.report import GoldenReport

    results = {}
    for folder in sets:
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
    against: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Check this ONNX or TFLite file instead.")
    ] = None,
    outputs: Annotated[Path | None, typer.Option(metavar="FILE", help=_OUTPUTS)] = None,
    partial: Annotated[
        bool, typer.Option("--partial", help="Accept a board's results even if some values are missing.")
    ] = False,
    scaled: reports.Scaled = None,
    device: Device = None,
    json: Json = None,
    junit: reports.Junit = None,
    html: reports.Html = None,
) -> None:
    """Load each set's model again, simulate and export it, and compare the results with the recording."""
    from bittrue.simulator.golden import operations

    external = operations.ExternalResults(against, outputs, partial, scaled)
    sets = operations.find_sets(folders, reports=[json, junit, html])
    report = _for_each_set(sets, lambda folder: operations.check(folder, external=external, device=device))
    out.verdict(f"\n{report.summary}", bool(report))
    out.write_json(json, report.to_json())
    reports.write("bittrue golden check", {str(folder): result for folder, result in report.sets.items()}, junit, html)
    if not report.checked:
        raise InputError("no set was checked against a model, as none names its sources. Run the tests that made them.")
    reports.conclude(*report.checked)


@app.command()
def update(folders: Folders, force: Force = False, device: Device = None, json: Json = None) -> None:
    """Record the same inputs again, write their C header again, and say what changed."""
    from bittrue.simulator.golden import operations

    sets = operations.find_sets(folders, reports=[json])
    report = _for_each_set(sets, lambda folder: operations.update(folder, force=force, device=device))
    updated = [result for result in report.sets.values() if not result.error]
    changed = [result for result in updated if result.differs]
    out.say(f"\nUpdated {len(updated)} of {len(sets)} golden set(s); {len(changed)} changed.")
    out.write_json(json, report.to_json())
    if len(updated) < len(sets):
        raise typer.Exit(2)
