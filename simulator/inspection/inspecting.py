"""Inspect a model of any target."""

from bittrue.graph.model import Model
from bittrue.simulator.inspection.chip import inspect_for_chip
from bittrue.simulator.inspection.layers import network_inputs, peak_activation_bytes, row_of
from bittrue.simulator.inspection.result import Inspection
from bittrue.targets.max7800x.devices import Device

_ABOUT_THE_PEAK = "The peak is of the tensors that are alive at once. An arena needs more, for the kernels' own data."


def inspect_model(model: Model, trained: bool, plan: bool = True) -> Inspection:
    """Without `trained`, the values of a chip's weights mean nothing, and no figure rests on them.

    With `plan`, a chip's network that has no placement is given one, to see whether it fits.
    """
    if isinstance(model.target, Device):  # only a chip has limits and a placement
        return inspect_for_chip(model, trained=trained, plan=plan)
    graph = model.graph
    rows = tuple(row_of(graph, layer, layer.inputs) for layer in graph.layers)
    totals = {
        "layers": len(rows),
        "macs": sum(row.macs for row in rows),
        "weight_bytes": sum(row.weight_bytes for row in rows),
        "peak_activation_bytes": peak_activation_bytes(graph, rows),
    }
    return Inspection(
        device=model.target.name, inputs=network_inputs(graph), layers=rows, totals=totals, notes=(_ABOUT_THE_PEAK,)
    )
