"""The version that each operator needs, by TensorFlow's rules, so that a runtime that is too old says so."""

from collections.abc import Mapping

from bittrue.files.tflite.model import Operator

# The version that added each trait: a type of the first input, of the result ("to ...") or of the weights, or a
# number of axes.
_ADDED: dict[str, Mapping[str, int]] = {
    "ABS": {"int8": 2, "int16": 3, "int32": 5},
    "ADD": {"int8": 2, "int16": 3, "int64": 4},
    "CAST": {"int8": 3, "to int8": 3, "float64": 5, "to float64": 5},
    "CONCATENATION": {"int8": 2, "int16": 3},
    "CONV_2D": {"int8": 3, "int16": 4, "int4 weights": 7},
    "DEPTH_TO_SPACE": {"int8": 2},
    "DEPTHWISE_CONV_2D": {"float32": 2, "int8": 3, "int16": 5, "int4 weights": 7},  # 2 is for dilation
    "DEQUANTIZE": {"int8": 2, "int16": 3},
    "FLOOR_DIV": {"float32": 2, "int8": 3, "int16": 3},
    "FULLY_CONNECTED": {"float32": 5, "int8": 5, "int16": 7, "int4 weights": 10},  # 5 is for keepNumDims
    "GATHER": {"int8": 2, "int16": 4},
    "MAX_POOL_2D": {"int8": 2, "int16": 3},
    "MAXIMUM": {"int8": 2, "5 axes": 3, "int16": 4},
    "MINIMUM": {"int8": 2, "5 axes": 3, "int16": 4},
    "MUL": {"int8": 3, "int16": 4, "int64": 5},
    "PAD": {"int8": 2, "int16": 3, "5 axes": 4},
    "QUANTIZE": {"to int16": 2},
    "SVDF": {"int8": 3},
    "UNIDIRECTIONAL_SEQUENCE_LSTM": {"int16": 5},
    "STRIDED_SLICE": {"int8": 2, "5 axes": 4},
    "SUB": {"int8": 2, "5 axes": 3, "int64": 4, "int16": 5},
    "TRANSPOSE": {"int8": 2, "5 axes": 4, "int16": 5, "6 axes": 6},
    **{kind: {"int8": 2} for kind in ("AVERAGE_POOL_2D", "LEAKY_RELU", "LOG_SOFTMAX", "LOGISTIC", "MEAN", "PADV2")},
    **{kind: {"int8": 2} for kind in ("RELU", "RESIZE_NEAREST_NEIGHBOR", "SOFTMAX", "TANH")},
    **{kind: {"int8": 2} for kind in ("ARG_MAX", "ARG_MIN", "L2_NORMALIZATION", "MIRROR_PAD", "REDUCE_MAX", "RSQRT")},
    **{kind: {"int8": 2} for kind in ("BATCH_TO_SPACE_ND", "SPACE_TO_BATCH_ND", "SPACE_TO_DEPTH", "REDUCE_MIN")},
    **{kind: {"int8": 2} for kind in ("SQUARED_DIFFERENCE", "SUM")},
    **{kind: {"int8": 2} for kind in ("EQUAL", "NOT_EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL")},
    "BATCH_MATMUL": {"int8": 2, "int16": 3},
    "BROADCAST_TO": {"int8": 3, "int16": 3},
    "REVERSE_V2": {"int8": 3},
    "UNPACK": {"int8": 2, "int16": 4},
    "RESIZE_BILINEAR": {"int8": 3},  # 3 is for half-pixel centres
    "TRANSPOSE_CONV": {"int32": 3},  # its first input is its size; 3 is for a bias
}


def version_of(operator: Operator) -> int:
    if not operator.inputs or not operator.outputs:  # those that handle variables, which have one version
        return 1
    first = operator.inputs[0]
    assert first is not None
    rank = len(first.shape) + first.batched
    traits = [first.dtype, f"to {operator.outputs[0].dtype}", *(f"{count} axes" for count in range(rank + 1))]
    if any(operand is not None and operand.dtype == "int4" for operand in operator.inputs):
        traits.append("int4 weights")
    added = _ADDED.get(operator.kind, {})
    return max(added.get(trait, 1) for trait in traits)
