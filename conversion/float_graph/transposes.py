"""Moving transpositions past the steps that do not mind them, so that those of a channels-last model cancel."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from bittrue.conversion.float_graph.nodes import Activation, Affine, Glue, Network, Node, Quantized, Sum
from bittrue.files.values import Array, Shape
from bittrue.graph import ops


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


def positions(chain: Sequence[Node]) -> Array:
    """For each value at the end of some glue, its position in the first step's operand; or -1, for padding."""
    shape = chain[0].inputs[0].shape
    x = torch.arange(1, math.prod(shape) + 1, dtype=torch.float64).reshape(1, *shape)
    for node in chain:
        x = node.compute(x)
    return x[0].numpy().astype(np.int64) - 1


def _without_reshapes(network: Network, node: Glue) -> Node | None:
    """Glue that returns to the rank that it began with, as picks along each axis and a transposition."""
    chain: list[Node] = [node]
    while len((x := chain[0].inputs[0]).shape) != len(node.shape) or len(chain) == 1:
        if not isinstance(x, Glue) or isinstance(x.op, ops.Pad | ops.Concat):
            return None
        chain.insert(0, x)
    found, axes = positions(chain), range(len(x.shape))
    for order in itertools.permutations(axes) if len(axes) <= 3 else ():
        early = found.transpose(inverse(order))
        edges = (early[*(slice(None) if other == axis else 0 for other in axes)] for axis in axes)
        picks = [np.unravel_index(edge, x.shape)[axis] for axis, edge in enumerate(edges)]
        if np.array_equal(np.ravel_multi_index(np.ix_(*picks), x.shape), early):
            for axis in (axis for axis in axes if picks[axis].tolist() != list(range(x.shape[axis]))):
                op = ops.Take(axis, tuple(picks[axis].tolist()))
                x = add(network, replace(node, inputs=[x], op=op, shape=op.infer(ops.Value(x.shape)).shape))
            return transposed(network, x, order, node)
    return None


def add(network: Network, node: Node) -> Node:
    """Append the node, or a step that does its work ahead of its operands' transposition. Returns the result."""
    if order := order_of(node):
        return transposed(network, node.inputs[0], order, node)
    if isinstance(node, Glue) and isinstance(node.op, ops.Reshape) and (plain := _without_reshapes(network, node)):
        return plain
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
