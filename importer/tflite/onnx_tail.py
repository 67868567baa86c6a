"""The host's tail of a TFLite file as an ONNX model, so that it is run, exported and fingerprinted as any other is."""

import math
from dataclasses import replace

import numpy as np
from onnx import helper

from bittrue.files import onnx_metadata
from bittrue.files.tflite.model import Network, Operator
from bittrue.files.values import without_batch_axis
from bittrue.graph import in_onnx, interpreter
from bittrue.graph.graph import Graph
from bittrue.graph.model import Tail
from bittrue.importer.onnx.quantized.tail import Start, TailRunner
from bittrue.importer.tflite.float_forms import FORMS, OnnxWriter
from bittrue.importer.tflite.float_tail import only_moves, tail_operators, without_tail
from bittrue.importer.tflite.reading import to_graph
from bittrue.targets.tflite_micro.arithmetic import ACTIVATION_LIMITS
from bittrue.targets.tflite_micro.target import TFLITE_MICRO

_CALLS = {"LOGISTIC": "sigmoid", "ARG_MAX": "argmax", "ARG_MIN": "argmin"}  # where torch has another name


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
    if only_moves(operator):
        _write_move(writer, operator)
        return
    (result,) = operator.outputs
    y = FORMS[operator.kind](writer, operator)
    y = writer.clip(y, *ACTIVATION_LIMITS[operator.options.get("fusedActivationFunction", 0)])
    if result.dtype != "float32":
        y = writer.node("Cast", y, to=helper.np_dtype_to_tensor_dtype(np.dtype(result.dtype)))
    writer.names[result] = writer.reshape(y, result.shape)


def tail_of(network: Network, graph: Graph) -> Tail:
    """For a network that has a tail. `graph` is that of the network without it."""
    operators = tail_operators(network)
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
        calls=[_CALLS.get(x.kind, x.kind.lower()) for x in operators if not only_moves(x)],
        hosted=hosted,
        inexact=hosted,
        reads=list(layers.values()),
        finish=TailRunner(model, starts, batch_size=1),
        file=model.SerializeToString(deterministic=True),
        checksum=in_onnx.checksum(model),
    )
