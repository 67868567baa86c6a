"""The table of operators: for each, the signatures of types that it takes, and the function that reads each of them."""

from collections.abc import Callable
from functools import partial

from bittrue.files.tflite.model import Operator
from bittrue.importer.tflite import elementwise, int16, movement, recurrent, reductions, variables, weighted
from bittrue.importer.tflite.layer_builder import LayerBuilder
from bittrue.targets.tflite_micro import int16_tables, tables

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


_MOVED = ("int8", "int16", "float32")
_BOTH = ("int8", "int16")
_WITH_INT16 = "int16, int8 -> int16"  # the int8 are weights, or slopes
_WITH_INT4 = "int8, int4 -> int8"
_QUANTIZED = (
    "int8",
    "int8 -> uint8",
    "uint8 -> int8",
    "int8 -> int16",
    "int8 -> int32",
    "float32 -> int8",
    "float32 -> int16",
)
_REQUANTIZED = ("int16", "int16 -> int8", "int16 -> int32", "int32 -> int8", "int32 -> int16")

READERS: dict[str, dict[str, Reader]] = {
    "RESHAPE": _row(movement.reshape, *_MOVED, "uint8"),
    "SQUEEZE": _row(movement.reshape, *_MOVED, "uint8"),
    "EXPAND_DIMS": _row(movement.reshape, *_MOVED),
    "TRANSPOSE": _row(movement.transpose, *_MOVED),
    "CONCATENATION": _row(int16.symmetric(movement.concatenation), *_MOVED),
    "PACK": _row(movement.pack, *_MOVED),
    "SPLIT": _row(movement.split, *_MOVED),
    "SPLIT_V": _row(movement.split_v, *_MOVED),
    "SLICE": _row(movement.plain_slice, *_MOVED),
    "STRIDED_SLICE": _row(movement.strided_slice, *_MOVED),
    "RESIZE_NEAREST_NEIGHBOR": _row(movement.resize_nearest_neighbor, *_MOVED),
    "PAD": _row(movement.pad, *_BOTH),
    "PADV2": _row(movement.pad, *_BOTH),
    "CONV_2D": _row(weighted.conv_2d, "int8", _WITH_INT16, _WITH_INT4),
    "DEPTHWISE_CONV_2D": _row(weighted.depthwise_conv_2d, "int8", _WITH_INT16, _WITH_INT4),
    "TRANSPOSE_CONV": _row(weighted.transpose_conv, "int8", "int8, int16 -> int16"),
    "FULLY_CONNECTED": _row(weighted.fully_connected, "int8", _WITH_INT16, _WITH_INT4),
    "ADD": _row(partial(elementwise.sum_or_difference, "add"), *_BOTH),
    "SUB": _row(partial(elementwise.sum_or_difference, "sub"), *_BOTH),
    "MUL": _row(int16.symmetric(elementwise.mul), *_BOTH),
    "PRELU": _row(elementwise.prelu, "int8", _WITH_INT16),
    "MAXIMUM": _row(partial(elementwise.extremum, "max"), *_BOTH),
    "MINIMUM": _row(partial(elementwise.extremum, "min"), *_BOTH),
    "QUANTIZE": _row(elementwise.quantize, *_QUANTIZED) | _row(int16.requantize, *_REQUANTIZED),
    "DEQUANTIZE": _row(partial(elementwise.function, tables.dequantize), "int8 -> float32", "uint8 -> float32")
    | _row(int16.dequantize, "int16 -> float32"),
    "RELU": _row(partial(elementwise.function, tables.relu), "int8") | _row(int16.symmetric(int16.relu), "int16"),
    "RELU6": _row(partial(elementwise.function, tables.relu6), "int8") | _row(int16.relu6, "int16"),
    "LEAKY_RELU": _row(elementwise.leaky_relu, "int8") | _row(int16.leaky_relu, "int16"),
    "HARD_SWISH": _row(partial(elementwise.function, tables.hard_swish), "int8"),
    "LOGISTIC": _row(partial(elementwise.function, tables.logistic), "int8")
    | _row(int16.symmetric(partial(int16.sigmoid, int16_tables.logistic)), "int16"),
    "TANH": _row(partial(elementwise.function, tables.tanh), "int8")
    | _row(int16.symmetric(partial(int16.sigmoid, int16_tables.tanh)), "int16"),
    "MAX_POOL_2D": _row(partial(reductions.pooling, "max"), *_BOTH),
    "AVERAGE_POOL_2D": _row(partial(reductions.pooling, "avg"), *_BOTH),
    "MEAN": _row(reductions.mean, "int8") | _row(int16.mean, "int16"),
    "RESIZE_BILINEAR": _row(reductions.resize_bilinear, "int8"),
    "SOFTMAX": _row(reductions.softmax, "int8")
    | _row(int16.softmax_of_int8, "int8 -> int16")
    | _row(int16.symmetric(int16.softmax), "int16"),
    "LOG_SOFTMAX": _row(reductions.softmax, "int8"),
    # The operators below are checked only against the default device.
    "READ_VARIABLE": _row(variables.read_variable, *variables.TYPES),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": _row(recurrent.lstm, "int8, int16 -> int8", "int16, int8 -> int16"),
    "SVDF": _row(recurrent.svdf, "int8", "int8, int16 -> int8"),
}
