"""Fold a model's glue into its layers, where a network description would have it.

A description has no separate ReLU, padding or slice: a layer does those itself. Each fold looks at one node, and
returns the nodes that change. A node that is folded away becomes a reshape that does nothing, so every name stays.
"""

from dataclasses import replace

from bittrue.graph import ops
from bittrue.graph.graph import Graph, Node


def _only_reader(graph: Graph, node: Node) -> Node | None:
    readers = graph.readers(node.name)
    is_output = any(output.tensor == node.name for output in graph.outputs)
    return readers[0] if len(readers) == 1 and not is_output else None


def _as_copy(graph: Graph, node: Node) -> Node:
    """The node as one that passes its operand on unchanged."""
    operand = graph.operand(node)
    return replace(node, op=ops.Reshape(operand.shape), value=operand)


def _drop_idle_clamp(graph: Graph, node: Node) -> list[Node]:
    """A clamp whose limits no value reaches does nothing."""
    op = node.op
    operand = graph.operand(node)
    if isinstance(op, ops.Clamp) and op.low <= operand.low and op.high >= operand.high:
        return [replace(node, op=ops.Reshape(node.value.shape))]
    return []


def _fold_padding(graph: Graph, node: Node) -> list[Node]:
    """Padding of rows and columns joins that of the convolution that reads it."""
    op = node.op
    reader = _only_reader(graph, node)
    if not (isinstance(op, ops.Pad) and op.widths[0] == (0, 0) and reader and isinstance(reader.op, ops.Conv)):
        return []
    pairs = zip(op.widths[1:], reader.op.padding)
    padding = tuple((outer[0] + inner[0], outer[1] + inner[1]) for outer, inner in pairs)
    return [_as_copy(graph, node), replace(reader, op=replace(reader.op, padding=padding))]


def _commutes_with_relu(op: ops.Op) -> bool:
    if isinstance(op, ops.Pool):
        return op.kind == "max" or op.area == 1
    return isinstance(op, ops.Reshape | ops.Take)


def _fold_relu(graph: Graph, node: Node) -> list[Node]:
    """A clamp at zero becomes the activation of the layer before it."""
    op = node.op
    if not (isinstance(op, ops.Weighted) and op.rescale and op.rescale.activation is None):
        return []
    reader = _only_reader(graph, node)
    while reader and _commutes_with_relu(reader.op):
        reader = _only_reader(graph, reader)
    if not (reader and isinstance(reader.op, ops.Clamp)):
        return []
    if reader.op.low != max(0, node.value.low) or reader.op.high < node.value.high:
        return []
    rescale = ops.Rescale.from_shift(op.rescale.total_shift, "relu", op.rescale.bits)
    return [replace(node, op=replace(op, rescale=rescale)), replace(reader, op=ops.Reshape(reader.value.shape))]


def _slice_as_pooling(graph: Graph, node: Node) -> list[Node]:
    """Pooling with a window of one picks every nth row or column. After the last layer, that is left to the host."""
    op = node.op
    if not (isinstance(op, ops.Take) and op.axis and len(node.value.shape) <= 3 and op.as_slice):
        return []
    step = op.as_slice.step
    if step == 1 or op.indices != tuple(range(0, graph.operand(node).shape[op.axis], step)):
        return []
    if all(glue.name != node.name for glue in graph.mid_network_glue):
        return []
    ones = (1,) * (len(node.value.shape) - 1)
    stride = ops.resized(ones, op.axis - 1, step)
    return [replace(node, op=ops.Pool("max", ones, stride, ones))]


def _fold_subsampling(graph: Graph, node: Node) -> list[Node]:
    """Glue that picks every nth result of a pooling lengthens the pooling's stride."""
    op = node.op
    reader = _only_reader(graph, node)
    if not (isinstance(op, ops.Pool) and reader and isinstance(reader.op, ops.Pool)):
        return []
    if reader.layer or reader.op.area > 1:
        return []
    stride = tuple(first * second for first, second in zip(op.stride, reader.op.stride))
    return [replace(_as_copy(graph, node), layer=None), replace(reader, op=replace(op, stride=stride))]


def with_glue_folded(graph: Graph) -> Graph:
    for fold in (_drop_idle_clamp, _fold_padding, _fold_relu, _slice_as_pooling, _fold_subsampling):
        for name in list(graph.by_name):
            changed = {node.name: node for node in fold(graph, graph.by_name[name])}
            if changed:
                graph = replace(graph, nodes=tuple(changed.get(node.name, node) for node in graph.nodes))
    return graph
