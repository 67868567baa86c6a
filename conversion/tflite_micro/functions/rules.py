"""The reading rules for functions of one value, and for the arithmetic that is built from them."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from bittrue.conversion.float_graph.nodes import Node
from bittrue.conversion.from_torch import arguments, spellings
from bittrue.conversion.from_torch.node_builder import NodeBuilder, Refusal
from bittrue.conversion.tflite_micro.functions.nodes import Function
from bittrue.conversion.tflite_micro.nodes import add_builtin
from bittrue.graph import ops
from bittrue.layers.capture.tracing import Ref, leaves, map_leaves

_ACTIVATIONS = (
    *("gelu", "elu", "celu", "selu", "mish", "softplus", "softsign", "log_sigmoid", "logsigmoid", "threshold"),
    *("hardshrink", "softshrink", "tanhshrink", "nan_to_num"),
)
_MATHEMATICS = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "reciprocal", "rpow", "logit"),
    *("erf", "erfc", "special_erf", "special_erfc", "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh"),
    *("asinh", "acosh", "atanh", "sign", "sgn", "floor", "ceil", "round", "trunc"),
)
_CHOICES = ("gt", "ge", "lt", "le", "greater", "greater_equal", "less", "less_equal", "where", "masked_fill")
_NEGLIGIBLE_LENGTH = 1e-6  # an `eps` up to this only guards against a division by zero
_LONGEST_NORMALIZED = 128  # past this, the fixed steps of L2_NORMALIZATION leave its results less than 32 dB


def function_of(builder: NodeBuilder, operand: Node, evaluate: Callable[[Tensor], Tensor]) -> Node:
    return builder.add(Function, [operand], operand.shape, evaluate=evaluate)


def product(builder: NodeBuilder, left: Node, right: Node) -> Node:
    shape = tuple(torch.broadcast_shapes(left.shape, right.shape))
    return add_builtin(builder, "MUL", left, right, shape=shape)


def _require_single_constants(builder: NodeBuilder) -> None:
    step = builder.step
    if any(isinstance(leaf, Tensor) and leaf.numel() != 1 for leaf in leaves((step.args, step.kwargs))):
        raise Refusal("has a constant of several values, and a table treats all values alike. Give one number.")


def pointwise(builder: NodeBuilder) -> Node:
    """Any call that treats each position alike and by itself. The node repeats the very call, with its arguments."""
    step = builder.step
    _require_single_constants(builder)
    if any(tensor.shape != step.outputs[0].shape for tensor in step.inputs):
        raise Refusal("broadcasts a tensor. Write it with products, sums, maximum and minimum.")

    # The function keeps nothing of the trace or of the model.
    stand_ins = {tensor: replace(tensor, step=None) for tensor in step.inputs}
    parameters = [stand_ins[tensor] for tensor in step.inputs]
    target = step.target

    def detached(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.detach().clone().reshape(())
        return stand_ins[leaf] if isinstance(leaf, Ref) else leaf

    args, kwargs = map_leaves(detached, (step.args, step.kwargs))

    def evaluate(*operands: Tensor) -> Tensor:
        values = dict(zip(parameters, operands))

        def argument(leaf: Any) -> Any:
            if not isinstance(leaf, Ref):
                return leaf
            return values[leaf].bool() if leaf.dtype == torch.bool else values[leaf].clone()  # it may work in place

        result = target(*map_leaves(argument, args), **map_leaves(argument, kwargs))
        return result.to(operands[0].dtype)

    operands = [builder.nodes[tensor] for tensor in step.inputs]
    return builder.add(Function, operands, builder.result_shape, evaluate=evaluate)


def _mask_as_numbers(builder: NodeBuilder) -> Node:
    """A comparison's node has the results 0 and 1 already. Casts that change nothing never get here."""
    if builder.step.inputs[0].dtype != torch.bool or not builder.step.outputs[0].dtype.is_floating_point:
        raise Refusal("changes the type of its values. Keep them in float32.")
    return builder.nodes[builder.step.inputs[0]]


def _square(builder: NodeBuilder) -> Node:
    return product(builder, builder.operand, builder.operand)


def _power(builder: NodeBuilder) -> Node:
    exponent = builder.argument(1, "exponent")
    is_square = not isinstance(exponent, Ref) and torch.as_tensor(exponent).flatten().tolist() == [2]
    return _square(builder) if is_square else pointwise(builder)


def _glu(builder: NodeBuilder) -> Node:
    (axis,) = arguments.axes_without_batch(builder, arguments.dim(builder, default=-1))
    size = builder.result_shape[axis]
    values = builder.glue(ops.Take(axis, tuple(range(size))), builder.operand)
    gates = builder.glue(ops.Take(axis, tuple(range(size, 2 * size))), builder.operand)
    return product(builder, values, add_builtin(builder, "LOGISTIC", gates))


def mean_of(builder: NodeBuilder, operand: Node, axes: set[int]) -> Node:
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(operand.shape))
    return add_builtin(builder, "MEAN", operand, shape=shape, axes=tuple(sorted(axes)))


def _length(builder: NodeBuilder, axes: set[int], exponent: Any) -> Node:
    """The operand's L1 or L2 norm over these axes, which are kept."""
    operand = builder.operand
    count = math.prod(operand.shape[axis] for axis in axes)
    if exponent == 1:
        magnitudes = add_builtin(builder, "LEAKY_RELU", shape=operand.shape, alpha=-1.0)
        return builder.affine(mean_of(builder, magnitudes, axes), gain=count)
    if exponent not in (2, "fro", None):
        raise Refusal(f"is a norm with p={exponent}. Use p=1 or p=2.")
    mean_square = mean_of(builder, _square(builder), axes)
    return function_of(builder, mean_square, lambda values: (values * count).sqrt())


def _norm(builder: NodeBuilder) -> Node:
    exponent = builder.argument(1, "p", builder.step.kwargs.get("ord"))
    axes = arguments.axes_without_batch(builder, builder.argument(2, "dim"))
    if builder.function == "linalg_norm" and len(axes) > 1 and exponent not in ("fro", None):
        raise Refusal("is a matrix norm. Use torch.linalg.vector_norm.")
    return builder.reshape(_length(builder, axes, exponent), builder.result_shape)


def _normalize(builder: NodeBuilder) -> Node:
    exponent = builder.argument(1, "p", 2)
    axes = arguments.axes_without_batch(builder, builder.argument(2, "dim", 1))
    least = builder.argument(3, "eps", 1e-12)
    is_short = len(axes) == 1 and builder.operand.shape[min(axes)] <= _LONGEST_NORMALIZED
    if exponent == 2 and is_short and least <= _NEGLIGIBLE_LENGTH:
        return add_builtin(builder, "L2_NORMALIZATION", axis=min(axes), least=least)
    length = _length(builder, axes, exponent)
    return product(builder, builder.operand, function_of(builder, length, lambda values: 1 / values.clamp(min=least)))


def _local_response_norm(builder: NodeBuilder) -> Node:
    """The squares are averaged over neighbouring channels in an image that has a row for each pixel."""
    operand = builder.operand
    size = builder.argument(1, "size")
    alpha = builder.argument(2, "alpha", 1e-4)
    beta = builder.argument(3, "beta", 0.75)
    offset = builder.argument(4, "k", 1.0)
    channels, *sizes = operand.shape
    pixels = math.prod(sizes)
    by_pixel = builder.glue(ops.Transpose((1, 0)), builder.reshape(_square(builder), (channels, pixels)))
    image = builder.reshape(by_pixel, (1, pixels, channels))
    padded = builder.glue(ops.Pad(((0, 0), (0, 0), (size // 2, (size - 1) // 2))), image)
    window: dict[str, Any] = {"window": (1, size), "stride": (1, 1), "widths": ((0, 0), (0, 0))}
    means = add_builtin(builder, "AVERAGE_POOL_2D", padded, shape=image.shape, **window)
    factors = function_of(builder, means, lambda values: (offset + alpha * values) ** -beta)
    by_channel = builder.glue(ops.Transpose((1, 0)), builder.reshape(factors, (pixels, channels)))
    return product(builder, operand, builder.reshape(by_channel, operand.shape))


def _variance(builder: NodeBuilder) -> Node:
    operand = builder.operand
    axes = arguments.axes_without_batch(builder, arguments.dim(builder))
    count = math.prod(operand.shape[axis] for axis in axes)
    correction = builder.step.kwargs.get("correction")
    if correction is None:
        correction = int(builder.argument(2, "unbiased", True))
    if count <= correction:
        raise Refusal(f"is taken over only {count} value(s), and is not defined. Name other axes.")
    centred = add_builtin(builder, "SUB", operand, mean_of(builder, operand, axes), shape=operand.shape)
    mean_square = mean_of(builder, product(builder, centred, centred), axes)
    variance = builder.affine(mean_square, gain=count / (count - correction))
    result = function_of(builder, variance, torch.sqrt) if builder.function == "std" else variance
    return builder.reshape(result, builder.result_shape)


RULES = spellings.by_name(
    {
        (*_ACTIVATIONS, *_MATHEMATICS, *_CHOICES): pointwise,
        ("float", "to", "type", "type_as"): _mask_as_numbers,
        ("square",): _square,
        ("pow",): _power,
        ("glu",): _glu,
        ("norm", "linalg_norm", "linalg_vector_norm"): _norm,
        ("normalize",): _normalize,
        ("local_response_norm",): _local_response_norm,
        ("var", "std"): _variance,
    }
)
