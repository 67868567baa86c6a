"""ONNX mode `integer`: the graph, written with int8 weights and 8-bit activations."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import onnx
from numpy.typing import DTypeLike

from bittrue.exporter.onnx.builder import Builder, declare
from bittrue.exporter.onnx.integer_kernels import Kernels, Stored, natural_offset
from bittrue.exporter.onnx.pairs import Saturating
from bittrue.files import onnx_metadata, place
from bittrue.graph import ops
from bittrue.graph.graph import Graph, Output
from bittrue.graph.ops import FLOAT32_EXACT, Value


def output_dtype(value: Value, exponent: int) -> DTypeLike:
    """The plainest type that holds an output with its final scale."""
    if exponent:
        return np.float32 if value.magnitude <= FLOAT32_EXACT else np.float64
    return np.int8 if value.is_byte else np.int32


def _moved(move: Callable[..., str]) -> Callable[..., Stored]:
    return lambda kernels, op, result, x: Stored(move(kernels, op, x.name), result, x.offset)


def take(kernels: Builder, op: ops.Take, x: str) -> str:
    if span := op.as_slice:
        bounds = (span.start, span.stop, op.axis + 1, span.step)
        return kernels.node("Slice", x, *(kernels.constant([bound], np.int64) for bound in bounds))
    return kernels.node("Gather", x, kernels.constant(op.indices, np.int32), axis=op.axis + 1)


def _concat(kernels: Kernels, op: ops.Concat, result: Value, *parts: Stored) -> Stored:
    joined = Stored("", result, natural_offset(result))
    names = [kernels.convert(part, joined.dtype, joined.offset) for part in parts]
    return replace(joined, name=kernels.node("Concat", *names, axis=op.axis + 1))


def _pad(kernels: Kernels, op: ops.Pad, result: Value, x: Stored) -> Stored:
    before, after = zip((0, 0), *op.widths)
    widths = kernels.constant([*before, *after], np.int64)
    return Stored(kernels.node("Pad", x.name, widths, kernels.constant(x.offset, x.dtype)), result, x.offset)


def _clip(kernels: Kernels, op: ops.Clip, result: Value, x: Stored) -> Stored:
    return kernels.store(kernels.clip(kernels.convert(x, np.int32), op.low, op.high, np.int32), np.int32, result)


def _shift_left(kernels: Kernels, op: ops.ShiftLeft, result: Value, x: Stored) -> Stored:
    product = kernels.node("Mul", kernels.convert(x, np.int32), kernels.constant(1 << op.bits, np.int32))
    return kernels.store(product, np.int32, result)


_CONVERTERS: dict[type[ops.Op], Callable[..., Stored]] = {
    ops.Conv: Kernels.conv,
    ops.ConvTranspose: Kernels.conv_transpose,
    ops.Linear: Kernels.linear,
    ops.Pool: Kernels.pool,
    ops.Eltwise: Kernels.eltwise,
    ops.Reshape: _moved(lambda kernels, op, x: kernels.reshape(x, (-1, *op.shape))),
    ops.Transpose: _moved(lambda kernels, op, x: kernels.transpose(x, 0, *(axis + 1 for axis in op.order))),
    ops.Take: _moved(take),
    ops.Concat: _concat,
    ops.Pad: _pad,
    ops.Clip: _clip,
    ops.ShiftLeft: _shift_left,
}


def _emit_output(kernels: Kernels, x: Stored, output: Output, name: str) -> onnx.ValueInfoProto:
    kernels.scope, start, dtype = name, len(kernels), output_dtype(x.value, output.exponent)
    y = kernels.convert(x, dtype)
    if output.exponent:
        y = kernels.node("Mul", y, kernels.constant(2.0**output.exponent, dtype))
    return declare(kernels.named(y, name, len(kernels) > start), dtype, x.value.shape)


def build(graph: Graph, *, saturating: Saturating = "any") -> onnx.ModelProto:
    graph.require_supported("mode 'integer'", _CONVERTERS)
    kernels = Kernels(saturating)
    stored: dict[str, Stored] = {}
    inputs = []
    for index, (name, value) in enumerate(graph.inputs.items()):
        kernels.scope = f"input{index}"
        inputs.append(declare(kernels.scope, np.int8, value.shape))
        stored[name] = kernels.from_int8(kernels.scope, value)
    layers = {}
    for node in graph.nodes:
        kernels.scope, start = node.name, len(kernels)
        with place(node.layer or node.name):
            y = _CONVERTERS[type(node.op)](kernels, node.op, node.value, *(stored[name] for name in node.inputs))
        if node.ends_layer:
            y = replace(y, name=kernels.named(y.name, onnx_metadata.tensor_name(node.name), len(kernels) > start))
            layers[node.name] = onnx_metadata.StoredLayer(y.name, y.offset)
        stored[node.name] = y
    outputs = [_emit_output(kernels, stored[x.tensor], x, f"output{index}") for index, x in enumerate(graph.outputs)]
    model = kernels.finish(inputs, outputs)
    onnx_metadata.stamp(model, graph.target.name, "integer", "exact", layers)
    return model
