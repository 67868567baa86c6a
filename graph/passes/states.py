"""A graph's states as ordinary inputs and outputs, so that any back end can run one step of a sequence."""

from dataclasses import replace

import numpy as np

from bittrue.files.values import Array, Arrays
from bittrue.graph import interpreter, ops
from bittrue.graph.builder import GraphBuilder
from bittrue.graph.graph import Graph, Node, Output, State, input_name
from bittrue.graph.ops import Value

_LONGEST_QUEUE = 4096  # in steps. A longer one is not followed further
_RECURRENT_STEPS = 16  # a state that feeds back into itself never forgets its start, and counts as full after so many


def initial_values(graph: Graph) -> Arrays:
    """Of each state, as a batch of one."""
    reads = [state.read for state in graph.states]
    initializing = replace(graph, nodes=tuple(graph.needed_for(reads)))
    any_input = [np.zeros((1, *value.shape), np.int8) for value in graph.inputs.values()]  # only tells the batch size
    tensors = interpreter.run(initializing, any_input)
    return [np.ascontiguousarray(tensors[name], graph.values[name].dtype) for name in reads]


def _any_value_like(value: Value) -> Value:
    if value.dtype == "float32":
        return value
    limits = np.iinfo(value.dtype)
    return replace(value, low=int(limits.min), high=int(limits.max))


def with_states_as_ports(graph: Graph) -> Graph:
    """Each state becomes a further input, and its next value a further output.

    The graph is built anew, since the ranges that it has hold only for the states' initial values.
    """
    state_values = [_any_value_like(graph.values[state.read]) for state in graph.states]
    builder = GraphBuilder([*graph.inputs.values(), *state_values])
    builder.definitions.update(graph.definitions)
    ports = {state.read: input_name(index) for index, state in enumerate(graph.states, len(graph.inputs))}
    for node in graph.nodes:
        if node.name in ports:  # it keeps its name, as it may be a layer or an output
            builder.add(ops.Reshape(node.value.shape), [ports[node.name]], node.name, node.layer, node.exponent)
        else:
            builder.add(node.op, node.inputs, node.name, node.layer, node.exponent)
        builder.set_quantization(node.value.scale, node.value.zero_point)
    return builder.finish([*graph.outputs, *(Output(state.written) for state in graph.states)])


def _marks_after(node: Node, marks: list[Array]) -> Array:
    """Which of the node's values may depend on the marked ones of its operands."""
    if isinstance(node.op, ops.Pad):
        return interpreter.evaluate(replace(node.op, value=0), *marks)
    if isinstance(node.op, ops.MOVES):
        return interpreter.evaluate(node.op, *marks)
    if isinstance(node.op, ops.Rescale | ops.Clamp) and marks[0].shape[1:] == node.value.shape:
        return marks[0]
    is_marked = not isinstance(node.op, ops.Constant) and any(mark.any() for mark in marks)
    return np.full((1, *node.value.shape), is_marked)


def _steps_to_replace(graph: Graph, state: State) -> int:
    """After how many steps nothing is left of the state's initial value. Its values are marked, and followed."""
    reached = {state.read}
    between = []
    for node in graph.needed_for([state.written]):
        if not reached.isdisjoint(node.inputs):
            reached.add(node.name)
            between.append(node)
    if state.written not in reached:
        return 1
    unmarked = {name: np.zeros((1, *graph.values[name].shape), bool) for node in between for name in node.inputs}
    initial = np.ones((1, *graph.values[state.read].shape), bool)
    for step in range(1, _LONGEST_QUEUE):
        marks = unmarked | {state.read: initial}
        for node in between:
            marks[node.name] = _marks_after(node, [marks[name] for name in node.inputs])
        remaining = marks[state.written].reshape(initial.shape)
        if not remaining.any():
            return step
        if remaining.sum() >= initial.sum():
            return step - 1 + _RECURRENT_STEPS
        initial = remaining
    return _LONGEST_QUEUE


def steps_to_fill(graph: Graph) -> int:
    """After so many inputs, every state holds only what came of them. One state may feed the next, so they add up."""
    return sum(_steps_to_replace(graph, state) for state in graph.states)
