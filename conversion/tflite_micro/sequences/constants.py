"""Tensors that a model makes up: first states, class tokens, positional encodings and masks."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bittrue.conversion.float_graph.channels import per_channel
from bittrue.conversion.float_graph.graph import FloatGraph
from bittrue.conversion.float_graph.nodes import Affine, Node
from bittrue.conversion.from_torch import arguments, common_rules
from bittrue.conversion.from_torch.decomposing import Decomposition
from bittrue.conversion.from_torch.node_builder import NodeBuilder, Refusal, Rule
from bittrue.graph import ops
from bittrue.layers.capture.tracing import Ref

HIDING_OFFSET = -1e3  # a score that is this or less, or has it added, counts as masked
_COMPUTED_MASK = (
    "has a mask that depends on the input, such as one for padding, and only fixed masks convert. Pad every input to "
    "one length, and train without that mask."
)


@dataclass(eq=False, kw_only=True)
class Offset(Node):
    """Adds a constant that differs from position to position."""

    offset: Tensor

    def compute(self, *operands: Tensor) -> Tensor:
        return operands[0] + self.offset


# Decompositions: these calls use only the type or the shape of a tensor, so their results do not depend on it.


def _stand_in(x: Tensor) -> Tensor:
    return torch.zeros((), dtype=x.dtype).expand(x.shape)


def _like(function: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return function(_stand_in(x), *args, **kwargs)


def _as(function: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return function(x, *(_stand_in(arg) if isinstance(arg, Tensor) else arg for arg in args), **kwargs)


DECOMPOSITIONS: dict[str, Decomposition] = {
    **{name: partial(_like, getattr(Tensor, name)) for name in ("new_zeros", "new_ones", "new_full", "new_tensor")},
    **{name: partial(_like, getattr(torch, name)) for name in ("zeros_like", "ones_like", "full_like")},
    **{name: partial(_as, getattr(Tensor, name)) for name in ("to", "type_as", "expand_as", "view_as", "reshape_as")},
}


# Reading rules. Each takes the rule that reads the call's other uses.


def _for_one_input(builder: NodeBuilder, value: Any) -> Tensor:
    """A constant that may be minus infinity."""
    constant = torch.as_tensor(value).detach().float()
    is_hiding = common_rules.constant_operand(builder, constant == -math.inf).bool()
    finite = common_rules.constant_operand(builder, constant.masked_fill(constant == -math.inf, 0))
    return finite.masked_fill(is_hiding, -math.inf)


def _operand_of_full_shape(builder: NodeBuilder) -> Node:
    (operand,) = builder.step.inputs
    if operand.shape != builder.step.outputs[0].shape:
        raise Refusal("broadcasts its operand over a constant. Expand the operand first.")
    return builder.nodes[operand]


def read_addition(other_uses: Rule, builder: NodeBuilder) -> Any:
    """A mask may hold minus infinity."""
    left, right, alpha = arguments.binary_operands(builder)
    constant = right if isinstance(left, Ref) else left
    if not isinstance(constant, Tensor) or alpha != 1 or not (constant == -math.inf).any():
        return other_uses(builder)
    return builder.affine(_operand_of_full_shape(builder), gain=1.0, offset=_for_one_input(builder, constant))


def read_choice(other_uses: Rule, builder: NodeBuilder) -> Any:
    """`masked_fill` or `where`, with a constant mask."""
    if builder.function == "masked_fill":
        mask = builder.argument(1, "mask")
        where_set, elsewhere = builder.argument(2, "value"), builder.argument(0, "input")
    elif builder.step.target is Tensor.where:
        mask = builder.argument(1, "condition")
        where_set, elsewhere = builder.argument(0, "input"), builder.argument(2, "other")
    else:
        mask = builder.argument(0, "condition")
        where_set, elsewhere = builder.argument(1, "input"), builder.argument(2, "other")
    constant = where_set if isinstance(elsewhere, Ref) else elsewhere
    hides = any(
        bool((torch.as_tensor(x) <= HIDING_OFFSET).any()) for x in (where_set, elsewhere) if not isinstance(x, Ref)
    )
    if isinstance(mask, Ref) and hides:
        raise Refusal(_COMPUTED_MASK)
    if isinstance(mask, Ref) or isinstance(constant, Ref):
        return other_uses(builder)
    is_set = common_rules.constant_operand(builder, mask).bool()
    is_replaced = is_set if constant is where_set else ~is_set
    if not is_replaced.any():
        return _operand_of_full_shape(builder)
    offset = torch.where(is_replaced, _for_one_input(builder, constant), 0)
    return builder.affine(_operand_of_full_shape(builder), gain=(~is_replaced).float(), offset=offset)


def read_concatenation(other_uses: Rule, builder: NodeBuilder) -> Any:
    """A constant part is padding with zeros, to which it is then added."""
    parts = list(builder.argument(0, "tensors"))
    axis = arguments.dim(builder, default=0) % (len(builder.result_shape) + 1) - 1
    if axis < 0 or all(isinstance(part, Ref) for part in parts):
        return other_uses(builder)

    nodes: list[Node] = []
    gaps = [0]  # ahead of each node, and after the last
    offsets = []
    for part in parts:
        shape = tuple(part.shape[1:])
        if builder.function == "stack":
            shape = (*shape[:axis], 1, *shape[axis:])
        if isinstance(part, Ref):
            nodes.append(builder.reshape(builder.nodes[part], shape))
            gaps.append(0)
            offsets.append(torch.zeros(shape))
        elif part.numel():
            gaps[-1] += shape[axis]
            offsets.append(common_rules.constant_operand(builder, part.reshape(-1, *shape)))
    padded = []
    for index, node in enumerate(nodes):
        width = (0 if index else gaps[0], gaps[index + 1])
        widths = tuple(width if other == axis else (0, 0) for other in range(len(node.shape)))
        padded.append(builder.glue(ops.Pad(widths), node) if any(width) else node)
    joined = builder.glue(ops.Concat(axis), *padded) if len(padded) > 1 else padded[0]
    return builder.affine(joined, gain=1.0, offset=torch.cat(offsets, axis))


# Rewrites


def _is_by_channel(values: Tensor) -> bool:
    return any(per_channel(values, axis) is not None for axis in (0, -1))


def split_off_offsets(graph: FloatGraph) -> bool:
    """Give each offset that differs by position a node of its own, and tell whether there was one.

    In an `Affine`, it would take a scale for each position.
    """
    count = len(graph.nodes)
    for node in list(graph.nodes):
        if type(node) is Affine and _is_by_channel(node.gain) and not _is_by_channel(node.offset):
            added = Offset(name=node.name, origin=node.origin, inputs=[node], shape=node.shape, offset=node.offset)
            graph.insert_after(node, added)
            node.offset = torch.zeros(()).expand(node.shape)
    return len(graph.nodes) > count
