"""A model's fingerprint: each layer's parameters and operands, how each output is made, and the host's calls.

It comes from the graph. Only for what the graph lacks, a tail in a model's code or all of a model without a graph, does
it come from the trace of the torch module.
"""

import hashlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from bittrue.files import sizes_text
from bittrue.graph.graph import Graph, Layer
from bittrue.graph.model import Model
from bittrue.graph.passes.states import initial_values, with_states_as_ports
from bittrue.simulator.golden.fingerprint import layer_fields
from bittrue.simulator.golden.fingerprint.changes import Fingerprint
from bittrue.simulator.golden.fingerprint.graph_expressions import GraphExpressions
from bittrue.simulator.golden.fingerprint.layer_fields import Fields

if TYPE_CHECKING:
    from bittrue.layers.capture.tracing import Trace
    from bittrue.simulator.golden.fingerprint.trace_expressions import TraceExpressions


def _trace_of(model: Model) -> "Trace":
    from bittrue.layers.capture.captured import with_module  # this needs torch

    return with_module(model).trace


def _trace_expressions(model: Model) -> "TraceExpressions":
    from bittrue.simulator.golden.fingerprint.trace_expressions import TraceExpressions  # this needs torch

    return TraceExpressions(_trace_of(model))


def _with_operands(fields: Fields, operands: list[str]) -> Fields:
    """The order of an element-wise layer's operands does not matter, except for the first of a subtraction."""
    fixed = 1 if fields.get("operation") == "sub" else 0
    return {**fields, "operands": [*operands[:fixed], *sorted(operands[fixed:])]}


def _layer_in_graph(layer: Layer, expressions: GraphExpressions, by_body: bool) -> Fields:
    if layer.definition is None:
        fields = layer_fields.of_operations((node.op for node in layer.body), layer.body[-1].exponent)
        return _with_operands(fields, [expressions.text(tensor) for tensor in layer.body[0].inputs])
    if by_body or not layer.definition.is_complete:
        return layer_fields.of_body(layer)
    return layer_fields.of_definition(layer, layer.definition)


def layers_in_graph(graph: Graph, by_body: bool = False) -> Fingerprint:
    """With `by_body`, even the layers that have a definition are described by their bodies."""
    expressions = GraphExpressions(graph)
    return {layer.name: _layer_in_graph(layer, expressions, by_body) for layer in graph.layers}


def _layers_in_trace(trace: "Trace") -> Fingerprint:
    """Without their operands."""
    return {
        step.name: layer_fields.of_operations(step.target.operations().values(), int(step.target.exponent))
        for step in trace.layer_steps
    }


def _graph_of(model: Model) -> Graph:
    """A sequence's states become inputs, as its expressions must tell their values apart."""
    return with_states_as_ports(model.graph) if model.is_sequence else model.graph


def layers(model: Model) -> Fingerprint:
    if model.has_graph:
        return layers_in_graph(_graph_of(model))
    operands = _trace_expressions(model).operands()
    return {name: _with_operands(fields, operands[name]) for name, fields in _layers_in_trace(_trace_of(model)).items()}


def layers_of_format_1(model: Model) -> Fingerprint:
    """That format names the layers that feed each layer, but neither their order nor the glue."""
    trace = _trace_of(model)
    fingerprint = _layers_in_trace(trace)
    for step in trace.layer_steps:
        feeders = trace.upstream(step.inputs, through_layers=False)
        fingerprint[step.name]["inputs"] = sorted(feeder.name for feeder in feeders if feeder.layer)
    return fingerprint


def returns(model: Model, results: Sequence[Any]) -> list[dict[str, str]]:
    """Each output's name, and how it is made from the layers. `results` are the outputs of a run."""
    names = [f"[{index}]" for index in range(len(results))]
    if model.tail and model.tail.file:  # whose nodes have no names but those of ONNX
        inputs = ", ".join(GraphExpressions(model.graph).outputs())
        return [{"name": name, "value": f"onnx({inputs}, #{model.tail.checksum[:16]})"} for name in names]
    if model.has_graph and not model.tail:
        values = GraphExpressions(_graph_of(model)).outputs()[: len(model.graph.outputs)]
    else:
        values = _trace_expressions(model).outputs(results)
    if model.target.has_simulate_mode:  # a module may return its outputs under keys
        names = list(_trace_of(model).output_names)
    return [{"name": name, "value": value} for name, value in zip(names, values, strict=True)]


def states(graph: Graph) -> list[str]:
    """For each state, what it starts from, what reads it, and how its next value is made from the layers."""
    expressions = GraphExpressions(with_states_as_ports(graph))
    texts = []
    for state, initial in zip(graph.states, initial_values(graph)):
        digest = hashlib.sha256(initial.astype("<f8").tobytes()).hexdigest()[:16]
        start = f"{initial.dtype} {sizes_text(initial.shape[1:])} from #{digest}"
        texts.append(f"{expressions.text(state.read)}, {start}, becomes {expressions.text(state.written)}")
    return texts


def tail(model: Model) -> list[str]:
    """The names of the host's calls, without those that only reshape or copy."""
    if model.tail is None:
        return []
    if not model.target.has_simulate_mode:  # the importer has left those out
        return list(model.tail.calls)
    from bittrue.layers.capture import movement  # this needs torch

    return [name.strip("_") for name in model.tail.calls if name not in movement.RESHAPES | movement.COPIES]
