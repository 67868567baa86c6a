"""A graph's states as ordinary inputs and outputs, so that any back end can run one step of a sequence."""

from dataclasses import replace

from bittrue.graph.builder import GraphBuilder
from bittrue.graph.graph import Graph, Output, input_name
from bittrue.graph.ops import Value


def initial_states(graph: Graph) -> Graph:
    """The graph whose outputs are the initial values of the states."""
    reads = [state.read for state in graph.states]
    return replace(graph, nodes=tuple(graph.needed_for(reads)), outputs=tuple(map(Output, reads)), states=())


def with_states_as_ports(graph: Graph) -> Graph:
    """Each state becomes a further input, and its next value a further output.

    The graph is built anew, since the ranges that it has hold only for the states' initial values.
    """
    state_values = [Value(graph.values[state.read].shape) for state in graph.states]
    builder = GraphBuilder([*graph.inputs.values(), *state_values])
    builder.definitions.update(graph.definitions)
    ports = {state.read: input_name(index) for index, state in enumerate(graph.states, len(graph.inputs))}
    for node in graph.nodes:
        inputs = [ports.get(tensor, tensor) for tensor in node.inputs]
        builder.add(node.op, inputs, node.name, node.layer, node.exponent)
        builder.set_quantization(node.value.scale, node.value.zero_point)
    next_states = [Output(ports.get(state.written, state.written)) for state in graph.states]
    return builder.finish([*graph.outputs, *next_states])
