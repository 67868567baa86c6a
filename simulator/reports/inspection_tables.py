"""An inspection's tables, for the terminal and for the page alike."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from bittrue.files import sizes_text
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
_TOTAL_TITLES = {  # the cycles are left to the placement's summary
    "layers": "layers",
    "weight_bytes": "weight bytes",
    "bias_values": "bias values",
    "macs": "multiply-accumulates",
    "peak_activation_bytes": "peak activation bytes",
    "arena_bytes": "arena bytes, estimated",
}

_Cells = dict[str, object]  # by the heading of their column. None is shown as a dash, and a missing one as nothing


class Table(NamedTuple):
    headings: Sequence[str]  # one that starts with `>` is that of a column of numbers
    rows: list[list[str]]


def _cell_text(value: object) -> str:
    if value is None:
        return "-"
    return f"{value:,}" if isinstance(value, int) else str(value)


def _table(headings: Sequence[str], rows: Iterable[_Cells]) -> Table:
    texts = [[_cell_text(cells.get(heading, "")) for heading in headings] for cells in rows]
    return Table(headings, texts)


def _quantization_cells(tensor: Row | NetworkInput) -> _Cells:
    if tensor.scale is None:
        return {"type": tensor.type, ">scale": None, ">zero point": None}
    return {"type": tensor.type, ">scale": f"{tensor.scale:.6g}", ">zero point": tensor.zero_point}


def _input_cells(index: int, network_input: NetworkInput) -> _Cells:
    return {"layer": f"input{index}", "output": sizes_text(network_input.shape), **_quantization_cells(network_input)}


def _layer_cells(row: Row) -> _Cells:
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


def layer_table(result: Inspection) -> Table:
    layers = [_layer_cells(row) for row in result.layers]
    if result.chip is None:
        inputs = [_input_cells(index, network_input) for index, network_input in enumerate(result.inputs)]
        return _table(_SCALED_COLUMNS, inputs + layers)
    headings = list(_CHIP_COLUMNS)
    if "cycles" in result.totals:
        headings.append(">cycles")
    return _table(headings, layers)


def total_table(result: Inspection) -> Table:
    limit_heading = f">{result.device}"
    headings = ["total", ">network"]
    if result.limits:
        headings += [limit_heading, ">used"]
    rows: list[_Cells] = []
    for total, used in result.totals.items():
        if total in _TOTAL_TITLES:
            limit = result.limits.get(total)
            share = f"{used / limit:.0%}" if limit else None
            rows.append({"total": _TOTAL_TITLES[total], ">network": used, limit_heading: limit, ">used": share})
    return _table(headings, rows)


def hazard_table(result: Inspection) -> Table:
    """Layers that have the same hazard share a row."""
    layers_by_hazard: dict[tuple[str, str, str], list[str]] = {}
    for hazard in result.hazards or ():
        description = (", ".join(hazard.where), f"{hazard.cause}.", hazard.remedy)
        layers_by_hazard.setdefault(description, []).append(hazard.layer)
    rows = [[", ".join(layers), *description] for description, layers in layers_by_hazard.items()]
    return Table(("hazard in", "where", "why", "what to do"), rows)
