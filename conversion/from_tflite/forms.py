"""The ONNX nodes for each kind of float TFLite operator. Those that a host's tail can have are the importer's.

A form gives the values of the operator's result in their sequence. Its fused activation and its shape are added later.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from bittrue.conversion.from_tflite import image_forms, lstm
from bittrue.files import UnsupportedError
from bittrue.files.tflite.model import Operator
from bittrue.importer.tflite import float_forms
from bittrue.importer.tflite.float_forms import Form, OnnxWriter, same_as

_REFLECT = 0  # the number of that mode of MIRROR_PAD


def _first_operand(writer: OnnxWriter, operator: Operator) -> str:
    return writer.name_of(operator.operand(0))


def _integers(operator: Operator, index: int) -> list[int]:
    return operator.operand(index).values.ravel().tolist()


def _picked(writer: OnnxWriter, x: str, axis: int, size: int, indices: Any) -> str:
    """`size` is that of the axis."""
    if np.array_equal(indices, range(size)):
        return x
    return writer.node("Gather", x, writer.constant(indices, np.int64), axis=axis)


def _picked_along_each_axis(writer: OnnxWriter, operator: Operator, indices: Sequence[Any]) -> str:
    result = _first_operand(writer, operator)
    for axis, (size, picks) in enumerate(zip(operator.operand(0).shape, indices)):
        result = _picked(writer, result, axis, size, picks)
    return result


# Arithmetic


def _fully_connected(writer: OnnxWriter, operator: Operator) -> str:
    x, weights, *bias = writer.operands(operator)
    shape = operator.operand(0).shape
    features = operator.operand(1).shape[1]
    rows = math.prod(shape) // features
    if rows == shape[0]:
        return writer.node("Gemm", writer.reshape(x, (rows, features)), weights, *bias, transB=1)
    if shape[-1] != features:
        x = writer.reshape(x, (rows, features))
    product = writer.node("MatMul", x, writer.constant(operator.operand(1).values.T))
    return writer.node("Add", product, *bias) if bias else product


def _batch_matmul(writer: OnnxWriter, operator: Operator) -> str:
    operands = writer.operands(operator)
    for index, option in enumerate(("adjX", "adjY")):
        if operator.options.get(option):
            rank = len(operator.operand(index).shape)
            operands[index] = writer.node("Transpose", operands[index], perm=[*range(rank - 2), rank - 1, rank - 2])
    return writer.node("MatMul", *operands)


def _gelu(writer: OnnxWriter, operator: Operator) -> str:
    """Written out, since the opset has no Gelu yet."""
    x = _first_operand(writer, operator)
    if operator.options.get("approximate"):
        cube = writer.node("Pow", x, writer.constant(3))
        inner = writer.node("Add", x, writer.node("Mul", cube, writer.constant(0.044715)))
        odd_part = writer.node("Tanh", writer.node("Mul", inner, writer.constant(math.sqrt(2 / math.pi))))
    else:
        odd_part = writer.node("Erf", writer.node("Mul", x, writer.constant(math.sqrt(0.5))))
    gate = writer.node("Mul", writer.node("Add", odd_part, writer.constant(1)), writer.constant(0.5))
    return writer.node("Mul", x, gate)


def _cast(writer: OnnxWriter, operator: Operator) -> str:
    """A cast to an integer type is left to the reader of the graph, which takes only those of indices."""
    is_float = operator.outputs[0].dtype.startswith("float")
    wanted = TensorProto.FLOAT if is_float else TensorProto.INT64
    return writer.node("Cast", _first_operand(writer, operator), to=wanted)


# Moving values


def _concatenation(writer: OnnxWriter, operator: Operator) -> str:
    return writer.node("Concat", *writer.operands(operator), axis=operator.options.get("axis", 0))


def _pack(writer: OnnxWriter, operator: Operator) -> str:
    axis = operator.options.get("axis", 0)
    parts = [writer.node("Unsqueeze", x, writer.constant([axis], np.int64)) for x in writer.operands(operator)]
    return writer.node("Concat", *parts, axis=axis)


def _pad(writer: OnnxWriter, operator: Operator) -> str:
    x, _, *filler = writer.operands(operator)
    return writer.node("Pad", x, writer.constant(operator.operand(1).values.T.ravel(), np.int64), *filler)


def _mirror_pad(writer: OnnxWriter, operator: Operator) -> str:
    mode: Any = "reflect" if operator.options.get("mode", _REFLECT) == _REFLECT else "symmetric"
    axes = zip(operator.operand(0).shape, operator.operand(1).values)
    return _picked_along_each_axis(writer, operator, [np.pad(np.arange(size), width, mode) for size, width in axes])


def _slice(writer: OnnxWriter, operator: Operator) -> str:
    axes = zip(_integers(operator, 1), operator.outputs[0].shape)
    return _picked_along_each_axis(writer, operator, [range(start, start + size) for start, size in axes])


def _strided_slice(writer: OnnxWriter, operator: Operator) -> str:
    """Each mask has a bit for each entry of the bounds."""
    shape = operator.operand(0).shape
    entries: list[slice] = []
    ellipsis_at = None
    for entry, (start, stop, step) in enumerate(zip(*(_integers(operator, index) for index in (1, 2, 3)))):
        marks = {name for name, mask in operator.options.items() if name.endswith("Mask") and mask >> entry & 1}
        if operator.options.get("offset"):
            stop += start
        if "ellipsisMask" in marks:
            ellipsis_at = len(entries)
        elif "shrinkAxisMask" in marks:
            index = 0 if "beginMask" in marks else start
            entries.append(slice(index, index + 1 or None))
        elif "newAxisMask" not in marks:
            entries.append(slice(None if "beginMask" in marks else start, None if "endMask" in marks else stop, step))
    whole_at = len(entries) if ellipsis_at is None else ellipsis_at
    entries[whole_at:whole_at] = [slice(None)] * (len(shape) - len(entries))
    return _picked_along_each_axis(writer, operator, [range(size)[kept] for size, kept in zip(shape, entries)])


def _reverse(writer: OnnxWriter, operator: Operator) -> str:
    shape = operator.operand(0).shape
    axes = {axis % len(shape) for axis in _integers(operator, 1)}
    indices = [range(size)[:: -1 if axis in axes else 1] for axis, size in enumerate(shape)]
    return _picked_along_each_axis(writer, operator, indices)


def _repeat(writer: OnnxWriter, operator: Operator) -> str:
    """TILE, or BROADCAST_TO."""
    result_shape = operator.outputs[0].shape
    shape = operator.operand(0).shape
    shape = (1,) * (len(result_shape) - len(shape)) + shape
    repeats = writer.constant(np.floor_divide(result_shape, shape), np.int64)
    return writer.node("Tile", writer.reshape(_first_operand(writer, operator), shape), repeats)


def _gather(writer: OnnxWriter, operator: Operator) -> str:
    if operator.options.get("batchDims"):
        raise UnsupportedError("it has batch axes. Gather with one list of indices for all inputs.")
    return writer.node("Gather", *writer.operands(operator), axis=operator.options.get("axis", 0))


def _parts(writer: OnnxWriter, operator: Operator) -> list[str]:
    """The results of SPLIT, SPLIT_V or UNPACK."""
    x = operator.operand(1 if operator.kind == "SPLIT" else 0)
    if operator.kind == "UNPACK":
        axis = operator.options.get("axis", 0)
        sizes = [1] * len(operator.outputs)
    else:
        (axis,) = _integers(operator, 0 if operator.kind == "SPLIT" else 2)
        sizes = [result.shape[axis] for result in operator.outputs]
    spans = np.split(np.arange(x.shape[axis]), np.cumsum(sizes)[:-1])
    return [_picked(writer, writer.name_of(x), axis, x.shape[axis], span) for span in spans]


FORMS: dict[str, Form] = {
    **float_forms.FORMS,
    **image_forms.FORMS,
    "FULLY_CONNECTED": _fully_connected,
    "BATCH_MATMUL": _batch_matmul,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": lstm.form,
    "ADD_N": same_as("Sum"),
    "POW": same_as("Pow"),
    "PRELU": same_as("PRelu"),
    "SIGN": same_as("Sign"),
    "GELU": _gelu,
    "RELU_N1_TO_1": lambda writer, operator: writer.clip(_first_operand(writer, operator), -1, 1),
    "RELU_0_TO_1": lambda writer, operator: writer.clip(_first_operand(writer, operator), 0, 1),
    "GREATER": same_as("Greater"),
    "GREATER_EQUAL": same_as("GreaterOrEqual"),
    "LESS": same_as("Less"),
    "LESS_EQUAL": same_as("LessOrEqual"),
    **dict.fromkeys(("SELECT", "SELECT_V2"), same_as("Where")),
    "CAST": _cast,
    **dict.fromkeys(("RESHAPE", "SQUEEZE", "EXPAND_DIMS"), _first_operand),
    "TRANSPOSE": lambda writer, op: writer.node("Transpose", _first_operand(writer, op), perm=_integers(op, 1)),
    "CONCATENATION": _concatenation,
    "PACK": _pack,
    **dict.fromkeys(("PAD", "PADV2"), _pad),
    "MIRROR_PAD": _mirror_pad,
    "SLICE": _slice,
    "STRIDED_SLICE": _strided_slice,
    "REVERSE_V2": _reverse,
    **dict.fromkeys(("TILE", "BROADCAST_TO"), _repeat),
    "GATHER": _gather,
    "EMBEDDING_LOOKUP": lambda writer, operator: writer.node("Gather", *reversed(writer.operands(operator))),
}
WITH_SEVERAL_RESULTS: dict[str, Callable[[OnnxWriter, Operator], list[str]]] = dict.fromkeys(
    ("SPLIT", "SPLIT_V", "UNPACK"), _parts
)
