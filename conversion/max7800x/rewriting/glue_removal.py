"""Removing the glue between layers that the chip has no operation for.

The chip reshapes for free, and concatenates channels by writing parts of equal width side by side. Glue right after an
input is left to `encode`, and glue after the last layers to the firmware. All other glue is offered to `ChainRewriter`,
which folds it into weights or replaces it by layers. A "move" is glue with one operand.
"""

import itertools

from bittrue.conversion.float_graph.graph import FloatGraph
from bittrue.conversion.float_graph.nodes import Glue, Input, Node
from bittrue.conversion.max7800x.rewriting import channel_widths
from bittrue.conversion.max7800x.rewriting.chain_rewriter import ChainRewriter
from bittrue.graph import ops
from bittrue.targets.max7800x.devices import Device

_WHAT_IT_DOES = {ops.Take: "picking values", ops.Pad: "padding", ops.Transpose: "transposing", ops.Concat: "joining"}
_JOINS_CHANNELS = ops.Concat(0)


def remove_glue(graph: FloatGraph, device: Device) -> None:
    for node in _glue_between_layers(graph):
        if node.op == _JOINS_CHANNELS:
            channel_widths.fit_concatenation(graph, node)
    graph.drop_unused()

    given_up: set[Node] = set()
    while remaining := [node for node in _unsupported_glue(graph) if node not in given_up]:
        node = remaining[0]
        if len(node.inputs) > 1 or not _rewrite(graph, device, node):
            given_up.add(node)
    channel_widths.fill_flattened_passes(graph, device)

    for node in _unsupported_glue(graph):
        graph.note(node.origin, f"{_WHAT_IT_DOES[type(node.op)]} is left to the memory layout or the firmware")
        if _subsamples_one_axis(node):
            graph.advise(
                node.origin,
                "its stride differs between rows and columns, which the chip can do only for the columns of a small "
                "image. Give it one stride for both, as MaxPool2d(2) has, and train again",
            )
    for model_input in graph.inputs:
        for node in glue_left_to_encode(graph, model_input):
            graph.note(node.origin, "the host rearranges its input, in encode")


def _subsamples_one_axis(node: Glue) -> bool:
    op = node.op
    if not isinstance(op, ops.Take) or len(node.shape) != 3 or op.axis == 0:
        return False
    return op.as_slice is not None and op.as_slice.step > 1


def _moves_after(graph: FloatGraph, node: Node) -> list[Glue]:
    """The chain of moves that follows the node, each of which is the only reader of the one before."""
    chain = []
    reader = graph.only_reader(node)
    while isinstance(reader, Glue) and len(reader.inputs) == 1:
        chain.append(reader)
        reader = graph.only_reader(reader)
    return chain


def glue_left_to_encode(graph: FloatGraph, model_input: Input) -> list[Glue]:
    """The moves that an input starts with. `encode` takes them over, unless they only reshape."""
    chain = _moves_after(graph, model_input)
    only_reshapes = all(isinstance(node.op, ops.Reshape) for node in chain)
    return [] if only_reshapes else chain


def _glue_between_layers(graph: FloatGraph) -> list[Glue]:
    layers = [node for node in graph.nodes if not isinstance(node, Glue)]
    left_to_encode = {node for model_input in graph.inputs for node in glue_left_to_encode(graph, model_input)}
    return [node for node in graph.needed_for(layers) if isinstance(node, Glue) and node not in left_to_encode]


def _unsupported_glue(graph: FloatGraph) -> list[Glue]:
    between_layers = _glue_between_layers(graph)
    return [node for node in between_layers if type(node.op) in _WHAT_IT_DOES and node.op != _JOINS_CHANNELS]


def _rewrite(graph: FloatGraph, device: Device, node: Glue) -> bool:
    """Rewrite the move together with as many of the moves around it as possible. Returns whether it is gone."""
    between_layers = _glue_between_layers(graph)
    before: list[Node] = []
    source = node.inputs[0]
    while source in between_layers and len(source.inputs) == 1:
        before.insert(0, source)
        source = source.inputs[0]
    after = _moves_after(graph, node)

    for end, start in itertools.product(range(len(after), -1, -1), range(len(before) + 1)):
        if ChainRewriter(graph, device, [*before[start:], node, *after[:end]]).rewrite():
            graph.drop_unused()
            return True
    return False
