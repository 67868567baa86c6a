"""A graph with scales in the conventional QDQ form: float operators between DequantizeLinear and QuantizeLinear.

This is for other toolchains, and it is inexact, since those operators round in their own way. It goes by each layer's
kind. The moves at both ends of a layer's body are kept, and the arithmetic between them, its *core*, is replaced by the
float operator that it stands for.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from bittrue.exporter.onnx.builder import OnnxBuilder, conv_attributes, declare, pool_attributes
from bittrue.files import UnsupportedError, onnx_metadata
from bittrue.graph import ops
from bittrue.graph.definition import Option
from bittrue.graph.graph import Graph, Layer, Node
from bittrue.graph.ops import Value


@dataclass(frozen=True)
class _Core:
    op: ops.Op  # its first operation
    options: Mapping[str, Option]
    operand: Value  # its first operand
    inputs: list[str]  # the real values of its operands


def _dequantized(builder: OnnxBuilder, values: np.ndarray, scales: np.ndarray, role: str, axis: int = 0) -> str:
    """Weights or biases, with a scale for each output channel."""
    stored = builder.constant(values, values.dtype, role)
    scaling = builder.constant(scales, np.float32), builder.constant(np.zeros(len(scales)), values.dtype)
    return builder.node("DequantizeLinear", stored, *scaling, axis=axis)


def _weighted(builder: OnnxBuilder, core: _Core) -> str:
    op, (x,) = core.op, core.inputs
    assert isinstance(op, ops.Weighted) and op.weight_scales is not None and core.operand.scale is not None
    scales = np.broadcast_to(op.weight_scales, len(op.weight))
    bias = _dequantized(builder, op.offsets.astype(np.int32), scales * core.operand.scale, "bias")
    if isinstance(op, ops.Conv):
        return builder.node("Conv", x, _dequantized(builder, op.weight, scales, "weight"), bias, **conv_attributes(op))
    weight = _dequantized(builder, op.weight.T, scales, "weight", axis=1)
    return builder.node("Add", builder.node("MatMul", x, weight), bias)


def _pool(builder: OnnxBuilder, core: _Core) -> str:
    assert isinstance(core.op, ops.Pool)
    op_type = "MaxPool" if core.op.kind == "max" else "AveragePool"
    return builder.node(op_type, *core.inputs, **pool_attributes(core.op))


def _mean(builder: OnnxBuilder, core: _Core) -> str:
    assert isinstance(core.op, ops.Reduce)
    return builder.node("ReduceMean", *core.inputs, axes=[axis + 1 for axis in core.op.axes])


def _sum(builder: OnnxBuilder, core: _Core) -> str:
    assert isinstance(core.op, ops.Reduce)
    return builder.node("ReduceSum", *core.inputs, builder.constant([axis + 1 for axis in core.op.axes], np.int64))


def _matrix_product(builder: OnnxBuilder, core: _Core) -> str:
    """Operands that are both computed have the terms of each sum on their last axis."""
    if isinstance(core.op, ops.Linear):
        return _weighted(builder, core)
    products = builder.node("Mul", core.inputs[0], core.inputs[-1])
    return builder.node("ReduceSum", products, builder.constant([-1], np.int64))


def _squared_difference(builder: OnnxBuilder, core: _Core) -> str:
    difference = builder.node("Sub", core.inputs[0], core.inputs[-1])
    return builder.node("Mul", difference, difference)


def _bilinear(builder: OnnxBuilder, core: _Core) -> str:
    """With the kernel's own neighbours and weights, which ONNX's Resize would work out more finely."""
    assert isinstance(core.op, ops.Bilinear)
    (x,) = core.inputs
    for axis, (first, second, weight) in enumerate((core.op.rows, core.op.columns), start=1):
        share = weight.reshape(-1, *[1] * (3 - axis)) / 1024
        terms = []
        for indices, factor in ((first, 1 - share), (second, share)):
            neighbours = builder.node("Gather", x, builder.constant(indices, np.int64), axis=axis)
            terms.append(builder.node("Mul", neighbours, builder.constant(factor, np.float32)))
        x = builder.node("Add", *terms)
    return x


def _softmax(builder: OnnxBuilder, core: _Core) -> str:
    (x,) = core.inputs
    if core.options["beta"] != 1:
        x = builder.node("Mul", x, builder.constant(core.options["beta"], np.float32))
    return builder.node("Softmax", x, axis=-1)


FloatForm = Callable[[OnnxBuilder, _Core], str]


def _unary(op_type: str) -> FloatForm:
    return lambda builder, core: builder.node(op_type, *core.inputs)


def _binary(op_type: str) -> FloatForm:
    """Both operands may be one tensor."""
    return lambda builder, core: builder.node(op_type, core.inputs[0], core.inputs[-1])


_FLOAT_FORMS: dict[str, FloatForm] = {
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED"), _weighted),
    **dict.fromkeys(("MAX_POOL_2D", "AVERAGE_POOL_2D", "REDUCE_MAX"), _pool),
    **dict.fromkeys(("QUANTIZE", "DEQUANTIZE"), lambda builder, core: core.inputs[0]),
    "ADD": _binary("Add"),
    "SUB": _binary("Sub"),
    "MUL": _binary("Mul"),
    "PRELU": _binary("PRelu"),
    "MAXIMUM": _binary("Max"),
    "MINIMUM": _binary("Min"),
    "RELU": _unary("Relu"),
    "RELU6": lambda builder, core: builder.clip(core.inputs[0], 0, 6, np.float32),
    "LEAKY_RELU": lambda builder, core: builder.node("LeakyRelu", *core.inputs, alpha=core.options.get("alpha", 0.0)),
    "HARD_SWISH": _unary("HardSwish"),
    "LOGISTIC": _unary("Sigmoid"),
    "TANH": _unary("Tanh"),
    "ABS": _unary("Abs"),
    "ELU": _unary("Elu"),
    "RSQRT": lambda builder, core: builder.node("Reciprocal", builder.node("Sqrt", *core.inputs)),
    "L2_NORMALIZATION": lambda builder, core: builder.node("LpNormalization", *core.inputs, axis=-1),
    "SQUARED_DIFFERENCE": _squared_difference,
    "BATCH_MATMUL": _matrix_product,
    "SUM": _sum,
    "MEAN": _mean,
    "RESIZE_BILINEAR": _bilinear,
    "SOFTMAX": _softmax,
    "LOG_SOFTMAX": lambda builder, core: builder.node("LogSoftmax", *core.inputs, axis=-1),
}


def _scale_and_zero_point(builder: OnnxBuilder, value: Value) -> tuple[str, str]:
    return builder.constant(value.scale, np.float32), builder.constant(value.zero_point, value.dtype)


def _to_real(builder: OnnxBuilder, x: str, value: Value) -> str:
    return x if value.scale is None else builder.node("DequantizeLinear", x, *_scale_and_zero_point(builder, value))


def _activation_range(last: ops.Op) -> ops.Range | None:
    """Where the last operation of a core clamps, if that is short of the ends of int8."""
    if isinstance(last, ops.Weighted) and last.rescale:
        last = last.rescale
    limits = None
    if isinstance(last, ops.Clamp):
        limits = (last.low, last.high)
    elif isinstance(last, ops.Rescale | ops.Elementwise):
        limits = last.clamp
    return None if limits == ops.INT8_RANGE else limits


def _to_stored(builder: OnnxBuilder, x: str, value: Value, limits: ops.Range | None) -> str:
    if value.scale is None:
        return x
    if limits:
        low, high = (value.scale * (end - value.zero_point) for end in limits)
        x = builder.clip(x, low, high, np.float32)
    return builder.node("QuantizeLinear", x, *_scale_and_zero_point(builder, value))


def _write_core(builder: OnnxBuilder, graph: Graph, layer: Layer, core: Sequence[Node], names: dict[str, str]) -> str:
    assert layer.definition is not None
    own = {node.name for node in core}
    operands = list(dict.fromkeys(tensor for node in core for tensor in node.inputs if tensor not in own))
    inputs = [_to_real(builder, names[tensor], graph.values[tensor]) for tensor in operands]
    described = _Core(core[0].op, layer.definition.options, graph.values[operands[0]], inputs)
    y = _FLOAT_FORMS[layer.kind](builder, described)
    return _to_stored(builder, y, layer.value, _activation_range(core[-1].op))


def _write_layer(builder: OnnxBuilder, graph: Graph, layer: Layer, names: dict[str, str]) -> None:
    """`names` has the ONNX tensor for each of the graph's, and gains those of this layer."""
    builder.scope = layer.name
    first_node = builder.node_count
    core = [node for node in layer.body if not isinstance(node.op, (*ops.MOVES, ops.Constant))]
    if core and (layer.definition is None or layer.kind not in _FLOAT_FORMS):
        raise UnsupportedError(f"{layer.name}: mode 'simplified' has no float form of {layer.kind}. Use mode 'full'.")
    for node in layer.body:
        if isinstance(node.op, ops.Constant):
            names[node.name] = builder.constant_for_batch(node.op, names[node.inputs[0]])
        elif isinstance(node.op, ops.MOVES):
            names[node.name] = builder.move(node.op, *(names[x] for x in node.inputs), dtype=node.value.dtype)
        elif node is core[-1]:
            names[node.name] = _write_core(builder, graph, layer, core, names)
    names[layer.name] = builder.keep_as(names[layer.name], layer.name, first_node)


def build(graph: Graph, device: str) -> onnx.ModelProto:
    if any(definition.file_format == "onnx" for definition in graph.definitions.values()):
        raise UnsupportedError(
            "mode 'simplified' writes conventional quantized ONNX, which the source of this model is already.",
            "Give that file to other toolchains, or use mode 'integer' for one that is exact on every CPU.",
        )
    if any(value.dtype in ("int16", "int32") and value.scale is not None for value in graph.values.values()):
        raise UnsupportedError(
            "mode 'simplified' writes only 8-bit activations, and this model has wider ones.",
            "Use mode 'full' or 'integer', which are exact.",
        )
    builder = OnnxBuilder()
    names = {tensor: f"input{index}" for index, tensor in enumerate(graph.inputs)}
    inputs = [declare(names[tensor], value.dtype, value.shape) for tensor, value in graph.inputs.items()]
    for layer in graph.layers:
        _write_layer(builder, graph, layer, names)
    outputs = []
    for index, output in enumerate(graph.outputs):
        name = builder.keep_as(names[output.tensor], f"output{index}", builder.node_count)
        outputs.append(declare(name, graph.values[output.tensor].dtype, graph.values[output.tensor].shape))
    model = builder.finish(inputs, outputs)
    layers = {layer.name: onnx_metadata.StoredLayer(layer.name) for layer in graph.layers}
    onnx_metadata.stamp(model, device, "simplified", "inexact", layers, typed_inputs=True)
    return model
