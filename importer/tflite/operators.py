"""The table of operators: for each, the signatures of types that it takes, and the function that reads each of them."""

from collections.abc import Callable
from functools import partial

import numpy as np

from bittrue.files.tflite.model import Operator
from bittrue.importer.tflite import (
    distances,
    division,
    elementwise,
    gathering,
    int16,
    logic,
    matrix_products,
    movement,
    rearranging,
    recurrent,
    reductions,
    square_roots,
    totals,
    variables,
    weighted,
)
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
_WIDENED = [f"{operand} -> {result}" for operand in ("bool", *_BOTH) for result in ("int32", "float32")]

READERS: dict[str, dict[str, Reader]] = {
    "RESHAPE": _row(movement.reshape, *_MOVED, "uint8", "int32"),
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
    "MAXIMUM": _row(partial(elementwise.extremum, "max"), *_BOTH)
    | _row(partial(gathering.limit_indices, True), "int32"),
    "MINIMUM": _row(partial(elementwise.extremum, "min"), *_BOTH)
    | _row(partial(gathering.limit_indices, False), "int32"),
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
    "UNPACK": _row(rearranging.unpack, *_BOTH, "float32"),
    "SPACE_TO_BATCH_ND": _row(rearranging.space_to_batch, "int8"),
    "BATCH_TO_SPACE_ND": _row(rearranging.batch_to_space, "int8"),
    "SPACE_TO_DEPTH": _row(rearranging.space_to_depth, "int8"),
    "DEPTH_TO_SPACE": _row(rearranging.depth_to_space, "int8"),
    "MIRROR_PAD": _row(rearranging.mirror_pad, "int8"),
    "REVERSE_V2": _row(rearranging.reverse, *_BOTH),
    "BROADCAST_TO": _row(rearranging.broadcast_to, *_BOTH),
    "FILL": _row(rearranging.fill, "int8"),
    "DYNAMIC_UPDATE_SLICE": _row(rearranging.dynamic_update_slice, *_BOTH),
    "GATHER": _row(gathering.gather, "int8"),
    "GATHER_ND": _row(gathering.gather_nd, "int8"),
    "EMBEDDING_LOOKUP": _row(gathering.embedding_lookup, "int8"),
    "BATCH_MATMUL": _row(int16.symmetric(matrix_products.batch_matmul), *_BOTH),
    "SQUARED_DIFFERENCE": _row(int16.symmetric(distances.squared_difference), *_BOTH),
    "DIV": _row(division.div, "int8"),
    "ABS": _row(int16.symmetric(distances.absolute), *_BOTH),
    "ELU": _row(partial(elementwise.function, tables.elu), "int8"),
    "RSQRT": _row(partial(elementwise.function, square_roots.rsqrt), "int8"),
    "ZEROS_LIKE": _row(partial(elementwise.function, tables.zeros), "int8"),
    "L2_NORMALIZATION": _row(square_roots.l2_normalization, "int8"),
    "ADD_N": _row(totals.add_n, "int8"),
    "CUMSUM": _row(totals.cumulative_sum, "int8"),
    "SUM": _row(totals.total, *_BOTH),
    "REDUCE_MAX": _row(partial(totals.extreme, "max"), "int8"),
    "REDUCE_MIN": _row(partial(totals.extreme, "min"), "int8"),
    "ARG_MAX": _row(partial(totals.index_of_extreme, "max"), "int8 -> int32"),
    "ARG_MIN": _row(partial(totals.index_of_extreme, "min"), "int8 -> int32"),
    "EQUAL": _row(partial(logic.comparison, np.equal), "int8 -> bool"),
    "NOT_EQUAL": _row(partial(logic.comparison, np.not_equal), "int8 -> bool"),
    "GREATER": _row(partial(logic.comparison, np.greater), "int8 -> bool"),
    "GREATER_EQUAL": _row(partial(logic.comparison, np.greater_equal), "int8 -> bool"),
    "LESS": _row(partial(logic.comparison, np.less), "int8 -> bool"),
    "LESS_EQUAL": _row(partial(logic.comparison, np.less_equal), "int8 -> bool"),
    "LOGICAL_AND": _row(partial(logic.connective, "min"), "bool"),
    "LOGICAL_OR": _row(partial(logic.connective, "max"), "bool"),
    "LOGICAL_NOT": _row(logic.negation, "bool"),
    "SELECT_V2": _row(logic.select, "bool, int8 -> int8", "bool, int16 -> int16"),
    "CAST": _row(logic.cast, *_WIDENED),
    "READ_VARIABLE": _row(variables.read_variable, *variables.TYPES),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": _row(recurrent.lstm, "int8, int16 -> int8", "int16, int8 -> int16"),
    "SVDF": _row(recurrent.svdf, "int8", "int8, int16 -> int8"),
}
