"""Layers that were added to a checkpoint only to copy or rectify."""

import math
from dataclasses import replace

import numpy as np

from bittrue.files.values import HIGHEST
from bittrue.graph import ops
from bittrue.graph.graph import Graph, Node
from bittrue.importer.description.lowering import Lowering


def without_identities(lowered: Lowering, model: Graph) -> Graph:
    """The description's graph, with a copy or a ReLU for each such layer that the model lacks."""
    own = {name.partition("#")[0] for name, x in model.by_name.items() if isinstance(x.op, ops.Weighted)}

    def plain(node: Node) -> Node:
        op = node.op
        if not isinstance(op, ops.Weighted) or lowered.keys[node.name] in own or not _is_identity(op):
            return node
        assert op.rescale
        if node.value.shape != lowered.graph.operand(node).shape or op.rescale.activation == "abs":
            return node
        return replace(node, op=ops.Clamp(0, HIGHEST) if op.rescale.activation else ops.Reshape(node.value.shape))

    return replace(lowered.graph, nodes=tuple(map(plain, lowered.graph.nodes)))


def _is_identity(op: ops.Weighted) -> bool:
    """Apart from its activation."""
    if op.rescale is None or op.offsets.any() or isinstance(op, ops.ConvTranspose):
        return False
    kernel, depthwise = list(op.weight.shape)[2:], getattr(op, "groups", 1) > 1
    wanted = np.zeros(op.weight.shape)
    diagonal = np.arange(len(wanted))
    if op.weight[0].size != math.prod(kernel) * (1 if depthwise else len(wanted)):
        return False
    centre = wanted[(..., *(size // 2 for size in kernel))]
    centre[diagonal, diagonal * (not depthwise)] = 2.0**op.rescale.dropped_bits
    centred = not isinstance(op, ops.Conv) or op.padding == tuple(
        (k // 2 * d,) * 2 for k, d in zip(kernel, op.dilation)
    )
    return centred and np.array_equal(op.weight, wanted)
