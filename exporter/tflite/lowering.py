"""A graph that only shifts, as TFLite operators whose results are the same on every set of kernels.

`arithmetic.py` and `glue.py` have a converter for each operation. This module walks the graph, and writes the inputs
and the outputs.
"""

from collections.abc import Callable

import numpy as np

from bittrue.exporter.tflite import arithmetic, glue, labels, layout
from bittrue.exporter.tflite.builder import TFLiteBuilder
from bittrue.exporter.tflite.layout import LaidOut
from bittrue.files import onnx_metadata, place
from bittrue.files.tflite.metadata import CHIP_EXPORT_ENTRY
from bittrue.files.tflite.model import Network, Tensor
from bittrue.files.values import Shape
from bittrue.graph import ops
from bittrue.graph.graph import Graph, Node, Output
from bittrue.graph.passes.shift_arithmetic import require_shift_arithmetic

_CONVERTERS: dict[type[ops.Op], Callable[..., LaidOut]] = {
    ops.Conv: arithmetic.conv,
    ops.ConvTranspose: arithmetic.conv_transpose,
    ops.Linear: arithmetic.linear,
    ops.Pool: arithmetic.pool,
    ops.Elementwise: arithmetic.eltwise,
    ops.Reshape: glue.reshape,
    ops.Transpose: glue.transpose,
    ops.Take: glue.take,
    ops.Concat: glue.concat,
    ops.Pad: glue.pad,
    ops.Clamp: glue.clip,
    ops.Rescale: glue.shift_left,
}
_FLOAT64_FRACTION_BITS = 52


def _converter(graph: Graph, node: Node) -> Callable[..., LaidOut]:
    if isinstance(node.op, ops.Concat) and len(node.value.shape) == 1:
        readers = {type(reader.op) for reader in graph.readers(node.name)}
        if readers == {ops.Linear}:
            return glue.concat_features
    return _CONVERTERS[type(node.op)]


def _has_channels(graph: Graph, tensor: str) -> bool:
    """Whether something slides over this tensor, or over what is made of it with the same axes."""
    reached = {tensor}
    for node in graph.nodes:
        if not reached.isdisjoint(node.inputs):
            if isinstance(node.op, ops.Convolution | ops.Pool):
                return True
            if not isinstance(node.op, ops.Linear | ops.Reshape | ops.Transpose):
                reached.add(node.name)
    return False


def _emit_input(builder: TFLiteBuilder, graph: Graph, name: str, channels_last: bool) -> tuple[Tensor, Shape, LaidOut]:
    """The file's input, the order of its axes, and what the first layers read."""
    value = graph.inputs[name]
    inner = layout.channels_last(value) if _has_channels(graph, name) else layout.graph_order(value)
    order = layout.graph_order(value)
    if channels_last:
        order = inner = layout.channels_last(value) if len(value.shape) == 3 else inner
    port = builder.tensor(builder.scope, layout.permuted(value.shape, order), np.int8)
    return port, order, LaidOut.in_order(LaidOut.in_order(port, value, order).arranged(builder, inner), value, inner)


def _output_order(x: LaidOut, channels_last: bool) -> Shape:
    """What the model has itself put in the order that it is stored in, such as a detector's rows of boxes, stays so."""
    plain, last = layout.graph_order(x.value), layout.channels_last(x.value)
    return last if channels_last and (x.is_in_order(last) or not x.is_in_order(plain)) else plain


def _scaled(builder: TFLiteBuilder, y: Tensor, exponent: int) -> Tensor:
    if y.dtype == "float32":
        return builder.with_constant("MUL", y, 2.0**exponent)
    # No kernel multiplies in float64, so add to the exponent field of each number but zero.
    nonzero = builder.convert(builder.convert(y, np.bool_), np.int64)
    change = builder.with_constant("MUL", nonzero, exponent << _FLOAT64_FRACTION_BITS)
    return builder.op("BITCAST", builder.op("ADD", builder.op("BITCAST", y, dtype=np.int64), change), dtype=np.float64)


def _emit_output(builder: TFLiteBuilder, x: LaidOut, output: Output, order: Shape) -> Tensor:
    first_tensor = len(builder.tensors)
    y = builder.convert(x.arranged(builder, order), output.dtype_in_file(x.value))
    if output.exponent:
        y = _scaled(builder, y, output.exponent)
    y = builder.reshape(y, layout.permuted(x.value.shape, order))
    return builder.named(y, builder.scope, first_tensor)


def to_network(graph: Graph, device: str = "", *, channels_last: bool = False, left_out: str = "") -> Network:
    """`channels_last` leaves the inputs and the outputs in the order that the layers use."""
    require_shift_arithmetic(graph, "mode 'tflite'")
    builder = TFLiteBuilder()
    stored: dict[str, LaidOut] = {}
    port_orders: dict[str, Shape] = {}

    inputs = []
    for index, name in enumerate(graph.inputs):
        builder.scope = f"input{index}"
        port, port_orders[builder.scope], stored[name] = _emit_input(builder, graph, name, channels_last)
        inputs.append(port)

    layers = {}
    for node in graph.nodes:
        builder.scope = node.name
        first_tensor = len(builder.tensors)
        with place(node.layer or node.name):
            y = _converter(graph, node)(builder, node.op, node.value, *(stored[name] for name in node.inputs))
        if node.ends_layer:
            order = layout.cheapest_order([y])
            tensor = builder.named(y.arranged(builder, order), onnx_metadata.tensor_name(node.name), first_tensor)
            y = LaidOut.in_order(tensor, node.value, order)
            layers[node.name] = labels.StoredLayer(tensor.name, node.value.shape, order)
        stored[node.name] = y

    outputs = []
    for index, output in enumerate(graph.outputs):
        builder.scope = f"output{index}"
        port_orders[builder.scope] = _output_order(stored[output.tensor], channels_last)
        outputs.append(_emit_output(builder, stored[output.tensor], output, port_orders[builder.scope]))

    moved = tuple(name for name, order in port_orders.items() if list(order) != sorted(order))
    described = labels.Labels(device, moved, layers, left_out)
    return builder.finish(inputs, outputs, {CHIP_EXPORT_ENTRY: described.encode()})
