"""A network as a list of operations on named tensors."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from bittrue.graph.ops import Op, Value, Weighted
from bittrue.targets.max7800x.devices import Device


@dataclass(frozen=True)
class Node:
    name: str  # of the tensor that it computes
    op: Op
    inputs: tuple[str, ...]
    value: Value
    layer: str | None = None  # the call of a chip layer that it is part of; None for glue

    @property
    def ends_layer(self) -> bool:
        return self.name == self.layer


@dataclass(frozen=True)
class Output:
    """The network returns this tensor times 2**exponent, its final scale."""

    tensor: str
    exponent: int = 0


@dataclass(frozen=True)
class Graph:
    device: Device
    inputs: Mapping[str, Value]
    nodes: tuple[Node, ...]  # each after those that it reads
    outputs: tuple[Output, ...]

    @cached_property
    def values(self) -> dict[str, Value]:
        return {**self.inputs, **{node.name: node.value for node in self.nodes}}

    @cached_property
    def by_name(self) -> dict[str, Node]:
        return {node.name: node for node in self.nodes}

    @property
    def layers(self) -> list[Node]:
        return [node for node in self.nodes if node.ends_layer]

    @property
    def multiplications(self) -> int:
        """Multiply-accumulates for one input."""
        return sum(n.op.multiplications(self.operand(n)) for n in self.nodes if isinstance(n.op, Weighted))

    def operand(self, node: Node) -> Value:
        return self.values[node.inputs[0]]

    def readers(self, tensor: str) -> list[Node]:
        return [node for node in self.nodes if tensor in node.inputs]

    def needed_for(self, tensors: Iterable[str]) -> list[Node]:
        """The nodes that these tensors depend on, in order."""
        needed = set(tensors)
        for node in reversed(self.nodes):
            if node.name in needed:
                needed.update(node.inputs)
        return [node for node in self.nodes if node.name in needed]


def input_name(index: int) -> str:
    """The slash keeps it apart from the name of any module."""
    return f"/input{index}"
