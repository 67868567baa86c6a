"""The reading rules for tflite-micro. Its kernels take any stride and padding, so most calls become one node."""

import math
from typing import Any

import torch

from bittrue.conversion.float_graph.nodes import KIND_BY_SPATIAL_AXES, Glue, Node, QdqPair
from bittrue.conversion.from_torch import arguments, common_rules, spellings
from bittrue.conversion.from_torch.arguments import PoolKind, has_padding
from bittrue.conversion.from_torch.node_builder import NodeBuilder, Refusal
from bittrue.conversion.tflite_micro import pooling_rules
from bittrue.conversion.tflite_micro.functions import rules as function_rules
from bittrue.conversion.tflite_micro.nodes import Builtin, Clamp, Convolution
from bittrue.files.values import Shape
from bittrue.graph import ops
from bittrue.graph.ops import Widths, same_padding
from bittrue.layers.arithmetic.parameters import per_axis
from bittrue.layers.capture.tracing import Ref


def _builtin(builder: NodeBuilder, kind: str, *inputs: Node, shape: Shape | None = None, **options: Any) -> Node:
    """Unless others are given, the input and the shape are those of the call."""
    shape = builder.result_shape if shape is None else shape
    return builder.add(Builtin, inputs or [builder.operand], shape, kind=kind, options=options)


def _convolution(builder: NodeBuilder) -> Node:
    conv = arguments.with_earlier_padding(builder, arguments.convolution(builder))
    return builder.add(
        Convolution,
        [conv.operand],
        builder.result_shape,
        kind=KIND_BY_SPATIAL_AXES[len(conv.stride)],
        weight=conv.weight,
        bias=conv.bias,
        weight_scales=builder.weight_scales,
        padding=int(has_padding(conv.widths)),
        stride=conv.stride,
        widths=conv.widths,
        dilations=conv.dilation,
        groups=conv.groups,
    )


def _transposed_convolution(builder: NodeBuilder) -> Node:
    """TFLite's has neither dilation nor groups, so both are written out with zeros."""
    conv = arguments.transposed_convolution(builder)
    axes = len(conv.stride)
    weight = arguments.in_larger_kernel(conv.weight, conv.dilation, conv.spans, starts=[0] * axes)
    scales = builder.weight_scales
    if scales is not None and len(scales) != len(weight):  # with groups, several output channels share one
        scales = None
    return builder.add(
        Convolution,
        [conv.operand],
        builder.result_shape,
        kind="ConvTranspose2d",
        weight=weight,
        bias=conv.bias,
        weight_scales=scales,
        stride=conv.stride,
        widths=conv.widths,
        dilations=(1,) * axes,
    )


def _pool(
    builder: NodeBuilder, operand: Node, kind: PoolKind, window: Shape, stride: Shape, widths: Widths | None = None
) -> Node:
    channels = operand.shape[0]
    sizes = operand.shape[1:]
    widths = widths or ((0, 0),) * len(window)
    if kind == "avg" and window == sizes and not has_padding(widths):
        # Average pooling keeps its input's scale. MEAN gives the result a finer one of its own.
        axes = tuple(range(1, len(operand.shape)))
        return _builtin(builder, "MEAN", operand, shape=(channels, *[1] * len(axes)), axes=axes)
    shape = (channels, *arguments.window_counts(sizes, widths, window, stride))
    name = "MAX_POOL_2D" if kind == "max" else "AVERAGE_POOL_2D"
    return _builtin(builder, name, operand, shape=shape, window=window, stride=stride, widths=widths)


def _max_pool(builder: NodeBuilder) -> Node:
    operand, window, stride = arguments.pooling(builder)
    if max(per_axis(builder.argument(4, "dilation", 1), len(window))) > 1:
        raise Refusal("has dilation, and TFLite's pooling has none. Pool without it.")
    return _pool(builder, operand, "max", window, stride, arguments.pooling_widths(builder, operand, window, stride))


def _avg_pool(builder: NodeBuilder) -> Node:
    operand, window, stride = arguments.pooling(builder)
    widths = arguments.pooling_widths(builder, operand, window, stride)
    divisor = builder.argument(6, "divisor_override")
    if divisor or builder.argument(5, "count_include_pad", True):
        # TFLite does not count its own padding, so zeros that count are added ahead of it. What only ceil_mode
        # reaches into does not count in torch either, unless the divisor is fixed.
        counted = tuple((before, after if divisor else min(before, after)) for before, after in widths)
        if has_padding(counted):
            operand = builder.glue(ops.Pad(((0, 0), *counted)), operand)
        widths = tuple((0, after - added) for (_, after), (_, added) in zip(widths, counted))
    if has_padding(widths) and widths != same_padding(operand.shape[1:], window, stride):
        raise Refusal("averages fewer values at the edges, otherwise than TFLite's SAME does. Let the padding count.")
    mean = _pool(builder, operand, "avg", window, stride, widths)
    return builder.affine(mean, gain=math.prod(window) / divisor) if divisor else mean


def _adaptive_pool(builder: NodeBuilder) -> Node:
    if not arguments.has_even_windows(builder):
        return pooling_rules.uneven_adaptive_pool(builder)
    operand, window, stride = arguments.adaptive_pooling(builder)
    return _pool(builder, operand, arguments.pool_kind(builder), window, stride)


def _reduce(builder: NodeBuilder, operand: Node, axes: set[int]) -> Node:
    if "max" in builder.function:
        return pooling_rules.maximum_over(builder, operand, axes)
    if "min" in builder.function:
        return pooling_rules.minimum_over(builder, operand, axes)
    return function_rules.mean_of(builder, operand, axes)


def _reduction(builder: NodeBuilder) -> Node:
    takes_two_tensors = isinstance(builder.argument(1, "other"), Ref | torch.Tensor)  # as torch.max can
    return _extremum(builder) if takes_two_tensors else arguments.read_reduction(builder, _reduce)


def _extremum(builder: NodeBuilder) -> Node:
    """The larger or the smaller of two tensors. With one constant, it is half of a clamp."""
    is_maximum = "max" in builder.function
    if len(builder.step.inputs) > 1:
        return _binary(builder, "MAXIMUM" if is_maximum else "MINIMUM")
    left, right, _ = arguments.binary_operands(builder)
    traced, limit = (left, right) if isinstance(left, Ref) else (right, left)
    if limit.numel() != 1:
        raise Refusal("has a constant of several values. Give one number, or subtract the constant and use a ReLU.")
    low, high = (float(limit), math.inf) if is_maximum else (-math.inf, float(limit))
    return builder.add(Clamp, [builder.nodes[traced]], builder.result_shape, low=low, high=high)


def _binary(builder: NodeBuilder, kind: str) -> Node:
    """An operator on two traced tensors, which may broadcast."""
    ranks = [len(tensor.shape) for tensor in builder.step.inputs]
    if len(ranks) != 2 or ranks[0] != ranks[1]:
        raise Refusal("needs tensors of one rank. Keep the axes that were reduced, with keepdim=True.")
    left, right, _ = arguments.binary_operands(builder)
    return _builtin(builder, kind, builder.nodes[left], builder.nodes[right])


def _add_or_subtract(builder: NodeBuilder) -> Node:
    _, _, alpha = arguments.binary_operands(builder)
    broadcasts = len({tensor.shape for tensor in builder.step.inputs}) > 1
    if broadcasts and alpha == 1:
        return _binary(builder, "SUB" if "sub" in builder.function else "ADD")
    return common_rules.add_or_subtract(builder)


def _multiply_or_divide(builder: NodeBuilder) -> Node:
    if "div" in builder.function:
        return function_rules.quotient(builder)
    is_gate = len(builder.step.inputs) > 1
    return _binary(builder, "MUL") if is_gate else common_rules.multiply_or_divide(builder)


def _clamp(builder: NodeBuilder) -> Node:
    limits = arguments.clamp_limits(builder)
    if limits is None:
        raise Refusal("has tensors as its limits. Give numbers.")
    low, high = limits
    if low == 0 and high in (6, math.inf):
        return common_rules.clamp(builder)
    return builder.add(Clamp, [builder.operand], builder.result_shape, low=low, high=high)


def _hard_sigmoid(builder: NodeBuilder) -> Node:
    line = builder.affine(builder.operand, gain=1 / 6, offset=0.5)
    return builder.add(Clamp, [line], builder.result_shape, low=0, high=1)


def _silu(builder: NodeBuilder) -> Node:
    return _builtin(builder, "MUL", builder.operand, _builtin(builder, "LOGISTIC"))


def _leaky_relu(builder: NodeBuilder) -> Node:
    return _builtin(builder, "LEAKY_RELU", alpha=builder.argument(1, "negative_slope", 0.01))


def _prelu(builder: NodeBuilder) -> Node:
    slopes = builder.parameter(1, "weight")
    assert slopes is not None
    by_channel = (-1, *[1] * (len(builder.result_shape) - 1))
    return _builtin(builder, "PRELU", slopes=slopes.reshape(by_channel))


def _softmax(builder: NodeBuilder) -> Node:
    rank = len(builder.result_shape) + 1
    dim = arguments.dim(builder)
    if dim is None:
        dim = 0 if rank in (1, 3) else 1  # torch's own choice
    dim %= rank
    if dim == 0:
        raise Refusal("is taken across the batch. Give it dim=1.")
    return _builtin(builder, builder.function.upper(), axis=dim - 1)


def _interpolate(builder: NodeBuilder) -> Node:
    """The mode "nearest" only copies values, and is read as glue."""
    factors = torch.as_tensor(builder.argument(2, "scale_factor") or 1.0).double()
    sizes = factors * torch.tensor(builder.operand.shape[1:])
    is_bilinear = builder.argument(3, "mode") == "bilinear" and not builder.argument(6, "antialias")
    if not is_bilinear or (sizes != sizes.round()).any():
        raise Refusal("interpolates otherwise than TFLite. Use mode 'nearest' or 'bilinear', to a whole size.")
    align_corners = bool(builder.argument(4, "align_corners"))
    return _resize_bilinear(builder, align_corners, half_pixel_centres=not align_corners)


def _resize_bilinear(builder: NodeBuilder, align_corners: bool = False, half_pixel_centres: bool = False) -> Node:
    coordinates = {"align_corners": align_corners, "half_pixel_centres": half_pixel_centres}
    return _builtin(builder, "RESIZE_BILINEAR", size=builder.result_shape[1:], **coordinates)


def _qdq_pair(builder: NodeBuilder) -> Node:
    """The call `from_onnx.saturation.quantized`. A pair that a quantizer repeats after glue is dropped."""
    operand = builder.operand
    activation = builder.step.args[1]
    scale = activation.scale
    limits = activation.limits
    ahead_of_glue = operand
    while isinstance(ahead_of_glue, Glue) and len(ahead_of_glue.inputs) == 1:
        ahead_of_glue = ahead_of_glue.inputs[0]
    if isinstance(ahead_of_glue, QdqPair) and (ahead_of_glue.scale, ahead_of_glue.limits) == (scale, limits):
        return operand
    fields = {"scale": scale, "zero_point": activation.zero_point, "limits": limits, "tensor": activation.tensor}
    return builder.add(QdqPair, [operand], operand.shape, order=tuple(range(len(operand.shape))), **fields)


RULES = (
    common_rules.RULES
    | function_rules.RULES
    | spellings.by_name(
        {
            spellings.CONVOLUTION: _convolution,
            spellings.TRANSPOSED_CONVOLUTION: _transposed_convolution,
            spellings.MAX_POOLING: _max_pool,
            spellings.AVERAGE_POOLING: _avg_pool,
            spellings.ADAPTIVE_POOLING: _adaptive_pool,
            (*spellings.REDUCTION, "amin", "min"): _reduction,
            spellings.ADD_OR_SUBTRACT: _add_or_subtract,
            spellings.MULTIPLY_OR_DIVIDE: _multiply_or_divide,
            spellings.CLAMP: _clamp,
            spellings.ABSOLUTE: lambda builder: _builtin(builder, "LEAKY_RELU", alpha=-1.0),
            ("maximum", "minimum"): _extremum,
            ("sigmoid",): lambda builder: _builtin(builder, "LOGISTIC"),
            ("tanh",): lambda builder: _builtin(builder, "TANH"),
            ("hardswish",): lambda builder: _builtin(builder, "HARD_SWISH"),
            ("hardsigmoid",): _hard_sigmoid,
            ("silu",): _silu,
            ("leaky_relu",): _leaky_relu,
            ("prelu",): _prelu,
            ("softmax", "log_softmax"): _softmax,
            ("interpolate",): _interpolate,
            ("interpolate_from_corner",): _resize_bilinear,
            ("quantized",): _qdq_pair,
        }
    )
)
