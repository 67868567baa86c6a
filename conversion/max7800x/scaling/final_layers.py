"""The layers that end the network, which can be wide and can have a final scale."""

from collections.abc import Callable, Mapping

from bittrue.conversion.float_graph.nodes import Glue, Input, Network, Node, Weighted


def makers(node: Node) -> set[Node]:
    """The layers and inputs whose values a tensor holds."""
    return {maker for source in node.inputs for maker in makers(source)} if isinstance(node, Glue) else {node}


def _whole_outputs(network: Network, holds: Callable[[set[Node]], bool]) -> set[Node]:
    """The makers of outputs for which something holds. What is done to one maker of an output is done to all."""
    inner = {m for node in network.nodes if not isinstance(node, Glue) for x in node.inputs for m in makers(x)}
    groups = [makers(output.node) for output in network.outputs]
    barred = inner.union(*(group for group in groups if not holds(group)))
    while spoiled := [group for group in groups if group & barred and not group <= barred]:
        barred.update(*spoiled)
    return set[Node]().union(*groups) - barred


def final_layers(network: Network) -> set[Node]:
    return _whole_outputs(network, lambda group: not any(isinstance(node, Input) for node in group))


def wide_layers(network: Network, bits: Mapping[Weighted, int]) -> set[Node]:
    def can_be_wide(group: set[Node]) -> bool:
        plain = [node for node in group if isinstance(node, Weighted) and node.is_plain and node.role != "copy"]
        return len(plain) == len(group) and len({bits[node] for node in plain}) == 1

    return _whole_outputs(network, can_be_wide)
