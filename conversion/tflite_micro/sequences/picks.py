"""Picking from the parts of a concatenation, so that what is not picked need not be computed or joined.

`h_n[-1]` picks one layer's state from those of all layers, and `out[:, -1]` one time from both directions.
"""

from dataclasses import replace

from bittrue.conversion.float_graph.graph import FloatGraph
from bittrue.conversion.float_graph.nodes import Glue, Node, glue_op
from bittrue.conversion.tflite_micro.sequences.formulas import Composite
from bittrue.graph import ops
from bittrue.graph.ops import resized


def _comes_from_composite(node: Node) -> bool:
    while isinstance(node, Glue):
        node = node.inputs[0]
    return isinstance(node, Composite)


def _picks_from_parts(pick: Glue, take: ops.Take, join: ops.Concat) -> list[Node]:
    """For a pick of one index. Along the joined axis it needs one part, and along any other axis all of them."""
    parts = pick.inputs[0].inputs
    (index,) = take.indices
    sources = [(part, index) for part in parts]
    if take.axis == join.axis:
        every_index = [(part, own_index) for part in parts for own_index in range(part.shape[join.axis])]
        sources = [every_index[index]]
    return [
        replace(pick, inputs=[part], op=ops.Take(take.axis, (own_index,)), shape=resized(part.shape, take.axis, 1))
        for part, own_index in sources
    ]


def pick_ahead_of_concatenations(graph: FloatGraph) -> None:
    for pick in list(graph.nodes):
        if not isinstance(pick, Glue) or not isinstance(pick.op, ops.Take) or len(pick.op.indices) > 1:
            continue
        join = glue_op(pick.inputs[0])
        if isinstance(join, ops.Concat) and _comes_from_composite(pick):
            pick.inputs = _picks_from_parts(pick, pick.op, join)
            pick.op = join
            index = graph.nodes.index(pick)
            graph.nodes[index:index] = pick.inputs
    graph.drop_unused()
