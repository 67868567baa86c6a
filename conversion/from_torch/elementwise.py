"""Activations, arithmetic, concatenation and padding."""

import math
from typing import Any

import torch
from torch import Tensor

from bittrue.conversion.float_graph.nodes import Activation, Glue, Node, Quantized, Sum, is_nonnegative
from bittrue.conversion.from_torch.node_builder import Builder, Refusal
from bittrue.graph import ops
from bittrue.layers.capture.tracing import Ref


def bounds(build: Builder) -> tuple[Any, Any]:
    argument = build.step.argument
    return {
        "relu": (0, None),
        "relu6": (0, 6),
        "hardtanh": (argument(1, "min_val", -1), argument(2, "max_val", 1)),
        "clamp_min": (argument(1, "min"), None),
        "clamp_max": (None, argument(1, "max")),
    }.get(build.function, (argument(1, "min"), argument(2, "max")))


def clip(build: Builder) -> Node:
    x, (low, high) = build.source, bounds(build)
    if all(end is None or isinstance(end, int | float) for end in (low, high)):
        high = None if high == math.inf else high
        low = 0 if (low is None or low < 0) and is_nonnegative(x) else low
        if low == 0 and high is None:
            return build.add(Activation, [x], x.shape, function="ReLU")
        if high is not None and high > 0 and low in (0, -high):
            build.note(f"saturation stands in for its limit of {high:g}")
            return build.add(Activation, [x], x.shape, function=None if low else "ReLU", ceiling=float(high))
    raise Refusal("has limits that saturation cannot stand in for. Clip to 0..c or -c..c, or use a ReLU.")


def quantized(build: Builder) -> Node:
    """Quantizers repeat the pair after steps that only move values."""
    x = earlier = build.source
    scale, zero, low, high = build.step.args[1:]
    limits = (low - zero) * scale, (high - zero) * scale
    while isinstance(earlier, Glue) and len(earlier.inputs) == 1:
        earlier = earlier.inputs[0]
    if isinstance(earlier, Quantized) and (earlier.scale, earlier.limits) == (scale, limits):
        return x
    return build.add(Quantized, [x], x.shape, scale=scale, zero_point=zero, limits=limits)


def absolute(build: Builder) -> Node:
    return build.add(Activation, [build.source], build.shape, function="Abs")


def _constant(build: Builder, value: Any) -> Tensor:
    """A constant operand, without any batch axis."""
    constant = torch.as_tensor(value).detach().float()
    if constant.ndim == len(build.shape) + 1:
        if not bool((constant == constant[:1]).all()):
            raise Refusal("has a constant that differs along the batch axis. Treat each input alike.")
        constant = constant[0]
    if not torch.isfinite(constant).all():
        raise Refusal("has a constant that is NaN or infinite. Check the model's parameters.")
    return constant


def binary_arguments(build: Builder) -> tuple[Any, Any, Any]:
    """The left and right operands of arithmetic, and `alpha`, by which an addition multiplies the right one."""
    step = build.step
    first = step.argument(0, "input")
    if build.function in ("add", "sub") and len(step.args) == 3:  # torch's older form, add(input, alpha, other)
        return first, step.args[2], step.args[1]
    second = step.argument(1, "other")
    alpha = step.argument(2, "alpha", 1)
    if build.function in ("rsub", "rdiv", "rtruediv"):
        return second, first, alpha
    return first, second, alpha


def _require_equal_shapes(build: Builder) -> None:
    if any(ref.shape != build.step.outputs[0].shape for ref in build.step.inputs):
        raise Refusal("broadcasts a tensor, and the chip combines only equal shapes. Concatenate, or drop the branch.")


def add(build: Builder) -> Node:
    _require_equal_shapes(build)
    first, second, alpha = binary_arguments(build)
    subtracts = "sub" in build.function
    factor = -alpha if subtracts else alpha
    if not isinstance(second, Ref):
        return build.affine(build.known[first], 1.0, factor * _constant(build, second))
    if not isinstance(first, Ref):
        return build.affine(build.known[second], factor, _constant(build, first))
    other = build.known[second] if alpha == 1 else build.affine(build.known[second], alpha)
    return build.add(Sum, [build.known[first], other], build.shape, subtracts=subtracts)


def multiply(build: Builder) -> Node:
    divides = "div" in build.function
    if len(build.step.inputs) > 1:
        verb = "divides" if divides else "multiplies"
        raise Refusal(f"{verb} two tensors that depend on the input, as a gate does. Add them, or drop the gate.")
    _require_equal_shapes(build)
    first, second, _ = binary_arguments(build)
    if build.step.kwargs.get("rounding_mode") or (divides and isinstance(second, Ref)):
        raise Refusal("is a division that cannot be converted. Multiply by a constant.")
    x, constant = (first, second) if isinstance(first, Ref) else (second, first)
    return build.affine(build.known[x], _constant(build, 1 / torch.as_tensor(constant) if divides else constant))


def negate(build: Builder) -> Node:
    return build.affine(build.source, -1.0)


def concatenate(build: Builder) -> Node:
    step = build.step
    axis = step.argument(1, "dim", step.kwargs.get("axis", 0)) % (len(build.shape) + 1) - 1
    if axis < 0:
        raise Refusal("joins tensors along the batch axis. Join them along the channels, with dim=1.")
    if len(step.argument(0, "tensors")) != len(step.inputs):
        raise Refusal("joins a constant to the data. Give it as an input, or let a bias stand for it.")
    parts = [build.known[ref] for ref in step.inputs]
    if build.function == "stack":
        parts = [build.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in parts]
    return build.glue(ops.Concat(axis), *parts)


def pad(build: Builder) -> Node:
    x, amounts = build.source, list(build.step.argument(1, "pad"))
    if build.step.argument(3, "value") or any(amounts[2 * len(x.shape) :]):
        raise Refusal("pads with a value other than zero, or along the batch axis. Pad each input with zeros.")
    amounts = (amounts + [0] * 2 * len(x.shape))[: 2 * len(x.shape)]
    widths = list(zip(amounts[-2::-2], amounts[::-2]))
    for axis, (before, after) in enumerate(widths):
        if min(before, after) < 0:
            x = build.glue(ops.Take(axis, tuple(range(max(-before, 0), x.shape[axis] + min(after, 0)))), x)
    op = ops.Pad(tuple((max(before, 0), max(after, 0)) for before, after in widths))
    return build.add(Glue, [x], build.shape, op=op) if max(amounts, default=0) > 0 else x
