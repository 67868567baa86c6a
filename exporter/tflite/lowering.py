"""Lowering a graph to TFLite operators whose results are the same on every set of kernels.

That is possible for a graph that rescales only by powers of two, as a MAX7800x does. This module writes the inputs,
hands each node to its converter in `arithmetic.py` or `glue.py`, names each layer's result, and writes the outputs.
`layout.py` keeps track of the order of the axes on the way.
"""

from collections.abc import Callable

import numpy as np

from bittrue.exporter.tflite import arithmetic, glue, labels, layout
from bittrue.exporter.tflite.builder import TFLiteBuilder
from bittrue.exporter.tflite.layout import LaidOut
from bittrue.files import onnx_metadata, place
from bittrue.files.tflite.model import Network, Tensor
from bittrue.files.values import Shape
from bittrue.graph import ops
from bittrue.graph.graph import Graph, Node, Output
from bittrue.graph.passes.shift_arithmetic import require_shift_arithmetic

# A converter takes the builder, the operation, the value of its result, and a `LaidOut` for each operand.
_Converter = Callable[..., LaidOut]
_CONVERTERS: dict[type[ops.Op], _Converter] = {
    ops.Conv: arithmetic.conv,
    ops.ConvTranspose: arithmetic.conv_transpose,
    ops.Linear: arithmetic.linear,
    ops.Pool: arithmetic.pool,
    ops.Elementwise: arithmetic.elementwise,
    ops.Reshape: glue.reshape,
    ops.Transpose: glue.transpose,
    ops.Take: glue.take,
    ops.Concat: glue.concat,
    ops.Pad: glue.pad,
    ops.Clamp: glue.clamp,
    ops.Rescale: glue.shift_left,
}
_FLOAT64_FRACTION_BITS = 52


def _converter_for(graph: Graph, node: Node) -> _Converter:
    if isinstance(node.op, ops.Concat) and len(node.value.shape) == 1:
        readers = {type(reader.op) for reader in graph.readers(node.name)}
        if readers == {ops.Linear}:
            return glue.concat_features
    return _CONVERTERS[type(node.op)]


def _is_read_as_image(graph: Graph, tensor: str) -> bool:
    """Whether this tensor reaches a convolution or a pooling operation through operations that keep its axes."""
    reached = {tensor}
    for node in graph.nodes:
        if reached.isdisjoint(node.inputs):
            continue
        if isinstance(node.op, ops.Convolution | ops.Pool):
            return True
        if not isinstance(node.op, ops.Linear | ops.Reshape | ops.Transpose):
            reached.add(node.name)
    return False


def _input_orders(graph: Graph, name: str, channels_last: bool) -> tuple[Shape, Shape]:
    """The order in which the file takes this input, and the order in which the first layers get it."""
    value = graph.inputs[name]
    is_image = _is_read_as_image(graph, name) or (channels_last and len(value.shape) == 3)
    layer_order = layout.channels_last(value) if is_image else layout.graph_order(value)
    port_order = layer_order if channels_last else layout.graph_order(value)
    return port_order, layer_order


def _output_order(result: LaidOut, channels_last: bool) -> Shape:
    """The order in which the file returns this result.

    A model may have moved the channels to the end itself, as a detector does for its rows of boxes. Such a result is
    already stored in the graph's order, and `channels_last` leaves it so.
    """
    graph_order = layout.graph_order(result.value)
    channels_last_order = layout.channels_last(result.value)
    if not channels_last:
        return graph_order
    if result.is_in_order(graph_order) and not result.is_in_order(channels_last_order):
        return graph_order
    return channels_last_order


def _times_power_of_two(builder: TFLiteBuilder, tensor: Tensor, exponent: int) -> Tensor:
    if tensor.dtype == "float32":
        return builder.with_constant("MUL", tensor, 2.0**exponent)
    # No kernel multiplies in float64, so add to the exponent field of each number but zero.
    is_nonzero = builder.convert(builder.convert(tensor, np.bool_), np.int64)
    increments = builder.with_constant("MUL", is_nonzero, exponent << _FLOAT64_FRACTION_BITS)
    bits = builder.op("BITCAST", tensor, dtype=np.int64)
    return builder.op("BITCAST", builder.op("ADD", bits, increments), dtype=np.float64)


class _Lowering:
    """One graph on its way into a file."""

    def __init__(self, graph: Graph, channels_last: bool) -> None:
        self._graph = graph
        self._channels_last = channels_last
        self._values: dict[str, LaidOut] = {}  # by the graph's name for each
        self.builder = TFLiteBuilder()
        self.layers: dict[str, labels.LayerTensor] = {}
        self.channels_last_ports: list[str] = []

    def emit_input(self, name: str, port_name: str) -> Tensor:
        self.builder.scope = port_name
        value = self._graph.inputs[name]
        port_order, layer_order = _input_orders(self._graph, name, self._channels_last)
        if port_order != layout.graph_order(value):
            self.channels_last_ports.append(port_name)
        port = self.builder.tensor(port_name, layout.permuted(value.shape, port_order), np.int8)
        tensor = LaidOut.in_order(port, value, port_order).arranged(self.builder, layer_order)
        self._values[name] = LaidOut.in_order(tensor, value, layer_order)
        return port

    def emit_node(self, node: Node) -> None:
        self.builder.scope = node.name
        first_own_tensor = len(self.builder.tensors)
        operands = [self._values[name] for name in node.inputs]
        with place(node.layer or node.name):
            convert = _converter_for(self._graph, node)
            result = convert(self.builder, node.op, node.value, *operands)
        if node.ends_layer:  # keep it under the layer's name, in an order that the labels can state
            order = layout.cheapest_order([result])
            tensor = result.arranged(self.builder, order)
            tensor = self.builder.named(tensor, onnx_metadata.tensor_name(node.name), first_own_tensor)
            self.layers[node.name] = labels.LayerTensor(tensor.name, node.value.shape, order)
            result = LaidOut.in_order(tensor, node.value, order)
        self._values[node.name] = result

    def emit_output(self, output: Output, port_name: str) -> Tensor:
        self.builder.scope = port_name
        first_own_tensor = len(self.builder.tensors)
        result = self._values[output.tensor]
        order = _output_order(result, self._channels_last)
        if order != layout.graph_order(result.value):
            self.channels_last_ports.append(port_name)
        tensor = result.arranged(self.builder, order)
        tensor = self.builder.convert(tensor, output.dtype_in_file(result.value))
        if output.exponent:
            tensor = _times_power_of_two(self.builder, tensor, output.exponent)
        tensor = self.builder.reshape(tensor, layout.permuted(result.value.shape, order))
        return self.builder.named(tensor, port_name, first_own_tensor)


def to_network(graph: Graph, device: str = "", *, channels_last: bool = False, left_out: str = "") -> Network:
    """`device` and `left_out` label the file. `channels_last` leaves its inputs and outputs in the layers' order."""
    require_shift_arithmetic(graph, "mode 'tflite'")
    lowering = _Lowering(graph, channels_last)
    inputs = [lowering.emit_input(name, f"input{index}") for index, name in enumerate(graph.inputs)]
    for node in graph.nodes:
        lowering.emit_node(node)
    outputs = [lowering.emit_output(output, f"output{index}") for index, output in enumerate(graph.outputs)]
    file_labels = labels.Labels(device, tuple(lowering.channels_last_ports), lowering.layers, left_out)
    return lowering.builder.finish(inputs, outputs, {labels.ENTRY: file_labels.encode()})
