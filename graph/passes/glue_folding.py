"""A model's glue, moved into the steps that a description would do it in."""

from dataclasses import replace

from bittrue.graph import ops
from bittrue.graph.graph import Graph, Node


def _only_reader(graph: Graph, node: Node) -> Node | None:
    readers = graph.readers(node.name)
    return readers[0] if len(readers) == 1 and all(x.tensor != node.name for x in graph.outputs) else None


def _skipped(graph: Graph, node: Node) -> Node:
    """In the place of a step that its reader does now."""
    return replace(node, op=ops.Reshape(graph.operand(node).shape), value=graph.operand(node))


def _idle_clip(graph: Graph, node: Node) -> list[Node]:
    op = node.op
    idle = isinstance(op, ops.Clip) and op.low <= graph.operand(node).low and op.high >= graph.operand(node).high
    return [replace(node, op=ops.Reshape(node.value.shape))] if idle else []


def _padding(graph: Graph, node: Node) -> list[Node]:
    op, reader = node.op, _only_reader(graph, node)
    if not (reader and isinstance(op, ops.Pad) and isinstance(reader.op, ops.Conv) and op.widths[0] == (0, 0)):
        return []
    padding = tuple((a + c, b + d) for (a, b), (c, d) in zip(op.widths[1:], reader.op.padding))
    return [_skipped(graph, node), replace(reader, op=replace(reader.op, padding=padding))]


def _keeps_order(op: ops.Op) -> bool:
    """Whether a ReLU gives the same ahead of this step as after it."""
    return isinstance(op, ops.Reshape | ops.Take) or (isinstance(op, ops.Pool) and (op.kind == "max" or op.area == 1))


def _relu(graph: Graph, node: Node) -> list[Node]:
    op, reader = node.op, _only_reader(graph, node)
    if not (isinstance(op, ops.Weighted) and op.requantize and op.requantize.activation is None):
        return []
    while reader and _keeps_order(reader.op):
        reader = _only_reader(graph, reader)
    if not (reader and isinstance(reader.op, ops.Clip)):
        return []
    if reader.op.low != max(0, node.value.low) or reader.op.high < node.value.high:
        return []
    activated = replace(op, requantize=replace(op.requantize, activation="relu"))
    return [replace(node, op=activated), replace(reader, op=ops.Reshape(reader.value.shape))]


def _slice_as_pooling(graph: Graph, node: Node) -> list[Node]:
    """Every nth row or column is what a window of one picks. Past the last layer, that is left to the host."""
    op = node.op
    if not (isinstance(op, ops.Take) and op.axis and len(node.value.shape) <= 3 and op.as_slice):
        return []
    step, ones = op.as_slice.step, (1,) * (len(node.value.shape) - 1)
    if step == 1 or op.indices != tuple(range(0, graph.operand(node).shape[op.axis], step)):
        return []
    if all(glue.name != node.name for glue in graph.mid_network_glue):
        return []
    stride = tuple(step if axis == op.axis - 1 else 1 for axis in range(len(ones)))
    return [replace(node, op=ops.Pool("max", ones, stride, ones))]


def _subsampling(graph: Graph, node: Node) -> list[Node]:
    """Glue that picks among the results of pooling lengthens its stride."""
    op, reader = node.op, _only_reader(graph, node)
    if not (reader and isinstance(op, ops.Pool) and isinstance(reader.op, ops.Pool)):
        return []
    if reader.layer or reader.op.area > 1:
        return []
    stride = tuple(a * b for a, b in zip(op.stride, reader.op.stride))
    return [replace(_skipped(graph, node), layer=None), replace(reader, op=replace(op, stride=stride))]


def with_glue_folded(graph: Graph) -> Graph:
    for fold in (_idle_clip, _padding, _relu, _slice_as_pooling, _subsampling):
        for name in list(graph.by_name):
            if changed := {node.name: node for node in fold(graph, graph.by_name[name])}:
                graph = replace(graph, nodes=tuple(changed.get(node.name, node) for node in graph.nodes))
    return graph
