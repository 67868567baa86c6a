"""What was run on every build of tflite-micro, and with CMSIS-NN and ESP-NN.

Anything else is known only for the default device with its reference kernels. So a new operator or type counts as
unchecked until it is listed here.
"""

from collections.abc import Iterable

from bittrue.files.tflite.model import Operator

_TYPES = frozenset({"int4", "int8", "uint8", "float32"})
_BIAS_AND_INDEX_TYPES = frozenset({"int32", "int64"})
_WITH_ONE_IMAGE = frozenset({"CONV_2D", "DEPTHWISE_CONV_2D", "MAX_POOL_2D", "AVERAGE_POOL_2D"})
_OPERATORS = _WITH_ONE_IMAGE | {
    *("TRANSPOSE_CONV", "FULLY_CONNECTED", "ADD", "SUB", "MUL", "PRELU", "MAXIMUM", "MINIMUM"),
    *("MEAN", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "SOFTMAX", "LOG_SOFTMAX"),
    *("QUANTIZE", "DEQUANTIZE", "RELU", "RELU6", "LEAKY_RELU", "HARD_SWISH", "LOGISTIC", "TANH"),
    *("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "CONCATENATION", "PACK", "SPLIT", "SPLIT_V"),
    *("SLICE", "STRIDED_SLICE", "PAD", "PADV2", "L2_NORMALIZATION"),
}
# The steps in which `convert` looks values up in a table, each with the types of its first operand and of its result
_TABLE_STEPS = {("QUANTIZE", "int8", "int16"), ("CAST", "int16", "int32"), ("GATHER_ND", "int8", "int8")}
_TABLE_STEPS |= {(kind, "int32", "int32") for kind in ("RESHAPE", "MAXIMUM", "MINIMUM")}  # on an embedding's indices


def _unchecked_form(operator: Operator) -> str | None:
    operands = [tensor for tensor in operator.inputs if tensor is not None]
    if (operator.kind, *(tensor.dtype for tensor in (*operands[:1], *operator.outputs))) in _TABLE_STEPS:
        return None
    if operator.kind not in _OPERATORS:
        return operator.kind
    types = {x.dtype for x in operands if x.data is None or x.dtype not in _BIAS_AND_INDEX_TYPES}
    types |= {y.dtype for y in operator.outputs}
    if types - _TYPES:
        return f"{operator.kind} with {' and '.join(sorted(types - _TYPES))}"
    if operator.kind in _WITH_ONE_IMAGE and operands[0].shape[0] > 1:
        return f"{operator.kind} on several images"
    return None


def unchecked(operators: Iterable[Operator]) -> list[str]:
    """Each form that was not checked, once, such as "UNPACK" or "CONV_2D with int16"."""
    return [form for form in dict.fromkeys(map(_unchecked_form, operators)) if form]
