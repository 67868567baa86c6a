from typing import TYPE_CHECKING, Any

import typer

from bittrue.cli import output as out
from bittrue.cli import reports
from bittrue.cli.options import Json, ModelOptions, takes_model
from bittrue.files import InputError, sizes_text, write_file

if TYPE_CHECKING:
    from bittrue.simulator.analysis.inspection import Inspection, Row

_HEADINGS = ("layer", "operation", "input", "output", ">bits", ">shift", ">MACs", ">weight bytes", ">accumulator bound")
_TOTALS = {
    "layers": "layers",
    "weight_bytes": "weight bytes",
    "bias_values": "bias values",
    "macs": "multiply-accumulates",
}


def _cells(row: "Row") -> list[object]:
    figures = (row.weight_bits, row.shift, row.macs, row.weight_bytes, row.accumulator_bound)
    return [
        " + ".join((*row.includes, row.name)),
        row.operation,
        ", ".join(map(sizes_text, row.input_shapes)),
        sizes_text(row.output_shape),
        *("-" if figure is None else figure for figure in figures),
    ]


def show(result: "Inspection") -> None:
    device = result.device
    timed = "cycles" in result.totals
    out.table([*_HEADINGS, *[">cycles"] * timed], ([*_cells(row), *[row.cycles or "-"] * timed] for row in result.rows))
    out.say("")
    totals = [(title, result.totals[total], result.limit(total)) for total, title in _TOTALS.items()]
    out.table(
        ["total", ">network", f">{device.name}", ">used"],
        [(title, used, limit or "-", f"{used / limit:.0%}" if limit else "-") for title, used, limit in totals],
    )
    out.say("")
    for line in result.placement.summary() if result.placement else ():
        out.say(line)
    for note in result.notes:
        out.say(f"note: {note}")
    for violation in result.violations:
        out.verdict(result.words(violation), False)
    out.verdict(result.verdict, not result.violations)


def _show_standard(found: dict[str, Any]) -> None:
    def typed(x: dict[str, Any]) -> list[object]:
        return [x["type"], *(("-", "-") if x["scale"] is None else (f"{x['scale']:.6g}", x["zero_point"]))]

    rows = [[f"input{i}", "", sizes_text(x["shape"]), *typed(x), "", ""] for i, x in enumerate(found["inputs"])]
    for x in found["layers"]:
        shapes = ", ".join(map(sizes_text, x["input_shapes"])), sizes_text(x["output_shape"])
        rows.append([x["name"], *shapes, *typed(x), x["macs"], x["weight_bytes"]])
    out.table(["layer", "input", "output", "type", ">scale", ">zero point", ">MACs", ">weight bytes"], rows)
    out.say("")
    titles = {**_TOTALS, "peak_activation_bytes": "peak activation bytes"}
    out.table(["total", ">network"], [(titles[key], x) for key, x in found["totals"].items() if x is not None])
    out.say(f"note: {found['notes'][0]}")


@takes_model
def inspect(model: ModelOptions, json: Json = None, html: reports.Html = None) -> None:
    """List the layers and their cost, and check them and their placement against the device. Needs no checkpoint."""
    from bittrue.simulator.analysis.inspection import inspect_model
    from bittrue.simulator.analysis.int8_inspection import inspect_graph
    from bittrue.simulator.loading.sources import open_source

    opened = open_source(model.source(enforce_limits=False), *model.shapes())
    if not opened.target.has_simulate_mode:
        if html is not None:
            raise InputError("--html draws the memories of a MAX7800x. Use --json for this model.")
        _show_standard(found := inspect_graph(opened.graph, opened.target.name))
        return out.write_json(json, found)
    result = inspect_model(opened, trained=model.checkpoint is not None or opened.file is not None)
    show(result)
    out.write_json(json, result.to_json())
    if html is not None:
        from bittrue.simulator.reports import html as page
        from bittrue.simulator.reports import memory_maps

        write_file(html, page.render(f"bittrue inspect {model.model}", {}, list(memory_maps.sections(result))))
    if result.violations:
        raise typer.Exit(1)
