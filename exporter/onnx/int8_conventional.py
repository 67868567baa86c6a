"""Standard int8 graphs as float operators between QuantizeLinear and DequantizeLinear, which round otherwise."""

from typing import Any

import numpy as np
import onnx

from bittrue.exporter.onnx.builder import Builder
from bittrue.exporter.onnx.int8 import MOVES, filled, finished, repeated
from bittrue.exporter.onnx.integer_kernels import geometry
from bittrue.files import onnx_metadata
from bittrue.graph import int8_ops, ops
from bittrue.graph.graph import Graph, Node
from bittrue.graph.ops import Value

_BINARY = {"prelu": "PRelu"}


class _Conventional(Builder):
    def _scaling(self, value: Value) -> tuple[str, str]:
        return self.constant(value.scale, np.float32), self.constant(value.zero_point, value.dtype)

    def real(self, x: str, value: Value) -> str:
        return x if value.scale is None else self.node("DequantizeLinear", x, *self._scaling(value))

    def stored(self, x: str, value: Value) -> str:
        if value.scale is None:
            return x
        if value.high - value.low < 255:
            ends = (
                self.constant(value.scale * (end - value.zero_point), np.float32) for end in (value.low, value.high)
            )
            x = self.node("Clip", x, *ends)
        return self.node("QuantizeLinear", x, *self._scaling(value))

    def _sums(self, op: int8_ops.ScaledSums, x: str, operand: Value) -> str:
        sums, scales = op.sums, np.broadcast_to(op.weight_scales, len(op.sums.weight))

        def parameter(values: np.ndarray, dtype: type, factor: float, role: str, axis: int = 0) -> str:
            scaling = self.constant(scales * factor, np.float32), self.constant(0 * scales, dtype)
            return self.node("DequantizeLinear", self.constant(values, dtype, role), *scaling, axis=axis)

        bias = parameter(sums.offsets, np.int32, operand.scale or 1, "bias")
        if isinstance(sums, ops.Conv):
            return self.node("Conv", x, parameter(sums.weight, np.int8, 1, "weight"), bias, **geometry(sums))
        return self.node("Add", self.node("MatMul", x, parameter(sums.weight.T, np.int8, 1, "weight", 1)), bias)

    def _resized(self, op: int8_ops.Bilinear, x: str) -> str:
        for axis, (first, second, weight) in enumerate((op.rows, op.columns), 1):
            share = weight.reshape(-1, *[1] * (3 - axis)) / 1024
            parts = (
                self.node(
                    "Mul",
                    self.node("Gather", x, self.constant(at, np.int64), axis=axis),
                    self.constant(part, np.float32),
                )
                for at, part in ((first, 1 - share), (second, share))
            )
            x = self.node("Add", *parts)
        return x

    def computed(self, op: ops.Op, operand: Value, x: str, *others: str) -> str:
        if isinstance(op, int8_ops.ScaledSums):
            return self._sums(op, x, operand)
        if isinstance(op, int8_ops.Binary):
            return self.node(_BINARY.get(op.kind, op.kind.title()), x, *others)
        if isinstance(op, int8_ops.PaddedPool):
            before, after = zip(*op.padding)
            window: dict[str, Any] = {
                "kernel_shape": op.pool.window,
                "strides": op.pool.stride,
                "pads": (*before, *after),
            }
            return self.node("MaxPool" if op.pool.kind == "max" else "AveragePool", x, **window)
        if isinstance(op, int8_ops.Mean):
            return self.node("ReduceMean", x, axes=[axis + 1 for axis in op.axes])
        if isinstance(op, int8_ops.Bilinear):
            return self._resized(op, x)
        if isinstance(op, int8_ops.Softmax):
            x = x if op.beta == 1 else self.node("Mul", x, self.constant(op.beta, np.float32))
            return self.node("LogSoftmax" if op.inverse else "Softmax", x, axis=-1)
        if not isinstance(op, int8_ops.Table) or op.function == "Identity":
            return x
        if op.function == "Clip":
            return self.clip(x, 0, 6, np.float32)
        return self.node(op.function, x, alpha=op.slope) if op.function == "LeakyRelu" else self.node(op.function, x)

    def add(self, graph: Graph, node: Node, operands: list[str]) -> str:
        op = node.op
        if type(op) in MOVES:
            return MOVES[type(op)](self, op, *operands)
        if isinstance(op, int8_ops.Fill):
            return filled(self, op, operands[0], self.constant(op.value, np.int8))
        if isinstance(op, int8_ops.Constant):
            return repeated(self, self.constant(op.values, op.result.dtype, "constant"), op.values.ndim, operands[0])
        reals = (self.real(x, graph.values[name]) for x, name in zip(operands, node.inputs))
        return self.stored(self.computed(op, graph.operand(node), *reals), node.value)


def build(graph: Graph) -> onnx.ModelProto:
    builder, names = _Conventional(), {name: f"input{index}" for index, name in enumerate(graph.inputs)}
    for node in graph.nodes:
        builder.scope = node.layer or node.name
        y = builder.add(graph, node, [names[x] for x in node.inputs])
        names[node.name] = builder.named(y, node.name, True) if node.ends_layer else y
    model, layers = finished(builder, graph, names), {x.name: onnx_metadata.StoredLayer(x.name) for x in graph.layers}
    onnx_metadata.stamp(model, graph.target.name, "simplified", "inexact", layers, "that of each input's type")
    return model
