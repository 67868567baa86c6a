"""The names under which one operation can show up in a trace. A target's table of rules is built from these."""

from collections.abc import Mapping

from bittrue.conversion.from_torch.node_builder import Rule

CONVOLUTION = ("conv1d", "conv2d")
TRANSPOSED_CONVOLUTION = ("conv_transpose1d", "conv_transpose2d")
MAX_POOLING = ("max_pool1d", "max_pool2d", "max_pool1d_with_indices", "max_pool2d_with_indices")
AVERAGE_POOLING = ("avg_pool1d", "avg_pool2d")
ADAPTIVE_POOLING = tuple(f"adaptive_{name}" for name in (*MAX_POOLING, *AVERAGE_POOLING))
REDUCTION = ("mean", "sum", "amax", "max")
CLAMP = ("relu", "relu6", "hardtanh", "clamp", "clip", "clamp_min", "clamp_max")
ABSOLUTE = ("abs", "absolute")
ADD_OR_SUBTRACT = ("add", "radd", "sub", "subtract", "rsub")
MULTIPLY_OR_DIVIDE = ("mul", "rmul", "multiply", "div", "divide", "truediv", "true_divide", "rdiv", "rtruediv")


def by_name(rules: Mapping[tuple[str, ...], Rule]) -> dict[str, Rule]:
    return {name: rule for names, rule in rules.items() for name in names}
