"""`bittrue inspect`."""

from typing import TYPE_CHECKING

import typer

from bittrue.cli import output as out
from bittrue.cli import reports
from bittrue.cli.options import Json, ModelOptions, takes_model
from bittrue.files import write_file

if TYPE_CHECKING:
    from bittrue.simulator.inspection.result import Inspection
    from bittrue.simulator.reports.inspection_tables import Table


def _show_hazards(table: "Table") -> None:
    """The cells are sentences, so each gets a line."""
    title, *labels = table.headings
    for layers, *cells in table.rows:
        out.say(f"\n{title} {layers}", "yellow")
        for label, cell in zip(labels, cells):
            out.say(f"  {label}: {cell}")


def show(result: "Inspection") -> None:
    from bittrue.simulator.reports.inspection_tables import hazard_table, layer_table, total_table

    for table in (layer_table(result), total_table(result)):
        out.table(table.headings, table.rows)
        out.say("")
    for line in result.memory_summary:
        out.say(line)
    for note in result.notes:
        out.say(f"note: {note}")
    for message in result.violations:
        out.verdict(message, good=False)
    if result.chip:
        out.verdict(result.chip.verdict, good=result.fits)
    if result.hazard_verdict:
        _show_hazards(hazard_table(result))
        out.say(f"\n{result.hazard_verdict}", "green" if result.is_free_of_hazards else "yellow")


@takes_model
def inspect(model: ModelOptions, json: Json = None, html: reports.Html = None) -> None:
    """List the layers and their cost, with a chip's limits and placement, or a quantized file's hazards.

    For a TFLite file it also estimates the arena. A chip model needs no checkpoint for this.
    """
    import bittrue

    opened = model.open_for_shape(enforce_limits=False)
    result = bittrue.inspect(opened, trained=model.source().checkpoint is not None or opened.file is not None)
    show(result)
    out.write_json(json, result.to_json())
    if html is not None:
        from bittrue.simulator.reports import inspection_page

        write_file(html, inspection_page.render(f"bittrue inspect {model.model}", result))
    if not result:
        raise typer.Exit(1)
