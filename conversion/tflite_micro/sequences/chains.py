"""`Chain`, with which a rewrite builds the nodes that take the place of one."""

from typing import Any

from bittrue.conversion.float_graph.graph import FloatGraph
from bittrue.conversion.float_graph.nodes import Glue, Node
from bittrue.files.values import Shape
from bittrue.graph import ops


class Chain:
    """Nodes of which each reads the one before."""

    def __init__(self, operand: Node, named_after: Node) -> None:
        self.last = operand
        self._named_after = named_after
        self._nodes: list[Node] = []

    def add(self, kind: type[Node], shape: Shape | None = None, **fields: Any) -> None:
        """Its shape is its operand's, unless another is given."""
        like = self._named_after
        shape = self.last.shape if shape is None else shape
        self.last = kind(name=like.name, origin=like.origin, inputs=[self.last], shape=shape, **fields)
        self._nodes.append(self.last)

    def glue(self, op: ops.Op) -> None:
        self.add(Glue, op.infer(ops.Value(self.last.shape)).shape, op=op)

    def reshape(self, shape: Shape) -> None:
        if shape != self.last.shape:
            self.glue(ops.Reshape(shape))

    def transpose(self, order: Shape) -> None:
        if order != tuple(sorted(order)):
            self.glue(ops.Transpose(order))

    def replace(self, graph: FloatGraph, old: Node) -> None:
        """Put the chain into the graph, and give its result to the readers of `old`."""
        index = graph.nodes.index(old)
        graph.redirect(old, self.last)
        graph.nodes[index:index] = self._nodes
