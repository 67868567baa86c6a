"""Fusing for the chip, which has arithmetic with constants and activations only inside layers with weights."""

import math
from dataclasses import replace

import torch

from bittrue.conversion.float_graph import transposes
from bittrue.conversion.float_graph.channels import per_channel
from bittrue.conversion.float_graph.fusing import Fuser
from bittrue.conversion.float_graph.graph import FloatGraph
from bittrue.conversion.float_graph.nodes import Activation, Affine, Glue, Input, Node, Sum
from bittrue.conversion.max7800x.diagonal import diagonal_layer
from bittrue.files.values import Shape
from bittrue.graph import ops


class ChipFuser(Fuser):
    """Leaves only inputs, layers and glue."""

    def may_fold_into_inputs(self) -> bool:
        return True

    def visit_unfused(self, node: Affine | Activation) -> None:
        """Replace the node by a 1x1 convolution that does the same."""
        differs_within_channels = isinstance(node, Affine) and (
            per_channel(node.gain, 0) is None or per_channel(node.offset, 0) is None
        )
        if differs_within_channels or not node.shape:
            self._work_on_shape(node, (math.prod(node.shape),))
        elif len(node.shape) > 3:
            self._work_on_shape(node, (node.shape[0], math.prod(node.shape[1:])))

        channels = node.shape[0]
        if isinstance(node, Affine):
            gains = node.gain.reshape(channels, -1)[:, 0]
            offsets = node.offset.reshape(channels, -1)[:, 0]
            layer = diagonal_layer(node.inputs[0], node.name, node.origin, gains)
            layer.bias = offsets if offsets.any() else None
            self.graph.note(node.origin, "it cannot be folded, and becomes a 1x1 convolution, which costs a layer")
        else:
            # To saturate at a ceiling, the layer needs a scale of its own, which only one with gains has.
            unit_gains = torch.ones(channels) if node.ceiling else None
            layer = diagonal_layer(node.inputs[0], node.name, node.origin, unit_gains)
            layer.function = node.function
            layer.ceiling = node.ceiling
            self.graph.note(
                node.origin, "it follows no convolution, so it gets an identity 1x1 one, which costs a layer"
            )
        self.graph.insert_after(node, layer)
        self.graph.bypass(node)

    def _work_on_shape(self, node: Node, shape: Shape) -> None:
        """Put a reshape ahead of an element-wise node, and one back to its old shape after it."""
        old_shape = node.shape
        ahead = Glue(name=f"{node.name}_in", origin=node.origin, inputs=node.inputs, shape=shape, op=ops.Reshape(shape))
        self.graph.nodes.insert(self.graph.nodes.index(node), ahead)
        node.inputs = [ahead]
        node.shape = shape
        after = replace(ahead, name=f"{node.name}_out", inputs=[node], shape=old_shape, op=ops.Reshape(old_shape))
        self.graph.insert_after(node, after)

    def visit_sum(self, node: Sum) -> None:
        """Merge nested sums, since one element-wise layer takes many operands."""
        # A subtraction merges only with its first operand. The second goes first, so that index 0 stays where it is.
        for index in (0,) if node.subtracts else (1, 0):
            inner = node.inputs[index]
            is_alike = isinstance(inner, Sum) and inner.subtracts == node.subtracts
            merged_operands = len(inner.inputs) + len(node.inputs) - 1
            if is_alike and self.graph.only_reader(inner) and merged_operands <= ops.MOST_OPERANDS:
                node.inputs[index : index + 1] = inner.inputs
                self.graph.nodes.remove(inner)


def fold_transpositions_into_inputs(graph: FloatGraph) -> None:
    """Let `encode` do the transposition that a channels-last model starts with.

    It then comes ahead of any normalization, which can thereby be folded into `encode` channel by channel.
    """
    for model_input in graph.inputs:
        chain = _transposable_chain(graph, model_input)
        readers = graph.readers(chain[-1])
        orders = {transposes.order_of(reader) for reader in readers}
        order = orders.pop() if len(orders) == 1 else None
        if order is None or any(len(node.inputs) > 1 for node in chain):
            continue
        for node in chain:  # changed in place, since other nodes refer to them
            vars(node).update(vars(transposes.for_transposed_operands(node, order)))
        model_input.order = order
        for reader in readers:
            assert isinstance(reader, Node)
            graph.note(reader.origin, "it is folded into encode")
            graph.bypass(reader)


def _transposable_chain(graph: FloatGraph, model_input: Input) -> list[Node]:
    """The input, and the nodes after it that a transposition can be moved ahead of."""
    chain: list[Node] = [model_input]
    while True:
        reader = graph.only_reader(chain[-1])
        if not isinstance(reader, Affine | Glue):
            return chain
        same_order = tuple(range(len(reader.shape)))
        if transposes.for_transposed_operands(reader, same_order) is None:
            return chain
        chain.append(reader)
