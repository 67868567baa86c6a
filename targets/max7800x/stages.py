"""A graph's nodes grouped into the layers that the chip counts: pooling and element-wise steps are fused into them."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from bittrue.graph import ops
from bittrue.graph.graph import Graph, Node
from bittrue.targets.max7800x.devices import Device


@dataclass(frozen=True)
class Stage:
    """One layer of the chip's."""

    name: str
    nodes: tuple[Node, ...]  # pooling, element-wise and weighted, in order; a copy in a passthrough layer
    weights: Hashable = None  # the same for stages that share them
    flattens: bool = False
    streams: bool | None = None  # None where no description says

    @property
    def weighted(self) -> ops.Weighted | None:
        op = self.nodes[-1].op
        return op if isinstance(op, ops.Weighted) else None

    def inputs(self, graph: Graph) -> list[str]:
        """The tensors that it reads from memory."""
        own = {node.name for node in self.nodes}
        read = [
            unreshaped(graph, x) if self.flattens else x
            for node in self.nodes
            for x in node.inputs
            if unreshaped(graph, x) not in own
        ]
        return list(dict.fromkeys(read))


def unreshaped(graph: Graph, tensor: str) -> str:
    """The tensor as it is stored, ahead of any glue that reshapes it."""
    while (node := graph.by_name.get(tensor)) and node.layer is None and isinstance(node.op, ops.Reshape):
        tensor = node.inputs[0]
    return tensor


def runs_in_software(node: Node) -> bool:
    op = node.op
    return isinstance(op, ops.Linear) and op.rescale is not None and op.rescale.bits > 8


def _flattens(graph: Graph, device: Device, node: Node) -> bool:
    if not isinstance(node.op, ops.Linear):
        return False
    source, capacity = unreshaped(graph, node.inputs[0]), device.capacity
    shape = graph.values[source].shape
    loaded_as_vector = source in graph.inputs and capacity and math.prod(shape) <= capacity.linear_features
    return math.prod(shape[1:]) > 1 and not loaded_as_vector


def _consumers(graph: Graph, tensor: str) -> Iterator[Node | None]:
    """Those that read it, reshaped or not. None stands for the host."""
    if any(output.tensor == tensor for output in graph.outputs):
        yield None
    for node in graph.readers(tensor):
        yield from _consumers(graph, node.name) if isinstance(node.op, ops.Reshape) else (node,)


def _is_fused(graph: Graph, device: Device, node: Node, reader: Node, group: list[Node]) -> bool:
    """Whether the chip can do `node` on the way into the group's layer, of which `reader` is a step."""
    if isinstance(node.op, ops.Elementwise):
        return not any(isinstance(other.op, ops.Elementwise) and other is not node for other in group)
    if not isinstance(node.op, ops.Pool) or _flattens(graph, device, group[-1]):
        return False
    operands = [graph.by_name.get(unreshaped(graph, x)) for x in reader.inputs]
    pooled_alike = all(operand is not None and operand.op == node.op for operand in operands)
    return pooled_alike and all(other in operands for other in group if isinstance(other.op, ops.Pool))


def fewest_stages(graph: Graph, device: Device) -> list[Stage]:
    """The layers that a description of this graph needs at least."""
    pooling_glue = {node.name for node in graph.mid_network_glue if isinstance(node.op, ops.Pool)}
    groups: list[list[Node]] = []
    holders: dict[str, list[list[Node]]] = {}  # the groups that each node is in
    for node in reversed(graph.nodes):
        if not (node.layer or node.name in pooling_glue) or isinstance(node.op, ops.Reshape) or runs_in_software(node):
            continue
        readers = list(_consumers(graph, node.name))
        hosts = [(reader, group) for reader in readers if reader for group in holders.get(reader.name, ())]
        if (
            hosts
            and all(reader and reader.name in holders for reader in readers)
            and all(_is_fused(graph, device, node, reader, group) for reader, group in hosts)
        ):
            holders[node.name] = list({id(group): group for _, group in hosts}.values())
        else:
            groups.append([])
            holders[node.name] = [groups[-1]]
        for group in holders[node.name]:
            group.insert(0, node)
    return [
        Stage(
            group[-1].layer or group[-1].name[1:], tuple(group), id(group[-1].op), _flattens(graph, device, group[-1])
        )
        for group in reversed(groups)
    ]
