"""The reading rules for arithmetic, maxima, minima and clamps. On tflite-micro, their operands may broadcast."""

import math
from typing import Any

import torch

from bittrue.conversion.float_graph.nodes import Activation, Node
from bittrue.conversion.from_torch import arguments, common_rules, spellings
from bittrue.conversion.from_torch.node_builder import NodeBuilder, Refusal
from bittrue.conversion.tflite_micro.functions.rules import function_of, product
from bittrue.conversion.tflite_micro.nodes import Clamp, add_builtin
from bittrue.graph import ops
from bittrue.layers.capture.tracing import Ref


def _require_one_rank(builder: NodeBuilder) -> None:
    """Broadcasting would line up the batch axis of a tensor of lower rank with another axis."""
    if any(len(tensor.shape) != len(builder.result_shape) + 1 for tensor in builder.step.inputs):
        raise Refusal("needs tensors of one rank. Keep the axes that were reduced, with keepdim=True.")


def _expanded(builder: NodeBuilder, node: Node) -> Node:
    """The node's values, repeated to the shape of the call's result."""
    for axis, (size, wanted) in enumerate(zip(node.shape, builder.result_shape)):
        if size != wanted:
            node = builder.glue(ops.Take(axis, (0,) * wanted), node)
    return node


def _add_or_subtract(builder: NodeBuilder) -> Node:
    _require_one_rank(builder)
    if all(tensor.shape[1:] == builder.result_shape for tensor in builder.step.inputs):
        return common_rules.add_or_subtract(builder)
    left, right, alpha = arguments.binary_operands(builder)
    subtracts = "sub" in builder.function
    right_factor = -alpha if subtracts else alpha
    if not isinstance(right, Ref):
        offset = right_factor * common_rules.constant_operand(builder, right)
        return builder.affine(_expanded(builder, builder.nodes[left]), gain=1.0, offset=offset)
    if not isinstance(left, Ref):
        offset = common_rules.constant_operand(builder, left)
        return builder.affine(_expanded(builder, builder.nodes[right]), gain=right_factor, offset=offset)
    right_node = builder.nodes[right] if alpha == 1 else builder.affine(builder.nodes[right], gain=alpha)
    return add_builtin(builder, "SUB" if subtracts else "ADD", builder.nodes[left], right_node)


def _multiply_or_divide(builder: NodeBuilder) -> Node:
    """A division by an activation is a product with its reciprocal. tflite-micro's DIV is wrong for small dividends."""
    _require_one_rank(builder)
    if builder.step.kwargs.get("rounding_mode"):
        raise Refusal("rounds its quotient. Leave out rounding_mode.")
    left, right, _ = arguments.binary_operands(builder)
    factors = [builder.nodes[factor] if isinstance(factor, Ref) else factor for factor in (left, right)]
    if "div" in builder.function:
        divisor = factors[1]
        is_traced = isinstance(divisor, Node)
        factors[1] = function_of(builder, divisor, torch.reciprocal) if is_traced else 1 / torch.as_tensor(divisor)
    traced, other = sorted(factors, key=lambda factor: not isinstance(factor, Node))
    if isinstance(other, Node):
        return product(builder, traced, other)
    return builder.affine(_expanded(builder, traced), gain=common_rules.constant_operand(builder, other))


def _bounded(builder: NodeBuilder, node: Node, limit: Any, is_lower: bool) -> Node:
    """The larger or the smaller of the node and a limit, which is a number, a constant or a traced tensor."""
    if isinstance(limit, Ref):
        other = builder.nodes[limit]
        shape = tuple(torch.broadcast_shapes(node.shape, other.shape))
        return add_builtin(builder, "MAXIMUM" if is_lower else "MINIMUM", node, other, shape=shape)
    limits = torch.as_tensor(limit).detach()
    if limits.numel() == 1:
        low, high = (float(limits), math.inf) if is_lower else (-math.inf, float(limits))
        return builder.add(Clamp, [node], node.shape, low=low, high=high)
    limits = common_rules.constant_operand(builder, limits)
    sign = 1.0 if is_lower else -1.0
    margin = builder.affine(_expanded(builder, node), gain=sign, offset=-sign * limits)
    return builder.affine(builder.add(Activation, [margin], margin.shape, function="ReLU"), gain=sign, offset=limits)


def extremum(builder: NodeBuilder) -> Node:
    """The larger or the smaller of two tensors."""
    _require_one_rank(builder)
    left, right, _ = arguments.binary_operands(builder)
    traced, other = (left, right) if isinstance(left, Ref) else (right, left)
    return _bounded(builder, builder.nodes[traced], other, is_lower="max" in builder.function)


def _clamp(builder: NodeBuilder) -> Node:
    numbers = arguments.clamp_limits(builder)
    if numbers is None:
        return _clamp_to_tensors(builder)
    low, high = numbers
    if low == 0 and high in (6, math.inf):
        return common_rules.clamp(builder)
    return builder.add(Clamp, [builder.operand], builder.result_shape, low=low, high=high)


def _clamp_to_tensors(builder: NodeBuilder) -> Node:
    _require_one_rank(builder)
    operand = builder.argument(0, "input")
    if not isinstance(operand, Ref):
        raise Refusal("clamps a constant. Write it with torch.maximum and torch.minimum.")
    node = builder.nodes[operand]
    for limit, is_lower in zip(arguments.limits_as_given(builder), (True, False)):
        if limit is not None:
            node = _bounded(builder, node, limit, is_lower)
    return node


RULES = spellings.by_name(
    {
        spellings.ADD_OR_SUBTRACT: _add_or_subtract,
        spellings.MULTIPLY_OR_DIVIDE: _multiply_or_divide,
        spellings.CLAMP: _clamp,
        ("maximum", "minimum"): extremum,
    }
)
