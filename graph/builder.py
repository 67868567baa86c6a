"""The one way to make a graph: node by node, each with its shape, type and range worked out."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from bittrue.graph import ops
from bittrue.graph.definition import Definition
from bittrue.graph.graph import Graph, Node, Output, State, input_name


class GraphBuilder:
    def __init__(self, inputs: Sequence[ops.Value]) -> None:
        self._inputs = {input_name(index): value for index, value in enumerate(inputs)}
        self.values = dict(self._inputs)
        self.nodes: list[Node] = []
        self.definitions: dict[str, Definition] = {}

    def infer(self, op: ops.Op, inputs: Sequence[str]) -> ops.Value:
        return op.infer(*(self.values[tensor] for tensor in inputs))

    def add(
        self, op: ops.Op, inputs: Sequence[str], name: str | None = None, layer: str | None = None, exponent: int = 0
    ) -> str:
        """Add a node, and return the name of its result."""
        name = name or f"/{type(op).__name__.lower()}{len(self.nodes)}"
        self.values[name] = self.infer(op, inputs)
        self.nodes.append(Node(name, op, tuple(inputs), self.values[name], layer, exponent))
        return name

    def set_quantization(self, scale: float | None, zero_point: int) -> None:
        """Say what the integers of the node that was added last stand for."""
        node = self.nodes[-1]
        self.values[node.name] = replace(node.value, scale=scale, zero_point=zero_point)
        self.nodes[-1] = replace(node, value=self.values[node.name])

    def add_layer(self, name: str, steps: Mapping[str, ops.Op], inputs: Sequence[str], exponent: int = 0) -> str:
        """Add a layer whose steps, given by name, each read the one before. A layer without steps copies its input."""
        steps = steps or {"copy": ops.Reshape(self.values[inputs[0]].shape)}
        *inner_steps, (_, last_op) = steps.items()
        for step, op in inner_steps:
            inputs = [self.add(op, inputs, f"{name}/{step}", name)]
        return self.add(last_op, inputs, name, name, exponent)

    def finish(self, outputs: Iterable[Output], states: Iterable[State] = ()) -> Graph:
        return Graph(self._inputs, tuple(self.nodes), tuple(outputs), tuple(states), dict(self.definitions))
