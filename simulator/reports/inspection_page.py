"""An inspection as a page: the verdict, any hazards, the memory with the maps of a placement, and the layers."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element

from bittrue.simulator.inspection.result import Inspection
from bittrue.simulator.reports import html, memory_maps
from bittrue.simulator.reports.inspection_tables import Table, hazard_table, layer_table, total_table
from bittrue.simulator.reports.markup import tag
from bittrue.targets.max7800x.placement.check import Placement


def _as_html(table: Table) -> Element:
    return html.table([heading.removeprefix(">") for heading in table.headings], table.rows)


def _fit(result: Inspection) -> Iterator[Element]:
    if result.fits:
        yield tag("p", f"Fits the {result.device}.", class_="good")
    else:
        yield tag("p", f"Does not fit the {result.device}.", class_="bad")
    yield tag("ul", *(tag("li", message, class_="bad") for message in result.violations))


def _hazards(result: Inspection, verdict: str) -> Iterator[Element]:
    yield tag("p", f"Computed as {result.device}.")
    yield tag("p", verdict, class_="good" if result.is_free_of_hazards else "bad")
    if result.hazards:
        table = _as_html(hazard_table(result))
        table.set("class", "prose")
        yield table


def _maps(placement: Placement) -> Iterator[Element]:
    yield tag("h2", "Data memory")
    yield memory_maps.data_memory(placement)
    if placement.bias_bytes:  # which is empty if the check stopped before it allocated the weights
        yield tag("h2", "Weight memory")
        yield memory_maps.weight_memory(placement)


def _content(result: Inspection) -> Iterator[Element]:
    if result.chip:
        yield from _fit(result)
    if result.hazard_verdict:
        yield from _hazards(result, result.hazard_verdict)
    for line in (*result.memory_summary, *result.notes):
        yield tag("p", line)
    if result.placement:
        yield from _maps(result.placement)
    yield tag("h2", "Layers")
    yield _as_html(layer_table(result))
    yield _as_html(total_table(result))


def render(heading: str, result: Inspection) -> bytes:
    return html.page(heading, _content(result))
