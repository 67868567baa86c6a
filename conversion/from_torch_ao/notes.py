"""The lines of `rewrites` that say where a conversion for tflite-micro does not keep a torch model's own scales."""

from collections.abc import Iterable

from bittrue.conversion.float_graph.graph import FloatGraph
from bittrue.conversion.float_graph.nodes import Node, Weighted


def note_int8_weights(graph: FloatGraph, rounded: Iterable[Node]) -> None:
    """`rounded` are the layers whose weights got new scales."""
    for node in rounded:
        if isinstance(node, Weighted) and node.weight_scales is not None:
            text = "its weights' scales are not kept, since the kernel does not hold its integers, or its bias, at them"
        else:
            text = "its weights get new scales, since the model has none for their output channels"
        graph.note(node.origin, text)


def note_new_scales(graph: FloatGraph, calibrated: Iterable[Node]) -> None:
    for node in calibrated:
        graph.note(node.origin, "the model has no scale for a tensor of it, which gets one from the calibration")
