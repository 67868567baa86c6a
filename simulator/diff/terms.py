"""What a tensor is, in terms of the layers with weights before it, whatever way the steps between are spelt.

Two terms with the same key hold the same values in the same order, if those layers do. Copies and reshapes leave no
trace, a concatenation's parts are pooled and cropped one by one, and the order of a sum's operands is lost.
"""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace

from bittrue.files.values import HIGHEST, LOWEST, Shape
from bittrue.graph import ops
from bittrue.graph.graph import Graph, Node


@dataclass(frozen=True, eq=False)
class Term:
    key: int
    shaped_key: int  # tells apart the shapes that steps see, too
    sources: frozenset[str]  # the layers with weights, and inputs, by the model's names
    op: ops.Op | None = None  # None for a source itself
    parts: tuple["Term", ...] = ()
    node: str = ""  # that computes it
    shape: Shape = ()  # ahead of any reshaping
    copies: tuple[str, ...] = ()  # the passthrough layers that it came through


def as_image(sizes: Shape, fill: int = 1) -> Shape:
    """Sizes for two axes: to the chip, 1D data has one column."""
    return (*sizes, fill, fill)[:2]


def seen_shape(shape: Shape) -> Shape:
    return (*shape, 1, 1)[: max(3, len(shape))]


def effective(sizes: Shape, extents: Shape) -> Shape:
    """A stride matters only where there are several steps, and a dilation only where there are several taps."""
    return tuple(size if extent > 1 else 1 for size, extent in zip(as_image(sizes), as_image(extents)))


def _meaning(node: Node) -> Hashable:
    op = node.op
    if not isinstance(op, ops.Pool):
        return op
    sizes = (as_image(op.window), effective(op.stride, node.value.shape[1:]), effective(op.dilation, op.window))
    return (op.kind if op.area > 1 else None, *sizes)


def unordered(op: ops.Op | None) -> int | None:
    """From which operand on their order does not matter."""
    return (1 if op.kind == "sub" else 0) if isinstance(op, ops.Elementwise) else None


class Terms:
    """Makes the terms of two graphs, so that their keys can be compared."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}

    def _number(self, *identity: Hashable) -> int:
        return self._numbers.setdefault(identity, len(self._numbers))

    def source(self, name: str, node: str) -> Term:
        return Term(self._number(name), self._number(name), frozenset([name]), node=node)

    def _applied(self, node: Node, parts: Iterable[Term], shape: Shape | None) -> Term:
        ordered = list(parts)
        if (start := unordered(node.op)) is not None:
            ordered[start:] = sorted(ordered[start:], key=lambda part: part.key)
        key = self._number(_meaning(node), *(part.key for part in ordered))
        shaped_key = self._number(key, shape, *(part.shaped_key for part in ordered))
        sources = frozenset[str]().union(*(part.sources for part in ordered))
        return Term(key, shaped_key, sources, node.op, tuple(ordered), node.name, seen_shape(node.value.shape))

    def of(self, graph: Graph, node: Node, operands: list[Term]) -> Term:
        """For a node without weights."""
        op, shape, first = node.op, seen_shape(graph.operand(node).shape), operands[0]
        if isinstance(op, ops.Reshape) or (isinstance(op, ops.Pool) and op.area == 1 and set(op.stride) == {1}):
            return replace(first, copies=(*first.copies, node.name)) if node.layer else first
        if isinstance(op, ops.Clamp):  # its ends count only where values reach them
            known = graph.operand(node)
            op = ops.Clamp(LOWEST if op.low <= known.low else op.low, HIGHEST if op.high >= known.high else op.high)
            return first if op == ops.Clamp(LOWEST, HIGHEST) else self._applied(replace(node, op=op), operands, None)
        if isinstance(op, ops.Pool) and op.kind == "max" and isinstance(first.op, ops.Clamp):
            return self._applied(replace(node, op=first.op), [self.of(graph, node, list(first.parts))], None)
        if op == ops.Concat(0):
            parts = [part for x in operands for part in (x.parts if x.op == op else (x,))]
            return first if len(parts) == 1 else self._applied(node, parts, None)
        if isinstance(op, ops.Elementwise):
            return self._applied(node, operands, None)
        if not (isinstance(op, ops.Pool) or (isinstance(op, ops.Take) and op.axis)):
            return self._applied(node, operands, shape)
        if first.op == ops.Concat(0) and first.shape == shape:
            joined = replace(graph.by_name[first.node], value=node.value)
            return self._applied(joined, (self._applied(node, [part], shape[1:]) for part in first.parts), None)
        return self._applied(node, operands, shape[1:])
