"""The reading rules for tflite-micro. Its kernels take any stride and padding, so most calls become one node.

Those for layers and activations are here. `RULES` gathers the others too.
"""

import math

from bittrue.conversion.float_graph.nodes import KIND_BY_SPATIAL_AXES, Glue, Node, QdqPair
from bittrue.conversion.from_torch import arguments, common_rules, spellings
from bittrue.conversion.from_torch.arguments import has_padding
from bittrue.conversion.from_torch.node_builder import NodeBuilder, Refusal
from bittrue.conversion.tflite_micro import arithmetic_rules, pooling_rules
from bittrue.conversion.tflite_micro.functions import rules as function_rules
from bittrue.conversion.tflite_micro.nodes import Clamp, Convolution, add_builtin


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


def _hard_sigmoid(builder: NodeBuilder) -> Node:
    line = builder.affine(builder.operand, gain=1 / 6, offset=0.5)
    return builder.add(Clamp, [line], builder.result_shape, low=0, high=1)


def _silu(builder: NodeBuilder) -> Node:
    return add_builtin(builder, "MUL", builder.operand, add_builtin(builder, "LOGISTIC"))


def _leaky_relu(builder: NodeBuilder) -> Node:
    return add_builtin(builder, "LEAKY_RELU", alpha=builder.argument(1, "negative_slope", 0.01))


def _prelu(builder: NodeBuilder) -> Node:
    slopes = builder.parameter(1, "weight")
    assert slopes is not None
    by_channel = (-1, *[1] * (len(builder.result_shape) - 1))
    return add_builtin(builder, "PRELU", slopes=slopes.reshape(by_channel))


def _softmax(builder: NodeBuilder) -> Node:
    rank = len(builder.result_shape) + 1
    dim = arguments.dim(builder)
    if dim is None:
        dim = 0 if rank in (1, 3) else 1  # torch's own choice
    dim %= rank
    if dim == 0:
        raise Refusal("is taken across the batch. Give it dim=1.")
    return add_builtin(builder, builder.function.upper(), axis=dim - 1)


def _pad(builder: NodeBuilder) -> Node:
    """Another value than zero is subtracted first, and added again afterwards."""
    value = builder.argument(3, "value")
    if not value or not math.isfinite(value):
        return common_rules.pad(builder)
    padded = common_rules.padded_with_zeros(builder, builder.affine(builder.operand, gain=1.0, offset=-value))
    return builder.affine(padded, gain=1.0, offset=value)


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


_OWN_RULES = spellings.by_name(
    {
        spellings.CONVOLUTION: _convolution,
        spellings.TRANSPOSED_CONVOLUTION: _transposed_convolution,
        spellings.ABSOLUTE: lambda builder: add_builtin(builder, "LEAKY_RELU", alpha=-1.0),
        ("sigmoid", "special_expit"): lambda builder: add_builtin(builder, "LOGISTIC"),
        ("tanh",): lambda builder: add_builtin(builder, "TANH"),
        ("hardswish",): lambda builder: add_builtin(builder, "HARD_SWISH"),
        ("hardsigmoid",): _hard_sigmoid,
        ("silu",): _silu,
        ("leaky_relu",): _leaky_relu,
        ("prelu",): _prelu,
        ("softmax", "log_softmax"): _softmax,
        ("pad",): _pad,
        ("quantized",): _qdq_pair,
    }
)
RULES = common_rules.RULES | function_rules.RULES | arithmetic_rules.RULES | pooling_rules.RULES | _OWN_RULES
