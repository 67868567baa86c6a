"""A graph whose layers came from a TFLite file, as the same operators again.

A layer's definition holds all that its file said. Only a READ_VARIABLE needs more around it, which `variables.py` adds.
"""

import itertools
import json
from dataclasses import replace

import numpy as np

from bittrue.exporter.tflite.variables import ResourceWriter, tensors_of
from bittrue.files import UnsupportedError
from bittrue.files.tflite.metadata import DEVICE_ENTRY, INDICES_ENTRY
from bittrue.files.tflite.model import Network, Operator, Tensor, metadata_entry
from bittrue.graph.definition import Activation, Definition, Operand, Parameter, Variable
from bittrue.graph.graph import Graph

_LSTM_HIDDEN_STATE = 18  # the place of that operand


def has_definitions(graph: Graph) -> bool:
    """Whether `to_network` takes the graph."""
    layers = [graph.definitions.get(node.layer or "") for node in graph.nodes]
    return bool(layers) and all(x and x.file_format == "tflite" and x.is_complete for x in layers)


def _constant(parameter: Parameter, name: str) -> Tensor:
    make_constant = Tensor.int4_constant if parameter.is_int4 else Tensor.constant
    tensor = make_constant(name, parameter.values)
    tensor.scales = parameter.scales
    tensor.zero_points = parameter.zero_points.astype(np.int64)
    tensor.quantized_axis = parameter.quantized_axis
    return tensor


class _Tensors:
    """The file's tensors, each made when it is first needed."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._computed: dict[str, Tensor] = {}
        self._variables: dict[str, Tensor] = {}
        self.in_order: list[Tensor] = []

    def computed(self, activation: Activation) -> Tensor:
        if activation.tensor not in self._computed:
            value = self._graph.values[activation.tensor]
            dtype = "bool" if activation.is_bool else value.dtype
            tensor = Tensor(activation.tensor.lstrip("/"), activation.shape, dtype)
            if value.scale is not None:
                tensor.set_quantization(value.scale, value.zero_point)
            self._computed[activation.tensor] = tensor
            self.in_order.append(tensor)
        return self._computed[activation.tensor]

    def port(self, name: str) -> Tensor:
        """An input or an output. The shape is needed only for an input that no operator reads."""
        return self.computed(Activation(name, (1, *self._graph.values[name].shape)))

    def _variable(self, variable: Variable, name: str) -> Tensor:
        """The runtime gives such a tensor its initial value itself."""
        if variable.state not in self._variables:
            self._variables[variable.state] = replace(_constant(variable.initial, name), data=None, is_variable=True)
            self.in_order.append(self._variables[variable.state])
        return self._variables[variable.state]

    def operand(self, operand: Operand, name: str) -> Tensor | None:
        if operand is None:
            return None
        if isinstance(operand, Activation):
            return self.computed(operand)
        if isinstance(operand, Variable):
            return self._variable(operand, name)
        tensor = _constant(operand, name)
        self.in_order.append(tensor)
        return tensor


def _lstm_intermediates(operands: tuple[Tensor | None, ...]) -> tuple[Tensor, ...]:
    """tflite-micro needs none, but LiteRT does: an empty tensor for each gate, and one for the hidden state."""
    hidden = operands[_LSTM_HIDDEN_STATE]
    assert hidden is not None
    gates = [Tensor(f"{hidden.name}.gate{number}", (0,), "float32") for number in range(4)]
    return *gates, replace(hidden, name=f"{hidden.name}.scale", shape=(0,), is_variable=False)


def _operator(definition: Definition, tensors: _Tensors) -> Operator:
    layer = definition.results[0].tensor
    inputs = tuple(tensors.operand(x, f"{layer}.operand{index}") for index, x in enumerate(definition.operands))
    outputs = tuple(tensors.computed(result) for result in definition.results)
    intermediates = _lstm_intermediates(inputs) if definition.kind == "UNIDIRECTIONAL_SEQUENCE_LSTM" else ()
    return Operator(definition.kind, inputs, outputs, dict(definition.options), intermediates)


def _add_operator(definition: Definition, tensors: _Tensors, writer: ResourceWriter) -> Operator:
    if definition.kind != "READ_VARIABLE":
        writer.operators.append(_operator(definition, tensors))
        return writer.operators[-1]
    (found,) = definition.operands
    result = tensors.computed(definition.results[0])
    if isinstance(found, Variable):
        initial = _constant(found.initial, f"{result.name}.initial")
        left = None if found.assigned is None else tensors.computed(found.assigned)
        return writer.read_lasting(found.state, initial, left, result)
    value = tensors.operand(found, f"{result.name}.operand0")
    assert value is not None
    return writer.read_assigned(value, result)


def to_network(graph: Graph, device: str) -> Network:
    if not has_definitions(graph):
        raise UnsupportedError(
            "mode 'tflite' needs the model's own operators, which an ONNX file of an earlier release does not hold. "
            "Use the TFLite file that it was exported from."
        )
    definitions = list(dict.fromkeys(graph.definitions[layer.name] for layer in graph.layers))
    tensors = _Tensors(graph)
    writer = ResourceWriter()
    known_indices = {_add_operator(definition, tensors, writer): definition.index for definition in definitions}
    further_subgraphs = writer.finish()
    operators = writer.operators
    inputs = [tensors.port(name) for name in graph.inputs]
    outputs = [tensors.port(output.tensor) for output in graph.outputs]
    spare = itertools.count(max(known_indices.values()) + 1)  # for the operators that are no layers
    indices = json.dumps([known_indices[each] if each in known_indices else next(spare) for each in operators])
    metadata = {DEVICE_ENTRY: metadata_entry(device.encode()), INDICES_ENTRY: metadata_entry(indices.encode())}
    all_tensors = list(dict.fromkeys([*tensors.in_order, *tensors_of(operators)]))
    return Network(all_tensors, inputs, outputs, operators, metadata, further_subgraphs)
