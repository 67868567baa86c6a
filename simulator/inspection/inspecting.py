"""Inspect a model of any target. What only one target needs is imported for that target alone."""

from bittrue.graph.model import Model
from bittrue.simulator.builds.hazard import Hazard
from bittrue.simulator.builds.hazards import hazards_of, unchecked_in
from bittrue.simulator.inspection.arena import arena_of
from bittrue.simulator.inspection.layers import network_inputs, peak_activation_bytes, row_of
from bittrue.simulator.inspection.result import Inspection
from bittrue.targets.max7800x.devices import Device
from bittrue.targets.onnx_runtime.target import OnnxRuntime

_ABOUT_THE_PEAK = "The peak counts only the tensors that are alive at once. It is too small as the size of an arena."
_NO_ARENA = "The arena of a network with state is not estimated. Read arena_used_bytes() on your build."
_NO_OPERATORS = (
    "Not checked: hazards and the arena, as this export does not hold the model's TFLite operators. Inspect the TFLite "
    "file that it was exported from."
)


def inspect_model(model: Model, trained: bool, plan: bool = True) -> Inspection:
    """Without `trained`, the values of a chip's weights mean nothing, and no figure rests on them.

    With `plan`, a chip's network that has no placement is given one, to see whether it fits.
    """
    if isinstance(model.target, Device):  # only a chip has limits and a placement
        from bittrue.simulator.inspection.chip import inspect_for_chip

        return inspect_for_chip(model, trained=trained, plan=plan)
    graph = model.graph
    rows = tuple(row_of(graph, layer, layer.inputs) for layer in graph.layers)
    totals = {
        "layers": len(rows),
        "macs": sum(row.macs for row in rows),
        "weight_bytes": sum(row.weight_bytes for row in rows),
        "peak_activation_bytes": peak_activation_bytes(graph, rows),
    }
    hazards: list[Hazard] | None
    if isinstance(model.target, OnnxRuntime):
        from bittrue.simulator.inspection.onnx_runtime import hazards_and_notes

        hazards, notes = hazards_and_notes(model)
    else:
        hazards = hazards_of(model)
        notes = [_ABOUT_THE_PEAK] if hazards is not None else [_ABOUT_THE_PEAK, _NO_OPERATORS]
    arena = arena_of(model)
    if arena is not None:
        totals["arena_bytes"] = arena.used_bytes
    elif graph.states:
        notes.append(_NO_ARENA)
    return Inspection(
        device=model.target.name,
        inputs=network_inputs(graph),
        layers=rows,
        totals=totals,
        notes=tuple(notes),
        hazards=hazards,
        unchecked=tuple(unchecked_in(model)),
        arena=arena,
    )
