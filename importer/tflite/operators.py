"""The table of operators: for each, the signatures of types that it takes, and the function that reads each of them."""

from collections.abc import Callable
from functools import partial

from bittrue.files.tflite.model import Operator
from bittrue.importer.tflite import elementwise, movement, recurrent, reductions, variables, weighted
from bittrue.importer.tflite.layer_builder import LayerBuilder
from bittrue.targets.tflite_micro import tables

Reader = Callable[[LayerBuilder], str]  # adds a layer's body, and returns the name of its result

INDEX_TYPES = ("int32", "int64")


def signature(operator: Operator) -> str:
    """The operands' distinct types, in order, and then the results': "int16, int8 -> int16". Just "int8" if all agree.

    Operands of int32 and int64 are biases, indices or shapes, and count only if there are no others.
    """
    given = [tensor.dtype for tensor in operator.inputs if tensor is not None]
    counted = [dtype for dtype in given if dtype not in INDEX_TYPES] or given
    operands = ", ".join(dict.fromkeys(counted))
    results = ", ".join(dict.fromkeys(tensor.dtype for tensor in operator.outputs))
    return operands if operands == results else f"{operands} -> {results}"


def _row(reader: Reader, *signatures: str) -> dict[str, Reader]:
    return dict.fromkeys(signatures, reader)


_MOVED = ("int8", "uint8", "float32")
_QUANTIZED = [f"{operand} -> {result}" for operand in _MOVED for result in ("int8", "uint8") if operand != result]

READERS: dict[str, dict[str, Reader]] = {
    "RESHAPE": _row(movement.reshape, *_MOVED),
    "SQUEEZE": _row(movement.reshape, *_MOVED),
    "EXPAND_DIMS": _row(movement.reshape, *_MOVED),
    "TRANSPOSE": _row(movement.transpose, *_MOVED),
    "CONCATENATION": _row(movement.concatenation, *_MOVED),
    "PACK": _row(movement.pack, *_MOVED),
    "SPLIT": _row(movement.split, *_MOVED),
    "SPLIT_V": _row(movement.split_v, *_MOVED),
    "SLICE": _row(movement.plain_slice, *_MOVED),
    "STRIDED_SLICE": _row(movement.strided_slice, *_MOVED),
    "RESIZE_NEAREST_NEIGHBOR": _row(movement.resize_nearest_neighbor, *_MOVED),
    "PAD": _row(movement.pad, "int8"),
    "PADV2": _row(movement.pad, "int8"),
    "CONV_2D": _row(weighted.conv_2d, "int8"),
    "DEPTHWISE_CONV_2D": _row(weighted.depthwise_conv_2d, "int8"),
    "TRANSPOSE_CONV": _row(weighted.transpose_conv, "int8"),
    "FULLY_CONNECTED": _row(weighted.fully_connected, "int8"),
    "ADD": _row(partial(elementwise.sum_or_difference, "add"), "int8"),
    "SUB": _row(partial(elementwise.sum_or_difference, "sub"), "int8"),
    "MUL": _row(elementwise.mul, "int8"),
    "PRELU": _row(elementwise.prelu, "int8"),
    "MAXIMUM": _row(partial(elementwise.extremum, "max"), "int8"),
    "MINIMUM": _row(partial(elementwise.extremum, "min"), "int8"),
    "QUANTIZE": _row(elementwise.quantize, "int8", "uint8", *_QUANTIZED),
    "DEQUANTIZE": _row(partial(elementwise.function, tables.dequantize), "int8 -> float32", "uint8 -> float32"),
    "RELU": _row(partial(elementwise.function, tables.relu), "int8"),
    "RELU6": _row(partial(elementwise.function, tables.relu6), "int8"),
    "LEAKY_RELU": _row(elementwise.leaky_relu, "int8"),
    "HARD_SWISH": _row(partial(elementwise.function, tables.hard_swish), "int8"),
    "LOGISTIC": _row(partial(elementwise.function, tables.logistic), "int8"),
    "TANH": _row(partial(elementwise.function, tables.tanh), "int8"),
    "MAX_POOL_2D": _row(partial(reductions.pooling, "max"), "int8"),
    "AVERAGE_POOL_2D": _row(partial(reductions.pooling, "avg"), "int8"),
    "MEAN": _row(reductions.mean, "int8"),
    "RESIZE_BILINEAR": _row(reductions.resize_bilinear, "int8"),
    "SOFTMAX": _row(reductions.softmax, "int8"),
    "LOG_SOFTMAX": _row(reductions.softmax, "int8"),
    # The operators below are checked only against the default device.
    "READ_VARIABLE": _row(variables.read_variable, *variables.TYPES),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": _row(recurrent.lstm, "int8, int16 -> int8", "int16, int8 -> int16"),
    "SVDF": _row(recurrent.svdf, "int8", "int8, int16 -> int8"),
}
