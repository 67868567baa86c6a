"""Showing a comparison, writing its reports, and turning it into an exit status."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from xml.etree.ElementTree import Element

import typer

from bittrue.cli import output as out
from bittrue.files import InputError

if TYPE_CHECKING:
    from bittrue.simulator.compare.results import Check, Comparison
    from bittrue.simulator.compare.source.results import SourceCheck

Junit = Annotated[Path | None, typer.Option("--junit", metavar="FILE", help="Also write JUnit XML.")]
Html = Annotated[Path | None, typer.Option("--html", metavar="FILE", help="Also write a self-contained HTML report.")]
Scaled = Annotated[
    bool | None,
    typer.Option(
        "--scaled/--unscaled",
        help="Whether a board's dump includes the final scale. Default: floats do, and integers do not.",
        show_default=False,
    ),
]


def _show_tensors(check: "Check") -> None:
    rows = [
        (tensor.name, tensor.kind, tensor.compared, tensor.differing, f"{tensor.largest:.10g}")
        for tensor in check.tensors
    ]
    out.table(["tensor", "kind", ">compared", ">differing", ">largest difference"], rows)


def _show_distances(check: "SourceCheck") -> None:
    rows = [
        (tensor.name, tensor.source_name, tensor.differing, f"{tensor.share:.2%}", f"{tensor.largest:.10g}")
        for tensor in check.distances
    ]
    out.table(["layer", "in the source", ">differing", ">share", ">largest, steps"], rows)


def show(result: "Comparison") -> None:
    from bittrue.simulator.compare.source.results import SourceCheck

    differing = [check for check in result.checks if check.first]
    if result.checks and isinstance(result.checks[0], SourceCheck):
        _show_distances(result.checks[0])
    elif differing:
        _show_tensors(differing[0])
    for check in result.checks:
        out.verdict(check, bool(check))
        for note in check.notes:
            out.say(note)
    for change in result.changes:
        out.say(f"Since the recording, {change.text}.", "red" if change.fails else "")
    for note in result.notes:
        out.say(note)
    if result.skipped:
        out.say(result.skipped, "yellow")


def write(
    heading: str,
    results: Mapping[str, "Comparison"],
    junit: Path | None,
    html: Path | None,
    more: Sequence[Element] = (),
) -> None:
    """Write the reports that were asked for. `more` are further elements for the page."""
    from bittrue.files import write_file
    from bittrue.simulator.reports import html as page
    from bittrue.simulator.reports import junit as xml

    if junit is not None:
        write_file(junit, xml.render(results))
    if html is not None:
        write_file(html, page.render(heading, results, more))


def conclude(*results: "Comparison") -> None:
    """End with status 1 for a difference and 2 for what could not be checked. Return only if all is equal."""
    if any(result.error for result in results):
        raise typer.Exit(2)
    if any(result.differs for result in results):
        raise typer.Exit(1)
    for result in results:
        for check in result.checks:
            if check.unchecked:
                raise InputError(f"{check.name}: could not be checked in full. " + " ".join(check.unchecked))
    if not all(results):
        raise InputError("nothing could be compared.")
