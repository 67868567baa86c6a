"""The lines of `rewrites` that say which layers have 4-bit weights, and what that asks of a build."""

from bittrue.conversion.float_graph.nodes import Weighted
from bittrue.conversion.tflite_micro.lowering.writer import Int8Writer

_FOR_ALL_LAYERS = (
    "they are packed as INT4, which a copy of tflite-micro that is older than the Arduino library's may not read. Only "
    "a current CMSIS-NN computes with them as they are. Other builds, Arduino and Edge Impulse among them, unpack a "
    "layer's weights into the arena in every inference"
)


def note_bits(writer: Int8Writer) -> None:
    """It notes nothing for a file with 8-bit weights."""
    weight_format = writer.weight_format
    if weight_format.bits == 8:
        return
    graph = writer.graph
    for node in writer.with_weights:
        if weight_format.has_one_scale(node):
            graph.note(node.origin, "its weights have one scale, since FULLY_CONNECTED takes no more with 4 bits")
        elif weight_format.bits_of(node) == 4:
            continue
        elif isinstance(node, Weighted) and node.kind == "ConvTranspose2d":
            graph.note(node.origin, "its weights stay at 8 bits, since TRANSPOSE_CONV has no kernel for 4")
        else:
            graph.note(node.origin, "its weights stay at 8 bits, as only convolutions and linear layers get 4")
    if any(weight_format.bits_of(node) == 4 for node in writer.with_weights):
        graph.note("4-bit weights", _FOR_ALL_LAYERS)
