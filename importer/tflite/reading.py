"""From a standard int8 file to a graph, or to one error that lists all that stands in the way."""

from collections.abc import Callable

import numpy as np

from bittrue.files import InputError, UnsupportedError, place
from bittrue.graph.graph import Graph, Output
from bittrue.importer.tflite import computing, moving
from bittrue.importer.tflite.building import Builder
from bittrue.importer.tflite.flatbuffer import Network, Operator
from bittrue.targets.tflite_micro.target import MicroBuild

_MOST_LISTED = 200
_MOVES: dict[str, Callable[[Builder, Operator], str]] = {
    **dict.fromkeys(("RESHAPE", "SQUEEZE", "EXPAND_DIMS"), moving.reshape),
    **dict.fromkeys(("CONCATENATION", "PACK"), moving.concatenation),
    **dict.fromkeys(("STRIDED_SLICE", "SLICE"), moving.slicing),
    "TRANSPOSE": moving.transpose,
    "RESIZE_NEAREST_NEIGHBOR": moving.nearest_neighbour,
}
_SPLITS = ("SPLIT", "SPLIT_V")
_READERS: dict[str, Callable[[Builder, Operator], str]] = {
    **_MOVES,
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D"), computing.convolution),
    **dict.fromkeys(("ADD", "SUB", "MUL", "PRELU", "MAXIMUM", "MINIMUM"), computing.binary),
    **dict.fromkeys(("MAX_POOL_2D", "AVERAGE_POOL_2D"), computing.pooling),
    **dict.fromkeys(("SOFTMAX", "LOG_SOFTMAX"), computing.softmax),
    **dict.fromkeys(("PAD", "PADV2"), moving.pad),
    **dict.fromkeys(computing.FUNCTIONS, computing.function),
    "TRANSPOSE_CONV": computing.transposed_convolution,
    "FULLY_CONNECTED": computing.dense,
    "MEAN": computing.mean,
    "RESIZE_BILINEAR": computing.bilinear,
}
_BYTES = ("int8", "uint8")


def _works_out_a_shape(op: Operator) -> bool:
    return op.kind in ("SHAPE", "STRIDED_SLICE", "PACK") and op.outputs[0].dtype in ("int32", "int64")


def _obstacle(op: Operator) -> str | None:
    if op.kind not in (*_READERS, *_SPLITS):
        return "bittrue has no such operator"
    tensors = [x for x in (*op.inputs, *op.outputs) if x is not None]
    if any(x.is_unusual for x in tensors):
        return "it has a sparse tensor, or one that lasts between inferences"
    types = [x.dtype for x in tensors if x in op.outputs or x.dtype not in ("int32", "int64")]
    if op.kind == "QUANTIZE":
        is_known = len(types) == 2 and types[0] in (*_BYTES, "float32") and types[1] in _BYTES
    elif op.kind == "DEQUANTIZE":
        is_known = len(types) == 2 and types[0] in _BYTES and types[1] == "float32"
    else:
        is_known = {*types} == {"int8"} or (op.kind in (*_MOVES, *_SPLITS) and {*types} in ({"uint8"}, {"float32"}))
    return None if is_known else f"it computes in {' and '.join(dict.fromkeys(types))}, not int8"


def to_graph(network: Network, target: MicroBuild) -> Graph:
    operators = [op for op in network.operators if not _works_out_a_shape(op)]
    if refused := [f"\n  {op}: {cause}" for op in operators if (cause := _obstacle(op))]:
        more = f"\n  and {len(refused) - _MOST_LISTED} more" * (len(refused) > _MOST_LISTED)
        raise UnsupportedError(
            f"is not a standard int8 network:{''.join(refused[:_MOST_LISTED])}{more}\nConvert the model with full int8 "
            "quantization, from operators that docs/tflite-micro.md lists, and give the file before any NPU's compiler."
        )
    if not (network.inputs and network.outputs and operators) or any(
        x.dtype not in (*_BYTES, "float32") for x in network.inputs
    ):
        raise InputError("needs an operator, an output, and inputs of int8, uint8 or float32.")
    build = Builder(network.inputs, target)
    for op in operators:
        with place(op), np.errstate(all="ignore"):
            for part, (build.layer, tensor) in enumerate(zip(op.layers, op.outputs)):
                build.end_layer(
                    moving.split(build, op, part) if op.kind in _SPLITS else _READERS[op.kind](build, op), tensor
                )
    for tensor in (tensor for tensor in network.outputs if tensor.number not in build.names):
        raise InputError(f"its output '{tensor.name}' is not computed from its inputs.")
    return build.finish(Output(build.names[tensor.number]) for tensor in network.outputs)
