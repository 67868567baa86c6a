"""Moving transpositions past the steps that do not mind them, so that those of a channels-last model cancel."""

from dataclasses import replace

import numpy as np

from bittrue.files.values import Shape
from bittrue.graph import ops
from bittrue.importer.convert.float_graph import Activation, Affine, Glue, Network, Node, Quantized, Sum


def order_of(node: Node) -> Shape | None:
    return node.op.order if isinstance(node, Glue) and isinstance(node.op, ops.Transpose) else None


def inverse(order: Shape) -> Shape:
    return tuple(np.argsort(order).tolist())


def permuted(node: Node, order: Shape) -> Node | None:
    """The same step for operands that are transposed so, if it treats all axes alike."""
    if len(order) != len(node.shape):
        return None
    shape = tuple(node.shape[axis] for axis in order)
    if isinstance(node, Affine):
        return replace(node, shape=shape, gain=node.gain.permute(order), offset=node.offset.permute(order))
    if type(node) in (Activation, Sum, Quantized):
        return replace(node, shape=shape)
    if isinstance(node, Glue) and isinstance(node.op, ops.Pad):
        return replace(node, shape=shape, op=ops.Pad(tuple(node.op.widths[axis] for axis in order)))
    if isinstance(node, Glue) and isinstance(node.op, ops.Take | ops.Concat):
        return replace(node, shape=shape, op=replace(node.op, axis=order.index(node.op.axis)))
    return None


def transposed(network: Network, x: Node, order: Shape, like: Node) -> Node:
    if earlier := order_of(x):
        x, order = x.inputs[0], tuple(earlier[axis] for axis in order)
    if order == tuple(range(len(order))):
        return x
    shape = tuple(x.shape[axis] for axis in order)
    network.nodes.append(Glue(name=like.name, origin=like.origin, inputs=[x], shape=shape, op=ops.Transpose(order)))
    return network.nodes[-1]


def add(network: Network, node: Node) -> Node:
    """Append the node, or a step that does its work ahead of its operands' transposition. Returns the result."""
    if order := order_of(node):
        return transposed(network, node.inputs[0], order, node)
    order, *others = {*map(order_of, node.inputs)}
    if order is None or others or (early := permuted(node, inverse(order))) is None:
        network.nodes.append(node)
        return node
    early.inputs = [x.inputs[0] for x in node.inputs]
    network.nodes.append(early)
    return transposed(network, early, order, node)


def take_into_inputs(network: Network) -> None:
    """A transposition that an input starts with comes first of all, so that normalizing it is by channel."""
    for x in network.inputs:
        chain: list[Node] = [x]
        while isinstance(reader := network.only_reader(chain[-1]), Affine | Glue) and permuted(reader, _same(reader)):
            chain.append(reader)
        readers = network.readers(chain[-1])
        order, *others = {order_of(y) if isinstance(y, Node) else None for y in readers} or {None}
        if order is None or others or any(len(node.inputs) > 1 for node in chain):
            continue
        for node in chain:
            vars(node).update(vars(permuted(node, order)))
        x.order = order
        for reader in readers:
            assert isinstance(reader, Node)
            network.note(reader.origin, "it is folded into encode")
            network.bypass(reader)


def _same(node: Node) -> Shape:
    return tuple(range(len(node.shape)))
