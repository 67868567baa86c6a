"""The layers that end the network. They can have a final scale, and some can be wide: they put out 32 bits."""

from collections.abc import Callable, Mapping

from bittrue.conversion.float_graph.graph import FloatGraph
from bittrue.conversion.float_graph.nodes import Glue, Input, Node, Weighted


def producers(node: Node) -> set[Node]:
    """The layers and inputs whose values the node holds: itself, or those ahead of its glue."""
    if not isinstance(node, Glue):
        return {node}
    return {producer for source in node.inputs for producer in producers(source)}


def _producers_of_outputs(graph: FloatGraph, qualify: Callable[[set[Node]], bool]) -> set[Node]:
    """The producers of outputs that no layer reads, and that `qualify`.

    All values of an output are decoded alike, so if one of its producers is ruled out, all are.
    """
    layers = [node for node in graph.nodes if not isinstance(node, Glue)]
    ruled_out = {producer for layer in layers for source in layer.inputs for producer in producers(source)}
    groups = [producers(output.node) for output in graph.outputs]
    ruled_out.update(*(group for group in groups if not qualify(group)))
    while partly_ruled_out := [group for group in groups if group & ruled_out and not group <= ruled_out]:
        ruled_out.update(*partly_ruled_out)
    return {producer for group in groups for producer in group} - ruled_out


def final_layers(graph: FloatGraph) -> set[Node]:
    return _producers_of_outputs(graph, lambda group: not any(isinstance(node, Input) for node in group))


def wide_layers(graph: FloatGraph, bits: Mapping[Weighted, int]) -> set[Node]:
    def can_be_wide(group: set[Node]) -> bool:
        able = [
            node for node in group if isinstance(node, Weighted) and not node.has_activation and node.role != "copy"
        ]
        # The unit of a wide result depends on the weights' bits.
        return len(able) == len(group) and len({bits[node] for node in able}) == 1

    return _producers_of_outputs(graph, can_be_wide)
