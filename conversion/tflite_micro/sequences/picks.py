"""Picking from the parts of a concatenation, so that what is not picked need not be computed or joined.

`h_n[-1]` picks one layer's state from those of all layers, and `out[:, -1]` one time from both directions.
"""

import itertools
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


def _picked(pick: Glue, part: Node, axis: int, indices: tuple[int, ...]) -> Glue:
    return replace(pick, inputs=[part], op=ops.Take(axis, indices), shape=resized(part.shape, axis, len(indices)))


def _picks_from_parts(pick: Glue, take: ops.Take, parts: list[Node], join_axis: int) -> list[Glue]:
    if take.axis != join_axis:
        return [_picked(pick, part, take.axis, take.indices) for part in parts]
    sources = [(part, index) for part in parts for index in range(part.shape[join_axis])]
    runs = itertools.groupby((sources[index] for index in take.indices), key=lambda source: source[0])
    return [_picked(pick, part, take.axis, tuple(index for _, index in run)) for part, run in runs]


def pick_ahead_of_concatenations(graph: FloatGraph) -> None:
    for pick in list(graph.nodes):
        take = glue_op(pick)
        join = glue_op(pick.inputs[0]) if isinstance(take, ops.Take) else None
        if not (isinstance(pick, Glue) and isinstance(take, ops.Take) and isinstance(join, ops.Concat)):
            continue
        if len(take.indices) > 1 or not _comes_from_composite(pick):
            continue
        pick.inputs = [*_picks_from_parts(pick, take, pick.inputs[0].inputs, join.axis)]
        pick.op = join
        index = graph.nodes.index(pick)
        graph.nodes[index:index] = pick.inputs
    graph.drop_unused()
