"""An inspection as a page: the verdict, the maps of a placement if there is one, and the layers."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element

from bittrue.files import sizes_text
from bittrue.simulator.inspection.result import Inspection
from bittrue.simulator.reports import html, memory_maps
from bittrue.simulator.reports.markup import tag


def _layer_table(result: Inspection) -> Element:
    rows = []
    for layer in result.layers:
        cycles = f"{layer.cycles:,}" if layer.cycles else ""
        rows.append((layer.name, layer.operation, sizes_text(layer.output_shape), f"{layer.weight_bytes:,}", cycles))
    return html.table(["layer", "operation", "output", "weight bytes", "cycles"], rows)


def _content(result: Inspection) -> Iterator[Element]:
    if result.fits:
        yield tag("p", f"Fits the {result.device}.", class_="good")
    else:
        yield tag("p", f"Does not fit the {result.device}.", class_="bad")
    yield tag("ul", *(tag("li", message, class_="bad") for message in result.violations))
    placement = result.placement
    summary = placement.summary() if placement else []
    for line in (*summary, *result.notes):
        yield tag("p", line)
    if placement:
        yield tag("h2", "Data memory")
        yield memory_maps.data_memory(placement)
    if placement and placement.bias_bytes:  # which is empty if the check stopped before it allocated the weights
        yield tag("h2", "Weight memory")
        yield memory_maps.weight_memory(placement)
    yield tag("h2", "Layers")
    yield _layer_table(result)


def render(heading: str, result: Inspection) -> bytes:
    return html.page(heading, _content(result))
