"""Adding nodes to a graph in such a way that transpositions cancel.

A channels-last model, as Keras exports one, transposes its values ahead of each convolution and back after it.
`append` moves a transposition past every new node that treats all axes alike, until it meets the next transposition.

An "order" lists, for each axis of a transposition's result, the axis of the operand that it is.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from bittrue.conversion.float_graph.graph import FloatGraph
from bittrue.conversion.float_graph.nodes import Affine, Glue, Node, QdqPair, glue_op
from bittrue.files.values import Array, Shape
from bittrue.graph import ops

PADDING = -1  # the source position of a zero that padding adds
_MOST_AXES_TO_TRY = 3


def order_of(node: object) -> Shape | None:
    """The order of a transposition, and None for anything else."""
    op = glue_op(node)
    return op.order if isinstance(op, ops.Transpose) else None


def inverse(order: Shape) -> Shape:
    return tuple(np.argsort(order).tolist())


def for_transposed_operands(node: Node, order: Shape) -> Node | None:
    """A copy of the node that does the same to operands in this order. None if it does not treat all axes alike."""
    if len(order) != len(node.shape):
        return None
    shape = tuple(node.shape[axis] for axis in order)
    if isinstance(node, Affine):
        return replace(node, shape=shape, gain=node.gain.permute(order), offset=node.offset.permute(order))
    if isinstance(node, QdqPair):
        return replace(node, shape=shape, order=tuple(node.order[axis] for axis in order))
    if node.is_pointwise:
        return replace(node, shape=shape)
    if isinstance(node, Glue) and isinstance(node.op, ops.Pad):
        return replace(node, shape=shape, op=ops.Pad(tuple(node.op.widths[axis] for axis in order)))
    if isinstance(node, Glue) and isinstance(node.op, ops.Take | ops.Concat):
        return replace(node, shape=shape, op=replace(node.op, axis=order.index(node.op.axis)))
    return None


def source_positions(chain: Sequence[Node]) -> Array:
    """For each value at the end of a chain of glue, its flat position in the chain's operand, or `PADDING`."""
    shape = chain[0].inputs[0].shape
    numbered = torch.arange(1, math.prod(shape) + 1, dtype=torch.float64).reshape(1, *shape)
    for node in chain:
        numbered = node.compute(numbered)
    return numbered[0].numpy().astype(np.int64) - 1


def append(graph: FloatGraph, node: Node) -> Node:
    """Append the node, or nodes that do the same with any transposition last. Returns the one that has the result."""
    order = order_of(node)
    if order:
        return _append_transposition(graph, node.inputs[0], order, named_after=node)
    if isinstance(node, Glue) and isinstance(node.op, ops.Reshape):
        simplified = _without_reshapes(graph, node)
        if simplified is not None:
            return simplified

    operand_orders = {order_of(operand) for operand in node.inputs}
    common_order = operand_orders.pop() if len(operand_orders) == 1 else None
    if common_order is not None:
        moved_ahead = for_transposed_operands(node, inverse(common_order))
        if moved_ahead is not None:
            moved_ahead.inputs = [operand.inputs[0] for operand in node.inputs]
            graph.nodes.append(moved_ahead)
            return _append_transposition(graph, moved_ahead, common_order, named_after=node)
    graph.nodes.append(node)
    return node


def _append_transposition(graph: FloatGraph, operand: Node, order: Shape, named_after: Node) -> Node:
    """Transpose the operand. If that is a transposition itself, the two become one, or none."""
    earlier_order = order_of(operand)
    if earlier_order:
        operand = operand.inputs[0]
        order = tuple(earlier_order[axis] for axis in order)
    if order == tuple(range(len(order))):
        return operand
    shape = tuple(operand.shape[axis] for axis in order)
    node = Glue(
        name=named_after.name, origin=named_after.origin, inputs=[operand], shape=shape, op=ops.Transpose(order)
    )
    graph.nodes.append(node)
    return node


def _without_reshapes(graph: FloatGraph, reshape: Glue) -> Node | None:
    """Replace glue that returns to the rank it began with by a pick along each axis and a transposition, if possible.

    A channel shuffle is such a chain: it reshapes, transposes and reshapes again, but only reorders one axis.
    """
    rank = len(reshape.shape)
    chain: list[Node] = [reshape]
    source = reshape.inputs[0]
    while len(chain) == 1 or len(source.shape) != rank:
        if not isinstance(source, Glue) or isinstance(source.op, ops.Pad | ops.Concat):
            return None
        chain.insert(0, source)
        source = source.inputs[0]
    if rank > _MOST_AXES_TO_TRY:
        return None

    positions = source_positions(chain)
    for order in itertools.permutations(range(rank)):
        picks = _picks_by_axis(positions.transpose(inverse(order)), source.shape)
        if picks is None:
            continue
        for axis, indices in enumerate(picks):
            if indices != tuple(range(source.shape[axis])):
                op = ops.Take(axis, indices)
                shape = op.infer(ops.Value(source.shape)).shape
                source = append(graph, replace(reshape, inputs=[source], op=op, shape=shape))
        return _append_transposition(graph, source, order, named_after=reshape)
    return None


def _picks_by_axis(positions: Array, shape: Shape) -> list[tuple[int, ...]] | None:
    """The indices along each axis of this shape that pick these flat positions, if there are such."""
    picks = []
    for axis in range(len(shape)):
        edge = positions[*(slice(None) if other == axis else 0 for other in range(len(shape)))]
        picks.append(np.unravel_index(edge, shape)[axis])
    if not np.array_equal(np.ravel_multi_index(np.ix_(*picks), shape), positions):
        return None
    return [tuple(indices.tolist()) for indices in picks]
