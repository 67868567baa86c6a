"""Each tensor as an expression of *sources*: the network's input, and the results of layers with weights.

A model and a description may spell the steps between two such layers differently and still compute the same. So
expressions are kept in a normal form:

- Copies, reshapes and clamps that change no value leave no trace.
- The operands of an element-wise step are sorted, where their order does not matter.
- Nested concatenations are flattened, and pooling or cropping a concatenation applies to each of its parts.
- A clamp comes after max pooling, never before it.

Equal normal forms get the same number, their *key*. Two tensors with one key hold the same values in the same order,
provided that their sources do.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from bittrue.files.values import HIGHEST, LOWEST, Shape
from bittrue.graph import ops
from bittrue.graph.graph import Graph, Node
from bittrue.simulator.diff.sizes import as_2d, as_image_shape, effective_steps

CHANNEL_CONCAT = ops.Concat(0)


@dataclass(frozen=True, eq=False)
class Expression:
    key: int
    shaped_key: int  # a finer key, which also tells apart the shapes that the steps see
    sources: frozenset[str]  # by the model's names
    node: str  # the name of the node that computes it
    op: ops.Op | None = None  # its last step. None for a source
    operands: tuple["Expression", ...] = ()
    shape: Shape = ()  # of the last step's result, ahead of any reshaping
    passthroughs: tuple[str, ...] = ()  # the nodes of the copying layers that it came through

    @property
    def concatenated_parts(self) -> tuple["Expression", ...]:
        """Its operands if it is a concatenation along the channels, and otherwise itself."""
        return self.operands if self.op == CHANNEL_CONCAT else (self,)


def first_commuting_operand(op: ops.Op | None) -> int | None:
    """The index from which the operands' order does not matter. None if it matters for all."""
    if not isinstance(op, ops.Elementwise):
        return None
    return 1 if op.kind == "sub" else 0


def _effect(node: Node) -> Hashable:
    """What the node does, without the settings that have no effect."""
    op = node.op
    if not isinstance(op, ops.Pool):
        return op
    kind = op.kind if op.area > 1 else None  # the maximum and the average of one value are the same
    stride = effective_steps(op.stride, node.value.shape[1:])
    dilation = effective_steps(op.dilation, op.window)
    return kind, as_2d(op.window), stride, dilation


def _only_copies(op: ops.Op) -> bool:
    if isinstance(op, ops.Pool):
        return op.area == 1 and set(op.stride) == {1}
    return isinstance(op, ops.Reshape)


def _treats_channels_alike(op: ops.Op) -> bool:
    """Pooling, or picking rows or columns."""
    return isinstance(op, ops.Pool) or (isinstance(op, ops.Take) and op.axis != 0)


class ExpressionBuilder:
    """Makes the expressions of both graphs. Keys can be compared only if they come from one builder."""

    def __init__(self) -> None:
        self._keys: dict[Hashable, int] = {}

    def _key_for(self, *identity: Hashable) -> int:
        return self._keys.setdefault(identity, len(self._keys))

    def source(self, name: str, node: str) -> Expression:
        key = self._key_for(name)
        return Expression(key, shaped_key=key, sources=frozenset([name]), node=node)

    def _step(self, node: Node, operands: Sequence[Expression], seen_shape: Shape | None = None) -> Expression:
        """The node applied to the operands. `seen_shape` is as much of their shape as its result depends on."""
        ordered = list(operands)
        start = first_commuting_operand(node.op)
        if start is not None:
            ordered[start:] = sorted(ordered[start:], key=lambda operand: operand.key)
        key = self._key_for(_effect(node), *(operand.key for operand in ordered))
        return Expression(
            key,
            shaped_key=self._key_for(key, seen_shape, *(operand.shaped_key for operand in ordered)),
            sources=frozenset(source for operand in ordered for source in operand.sources),
            node=node.name,
            op=node.op,
            operands=tuple(ordered),
            shape=as_image_shape(node.value.shape),
        )

    def _clamped(self, node: Node, clamp: ops.Clamp, known: ops.Value, operand: Expression) -> Expression:
        """A limit counts only if values can pass it. `known` has the operand's range."""
        low = LOWEST if clamp.low <= known.low else clamp.low
        high = HIGHEST if clamp.high >= known.high else clamp.high
        if (low, high) == (LOWEST, HIGHEST):
            return operand
        return self._step(replace(node, op=ops.Clamp(low, high)), [operand])

    def _concatenated(self, node: Node, operands: Sequence[Expression]) -> Expression:
        parts = [part for operand in operands for part in operand.concatenated_parts]
        return operands[0] if len(parts) == 1 else self._step(node, parts)

    def _for_each_channel(self, graph: Graph, node: Node, operand: Expression, shape: Shape) -> Expression:
        rows_and_columns = shape[1:]
        if operand.op != CHANNEL_CONCAT or operand.shape != shape:
            return self._step(node, [operand], rows_and_columns)
        parts = [self._step(node, [part], rows_and_columns) for part in operand.operands]
        concatenation = replace(graph.by_name[operand.node], value=node.value)
        return self._step(concatenation, parts)

    def result_of(self, graph: Graph, node: Node, operands: Sequence[Expression]) -> Expression:
        """The normal form of what a node without weights computes."""
        op = node.op
        first = operands[0]
        if _only_copies(op):
            return replace(first, passthroughs=(*first.passthroughs, node.name)) if node.layer else first
        if isinstance(op, ops.Clamp):
            return self._clamped(node, op, graph.operand(node), first)
        if isinstance(op, ops.Pool) and op.kind == "max" and isinstance(first.op, ops.Clamp):
            pooled = self.result_of(graph, node, first.operands)
            return self._step(replace(node, op=first.op), [pooled])
        if op == CHANNEL_CONCAT:
            return self._concatenated(node, operands)
        if isinstance(op, ops.Elementwise):
            return self._step(node, operands)
        shape = as_image_shape(graph.operand(node).shape)
        if _treats_channels_alike(op):
            return self._for_each_channel(graph, node, first, shape)
        return self._step(node, operands, shape)
