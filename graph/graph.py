"""A network as a list of operations on named tensors.

A *node* is one operation, and has the name of the tensor that it computes. A *layer* is what the user's model calls
one: a chip layer's call, or an operator of a TFLite file. Its *body* is a run of nodes, of which the last has the
layer's name. Nodes that belong to no layer are *glue*: the reshapes, slices and joins in a model's own code.
"""

import itertools
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from bittrue.files import UnsupportedError
from bittrue.graph.definition import Definition
from bittrue.graph.ops import FLOAT32_EXACT, Constant, Op, Value, Weighted

T = TypeVar("T")


@dataclass(frozen=True)
class Node:
    name: str
    op: Op
    inputs: tuple[str, ...]
    value: Value
    layer: str | None = None  # the name of the layer that it is part of, or None for glue
    exponent: int = 0  # of the final scale, 2**exponent, that the model gives the layer's result

    @property
    def ends_layer(self) -> bool:
        return self.name == self.layer


@dataclass(frozen=True)
class Layer:
    """Exact back ends read its body. Inspection, fingerprints and the conventional export read its definition."""

    body: tuple[Node, ...]
    definition: Definition | None  # None for a chip layer, which its body defines

    @property
    def name(self) -> str:
        return self.body[-1].name

    @property
    def value(self) -> Value:
        return self.body[-1].value

    @property
    def kind(self) -> str:
        """Such as CONV_2D for an operator of a file, and for a chip layer its last operation, such as Conv."""
        return self.definition.kind if self.definition else type(self.body[-1].op).__name__

    @property
    def inputs(self) -> list[str]:
        """The tensors whose values it reads from outside itself, in order, and with any repeats."""
        own = {node.name for node in self.body}
        reading = (node for node in self.body if not isinstance(node.op, Constant))
        return [tensor for node in reading for tensor in node.inputs if tensor not in own]


@dataclass(frozen=True)
class Output:
    """The network returns this tensor times 2**exponent, its final scale."""

    tensor: str
    exponent: int = 0

    def dtype_in_file(self, value: Value) -> str:
        """The plainest type that holds the output with its final scale. `value` is that of its tensor."""
        if not self.exponent:
            return value.dtype
        return "float32" if value.magnitude <= FLOAT32_EXACT else "float64"


@dataclass(frozen=True)
class State:
    """A tensor that lasts from one inference to the next, such as a rolling buffer.

    The node `read` computes its initial value, so a back end that knows nothing of states runs one inference from a
    fresh start. In a sequence, each later inference finds there what the one before it had in `written`.
    """

    read: str
    written: str


@dataclass(frozen=True)
class Graph:
    inputs: Mapping[str, Value]
    nodes: tuple[Node, ...]  # each comes after those that it reads
    outputs: tuple[Output, ...]
    states: tuple[State, ...] = ()
    definitions: Mapping[str, Definition] = field(default_factory=dict)  # by the name of the layer

    def __deepcopy__(self, _: object) -> "Graph":
        return self  # it never changes

    @cached_property
    def values(self) -> dict[str, Value]:
        """Of every tensor, by name."""
        return {**self.inputs, **{node.name: node.value for node in self.nodes}}

    @cached_property
    def by_name(self) -> dict[str, Node]:
        return {node.name: node for node in self.nodes}

    @property
    def calls(self) -> list[list[Node]]:
        """The nodes, grouped as the model's code calls them: each layer's body together, and each glue node alone."""
        return [list(nodes) for _, nodes in itertools.groupby(self.nodes, lambda node: node.layer or node.name)]

    @cached_property
    def layers(self) -> list[Layer]:
        bodies = (tuple(nodes) for nodes in self.calls if nodes[-1].ends_layer)
        return [Layer(body, self.definitions.get(body[-1].name)) for body in bodies]

    @property
    def multiplications(self) -> int:
        """Multiply-accumulates for one input."""
        return sum(node.op.multiplications(self.operand(node)) for node in self.nodes if isinstance(node.op, Weighted))

    def operand(self, node: Node) -> Value:
        """The value of the node's first input."""
        return self.values[node.inputs[0]]

    def readers(self, tensor: str) -> list[Node]:
        return [node for node in self.nodes if tensor in node.inputs]

    def needed_for(self, tensors: Iterable[str]) -> list[Node]:
        """The nodes that these tensors depend on, in order."""
        return upstream(self.nodes, tensors, lambda node: node.name, lambda node: node.inputs)

    @property
    def mid_network_glue(self) -> list[Node]:
        """The glue whose result reaches a layer. The rest is the host's."""
        layer_inputs = [tensor for node in self.nodes if node.layer for tensor in node.inputs]
        return [node for node in self.needed_for(layer_inputs) if node.layer is None]

    def require_supported(self, back_end: str, operations: Container[type[Op]]) -> None:
        for node in self.nodes:
            if type(node.op) not in operations:
                lacking = type(node.op).__name__
                raise UnsupportedError(f"{node.layer or node.name}: {back_end} lacks the operation {lacking}.")


def upstream(
    steps: Sequence[T], wanted: Iterable[Any], name: Callable[[T], Any], reads: Callable[[T], Iterable[Any]]
) -> list[T]:
    """The wanted steps and all that they depend on, in order. Each step must come after those that it reads."""
    needed = set(wanted)
    for step in reversed(steps):
        if name(step) in needed:
            needed.update(reads(step))
    return [step for step in steps if name(step) in needed]


def input_name(index: int) -> str:
    """The slash keeps it apart from the name of any module."""
    return f"/input{index}"
