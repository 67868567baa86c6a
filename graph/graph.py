"""A network as a list of operations on named tensors."""

import itertools
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from bittrue.files import UnsupportedError
from bittrue.graph.ops import Op, Value, Weighted

T = TypeVar("T")

HALF_UP = "a shift that rounds half up"
DOUBLE_ROUNDING = "a 31-bit multiplier and a shift, which both round"


@dataclass(frozen=True, kw_only=True)
class Target:
    """What a network is computed on. A family of targets adds its limits as further fields."""

    name: str
    rounding: str  # how an accumulator is scaled
    operations: frozenset[type[Op]]

    @property
    def is_standard(self) -> bool:
        """Whether its tensors have types, scales and zero points, as in TFLite."""
        return self.rounding == DOUBLE_ROUNDING


@dataclass(frozen=True)
class Node:
    name: str  # of the tensor that it computes
    op: Op
    inputs: tuple[str, ...]
    value: Value
    layer: str | None = None  # the call of a chip layer that it is part of; None for glue
    exponent: int = 0  # of the final scale that the model gives the layer's result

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
    target: Target
    inputs: Mapping[str, Value]
    nodes: tuple[Node, ...]  # each after those that it reads
    outputs: tuple[Output, ...]

    def __deepcopy__(self, _: object) -> "Graph":
        return self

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
    def calls(self) -> list[list[Node]]:
        """The nodes of each call of a layer, and each node of glue alone."""
        return [list(nodes) for _, nodes in itertools.groupby(self.nodes, lambda node: node.layer or node.name)]

    @property
    def multiplications(self) -> int:
        """Multiply-accumulates for one input."""
        found = ((getattr(node.op, "sums", node.op), self.operand(node)) for node in self.nodes)
        return sum(op.multiplications(x) for op, x in found if isinstance(op, Weighted))

    def operand(self, node: Node) -> Value:
        return self.values[node.inputs[0]]

    def readers(self, tensor: str) -> list[Node]:
        return [node for node in self.nodes if tensor in node.inputs]

    def needed_for(self, tensors: Iterable[str]) -> list[Node]:
        """The nodes that these tensors depend on, in order."""
        return upstream(self.nodes, tensors, lambda node: node.name, lambda node: node.inputs)

    @property
    def mid_network_glue(self) -> list[Node]:
        """The glue whose result reaches a layer. The rest is the host's."""
        feeding = self.needed_for(x for node in self.nodes if node.layer for x in node.inputs)
        return [node for node in feeding if node.layer is None]

    def require_supported(
        self, back_end: str, operations: Container[type[Op]], roundings: Container[str] = (HALF_UP,)
    ) -> None:
        if self.target.rounding not in roundings:
            raise UnsupportedError(f"{back_end} lacks the rounding of {self.target.name}: {self.target.rounding}.")
        for node in self.nodes:
            if type(node.op) not in operations:
                raise UnsupportedError(f"{node.name}: {back_end} lacks the operation {type(node.op).__name__}.")


def upstream(
    steps: Sequence[T], wanted: Iterable[Any], name: Callable[[T], Any], reads: Callable[[T], Iterable[Any]]
) -> list[T]:
    """The steps that the wanted ones depend on, and those themselves. Each step comes after those that it reads."""
    needed = set(wanted)
    for step in reversed(steps):
        if name(step) in needed:
            needed.update(reads(step))
    return [step for step in steps if name(step) in needed]


def input_name(index: int) -> str:
    """The slash keeps it apart from the name of any module."""
    return f"/input{index}"
