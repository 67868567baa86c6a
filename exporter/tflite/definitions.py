"""A graph whose layers came from a TFLite file, as the same operators again.

This needs no code for any kind of operator, since a layer's definition holds all that its file said.
"""

import json

import numpy as np

from bittrue.files import UnsupportedError
from bittrue.files.tflite.metadata import DEVICE_ENTRY, INDICES_ENTRY
from bittrue.files.tflite.model import Network, Operator, Tensor, metadata_entry
from bittrue.graph.definition import Activation, Definition, Parameter
from bittrue.graph.graph import Graph


def has_definitions(graph: Graph) -> bool:
    """Whether `to_network` takes the graph."""
    layers = [graph.definitions.get(node.layer or "") for node in graph.nodes]
    return bool(layers) and all(x and x.file_format == "tflite" and x.is_complete for x in layers)


class _Tensors:
    """The file's tensors, each made when it is first needed."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._computed: dict[str, Tensor] = {}
        self.in_order: list[Tensor] = []

    def computed(self, activation: Activation) -> Tensor:
        if activation.tensor not in self._computed:
            value = self._graph.values[activation.tensor]
            tensor = Tensor(activation.tensor.lstrip("/"), activation.shape, value.dtype)
            if value.scale is not None:
                tensor.set_quantization(value.scale, value.zero_point)
            self._computed[activation.tensor] = tensor
            self.in_order.append(tensor)
        return self._computed[activation.tensor]

    def port(self, name: str) -> Tensor:
        """An input or an output. The shape is needed only for an input that no operator reads."""
        return self.computed(Activation(name, (1, *self._graph.values[name].shape)))

    def operand(self, operand: Activation | Parameter | None, name: str) -> Tensor | None:
        if operand is None:
            return None
        if isinstance(operand, Activation):
            return self.computed(operand)
        tensor = Tensor.constant(name, operand.values)
        tensor.scales = operand.scales
        tensor.zero_points = operand.zero_points.astype(np.int64)
        tensor.quantized_axis = operand.quantized_axis
        self.in_order.append(tensor)
        return tensor


def _operator(definition: Definition, tensors: _Tensors) -> Operator:
    layer = definition.results[0].tensor
    inputs = tuple(tensors.operand(x, f"{layer}.operand{index}") for index, x in enumerate(definition.operands))
    outputs = tuple(tensors.computed(result) for result in definition.results)
    return Operator(definition.kind, inputs, outputs, dict(definition.options))


def to_network(graph: Graph, device: str) -> Network:
    if not has_definitions(graph):
        raise UnsupportedError(
            "mode 'tflite' needs the model's own operators, which an ONNX file of an earlier release does not hold. "
            "Use the TFLite file that it was exported from."
        )
    definitions = list(dict.fromkeys(graph.definitions[layer.name] for layer in graph.layers))
    tensors = _Tensors(graph)
    operators = [_operator(definition, tensors) for definition in definitions]
    inputs = [tensors.port(name) for name in graph.inputs]
    outputs = [tensors.port(output.tensor) for output in graph.outputs]
    indices = json.dumps([definition.index for definition in definitions])
    metadata = {DEVICE_ENTRY: metadata_entry(device.encode()), INDICES_ENTRY: metadata_entry(indices.encode())}
    return Network(tensors.in_order, inputs, outputs, operators, metadata)
