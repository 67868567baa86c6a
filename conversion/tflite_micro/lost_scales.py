"""Tells the user of each activation whose given scale the written file does not have."""

from bittrue.conversion.float_graph.nodes import Node, QdqPair
from bittrue.conversion.tflite_micro.lowering.writer import Int8Writer


def _cause(writer: Int8Writer, pair: QdqPair) -> str:
    if pair in writer.fused:
        return "the activation after it is fused into it, and has another"
    if not writer.scales.holds(pair):
        remedy = ". With --activation-bits 16 it may be kept" if writer.scales.dtype == "int8" else ""
        return f"that has more steps than {writer.scales.dtype}{remedy}"
    return "its kernel fixes that"


def note_lost_scales(writer: Int8Writer) -> None:
    """The writer has lowered its graph."""
    graph = writer.graph
    pairs = [node for node in graph.nodes if isinstance(node, QdqPair)]
    if writer.scales.dtype == "int16" and any(pair.step_count <= 256 for pair in pairs):
        graph.note("activations", "the model's own 8-bit steps are kept, so only results that have none get finer ones")
    for pair in pairs:
        result: Node = pair
        while result not in writer.results:  # it is fused, as are the clamps that follow it
            result = next(node for node in graph.nodes if result in node.inputs)
        if writer.results[result].tensor.scale != pair.scale:
            graph.note(pair.inputs[0].origin, f"the scale of its result is not kept, since {_cause(writer, pair)}")
