"""Identity layers: layers with weights that were added to a checkpoint only to copy or rectify a tensor.

The chip sometimes needs one to move data, and the model does not have it. That is no difference.
"""

import math
from dataclasses import replace

import numpy as np

from bittrue.files.values import HIGHEST
from bittrue.graph import ops
from bittrue.graph.graph import Graph, Node
from bittrue.importer.description.lowering import Lowering


def checkpoint_name(call: str) -> str:
    """The name under which a model's layer has its weights. Later calls of one layer have names like `conv#2`."""
    return call.partition("#")[0]


def _is_padded_to_same_size(op: ops.Conv) -> bool:
    half_spans = [taps // 2 * dilation for taps, dilation in zip(op.kernel, op.dilation)]
    return op.padding == tuple((half, half) for half in half_spans)


def _is_identity(op: ops.Weighted) -> bool:
    """Whether each output channel is its input channel, apart from the activation."""
    if op.rescale is None or op.offsets.any() or isinstance(op, ops.ConvTranspose):
        return False
    if isinstance(op, ops.Conv) and not _is_padded_to_same_size(op):
        return False
    channels, _, *kernel = op.weight.shape
    is_depthwise = isinstance(op, ops.Conv) and op.groups > 1
    inputs_per_output = 1 if is_depthwise else channels
    if op.weight[0].size != inputs_per_output * math.prod(kernel):
        return False
    outputs = np.arange(channels)
    inputs = 0 if is_depthwise else outputs
    centre = [taps // 2 for taps in kernel]
    identity = np.zeros(op.weight.shape)
    identity[(outputs, inputs, *centre)] = 2.0**op.rescale.dropped_bits  # which the shift divides by
    return np.array_equal(op.weight, identity)


def _plain_form(graph: Graph, node: Node) -> ops.Op:
    """A copy or a ReLU if that is all the node does, and otherwise its own operation."""
    op = node.op
    if not (isinstance(op, ops.Weighted) and op.rescale and _is_identity(op)):
        return op
    if node.value.shape != graph.operand(node).shape or op.rescale.activation == "abs":
        return op
    return ops.Clamp(0, HIGHEST) if op.rescale.activation else ops.Reshape(node.value.shape)


def without_identities(lowered: Lowering, model: Graph) -> Graph:
    """The description's graph, with a copy or a ReLU in place of each identity layer that the model lacks."""
    in_model = {checkpoint_name(node.name) for node in model.nodes if isinstance(node.op, ops.Weighted)}
    nodes = []
    for node in lowered.graph.nodes:
        is_added = isinstance(node.op, ops.Weighted) and lowered.keys[node.name] not in in_model
        nodes.append(replace(node, op=_plain_form(lowered.graph, node)) if is_added else node)
    return replace(lowered.graph, nodes=tuple(nodes))
