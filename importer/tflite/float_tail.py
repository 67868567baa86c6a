"""The host's tail of a TFLite file: the float operators that follow its last DEQUANTIZE.

They are written as an ONNX model, so that the tail is run, exported and fingerprinted as any other model's is.
"""

import json
import math
from dataclasses import replace

import numpy as np
from onnx import helper

from bittrue.files import onnx_metadata
from bittrue.files.tflite.metadata import INDICES_ENTRY
from bittrue.files.tflite.model import Network, Operator, Tensor, metadata_entry
from bittrue.files.values import without_batch_axis
from bittrue.graph import in_onnx, interpreter
from bittrue.graph.graph import Graph
from bittrue.graph.model import Tail
from bittrue.importer.onnx.quantized.tail import Start, TailRunner
from bittrue.importer.tflite import naming, variables
from bittrue.importer.tflite.float_forms import FORMS, OnnxWriter
from bittrue.importer.tflite.operators import READERS, signature
from bittrue.importer.tflite.reading import to_graph
from bittrue.targets.tflite_micro.arithmetic import ACTIVATION_LIMITS
from bittrue.targets.tflite_micro.target import TFLITE_MICRO

_MOST_MOVED = 2**24  # positions that float32 tells apart
_CALLS = {"LOGISTIC": "sigmoid", "ARG_MAX": "argmax", "ARG_MIN": "argmin"}  # where torch has another name


def _is_exact(operator: Operator) -> bool:
    return operator.kind in variables.WITHOUT_A_LAYER or signature(operator) in READERS.get(operator.kind, ())


def _only_moves(operator: Operator) -> bool:
    """The importer takes no other operator on floats."""
    return _is_exact(operator) and signature(operator) == "float32"


def _write_move(writer: OnnxWriter, operator: Operator) -> None:
    """The importer's own rule is run on tensors of positions, and a Gather then picks as it did."""
    floats = list(dict.fromkeys(x for x in operator.inputs if x is not None and x.dtype == "float32"))
    computed = {tensor: replace(tensor, data=None) for tensor in floats}
    alone = replace(operator, inputs=tuple(computed.get(x, x) if x else None for x in operator.inputs))
    graph = to_graph(Network([], list(computed.values()), list(operator.outputs), [alone], {}), TFLITE_MICRO)
    sizes = [math.prod(tensor.shape) for tensor in floats]
    parts = np.split(np.arange(sum(sizes), dtype=np.float32), np.cumsum(sizes)[:-1])
    positions = interpreter.run(graph, [x.reshape(1, *without_batch_axis(y.shape)) for x, y in zip(parts, floats)])
    flat = [writer.reshape(writer.name_of(x), [-1]) for x in floats]
    joined = writer.node("Concat", *flat, axis=0)
    for tensor, output in zip(operator.outputs, graph.outputs):
        picked = positions[output.tensor].reshape(tensor.shape)
        writer.names[tensor] = writer.node("Gather", joined, writer.constant(picked, np.int32))


def _write(writer: OnnxWriter, operator: Operator) -> None:
    if _only_moves(operator):
        _write_move(writer, operator)
        return
    (result,) = operator.outputs
    y = FORMS[operator.kind](writer, operator)
    y = writer.clip(y, *ACTIVATION_LIMITS[operator.options.get("fusedActivationFunction", 0)])
    if result.dtype != "float32":
        y = writer.node("Cast", y, to=helper.np_dtype_to_tensor_dtype(np.dtype(result.dtype)))
    writer.names[result] = writer.reshape(y, result.shape)


def _has_form(operator: Operator) -> bool:
    sizes = [math.prod(tensor.shape) for tensor in operator.inputs if tensor is not None]
    if _only_moves(operator):
        return sum(sizes) <= _MOST_MOVED
    return operator.kind in FORMS and signature(operator) in ("float32", "float32 -> int32", "float32 -> int64")


def _tail_operators(network: Network) -> list[Operator]:
    """Empty if there are none, or if any of them has no form here. The importer then lists what it cannot read."""
    dequantized: set[Tensor] = set()
    inexact: set[Tensor] = set()
    found = []
    for operator in network.operators:
        is_after_dequantize = not dequantized.isdisjoint(operator.inputs)
        if not inexact.isdisjoint(operator.inputs) or (is_after_dequantize and not _is_exact(operator)):
            found.append(operator)
            inexact.update(operator.outputs)
        elif operator.kind == "DEQUANTIZE" or (is_after_dequantize and _only_moves(operator)):
            dequantized.update(operator.outputs)
    known = dequantized | inexact
    operands = [tensor for operator in found for tensor in operator.inputs if tensor is not None]
    reads_nothing_else = all(tensor in known or tensor.data is not None for tensor in operands)
    return found if reads_nothing_else and all(map(_has_form, found)) else []


def without_tail(network: Network) -> Network:
    """The operators ahead of the tail, under their own indices. Its outputs are what the tail and the file's need."""
    tail = set(_tail_operators(network))
    if not tail:
        return network
    kept = {i: x for i, x in zip(naming.operator_indices(network), network.operators) if x not in tail}
    results = {tensor for operator in kept.values() for tensor in operator.outputs}
    wanted = [*network.outputs, *(tensor for x in network.operators if x in tail for tensor in x.inputs)]
    outputs = list(dict.fromkeys(tensor for tensor in wanted if tensor is not None and tensor in results))
    metadata = network.metadata | {INDICES_ENTRY: metadata_entry(json.dumps(list(kept)).encode())}
    return replace(network, operators=list(kept.values()), outputs=outputs, metadata=metadata)


def tail_of(network: Network, graph: Graph) -> Tail | None:
    """`graph` is that of the network without its tail."""
    operators = _tail_operators(network)
    if not operators:
        return None
    layers = {tensor: output.tensor for tensor, output in zip(without_tail(network).outputs, graph.outputs)}
    writer = OnnxWriter(dict(layers))
    for operator in operators:
        _write(writer, operator)

    starts = [Start(name, tensor.dtype, tensor.shape) for tensor, name in layers.items()]
    inputs = [
        helper.make_tensor_value_info(x.layer, helper.np_dtype_to_tensor_dtype(np.dtype(x.dtype)), x.shape or (1,))
        for x in starts
    ]
    results = [writer.reshape(writer.names[y], (1, *without_batch_axis(y.shape))) for y in network.outputs]
    outputs = [helper.make_empty_tensor_value_info(name) for name in results]
    model = helper.make_model(
        helper.make_graph(writer.nodes, "tail", inputs, outputs, writer.constants),
        opset_imports=[helper.make_opsetid("", onnx_metadata.OPSET)],
        ir_version=onnx_metadata.IR_VERSION,
    )
    hosted = [tensor not in layers for tensor in network.outputs]
    return Tail(
        calls=[_CALLS.get(x.kind, x.kind.lower()) for x in operators if not _only_moves(x)],
        hosted=hosted,
        inexact=hosted,
        reads=list(layers.values()),
        finish=TailRunner(model, starts, batch_size=1),
        file=model.SerializeToString(deterministic=True),
        checksum=in_onnx.checksum(model),
    )
