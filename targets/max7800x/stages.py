"""A graph's nodes grouped into the layers that the chip counts.

One layer of the chip, a `Stage`, can pool its operands, combine them element-wise and apply weights. A description
says itself which nodes make a layer. For any other graph, `fewest_stages` fuses as much as the chip could. That is a
lower bound, for checking limits: the planner may have to split layers, and add copies.
"""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from bittrue.graph import ops
from bittrue.graph.graph import Graph, Node
from bittrue.targets.max7800x.devices import Device


@dataclass(frozen=True)
class Stage:
    """One layer of the chip's."""

    name: str
    nodes: tuple[Node, ...]  # pooling, element-wise and weighted, in order; or the copy that a passthrough layer makes
    weights: Hashable = None  # equal for stages that share their weights
    flattens: bool = False
    streams: bool | None = None  # None where no description says

    @property
    def weighted(self) -> ops.Weighted | None:
        op = self.nodes[-1].op
        return op if isinstance(op, ops.Weighted) else None

    def inputs(self, graph: Graph) -> list[str]:
        """The tensors that it reads from memory. A stage that flattens reads them as they were before flattening."""
        own_results = {node.name for node in self.nodes}
        inputs = []
        for node in self.nodes:
            for tensor in node.inputs:
                stored = unreshaped(graph, tensor)
                if stored not in own_results:
                    inputs.append(stored if self.flattens else tensor)
        return list(dict.fromkeys(inputs))


def unreshaped(graph: Graph, tensor: str) -> str:
    """The tensor as it is stored, before any reshapes between the layers."""
    node = graph.by_name.get(tensor)
    while node is not None and node.layer is None and isinstance(node.op, ops.Reshape):
        tensor = node.inputs[0]
        node = graph.by_name.get(tensor)
    return tensor


def runs_in_software(node: Node) -> bool:
    """Whether it is a `SoftwareLinear`, which the microcontroller computes. Only that has a result past 8 bits."""
    op = node.op
    return isinstance(op, ops.Linear) and op.rescale is not None and op.rescale.bits > 8


@dataclass(eq=False)  # two groups are the same only if they are one object
class _Group:
    """A stage that is being built, from its last node backwards."""

    nodes: list[Node] = field(default_factory=list)


def fewest_stages(graph: Graph, device: Device) -> list[Stage]:
    """The layers that a description of this graph needs at least.

    The graph is walked backwards. A node joins the groups of all its readers if each of them can take it in, so
    pooling that two convolutions read is done in both. Otherwise it starts a group of its own.
    """
    groups: list[_Group] = []
    groups_of: dict[str, list[_Group]] = {}  # by the name of the node
    for node in reversed(_chip_nodes(graph)):
        joined = _groups_to_join(graph, device, node, groups_of)
        if not joined:
            joined = [_Group()]
            groups += joined
        groups_of[node.name] = joined
        for group in joined:
            group.nodes.insert(0, node)
    return [_as_stage(graph, device, group) for group in reversed(groups)]


def _chip_nodes(graph: Graph) -> list[Node]:
    """The nodes that take work on the chip: those of the model's layers, and pooling between the layers."""
    pooling_between_layers = {node.name for node in graph.mid_network_glue if isinstance(node.op, ops.Pool)}
    candidates = [node for node in graph.nodes if node.layer or node.name in pooling_between_layers]
    return [node for node in candidates if not isinstance(node.op, ops.Reshape) and not runs_in_software(node)]


def _groups_to_join(graph: Graph, device: Device, node: Node, groups_of: dict[str, list[_Group]]) -> list[_Group]:
    """The groups of all the node's readers, or none if its result has to be stored."""
    groups = []
    for reader in _readers(graph, node.name):
        if reader is None or reader.name not in groups_of:
            return []
        for group in groups_of[reader.name]:
            if not _can_join(graph, device, node, reader, group):
                return []
            groups.append(group)
    return list(dict.fromkeys(groups))


def _readers(graph: Graph, tensor: str) -> Iterator[Node | None]:
    """The nodes that read a tensor, reshaped or not. None stands for the host, which reads the outputs."""
    if any(output.tensor == tensor for output in graph.outputs):
        yield None
    for node in graph.readers(tensor):
        if isinstance(node.op, ops.Reshape):
            yield from _readers(graph, node.name)
        else:
            yield node


def _can_join(graph: Graph, device: Device, node: Node, reader: Node, group: _Group) -> bool:
    """Whether the group's layer, which holds `reader`, can also do `node` as it reads its input."""
    if isinstance(node.op, ops.Elementwise):  # a layer has one element-wise operation at most
        return not any(isinstance(member.op, ops.Elementwise) for member in group.nodes)
    if not isinstance(node.op, ops.Pool) or _flattens(graph, device, group.nodes[-1]):
        return False
    # A layer pools once, and all operands alike.
    operands = [graph.by_name.get(unreshaped(graph, tensor)) for tensor in reader.inputs]
    are_pooled_alike = all(operand is not None and operand.op == node.op for operand in operands)
    pools_so_far = [member for member in group.nodes if isinstance(member.op, ops.Pool)]
    return are_pooled_alike and all(pool in operands for pool in pools_so_far)


def _flattens(graph: Graph, device: Device, node: Node) -> bool:
    """Whether it is a linear layer whose input is stored with several pixels."""
    if not isinstance(node.op, ops.Linear):
        return False
    source = unreshaped(graph, node.inputs[0])
    shape = graph.values[source].shape
    if source in graph.inputs and device.capacity and math.prod(shape) <= device.capacity.linear_features:
        return False  # the host can load such an input as a vector
    return math.prod(shape[1:]) > 1


def _as_stage(graph: Graph, device: Device, group: _Group) -> Stage:
    last = group.nodes[-1]
    name = last.layer or last.name[1:]  # a node outside the model's layers has a name that starts with a slash
    return Stage(name, tuple(group.nodes), weights=id(last.op), flattens=_flattens(graph, device, last))
