"""`bittrue inspect`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import typer

from bittrue.cli import output as out
from bittrue.cli import reports
from bittrue.cli.options import Json, ModelOptions, takes_model
from bittrue.files import InputError, sizes_text, write_file

if TYPE_CHECKING:
    from bittrue.simulator.inspection.result import Inspection, NetworkInput, Row

# A chip's layers are told apart by their bits and shifts, and those of a file by their scales and zero points.
_CHIP_COLUMNS = (
    "layer",
    "operation",
    "input",
    "output",
    ">bits",
    ">shift",
    ">MACs",
    ">weight bytes",
    ">accumulator bound",
)
_SCALED_COLUMNS = ("layer", "input", "output", "type", ">scale", ">zero point", ">MACs", ">weight bytes")
_TOTAL_TITLES = {
    "layers": "layers",
    "weight_bytes": "weight bytes",
    "bias_values": "bias values",
    "macs": "multiply-accumulates",
    "peak_activation_bytes": "peak activation bytes",
}

Cells = dict[str, object]  # by the heading of their column. None is shown as a dash


def _quantization_cells(tensor: "Row | NetworkInput") -> Cells:
    if tensor.scale is None:
        return {"type": tensor.type, ">scale": None, ">zero point": None}
    return {"type": tensor.type, ">scale": f"{tensor.scale:.6g}", ">zero point": tensor.zero_point}


def _input_cells(index: int, network_input: "NetworkInput") -> Cells:
    return {"layer": f"input{index}", "output": sizes_text(network_input.shape), **_quantization_cells(network_input)}


def _layer_cells(row: "Row") -> Cells:
    return {
        "layer": " + ".join((*row.includes, row.name)),
        "operation": row.operation,
        "input": ", ".join(sizes_text(shape) for shape in row.input_shapes),
        "output": sizes_text(row.output_shape),
        **_quantization_cells(row),
        ">bits": row.weight_bits,
        ">shift": row.shift,
        ">MACs": row.macs,
        ">weight bytes": row.weight_bytes,
        ">accumulator bound": row.accumulator_bound,
        ">cycles": row.cycles or None,
    }


def _table_row(cells: Cells, columns: Sequence[str]) -> list[object]:
    chosen = [cells.get(column, "") for column in columns]
    return ["-" if cell is None else cell for cell in chosen]


def _show_layers(result: "Inspection") -> None:
    rows = [_layer_cells(row) for row in result.layers]
    if result.chip:
        columns = list(_CHIP_COLUMNS)
    else:
        columns = list(_SCALED_COLUMNS)
        rows = [_input_cells(index, network_input) for index, network_input in enumerate(result.inputs)] + rows
    if "cycles" in result.totals:
        columns.append(">cycles")
    out.table(columns, [_table_row(cells, columns) for cells in rows])


def _show_totals(result: "Inspection") -> None:
    columns = ["total", ">network"]
    if result.limits:
        columns += [f">{result.device}", ">used"]
    rows = []
    for total, used in result.totals.items():
        if total not in _TOTAL_TITLES:  # the cycles are in the placement's summary
            continue
        limit = result.limits.get(total)
        cells: Cells = {
            "total": _TOTAL_TITLES[total],
            ">network": used,
            f">{result.device}": limit,
            ">used": f"{used / limit:.0%}" if limit else None,
        }
        rows.append(_table_row(cells, columns))
    out.table(columns, rows)


def show(result: "Inspection") -> None:
    _show_layers(result)
    out.say("")
    _show_totals(result)
    out.say("")
    if result.placement:
        for line in result.placement.summary():
            out.say(line)
    for note in result.notes:
        out.say(f"note: {note}")
    for message in result.violations:
        out.verdict(message, good=False)
    if result.chip:
        out.verdict(result.chip.verdict, good=result.fits)


@takes_model
def inspect(model: ModelOptions, json: Json = None, html: reports.Html = None) -> None:
    """List the layers and their cost, and check them and their placement against the device. Needs no checkpoint."""
    import bittrue
    from bittrue.simulator.loading.sources import open_source

    opened = open_source(model.source(enforce_limits=False), *model.shapes())
    result = bittrue.inspect(opened, trained=model.checkpoint is not None or opened.file is not None)
    if html is not None and result.chip is None:
        raise InputError("--html draws the memories of a MAX7800x. Use --json for this model.")
    show(result)
    out.write_json(json, result.to_json())
    if html is not None:
        from bittrue.simulator.reports import inspection_page

        write_file(html, inspection_page.render(f"bittrue inspect {model.model}", result))
    if not result:
        raise typer.Exit(1)
