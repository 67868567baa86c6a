"""The lines of `rewrites` that say where a conversion does not keep a QDQ file's own numbers."""

from collections.abc import Collection, Iterable, Mapping

from bittrue.conversion.float_graph.graph import FloatGraph
from bittrue.conversion.float_graph.nodes import Node, Weighted
from bittrue.importer.onnx.quantized.float_network import QuantizedActivation


def note_integer_ports(graph: FloatGraph, ports: Iterable[QuantizedActivation]) -> None:
    for port in ports:
        graph.note(port.tensor, f"the file has it as {port.dtype}. For encode and decode it is real: {port.formula}")


def note_chip_weights(graph: FloatGraph, quantized_in_file: Collection[str]) -> None:
    """A MAX7800x keeps none of the file's scales. `quantized_in_file` holds the origins of layers."""
    for node in graph.nodes:
        if not isinstance(node, Weighted) or node.role != "trained":
            continue
        if node.origin in quantized_in_file:
            graph.note(node.origin, "its weights are rounded again, as the chip cannot take the file's scales")
        else:
            graph.note(node.origin, "the file leaves its weights in float, and they are quantized")


def note_int8_weights(graph: FloatGraph, rounded: Mapping[Node, int], quantized_in_file: Collection[str]) -> None:
    """`rounded` has the bits of the layers whose weights got new scales."""
    for node, bits in rounded.items():
        if node.origin in quantized_in_file:
            cause = f"int{bits} kernels cannot take the file's integers"
            graph.note(node.origin, f"its weights are rounded again, as {cause}")
        else:
            graph.note(node.origin, f"the file leaves its weights in float, and they are quantized to int{bits}")


def note_new_scales(graph: FloatGraph, calibrated: Iterable[Node]) -> None:
    for node in calibrated:
        graph.note(node.origin, "the file leaves it in float, and it is quantized with a scale from the calibration")
