"""The reading rules that all targets share. A *rule* turns one traced torch call into nodes of the float graph.

Each takes a `NodeBuilder`, which holds the call and its arguments, and returns the node of the call's result. If the
call cannot be converted, it raises a `Refusal`, whose text follows the call's name in the error. A target's own table
starts from `RULES`, and may replace some.
"""

import math
from typing import Any

import torch
from torch import Tensor

from bittrue.conversion.float_graph.nodes import Activation, Glue, Node, Sum, Weighted, is_nonnegative
from bittrue.conversion.from_torch import arguments, refusals, spellings
from bittrue.conversion.from_torch.node_builder import NodeBuilder, Refusal
from bittrue.graph import ops
from bittrue.layers.capture.tracing import Ref

_NOT_LINEAR = "is no linear map of each input's features. Use nn.Linear on a batch."


def linear(builder: NodeBuilder) -> Node:
    operand, weight, bias = arguments.layer_parameters(builder)
    if weight.ndim != 2 or not operand.shape:
        raise Refusal(_NOT_LINEAR)
    if bias is not None:
        bias = bias.expand(len(weight))
    scales = builder.weight_scales
    return builder.add(
        Weighted, [operand], builder.result_shape, kind="Linear", weight=weight, bias=bias, weight_scales=scales
    )


def matmul(builder: NodeBuilder) -> Node:
    if len(builder.step.inputs) > 1:
        raise Refusal(
            "multiplies two tensors that depend on the input, and a layer's weights are fixed. Use nn.Linear; "
            f"{refusals.OR_TFLITE_MICRO}."
        )
    operand = builder.operand
    matrix = builder.parameter(1, "other")
    if matrix is None or matrix.ndim != 2 or not operand.shape:
        raise Refusal(_NOT_LINEAR)
    return builder.add(Weighted, [operand], builder.result_shape, kind="Linear", weight=matrix.T.contiguous())


def batch_norm(builder: NodeBuilder) -> Node:
    operand = builder.operand
    if builder.step.target is torch.batch_norm:  # its arguments have another order
        raise Refusal("is torch's internal form. Use nn.BatchNorm2d or F.batch_norm.")
    mean = builder.parameter(1, "running_mean")
    variance = builder.parameter(2, "running_var")
    if builder.argument(5, "training", False) or mean is None or variance is None:
        raise Refusal("normalizes by each batch's own statistics. Train it with track_running_stats=True.")
    weight = builder.parameter(3, "weight")
    bias = builder.parameter(4, "bias")
    eps = builder.argument(7, "eps", 1e-5)
    gain = torch.rsqrt(variance + eps) * (1.0 if weight is None else weight)
    offset = (0.0 if bias is None else bias) - mean * gain
    by_channel = (-1, *[1] * (len(operand.shape) - 1))
    return builder.affine(operand, gain.reshape(by_channel), offset.reshape(by_channel), is_batch_norm=True)


def clamp(builder: NodeBuilder) -> Node:
    """A ReLU, or a clamp to `0..c` or `-c..c`, which the saturation of int8 can stand in for."""
    operand = builder.operand
    limits = arguments.clamp_limits(builder)
    if limits is not None:
        low, high = limits
        if low < 0 and is_nonnegative(operand):
            low = 0
        if low == 0 and high == math.inf:
            return builder.add(Activation, [operand], operand.shape, function="ReLU")
        if 0 < high < math.inf and low in (0, -high):
            builder.note(f"saturation stands in for its limit of {high:g}")
            function = "ReLU" if low == 0 else None
            return builder.add(Activation, [operand], operand.shape, function=function, ceiling=float(high))
    raise Refusal("has limits that saturation cannot stand in for. Clip to 0..c or -c..c, or use a ReLU.")


def constant_operand(builder: NodeBuilder, value: Any) -> Tensor:
    """A number or a constant tensor, without any batch axis."""
    constant = torch.as_tensor(value).detach().float()
    has_batch_axis = constant.ndim == len(builder.result_shape) + 1
    if has_batch_axis:
        if not bool((constant == constant[:1]).all()):
            raise Refusal("has a constant that differs along the batch axis. Treat each input alike.")
        constant = constant[0]
    if not torch.isfinite(constant).all():
        raise Refusal("has a constant that is NaN or infinite. Check the model's parameters.")
    return constant


def _refuse_broadcasting(builder: NodeBuilder) -> None:
    if any(operand.shape != builder.step.outputs[0].shape for operand in builder.step.inputs):
        raise Refusal("broadcasts a tensor, and the chip combines only equal shapes. Concatenate, or drop the branch.")


def add_or_subtract(builder: NodeBuilder) -> Node:
    _refuse_broadcasting(builder)
    left, right, alpha = arguments.binary_operands(builder)
    subtracts = "sub" in builder.function
    right_factor = -alpha if subtracts else alpha
    if not isinstance(right, Ref):
        return builder.affine(builder.nodes[left], gain=1.0, offset=right_factor * constant_operand(builder, right))
    if not isinstance(left, Ref):
        return builder.affine(builder.nodes[right], gain=right_factor, offset=constant_operand(builder, left))
    right_node = builder.nodes[right]
    if alpha != 1:
        right_node = builder.affine(right_node, gain=alpha)
    return builder.add(Sum, [builder.nodes[left], right_node], builder.result_shape, subtracts=subtracts)


def multiply_or_divide(builder: NodeBuilder) -> Node:
    """Only a constant factor or divisor can be converted."""
    divides = "div" in builder.function
    if len(builder.step.inputs) > 1:
        verb = "divides" if divides else "multiplies"
        raise Refusal(f"{verb} two tensors that depend on the input, as a gate does. Add them, or drop the gate.")
    _refuse_broadcasting(builder)
    left, right, _ = arguments.binary_operands(builder)
    if builder.step.kwargs.get("rounding_mode") or (divides and isinstance(right, Ref)):
        raise Refusal("is a division that cannot be converted. Multiply by a constant.")
    traced, factor = (left, right) if isinstance(left, Ref) else (right, left)
    if divides:
        factor = 1 / torch.as_tensor(factor)
    return builder.affine(builder.nodes[traced], gain=constant_operand(builder, factor))


def negate(builder: NodeBuilder) -> Node:
    return builder.affine(builder.operand, gain=-1.0)


def concatenate(builder: NodeBuilder) -> Node:
    step = builder.step
    rank = len(builder.result_shape) + 1
    dim = arguments.dim(builder, default=0) % rank
    if dim == 0:
        raise Refusal("joins tensors along the batch axis. Join them along the channels, with dim=1.")
    if len(step.argument(0, "tensors")) != len(step.inputs):
        raise Refusal("joins a constant to the data. Give it as an input, or let a bias stand for it.")
    axis = dim - 1
    parts = [builder.nodes[traced] for traced in step.inputs]
    if builder.function == "stack":
        parts = [builder.reshape(part, (*part.shape[:axis], 1, *part.shape[axis:])) for part in parts]
    return builder.glue(ops.Concat(axis), *parts)


def pad(builder: NodeBuilder) -> Node:
    """Padding with zeros, where a negative amount crops. Other modes only copy values, and are read as glue."""
    if builder.argument(3, "value"):
        raise Refusal("pads with a value other than zero. Pad with zeros.")
    return padded_with_zeros(builder, builder.operand)


def padded_with_zeros(builder: NodeBuilder, node: Node) -> Node:
    """By the amounts of the builder's call of `pad`."""
    amounts = list(builder.argument(1, "pad"))  # before and after, from the last axis to the first
    count = 2 * len(node.shape)
    if any(amounts[count:]):
        raise Refusal("pads along the batch axis. Pad each input by itself.")
    amounts = (amounts + [0] * count)[:count]  # the axes that are not named get no padding
    widths = list(zip(amounts[0::2], amounts[1::2]))
    widths.reverse()

    for axis, (before, after) in enumerate(widths):
        if before < 0 or after < 0:
            kept = range(max(-before, 0), node.shape[axis] + min(after, 0))
            node = builder.glue(ops.Take(axis, tuple(kept)), node)
    added = tuple((max(before, 0), max(after, 0)) for before, after in widths)
    if not arguments.has_padding(added):
        return node
    return builder.add(Glue, [node], builder.result_shape, op=ops.Pad(added))


RULES = spellings.by_name(
    {
        ("linear",): linear,
        ("matmul", "mm"): matmul,
        ("batch_norm",): batch_norm,
        spellings.CLAMP: clamp,
        spellings.ADD_OR_SUBTRACT: add_or_subtract,
        spellings.MULTIPLY_OR_DIVIDE: multiply_or_divide,
        ("neg", "negative"): negate,
        ("cat", "concat", "concatenate", "stack"): concatenate,
        ("pad",): pad,
    }
)
