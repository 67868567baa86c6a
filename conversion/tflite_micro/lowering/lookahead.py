"""Looking ahead for the layout that later operators want, so that an input or a linear layer can have it at no cost."""

import math

import numpy as np

from bittrue.conversion.float_graph.graph import FloatGraph
from bittrue.conversion.float_graph.nodes import Node, Weighted, glue_op
from bittrue.conversion.tflite_micro.nodes import ConstantChannel, Convolution, builtin_kind
from bittrue.exporter.tflite.layout import channels_last, graph_order
from bittrue.files.values import Array, Shape
from bittrue.graph import ops

_IMAGE_BUILTINS = ("MAX_POOL_2D", "AVERAGE_POOL_2D", "RESIZE_BILINEAR")


def wanted_sequence(graph: FloatGraph, node: Node) -> Array | None:
    """The flat indices of the node's values, in the sequence that spares the next operator on images a TRANSPOSE.

    Only each node's first reader is followed. None if no such operator is reached.
    """
    indices = np.arange(math.prod(node.shape), dtype=np.int32).reshape(node.shape)
    while True:
        reader = next(iter(graph.readers(node)), None)
        if not isinstance(reader, Node):
            return None
        if isinstance(reader, Convolution | ConstantChannel) or builtin_kind(reader) in _IMAGE_BUILTINS:
            return indices.transpose(channels_last(ops.Value(indices.shape))).ravel()
        op = glue_op(reader)
        if isinstance(op, ops.Transpose):
            indices = indices.transpose(op.order)
        elif isinstance(op, ops.Reshape):
            indices = indices.reshape(op.shape)
        elif op is not None and reader.shape != node.shape:  # other glue keeps the order of the axes
            later = wanted_sequence(graph, reader)
            return None if later is None else indices.transpose(_order_that_gives(later, reader.shape)).ravel()
        elif isinstance(reader, Weighted) or reader.shape != node.shape:
            return None
        node = reader


def wanted_order(graph: FloatGraph, node: Node) -> Shape:
    """The order in which to store the node's axes: channels last if that spares a TRANSPOSE, or else as they are."""
    return _order_that_gives(wanted_sequence(graph, node), node.shape)


def _order_that_gives(sequence: Array | None, shape: Shape) -> Shape:
    value = ops.Value(shape)
    with_channels_last = np.arange(math.prod(shape)).reshape(shape).transpose(channels_last(value)).ravel()
    if sequence is not None and np.array_equal(with_channels_last, sequence):
        return channels_last(value)
    return graph_order(value)
