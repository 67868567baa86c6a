"""The one way to make a graph: node by node, each with its shape and range worked out."""

from collections.abc import Iterable, Mapping, Sequence

from bittrue.files import UnsupportedError
from bittrue.graph import ops
from bittrue.graph.graph import Graph, Node, Output, Target, input_name


class GraphBuilder:
    def __init__(self, target: Target, inputs: Sequence[ops.Value]) -> None:
        self._target, self._inputs = target, {input_name(index): x for index, x in enumerate(inputs)}
        self.values = dict(self._inputs)
        self.nodes: list[Node] = []

    def infer(self, op: ops.Op, inputs: Sequence[str]) -> ops.Value:
        return op.infer(*(self.values[tensor] for tensor in inputs))

    def add(
        self, op: ops.Op, inputs: Sequence[str], name: str | None = None, layer: str | None = None, exponent: int = 0
    ) -> str:
        """Returns the name of the result."""
        name = name or f"/{type(op).__name__.lower()}{len(self.nodes)}"
        if type(op) not in self._target.operations:
            raise UnsupportedError(f"{name}: the {self._target.name} lacks the operation {type(op).__name__}.")
        self.values[name] = self.infer(op, inputs)
        self.nodes.append(Node(name, op, tuple(inputs), self.values[name], layer, exponent))
        return name

    def add_layer(self, name: str, steps: Mapping[str, ops.Op], inputs: Sequence[str], exponent: int = 0) -> str:
        """A layer's steps in a row, by their names. Without any, it copies."""
        *first, (_, last) = (steps or {"copy": ops.Reshape(self.values[inputs[0]].shape)}).items()
        for step, op in first:
            inputs = [self.add(op, inputs, f"{name}/{step}", name)]
        return self.add(last, inputs, name, name, exponent)

    def finish(self, outputs: Iterable[Output]) -> Graph:
        return Graph(self._target, self._inputs, tuple(self.nodes), tuple(outputs))
