"""The calls that are read otherwise than for a MAX7800x, or only for standard int8."""

import math
from collections.abc import Callable
from typing import Any

import torch

from bittrue.conversion.float_graph.nodes import KINDS, Node
from bittrue.conversion.from_torch import convolutions, elementwise, pooling
from bittrue.conversion.from_torch.node_builder import Builder, Refusal
from bittrue.conversion.tflite_micro.nodes import Clamp, Operator, Strided
from bittrue.files.values import Shape
from bittrue.graph import ops
from bittrue.graph.ops import Widths, same_padding
from bittrue.layers.arithmetic.parameters import per_axis


def _operator(build: Builder, kind: str, *inputs: Node, shape: Shape | None = None, **options: Any) -> Node:
    shape = build.shape if shape is None else shape
    return build.add(Operator, inputs or [build.source], shape, kind=kind, options=options)


def convolution(build: Builder) -> Node:
    x, weight, bias, widths, stride, gaps, groups = convolutions.arguments(build)
    x, widths = convolutions.unpadded(build, x, widths)
    fields = {"weight": weight, "bias": bias, "steps": build.steps, "padding": int(any(map(any, widths)))}
    geometry = {"stride": stride, "widths": tuple(widths), "gaps": gaps, "groups": groups}
    return build.add(Strided, [x], build.shape, kind=KINDS[len(stride)], **fields, **geometry)


def transposed(build: Builder) -> Node:
    x, weight, bias, stride, padding, extra, gaps = convolutions.transposed_arguments(build)
    weight = convolutions.embedded(weight, gaps, convolutions.spans_of(weight, gaps), [0] * len(gaps))
    steps = build.steps if build.steps is not None and len(build.steps) == len(weight) else None
    widths = tuple((side, side - more) for side, more in zip(padding, extra))
    geometry = {"stride": stride, "widths": widths, "gaps": (1,) * len(gaps)}
    return build.add(
        Strided, [x], build.shape, kind="ConvTranspose2d", weight=weight, bias=bias, steps=steps, **geometry
    )


def _pooled(build: Builder, x: Node, kind: str, window: Shape, stride: Shape, widths: Widths | None = None) -> Node:
    if kind == "avg" and window == x.shape[1:] and not any(map(any, widths or ())):
        axes = tuple(range(1, len(x.shape)))  # unlike pooling, a mean gives its result a scale of its own
        return _operator(build, "MEAN", x, shape=(x.shape[0], *[1] * len(axes)), axes=axes)
    widths = widths or ((0, 0),) * len(window)
    sizes = ((size + sum(pad) - span) // step + 1 for size, pad, span, step in zip(x.shape[1:], widths, window, stride))
    name = "MAX_POOL_2D" if kind == "max" else "AVERAGE_POOL_2D"
    return _operator(build, name, x, shape=(x.shape[0], *sizes), window=window, stride=stride, widths=widths)


def max_pool(build: Builder) -> Node:
    x, window, stride = pooling.window_of(build)
    if max(per_axis(build.step.argument(4, "dilation", 1), len(window))) > 1:
        raise Refusal("has dilation, and TFLite's pooling has none. Pool without it.")
    return _pooled(build, x, "max", window, stride, tuple(pooling.widths_of(build, x, window, stride)))


def avg_pool(build: Builder) -> Node:
    (x, window, stride), argument = pooling.window_of(build), build.step.argument
    widths, divisor = tuple(pooling.widths_of(build, x, window, stride)), argument(6, "divisor_override")
    if divisor or argument(5, "count_include_pad", True):
        counted = tuple((before, after if divisor else min(before, after)) for before, after in widths)
        x = build.glue(ops.Pad(((0, 0), *counted)), x) if any(map(any, counted)) else x
        widths = tuple((0, after - own) for (_, after), (_, own) in zip(widths, counted))
    if any(map(any, widths)) and widths != same_padding(x.shape[1:], window, stride):
        raise Refusal("averages fewer values at the edges, otherwise than TFLite's SAME does. Let the padding count.")
    y = _pooled(build, x, "avg", window, stride, widths)
    return build.affine(y, math.prod(window) / divisor) if divisor else y


def adaptive(build: Builder) -> Node:
    x, window, stride = pooling.equal_windows(build)
    return _pooled(build, x, "max" if "max" in build.function else "avg", window, stride)


def _reduced(build: Builder, x: Node, axes: set[int]) -> Node:
    if "max" not in build.function:
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        return _operator(build, "MEAN", x, shape=shape, axes=tuple(sorted(axes)))
    if 0 in axes:
        raise Refusal("takes the maximum across channels, which bittrue does not write in int8. Use their mean.")
    window = pooling.window_over(x, axes)
    return _pooled(build, x, "max", window, window)


def reduction(build: Builder) -> Node:
    return _of_two(build, "MAXIMUM") if len(build.step.inputs) > 1 else pooling.reduction(build, _reduced)


def _of_two(build: Builder, kind: str) -> Node:
    if len(build.step.inputs) != 2 or len({len(ref.shape) for ref in build.step.inputs}) > 1:
        raise Refusal("needs two tensors of one rank that depend on the input. With a number, use clamp.")
    first, second, _ = elementwise.binary_arguments(build)
    return _operator(build, kind, build.known[first], build.known[second])


def add(build: Builder) -> Node:
    _, _, alpha = elementwise.binary_arguments(build)
    if len({ref.shape for ref in build.step.inputs}) == 1 or alpha != 1:
        return elementwise.add(build)
    return _of_two(build, "SUB" if "sub" in build.function else "ADD")


def multiply(build: Builder) -> Node:
    is_gate = len(build.step.inputs) > 1 and "div" not in build.function
    return _of_two(build, "MUL") if is_gate else elementwise.multiply(build)


def clip(build: Builder) -> Node:
    low, high = elementwise.bounds(build)
    if not all(end is None or isinstance(end, int | float) for end in (low, high)):
        raise Refusal("has tensors as its limits. Give numbers.")
    low, high = -math.inf if low is None else low, math.inf if high is None else high
    if low == 0 and high in (6, math.inf):
        return elementwise.clip(build)
    return build.add(Clamp, [build.source], build.shape, low=low, high=high)


def hard_sigmoid(build: Builder) -> Node:
    return build.add(Clamp, [build.affine(build.source, 1 / 6, 0.5)], build.shape, low=0, high=1)


def prelu(build: Builder) -> Node:
    slopes = build.constant(1, "weight")
    assert slopes is not None
    return _operator(build, "PRELU", slopes=slopes.reshape(-1, *[1] * (len(build.shape) - 1)))


def softmax(build: Builder) -> Node:
    rank = len(build.shape) + 1
    dim = build.step.argument(1, "dim", build.step.kwargs.get("axis"))
    if dim is None:
        dim = 0 if rank in (1, 3) else 1  # torch's own choice
    dim %= rank
    if dim == 0:
        raise Refusal("is taken across the batch. Give it dim=1.")
    return _operator(build, build.function.upper(), axis=dim - 1)


def interpolate(build: Builder) -> Node:
    argument = build.step.argument
    factors = torch.as_tensor(argument(2, "scale_factor") or 1.0).double() * torch.tensor(build.source.shape[1:])
    if argument(3, "mode") != "bilinear" or argument(6, "antialias") or (factors != factors.round()).any():
        raise Refusal("interpolates otherwise than TFLite. Use mode 'nearest' or 'bilinear', to a whole size.")
    return _operator(build, "RESIZE_BILINEAR", size=build.shape[1:], aligns=bool(argument(4, "align_corners")))


_REPLACED: dict[Callable[[Builder], Node], Callable[[Builder], Node]] = {
    convolutions.convolution: convolution,
    convolutions.transposed: transposed,
    pooling.max_pool: max_pool,
    pooling.avg_pool: avg_pool,
    pooling.adaptive: adaptive,
    pooling.reduction: reduction,
    elementwise.add: add,
    elementwise.multiply: multiply,
    elementwise.clip: clip,
    elementwise.absolute: lambda build: _operator(build, "LEAKY_RELU", alpha=-1.0),
}
_ADDED: dict[str, Callable[[Builder], Node]] = {
    "sigmoid": lambda build: _operator(build, "LOGISTIC"),
    "tanh": lambda build: _operator(build, "TANH"),
    "hardswish": lambda build: _operator(build, "HARD_SWISH"),
    "hardsigmoid": hard_sigmoid,
    "silu": lambda build: _operator(build, "MUL", build.source, _operator(build, "LOGISTIC")),
    "leaky_relu": lambda build: _operator(build, "LEAKY_RELU", alpha=build.step.argument(1, "negative_slope", 0.01)),
    "prelu": prelu,
    "softmax": softmax,
    "log_softmax": softmax,
    "maximum": lambda build: _of_two(build, "MAXIMUM"),
    **dict.fromkeys(("minimum", "min"), lambda build: _of_two(build, "MINIMUM")),
    "interpolate": interpolate,
    "quantized": elementwise.quantized,
}


def rules_from(chip: dict[str, Callable[[Builder], Node]]) -> dict[str, Callable[[Builder], Node]]:
    return {name: _REPLACED.get(rule, rule) for name, rule in chip.items()} | _ADDED
