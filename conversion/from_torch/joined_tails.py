"""Tails that are joined again, as when a detector applies a sigmoid to some channels and concatenates all of them.

The graph joins what the tails start from, and the host then makes each call on its own part of that one output.
"""

from dataclasses import dataclass

import numpy as np
import torch

from bittrue.conversion.float_graph.nodes import Node, glue_op
from bittrue.conversion.from_torch import arguments
from bittrue.conversion.from_torch.host_tail import GlueCall, PartCall, Tail
from bittrue.conversion.from_torch.node_builder import NodeBuilder
from bittrue.files.values import Shape
from bittrue.graph import ops
from bittrue.graph.encoding.host_calls import DEFINITIONS, Part, slices_of
from bittrue.layers.capture import movement
from bittrue.layers.capture.tracing import Ref

_CONCATENATIONS = ("cat", "concat", "concatenate")
JOINING_FUNCTIONS = (*_CONCATENATIONS, "setitem")


@dataclass(frozen=True)
class _Piece:
    """A tail, rearranged so that all its glue comes ahead of its calls."""

    node: Node
    glue: list[ops.Op]
    shape: Shape  # after the glue
    calls: list[PartCall]


def joined(builder: NodeBuilder, operands: list[Tail]) -> Tail | None:
    """The tail of a concatenation or an assignment. An operand that is no tail is given as one without calls.

    Returns None if the host cannot take the call over.
    """
    read_parts = _concatenated if builder.function in _CONCATENATIONS else _assigned
    joining = read_parts(builder, operands)
    if joining is None:
        return None
    axis, tails = joining
    pieces = [piece for piece in map(_with_glue_first, tails) if piece is not None]
    if len(pieces) < len(tails):
        return None

    calls = []
    start = 0
    for piece in pieces:
        calls += [_shifted(call, axis, start) for call in piece.calls]
        start += piece.shape[axis]
    unsupported_steps = dict.fromkeys(step for tail in tails for step in tail.unsupported_steps)
    return Tail(_joined_node(builder, pieces, axis), tuple(calls), tuple(unsupported_steps))


def _concatenated(builder: NodeBuilder, operands: list[Tail]) -> tuple[int, list[Tail]] | None:
    """The axis and the parts."""
    dim = arguments.dim(builder, default=0) % (len(builder.result_shape) + 1)
    joins_a_constant = len(builder.argument(0, "tensors")) != len(operands)
    return None if dim == 0 or joins_a_constant else (dim - 1, operands)


def _assigned(builder: NodeBuilder, operands: list[Tail]) -> tuple[int, list[Tail]] | None:
    """`whole[index] = new` as a concatenation, if the index is a range along one axis."""
    target, index, value = builder.step.args
    if not (isinstance(target, Ref) and isinstance(value, Ref) and movement.indexes_every_input(index, target.shape)):
        return None
    whole, new = operands
    shape = builder.result_shape
    is_assigned = torch.zeros(1, *shape, dtype=torch.bool)
    entries = index if isinstance(index, tuple) else (index,)
    if not all(entry is Ellipsis or isinstance(entry, slice | int) for entry in entries):
        return None
    is_assigned[index] = True
    part = _as_part(is_assigned[0].numpy())
    if part is None or is_assigned[index].shape[1:] != value.shape[1:]:
        return None
    cut_axes = [axis for axis, size in enumerate(shape) if part[axis] != (0, size)]
    if len(cut_axes) != 1:
        return None

    (axis,) = cut_axes
    start, stop = part[axis]
    new = new.with_glue(ops.Reshape(tuple(end - first for first, end in part)), value.shape[1:])
    before, after = range(start), range(stop, shape[axis])
    kept = [[whole.with_glue(ops.Take(axis, tuple(side)), shape)] if side else [] for side in (before, after)]
    return axis, [*kept[0], new, *kept[1]]


def _as_part(mask: np.ndarray) -> Part | None:
    """The values that are set, if there are some and they form one block."""
    if not mask.any():
        return None
    part = tuple((int(indices.min()), int(indices.max()) + 1) for indices in np.nonzero(mask))
    return part if mask[slices_of(part)].all() else None


def _with_glue_first(tail: Tail) -> _Piece | None:
    """None if a call changes the shape, or cannot change places with the glue after it."""
    glue: list[ops.Op] = []
    shape = tail.node.shape
    calls: list[PartCall] = []
    for call in tail.calls:
        if isinstance(call, GlueCall):
            moved = [_after_glue(earlier, call, shape) for earlier in calls]
            if any(later is None for later in moved):
                return None
            calls = [part_call for later in moved for part_call in later or ()]
            glue.append(call.op)
            shape = call.op.infer(ops.Value(shape)).shape
        elif call.name == "argmax":
            return None
        elif isinstance(call, PartCall):
            calls.append(call)
        else:
            calls.append(PartCall(call.function, call.args, call.kwargs, part=tuple((0, size) for size in shape)))
    return _Piece(tail.node, glue, shape, calls)


def _after_glue(call: PartCall, glue: GlueCall, shape: Shape) -> list[PartCall] | None:
    """The call that does the same after the glue, or None. The list is empty if the glue drops the call's values."""
    mask = torch.zeros(1, *shape, dtype=torch.bool)
    mask[0][slices_of(call.part)] = True
    moved_mask = glue(mask)[0].numpy()
    if not moved_mask.any():
        return []
    part = _as_part(moved_mask)
    works_along_an_axis = "axis" in DEFINITIONS[call.name].defaults
    only_drops_others = isinstance(glue.op, ops.Take) and _keeps_in_order(glue.op, call.part)
    if part is None or (works_along_an_axis and not only_drops_others):
        return None
    return [PartCall(call.function, call.args, call.kwargs, part=part)]


def _keeps_in_order(op: ops.Take, part: Part) -> bool:
    start, stop = part[op.axis]
    return [index for index in op.indices if start <= index < stop] == list(range(start, stop))


def _shifted(call: PartCall, axis: int, distance: int) -> PartCall:
    part = list(call.part)
    start, stop = part[axis]
    part[axis] = (start + distance, stop + distance)
    return PartCall(call.function, call.args, call.kwargs, part=tuple(part))


def _joined_node(builder: NodeBuilder, pieces: list[_Piece], axis: int) -> Node:
    """The concatenation of what the pieces start from."""
    nodes = []
    for piece in pieces:
        node = piece.node
        for op in piece.glue:
            node = builder.reshape(node, op.shape) if isinstance(op, ops.Reshape) else builder.glue(op, node)
        nodes.append(node)

    return _whole_of_slices(nodes, axis) or builder.glue(ops.Concat(axis), *nodes)


def _whole_of_slices(nodes: list[Node], axis: int) -> Node | None:
    """The tensor whose slices along this axis the nodes are, in order, if there is one."""
    sources = set()
    indices: list[int] = []
    for node in nodes:
        op = glue_op(node)
        if not (isinstance(op, ops.Take) and op.axis == axis):
            return None
        sources.add(node.inputs[0])
        indices += op.indices
    source = nodes[0].inputs[0]
    return source if sources == {source} and indices == list(range(source.shape[axis])) else None
