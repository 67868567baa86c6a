"""Two quantizations that the optimizer merges, once it has removed an operator between them that changes nothing.

The importer merges pairs that follow each other in the file. It keeps those apart that only meet in the optimizer, as
around a product with 1, or two transpositions that cancel.
"""

from collections.abc import Iterator
from dataclasses import replace

from bittrue.simulator.builds.onnx_runtime.placed_layer import Departure, PlacedLayer

_REMOVABLE = {"Add", "Sub", "Mul", "Div", "Expand", "Slice", "Transpose"}
_AROUND_THEM = {"QuantizeLinear", "DequantizeLinear", "Cast", "Identity", "Dropout"}
_MERGED = Departure(
    "the runtime removes an operator that changes nothing, and merges the quantizations before and after it into one "
    "with another scale"
)


def _is_removed_requantization(placed: PlacedLayer) -> bool:
    kinds = {node.op_type for _, node in placed.nodes()}
    if placed.result is None or not kinds & _REMOVABLE or not kinds <= _REMOVABLE | _AROUND_THEM:
        return False
    indices = {index for index, _ in placed.nodes()}
    if any(origin in indices for origin, _ in placed.optimized.nodes_by_origin):
        return False
    operands = [placed.read.model.graph.values[name] for name in placed.layer.inputs]
    result = placed.layer.value
    return any(x.is_byte and (x.scale, x.zero_point) != (result.scale, result.zero_point) for x in operands)


def removed_requantizations(placed: PlacedLayer) -> Iterator[Departure]:
    """The layer before one gets the merged scale too."""
    readers = [layer for layer in placed.read.model.graph.layers if placed.layer.name in layer.inputs]
    if any(_is_removed_requantization(replace(placed, layer=layer)) for layer in (placed.layer, *readers)):
        yield _MERGED
