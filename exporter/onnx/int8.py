"""Standard int8 graphs as ONNX, exactly. Inputs, outputs and layers keep the TFLite file's types and layouts."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from bittrue.exporter.onnx.builder import Builder, declare
from bittrue.exporter.onnx.int8_kernels import Int8Kernels
from bittrue.exporter.onnx.integer import take
from bittrue.files import onnx_metadata, place
from bittrue.graph import int8_ops, ops
from bittrue.graph.graph import DOUBLE_ROUNDING, Graph


def repeated(builder: Builder, constant: str, rank: int, x: str) -> str:
    """Once for each input in `x`."""
    rows = builder.node("Shape", x, end=1)
    return builder.node(
        "Expand", constant, builder.node("Concat", rows, builder.constant([1] * rank, np.int64), axis=0)
    )


def filled(builder: Builder, op: int8_ops.Fill, x: str, value: str) -> str:
    before, after = zip((0, 0), *op.widths)
    return builder.node("Pad", x, builder.constant([*before, *after], np.int64), value)


MOVES: dict[type[ops.Op], Callable[..., str]] = {
    ops.Reshape: lambda builder, op, x: builder.reshape(x, (-1, *op.shape)),
    int8_ops.Retype: lambda builder, op, x: builder.reshape(x, (-1, *op.result.shape)),
    ops.Transpose: lambda builder, op, x: builder.transpose(x, 0, *(axis + 1 for axis in op.order)),
    ops.Take: take,
    ops.Concat: lambda builder, op, *parts: builder.node("Concat", *parts, axis=op.axis + 1),
}
_CONVERTERS: dict[type[ops.Op], Callable[..., str]] = {
    **MOVES,
    int8_ops.Constant: lambda k, op, x: repeated(
        k, k.constant(op.values, op.result.dtype, "constant"), op.values.ndim, x
    ),
    int8_ops.Fill: lambda k, op, x: filled(k, op, x, k.constant(op.value, np.int8)),
    int8_ops.Quantize: Int8Kernels.quantize,
    int8_ops.Table: Int8Kernels.table,
    int8_ops.ScaledSums: Int8Kernels.sums,
    int8_ops.Binary: Int8Kernels.binary,
    int8_ops.PaddedPool: Int8Kernels.pool,
    int8_ops.Mean: Int8Kernels.mean,
    int8_ops.Bilinear: Int8Kernels.bilinear,
    int8_ops.Softmax: Int8Kernels.softmax,
}


def finished(builder: Builder, graph: Graph, names: dict[str, str]) -> onnx.ModelProto:
    """`names` has the ONNX tensor for each of the graph's outputs."""
    inputs = [declare(f"input{index}", x.dtype, x.shape) for index, x in enumerate(graph.inputs.values())]
    outputs = []
    for index, output in enumerate(graph.outputs):
        value = graph.values[output.tensor]
        outputs.append(declare(builder.named(names[output.tensor], f"output{index}", False), value.dtype, value.shape))
    return builder.finish(inputs, outputs)


def build(graph: Graph, mode: str) -> onnx.ModelProto:
    graph.require_supported(f"mode '{mode}'", _CONVERTERS, (DOUBLE_ROUNDING,))
    kernels, names = Int8Kernels(floats=mode == "full"), {name: f"input{i}" for i, name in enumerate(graph.inputs)}
    for node in graph.nodes:
        kernels.scope = node.layer or node.name
        shaped: list[Any] = [graph.operand(node)] * isinstance(node.op, int8_ops.PaddedPool | int8_ops.Mean)
        with place(kernels.scope):
            y = _CONVERTERS[type(node.op)](kernels, node.op, *(names[x] for x in node.inputs), *shaped)
        names[node.name] = kernels.named(y, node.name, True) if node.ends_layer else y
    model, layers = finished(kernels, graph, names), {x.name: onnx_metadata.StoredLayer(x.name) for x in graph.layers}
    onnx_metadata.stamp(model, graph.target.name, mode, "exact", layers, input_range="that of each input's type")
    return model
