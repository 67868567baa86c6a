"""The host's tail of a TFLite file: the float operators that follow its last DEQUANTIZE.

They are written as an ONNX model, so that the tail is run, exported and fingerprinted as any other model's is.
"""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bittrue.files import onnx_metadata
from bittrue.files.tflite.metadata import INDICES_ENTRY
from bittrue.files.tflite.model import Network, Operator, Tensor, metadata_entry
from bittrue.files.values import without_batch_axis
from bittrue.graph import in_onnx, interpreter
from bittrue.graph.graph import Graph
from bittrue.graph.model import Tail
from bittrue.importer.onnx.quantized.tail import Start, TailRunner
from bittrue.importer.tflite import naming, variables
from bittrue.importer.tflite.operators import READERS, signature
from bittrue.importer.tflite.reading import to_graph
from bittrue.targets.tflite_micro.arithmetic import ACTIVATION_LIMITS
from bittrue.targets.tflite_micro.target import TFLITE_MICRO

_MOST_MOVED = 2**24  # positions that float32 tells apart
_CALLS = {"LOGISTIC": "sigmoid", "ARG_MAX": "argmax", "ARG_MIN": "argmin"}  # where torch has another name


class _TailWriter:
    def __init__(self, names: dict[Tensor, str]) -> None:
        self.names = names
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def constant(self, values: Any, dtype: Any = np.float32) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(values, dtype), f"/constant{len(self.constants)}"))
        return self.constants[-1].name

    def node(self, kind: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(kind, inputs, [f"/node{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def operands(self, operator: Operator) -> list[str]:
        given = [tensor for tensor in operator.inputs if tensor is not None]
        return [self.names.get(tensor) or self.constant(tensor.values, tensor.dtype) for tensor in given]

    def reshape(self, x: str, shape: Sequence[int]) -> str:
        return self.node("Reshape", x, self.constant(shape, np.int64))

    def clip(self, x: str, low: float | None, high: float | None) -> str:
        if low is None and high is None:
            return x
        return self.node("Clip", x, *("" if limit is None else self.constant(limit) for limit in (low, high)))


Form = Callable[[_TailWriter, Operator], str]


def _same(kind: str, **attributes: Any) -> Form:
    return lambda writer, operator: writer.node(kind, *writer.operands(operator), **attributes)


def _axes(operator: Operator) -> list[int]:
    x, axes = operator.inputs
    assert x is not None and axes is not None
    return sorted({axis % len(x.shape) for axis in axes.values.ravel().tolist()})


def _reduction(kind: str) -> Form:
    return lambda writer, operator: writer.node(kind, writer.operands(operator)[0], axes=_axes(operator))


def _sum(writer: _TailWriter, operator: Operator) -> str:
    return writer.node("ReduceSum", writer.operands(operator)[0], writer.constant(_axes(operator), np.int64))


def _position(kind: str) -> Form:
    return lambda writer, operator: writer.node(kind, writer.operands(operator)[0], axis=_axes(operator)[0])


def _softmax(writer: _TailWriter, operator: Operator) -> str:
    (x,) = writer.operands(operator)
    beta = operator.options.get("beta", 0.0)
    return writer.node("Softmax", x if beta == 1 else writer.node("Mul", x, writer.constant(beta)), axis=-1)


def _fully_connected(writer: _TailWriter, operator: Operator) -> str:
    x, weights, *bias = writer.operands(operator)
    assert operator.inputs[1] is not None
    return writer.node("Gemm", writer.reshape(x, (-1, operator.inputs[1].shape[1])), weights, *bias, transB=1)


def _squared(writer: _TailWriter, x: str) -> str:
    return writer.node("Mul", x, x)


def _l2_normalization(writer: _TailWriter, operator: Operator) -> str:
    (x,) = writer.operands(operator)
    return writer.node("Div", x, writer.clip(writer.node("ReduceL2", x, axes=[-1]), 1e-6, None))


_OF_THE_SAME_NAME = ("Exp", "Log", "Sqrt", "Abs", "Neg", "Floor", "Ceil", "Round", "Sin", "Cos", "Tanh", "Relu", "Elu")
_FORMS: dict[str, Form] = {
    **{kind.upper(): _same(kind) for kind in (*_OF_THE_SAME_NAME, "Add", "Sub", "Mul", "Div")},
    "MAXIMUM": _same("Max"),
    "MINIMUM": _same("Min"),
    "LOGISTIC": _same("Sigmoid"),
    "HARD_SWISH": _same("HardSwish"),
    "LOG_SOFTMAX": _same("LogSoftmax", axis=-1),
    "SOFTMAX": _softmax,
    "RELU6": lambda writer, op: writer.clip(writer.operands(op)[0], 0, 6),
    "LEAKY_RELU": lambda writer, op: writer.node("LeakyRelu", *writer.operands(op), alpha=op.options.get("alpha", 0.0)),
    "RSQRT": lambda writer, op: writer.node("Reciprocal", writer.node("Sqrt", *writer.operands(op))),
    "SQUARE": lambda writer, op: _squared(writer, *writer.operands(op)),
    "SQUARED_DIFFERENCE": lambda writer, op: _squared(writer, writer.node("Sub", *writer.operands(op))),
    "L2_NORMALIZATION": _l2_normalization,
    "FULLY_CONNECTED": _fully_connected,
    "MEAN": _reduction("ReduceMean"),
    "REDUCE_MAX": _reduction("ReduceMax"),
    "REDUCE_MIN": _reduction("ReduceMin"),
    "SUM": _sum,
    "ARG_MAX": _position("ArgMax"),
    "ARG_MIN": _position("ArgMin"),
}


def _is_exact(operator: Operator) -> bool:
    return operator.kind in variables.WITHOUT_A_LAYER or signature(operator) in READERS.get(operator.kind, ())


def _only_moves(operator: Operator) -> bool:
    """The importer takes no other operator on floats."""
    return _is_exact(operator) and signature(operator) == "float32"


def _write_move(writer: _TailWriter, operator: Operator) -> None:
    """The importer's own rule is run on tensors of positions, and a Gather then picks as it did."""
    floats = list(dict.fromkeys(x for x in operator.inputs if x is not None and x.dtype == "float32"))
    computed = {tensor: replace(tensor, data=None) for tensor in floats}
    alone = replace(operator, inputs=tuple(computed.get(x, x) if x else None for x in operator.inputs))
    graph = to_graph(Network([], list(computed.values()), list(operator.outputs), [alone], {}), TFLITE_MICRO)
    sizes = [math.prod(tensor.shape) for tensor in floats]
    parts = np.split(np.arange(sum(sizes), dtype=np.float32), np.cumsum(sizes)[:-1])
    positions = interpreter.run(graph, [x.reshape(1, *without_batch_axis(y.shape)) for x, y in zip(parts, floats)])
    flat = [writer.reshape(writer.names.get(x) or writer.constant(x.values), [-1]) for x in floats]
    joined = writer.node("Concat", *flat, axis=0)
    for tensor, output in zip(operator.outputs, graph.outputs):
        picked = positions[output.tensor].reshape(tensor.shape)
        writer.names[tensor] = writer.node("Gather", joined, writer.constant(picked, np.int32))


def _write(writer: _TailWriter, operator: Operator) -> None:
    if _only_moves(operator):
        _write_move(writer, operator)
        return
    (result,) = operator.outputs
    y = _FORMS[operator.kind](writer, operator)
    y = writer.clip(y, *ACTIVATION_LIMITS[operator.options.get("fusedActivationFunction", 0)])
    if result.dtype != "float32":
        y = writer.node("Cast", y, to=helper.np_dtype_to_tensor_dtype(np.dtype(result.dtype)))
    writer.names[result] = writer.reshape(y, result.shape)


def _has_form(operator: Operator) -> bool:
    sizes = [math.prod(tensor.shape) for tensor in operator.inputs if tensor is not None]
    if _only_moves(operator):
        return sum(sizes) <= _MOST_MOVED
    return operator.kind in _FORMS and signature(operator) in ("float32", "float32 -> int32", "float32 -> int64")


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
    writer = _TailWriter(dict(layers))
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
